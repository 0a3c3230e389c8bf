"""Logs under the real logrotate: each line once, and a word wherever lines are gone."""

import gzip
import lzma
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from live_jobs import written
from rotating import MODES, RotatedLog
from servers import eventually
from xxhash import xxh3_64_intdigest

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.connectors.files.tailing import known, tail
from anabranch.connectors.files.tailing.tracks import FilePosition
from anabranch.connectors.source import parsed


class Reader:
    """A job's reader without the job. What `poll` gives counts as committed."""

    def __init__(self, path, source=ab.sources.text, **options):
        self._source = source(path, follow=True, **options)
        self.positions, self.follower = {}, None
        self.records, self.errors, self.gaps, self.warnings = [], [], [], []

    def poll(self, count=1000):
        if self.follower is None:
            self.follower = self._source.follower(None, pickle.loads(pickle.dumps(self.positions)))
        polled = self.follower.poll(count, 0)
        for track, position, batches, last in polled.pieces:
            self.positions[track] = position
            if last and position is None:
                del self.positions[track]
            for batch in parsed(self._source, batches):
                if isinstance(batch, ab.ReadError):
                    self.errors.append(batch)
                else:
                    self.records += batch.records
        self.gaps += polled.gaps
        self.warnings += polled.warnings
        return polled.pieces or polled.behind

    def catch_up(self):
        while self.poll() or self.poll():
            pass
        return self.records

    def stop(self):
        self.follower = self.follower and self.follower.close()

    @property
    def said(self):
        return self.gaps + self.warnings


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def no_linger(monkeypatch):
    monkeypatch.setattr(tail, "LINGER", -1)


def add(path, text):
    with open(path, "ab") as file:
        file.write(text.encode())


SEEDS = range(int(os.environ.get("ROTATIONS", "1")))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pattern", ["app.log", "app*"])
@pytest.mark.parametrize("mode", MODES)
def test_each_line_comes_once_and_in_order(folder, monkeypatch, mode, pattern, seed):
    luck = random.Random(f"{mode} {pattern} {seed}")
    monkeypatch.setattr(tail, "LINGER", luck.choice([-1, 100]))
    log = RotatedLog(folder, mode, append=luck.random() < 0.6)
    for _ in range(earlier := luck.randrange(3)):
        log.write(2)
        log.rotate()
    history = len(log.written) if "copy" not in mode.split(", ") else 0
    reads_history = pattern == "app*" and "olddir" not in mode
    reader = Reader(folder / pattern, olddir="old")
    reader.catch_up()
    for _ in range(8):
        for _ in range(luck.randrange(3)):
            log.write(luck.randint(1, 40), luck.choice([0, 0, 100]))
            for _ in range(luck.randrange(3)):
                reader.poll(luck.choice([3, 1000]))
        if luck.random() < 0.4:
            reader.stop()
        for _ in range(luck.choice([1, 1, 2, 3])):
            log.rotate()
            log.write(luck.choice([0, 1, 30]))
    assert reader.catch_up() == log.written[0 if reads_history else history :]
    # Without an older rotated file, nothing shows that the oldest new one was the first.
    assert [text for text in reader.said if earlier or "was empty" not in text] == []
    log.close()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", MODES)
def test_reading_while_logrotate_is_at_work(folder, monkeypatch, mode, seed):
    luck, done = random.Random(f"{mode} {seed}"), threading.Event()
    monkeypatch.setattr(tail, "LINGER", luck.choice([0.02, 100]))
    log = RotatedLog(folder, mode, append=luck.random() < 0.6)
    reader = Reader(folder / luck.choice(["app.log", "app*"]), olddir="old")
    log.write()
    reader.catch_up()

    def write_and_rotate():
        try:
            for _ in range(6):
                log.write(luck.choice([1, 3000]), 100)
                log.rotate()
        finally:
            done.set()

    threading.Thread(target=write_and_rotate).start()
    stops = random.Random(seed)
    while not done.is_set():
        reader.poll(500)
        if stops.random() < 0.1:
            reader.stop()
    assert reader.catch_up() == log.written
    assert reader.said == []
    log.close()


@pytest.mark.slow
@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_writer_may_keep_the_rotated_file_open(folder, monkeypatch, mode, stops):
    log, reader = RotatedLog(folder, mode), Reader(folder / "app.log", olddir="old")
    monkeypatch.setattr(tail, "LINGER", -1 if log.keeps_the_file else 100)
    for count in (2, 0):
        log.write(count)
        reader.catch_up()
        log.rotate(reopen=False)
        for _ in range(2):
            reader.catch_up()
            if stops and log.keeps_the_file:
                reader.stop()
            if mode != "shred":  # it overwrites the file that the writer has
                log.write(2)
        assert reader.catch_up() == log.written
        log.reopen()
    log.close()


JOB = """
import sys, anabranch as ab
from anabranch import engines, sinks
lines = ab.read_text(sys.argv[1], follow=True, olddir="old")
lines.with_engine(engines.Live("state", hosts=0)).write(sinks.text("out.txt"))
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_rounds_of_writing_rotating_stopping_and_killing(tmp_path, seed):
    """200 rounds of one job, which follows a log for each of logrotate's modes."""
    luck, out = random.Random(seed), tmp_path / "out.txt"
    (tmp_path / "logs").mkdir()
    logs = [
        RotatedLog(tmp_path / "logs" / str(n), mode, append=luck.random() < 0.6)
        for n, mode in enumerate(MODES)
    ]

    def start():
        command = [sys.executable, "-c", JOB, "logs/*/app.log"]
        with open(tmp_path / "said.txt", "ab") as said:
            return subprocess.Popen(command, cwd=tmp_path, stderr=said)

    def wait_for_all():
        size = sum(len(line) + 1 for log in logs for line in log.written)
        eventually(lambda: out.exists() and out.stat().st_size >= size, 60)

    job = start()
    try:
        for _ in range(2):
            for log in logs:
                log.rotate()
                log.write(1, 20 + logs.index(log))
            wait_for_all()
        for _ in range(200):
            for log in luck.sample(logs, 3):
                log.write(luck.choice([0, 1, 200]), 20 + logs.index(log))
            luck.choice(logs).rotate()
            if job is None and luck.random() < 0.15:
                job = start()
                logs[0].write(1, 20)
                wait_for_all() if luck.random() < 0.7 else time.sleep(luck.random())
            elif job and luck.random() < 0.1:
                job.send_signal(luck.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
                job = job.wait(60) and None
        job = job or start()
        wait_for_all()
    finally:
        if job:
            job.kill()
            job.wait()
    found = out.read_text().splitlines()
    assert Counter(found) == Counter(line for log in logs for line in log.written)
    for log in logs:
        width = 20 + logs.index(log)
        assert [line for line in found if len(line) == width] == log.written
    assert "In the job" not in (tmp_path / "said.txt").read_text()
    for log in logs:
        log.close()


# Where lines are gone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "keep", "rotations"),
    [
        ("create", 0, 1),
        ("compress", 2, 3),
        ("copytruncate", 2, 4),
        ("olddir", 5, 1),
        (
            "create\ncompress\ncompresscmd /usr/bin/base64\ncompressoptions -w0\ncompressext .br",
            5,
            1,
        ),
    ],
)
@pytest.mark.parametrize("before", [0, 2])
def test_lines_that_are_gone_after_a_stop_are_reported(folder, mode, keep, rotations, before):
    log, reader = RotatedLog(folder, mode, keep=keep), Reader(folder / "app.log")
    log.write(before)
    reader.catch_up()
    reader.stop()
    for _ in range(rotations):
        log.write(3)
        log.rotate()
    log.write(1)
    found = reader.catch_up()
    assert len(found) == len(set(found)) < len(log.written)
    assert set(found) < set(log.written)
    assert "app.log" in reader.gaps[0]
    log.close()


def test_a_file_that_is_deleted_under_a_running_job_is_read_to_its_end(folder, no_linger):
    add(folder / "app.log", "a\n")
    (reader := Reader(folder / "app.log")).catch_up()
    add(folder / "app.log", "b\nc")
    (folder / "app.log").unlink()
    add(folder / "app.log", "d\n")
    assert (reader.catch_up(), reader.said) == (["a", "b", "c", "d"], [])


def test_lines_written_between_the_copy_and_the_truncation(folder):
    add(folder / "app.log", "a\n")
    shutil.copy(folder / "app.log", folder / "copy")
    add(folder / "app.log", "b\n")
    (reader := Reader(folder / "app.log")).catch_up()
    (folder / "copy").rename(folder / "app.log.1")
    (folder / "app.log").write_text("c\n")
    assert reader.catch_up() == ["a", "b", "c"]
    assert "after it was copied" in reader.gaps[0]


def test_the_end_of_a_line_that_was_given_up_is_reported(folder, no_linger):
    add(folder / "app.log", "a\nhal")
    (reader := Reader(folder / "app.log")).catch_up()
    (folder / "app.log").rename(folder / "app.log.1")
    assert reader.catch_up() == ["a", "hal"]
    add(folder / "app.log.1", "f\nb\n")
    assert reader.catch_up() == ["a", "hal", "b"]
    assert "app.log.1, line 2," in reader.gaps[0]
    assert "'f'" in reader.gaps[0]


def test_a_gap_is_logged_and_stays_in_the_status(folder, tmp_path, caplog):
    def start():
        lines = ab.read_text(folder / "app.log", follow=True)
        return lines.with_engine(engines.Live(tmp_path / "state", hosts=0)).start(sinks.discard())

    add(folder / "app.log", "a\n")
    with start() as job:
        eventually(lambda: job.status().nodes["source"].records_out == 1)
    (folder / "app.log").write_text("b\n")
    with start() as job:
        eventually(lambda: job.status().nodes["source"].records_out == 2)
    assert "app.log was cut, replaced or deleted" in caplog.text
    with start() as job:
        assert job.status().nodes["source"].gaps == 1
        assert "gaps in the input: 1" in str(job.status())


# Which file is which


@pytest.mark.parametrize("stops", [False, True])
def test_a_new_file_with_the_lines_of_a_deleted_one_is_read(folder, stops):
    reader = Reader(folder)
    for number in range(4):  # the file system gives each the inode of the one before
        add(folder / f"order.{number}.txt", "tea\n")
        assert reader.catch_up() == ["tea"] * (number + 1)
        if stops:
            reader.stop()
        (folder / f"order.{number}.txt").unlink()
        time.sleep(0.005)


def test_a_dated_copy_in_a_drop_folder_is_left_out_with_a_warning(folder):
    add(folder / "orders.txt", "tea\n")
    (reader := Reader(folder)).catch_up()
    add(folder / "orders-20261224.txt", "tea\n")
    add(folder / "orders-20261225.txt", "jam\n")
    assert reader.catch_up() == ["tea", "jam"]
    assert ["orders-20261224.txt is not read" in text for text in reader.said] == [True]


def test_a_file_that_is_renamed_within_the_pattern_is_not_read_again(folder):
    add(folder / "a.part", "1\n")
    (reader := Reader(folder)).catch_up()
    reader.stop()
    (folder / "a.part").rename(folder / "b.txt")
    add(folder / "b.txt", "2\n")
    assert (reader.catch_up(), reader.said) == (["1", "2"], [])


@pytest.mark.parametrize("mode", ["create", "compress", "copytruncate", "copytruncate, compress"])
def test_csv_files_that_begin_with_the_same_long_header(folder, mode):
    names = [f"column {n}" for n in range(150)]
    log, reader = RotatedLog(folder, mode), Reader(folder / "app.log", ab.sources.csv)
    add(log.path, ",".join(names) + "\n")
    reader.catch_up()
    reader.stop()
    for row in "ab":
        add(log.path, ",".join(row * 150) + "\n")
        log.rotate()
        add(log.path, ",".join(names) + "\n")
    add(log.path, ",".join("c" * 150) + "\n")
    assert reader.catch_up() == [dict.fromkeys(names, row) for row in "abc"]
    log.close()


@pytest.mark.parametrize("mode", ["create", "copytruncate", "copytruncate, compress"])
@pytest.mark.parametrize("rows", ["100", "010", "101", "001", "110", "011"])
def test_some_files_of_a_log_may_hold_only_the_header(folder, mode, rows):
    log, reader = RotatedLog(folder, mode), Reader(folder / "app.log", ab.sources.csv)
    add(log.path, "id,t\n")
    reader.catch_up()
    reader.stop()
    for number, has_row in enumerate(rows):
        if number:
            log.rotate()
            add(log.path, "id,t\n")
        add(log.path, f"{number},x\n" * int(has_row))
    expected = [{"id": str(n), "t": "x"} for n, has_row in enumerate(rows) if has_row == "1"]
    assert (reader.catch_up(), reader.said) == (expected, [])
    log.close()


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("mode", ["create", "copytruncate"])
@pytest.mark.parametrize(("first_line", "gaps"), [("2,b", 1), ("id,t", 0), ("t,id,more", 0)])
def test_a_row_in_the_place_of_the_header_is_a_gap(folder, mode, stops, first_line, gaps):
    log, reader = RotatedLog(folder, mode), Reader(folder / "app.log", ab.sources.csv)
    add(log.path, "id,t\n1,a\n")
    reader.catch_up()
    if stops:
        reader.stop()
    log.rotate()
    for _ in range(2):
        add(log.path, f"{first_line}\n")
        reader.catch_up()
        assert ["pass columns=" in text for text in reader.said] == [True] * gaps
    log.close()


def test_a_title_that_was_taken_for_the_header_is_a_gap(folder):
    reader = Reader(folder / "t.csv", ab.sources.csv)
    for line in ("Sales", "", "id,amount", "1,5", "2,6"):
        add(folder / "t.csv", f"{line}\n")
        reader.catch_up()
    assert reader.records[-1] == {"id": "2", "amount": "6"}
    assert len(reader.records) == 2 or reader.gaps


@pytest.mark.parametrize("later_name", ["day/b.log.gz", "day/b.log.1", "day/b-20261224.log.gz"])
def test_a_file_that_came_and_went_during_a_stop_is_a_gap(folder, later_name):
    (folder / "old").mkdir()
    (folder / "old/history.log.gz").write_bytes(gzip.compress(b"0\n"))
    add(folder / "old/a.log", "1\n")
    time.sleep(0.02)
    (reader := Reader(folder / "*/*.log")).catch_up()
    reader.stop()
    time.sleep(0.02)
    subprocess.run(["gzip", folder / "old/a.log"], check=True)
    (folder / "day").mkdir()
    for name in (later_name, "day/notes.txt.gz", "day/b.log.lock"):
        (folder / name).write_bytes(gzip.compress(b"2\n"))
    for _ in range(2):
        assert reader.catch_up() == ["1"]
        assert [text.split()[0] for text in reader.said] == [str(folder / later_name)]
        reader.stop()
    add(folder / "day/c.log", "2\n")
    assert reader.catch_up() == ["1", "2"]


def test_an_unseen_archive_is_read_once_it_is_unpacked(folder):
    (reader := Reader(folder / "*.log")).catch_up()
    reader.stop()
    time.sleep(0.02)
    (folder / "a.log.gz").write_bytes(gzip.compress(b"1\n"))
    assert (reader.catch_up(), len(reader.gaps)) == ([], 1)
    subprocess.run(["gunzip", "--keep", folder / "a.log.gz"], check=True)
    assert reader.catch_up() == ["1"]
    (folder / "a.log.gz").unlink()
    assert (reader.catch_up(), len(reader.said)) == (["1"], 1)


def test_files_with_rotated_names_are_left_alone_if_nothing_was_rotated(folder):
    add(folder / "app.log", "a\n")
    (reader := Reader(folder / "app.log")).catch_up()
    for name in ("app-2.log", "app.log.lock", "app.log.1", "app.log.bak", "other.log.1"):
        add(folder / name, f"{name}\n")
    assert reader.catch_up() == ["a"]
    (folder / "app.log").rename(folder / "app.log.0")
    add(folder / "app.log", "b\n")
    assert reader.catch_up() == ["a", "b"]
    assert ["app.log.1 is not read" in text for text in reader.said] == [True]


def test_a_log_that_appears_and_is_rotated_during_a_stop(folder):
    add(folder / "b.log.1", "history\n")
    (reader := Reader(folder / "*.log")).catch_up()
    reader.stop()
    time.sleep(0.02)
    add(folder / "a.log.1", "1\n")
    add(folder / "a.log", "2\n")
    add(folder / "b.log", "3\n")
    assert reader.catch_up() == ["1", "2", "3"]


def test_a_link_leads_to_the_rotated_files_of_its_target(folder, tmp_path):
    log = RotatedLog(folder, "compress")
    (tmp_path / "current").symlink_to(log.path)
    log.write()
    (reader := Reader(tmp_path / "current")).catch_up()
    reader.stop()
    for _ in range(2):
        log.write(2)
        log.rotate()
    log.write(1)
    assert (reader.catch_up(), reader.said) == (log.written, [])
    log.close()


def test_a_link_may_be_pointed_at_a_new_file(folder):
    reader = Reader(folder / "current")
    for name in "abc":
        add(folder / name, f"{name}1\n")
        (folder / "next").symlink_to(name)
        (folder / "next").rename(folder / "current")
        reader.catch_up()
        reader.stop()
        add(folder / name, f"{name}2\n")
    assert (reader.catch_up(), reader.said) == (["a1", "a2", "b1", "b2", "c1", "c2"], [])


def test_the_input_may_move_with_the_job(folder, tmp_path):
    add(folder / "app.log", "a\n")
    (reader := Reader(folder)).catch_up()
    shutil.copytree(folder, tmp_path / "new")
    shutil.rmtree(folder)
    add(tmp_path / "new/app.log", "b\n")
    (moved := Reader(tmp_path / "new")).positions = reader.positions
    assert (moved.catch_up(), moved.said) == (["b"], [])


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_compressed_file_is_read_once_it_is_whole(folder, compress):
    data, reader = compress(b"a\nb"), Reader(folder)
    for part in (data[:1], data[1:-6]):
        with open(folder / "day.txt.gz", "ab") as file:
            file.write(part)
        assert reader.catch_up() == []
    with open(folder / "day.txt.gz", "ab") as file:
        file.write(data[-6:])
    assert reader.catch_up() == ["a", "b"]
    reader.stop()
    assert (reader.catch_up(), reader.errors, reader.said) == (["a", "b"], [], [])


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", ["day.txt", "app.log.1"])
def test_a_file_that_is_unpacked_is_not_read_again(folder, name, watched):
    add(folder / "app.log", "now\n")
    (folder / f"{name}.gz").write_bytes(gzip.compress(b"a\nb\n"))
    reader = Reader(folder)
    before = sorted(reader.catch_up())
    for part in ("", "a\n", "b\n"):
        add(folder / name, part)
        if watched:
            reader.catch_up()
    (folder / f"{name}.gz").unlink()
    assert sorted(reader.catch_up()) == before == ["a", "b", "now"]
    add(folder / name, "c\n")
    assert (reader.catch_up()[3:], reader.said) == (["c"], [])


def test_a_new_file_may_begin_as_the_archive_beside_it_does(folder):
    (folder / "day.txt.gz").write_bytes(gzip.compress(b"a\nb\n"))
    (reader := Reader(folder)).catch_up()
    for part in ("a\n", "c\n"):
        add(folder / "day.txt", part)
        reader.catch_up()
    assert reader.records == ["a", "b", "a", "c"]


def test_an_archive_that_stays_cut_off_is_an_error(folder, no_linger):
    (folder / "day.gz").write_bytes(gzip.compress(b"a\n")[:-6])
    assert (reader := Reader(folder)).catch_up() == ["a"]
    assert ["day.gz, line 2: The archive is cut off" in str(e) for e in reader.errors] == [True]


def test_a_last_line_that_waits_for_its_end_is_named_once(folder, no_linger):
    add(folder / "a.txt", "1\n2")
    reader = Reader(folder)
    assert reader.catch_up() == reader.catch_up() == ["1"]
    assert ["a.txt, line 2, is not read yet" in text for text in reader.said] == [True]
    add(folder / "a.txt", "\n")
    assert (reader.catch_up(), len(reader.said)) == (["1", "2"], 1)


def test_a_line_that_never_ends_is_refused_once(folder):
    reader = Reader(folder, ab.sources.jsonl, max_line=100)
    for part in ("1\n", "x" * 500, "x" * 70_000, "x\n2\n{oops\n"):
        add(folder / "in.jsonl", part)
        reader.catch_up()
        reader.stop()
    assert reader.records == [1, 2]
    assert [error.line for error in reader.errors] == [2, 4]


def test_many_files_take_few_looks_and_few_descriptors(folder, monkeypatch):
    for number in range(600):
        add(folder / f"{number:04}.txt", f"{number}\n")
    looks, before = [], len(os.listdir("/dev/fd"))
    listing = ab.sources.text.listing
    monkeypatch.setattr(ab.sources.text, "listing", lambda s: looks.append(1) or listing(s))
    reader = Reader(folder)
    while len(reader.records) < 600:
        reader.poll(10)
    assert reader.records == list(map(str, range(600)))
    assert len(looks) <= 2
    assert len(os.listdir("/dev/fd")) <= before + known.OPEN_FILES


@pytest.mark.parametrize("name", ["{:04}.txt", "app.log.{}"])
def test_more_new_files_than_descriptors(folder, name):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir("/dev/fd")) + known.OPEN_FILES + 50
    for number in range(2 * room):
        add(folder / (name.format(number) if number else "app.log"), f"{number}\n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        reader = Reader(folder)
        while len(reader.records) < 2 * room:
            reader.poll(100)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(map(int, reader.records)) == list(range(2 * room))


def test_rotated_files_do_not_hold_the_watermark(folder, tmp_path, no_linger):
    add(folder / "app.log.5", "0\n")
    for second, closed in ((1, []), (11, [0]), (21, [0, 10])):
        add(folder / "app.log", f"{second}\n")
        times = ab.read_jsonl(folder / "app.log", follow=True)
        windows = times.with_engine(engines.Live(tmp_path / "state", hosts=0)).window(
            ab.tumbling(seconds=10), time=float
        )
        starts = windows.collect_to_stream(c.count()).map(lambda result: result[0].start)
        with starts.start(sinks.jsonl(tmp_path / "out.jsonl")) as job:
            eventually(lambda: job.status().nodes["source"].records_out > second // 10)  # noqa: B023
            eventually(lambda: written(tmp_path / "out.jsonl") == closed)  # noqa: B023
        (folder / "app.log").rename(folder / f"app.log-202612{second:02}")


@pytest.mark.parametrize("mode", ["create", "compress", "copytruncate"])
def test_a_log_may_be_rotated_while_its_first_lines_have_paused_the_job(folder, tmp_path, mode):
    def start(**options):
        records = ab.read_jsonl(log.path, follow=True, **options)
        live = engines.Live(tmp_path / "state", hosts=0)
        return records.with_engine(live).start(sinks.jsonl(tmp_path / "out.jsonl"))

    log = RotatedLog(folder, mode)
    add(log.path, "1\n{oops\n2\n")
    with pytest.raises(ab.ReadError), start() as job:
        job.wait(10)
    log.rotate()
    add(log.path, "3\n")
    with start(on_error=ab.divert(sinks.discard())):
        eventually(lambda: written(tmp_path / "out.jsonl") == [1, 2, 3])
    log.close()


@pytest.mark.parametrize("rotations", [1, 2])
@pytest.mark.parametrize("mode", ["create", "compress", "copytruncate"])
@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
@pytest.mark.slow
def test_a_log_may_be_rotated_before_a_job_begins_to_follow(
    folder, tmp_path, mode, rotations, pattern
):
    def lines(follow):
        live = engines.Live(tmp_path / "state", hosts=0)
        return ab.read_text(folder / pattern, follow=follow).with_engine(live)

    log, out = RotatedLog(folder, mode), tmp_path / "out.jsonl"
    for _ in range(2 if "*" in pattern else 0):
        log.write(3)
        log.rotate()
    log.write(2)
    lines(False).write(sinks.jsonl(out))
    for _ in range(rotations):
        log.write(1)
        log.rotate()
    log.write(5)
    before = written(out)
    with lines(True).start(sinks.jsonl(out)) as job:
        eventually(lambda: written(out)[-1] == log.written[-1])
        assert written(out) == before + log.written[len(before) :]
        assert job.status().nodes["source"].gaps == 0
    log.close()


# Positions of store format 1


def position_in_format_1(path):
    data, status = path.read_bytes(), path.stat()
    digest = xxh3_64_intdigest(data[:1024] + data[-1024:]) if data else 0
    facts = status.st_ino, status.st_mtime_ns, len(data), data.count(b"\n"), digest
    return {path.name: FilePosition(path.name, str(path), *facts)}


@pytest.mark.slow
@pytest.mark.parametrize("rotations", [0, 2])
@pytest.mark.parametrize("read", [0, 2])
@pytest.mark.parametrize("mode", ["create", "delaycompress", "copytruncate, compress"])
def test_an_upgrade_reads_on_through_rotations_and_repeats_nothing(folder, mode, read, rotations):
    log, reader = RotatedLog(folder, mode, append=bool(rotations)), Reader(folder / "app.log")
    for _ in range(2):
        log.write(2)
        log.rotate()
    log.write(read)
    reader.positions, done = position_in_format_1(log.path), len(log.written)
    for _ in range(rotations):
        time.sleep(0.005)
        log.write(2)
        log.rotate()
    log.write(1)
    assert reader.catch_up() == log.written[done:]
    log.close()

"""Files that grow, appear and rotate, both while a job watches and while it is stopped."""

import random
import shutil

import pytest
from live_jobs import written
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.files.tailing import tail as tailing


class Tailer:
    def __init__(self, folder, restarts):
        self.folder, self.restarts, self.job = folder, restarts, None
        (folder / "in").mkdir()

    def follow(self, pattern, read=ab.read_text, follow=True, **options):
        live = engines.Live(self.folder / "state", hosts=0)
        self.stream = read(self.folder / "in" / pattern, follow=follow, **options).with_engine(live)
        self.pause()

    def start(self):
        self.job = self.job or self.stream.start(sinks.jsonl(self.folder / "out.jsonl"))
        return self.job

    def pause(self):
        self.job = self.job and self.job.close()

    def add(self, name, data):
        with open(self.folder / "in" / name, "ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def has(self, *records):
        """The output comes to this, and the reader has then caught up."""
        self.start()
        eventually(lambda: len(written(self.folder / "out.jsonl")) >= len(records), 10)
        if self.restarts:
            self.pause()
        return written(self.folder / "out.jsonl") == list(records)


@pytest.fixture(params=[False, True], ids=["watching", "stopped between"])
def tail(tmp_path, request, monkeypatch):
    monkeypatch.setattr(tailing, "LINGER", 0.3)
    yield (tailer := Tailer(tmp_path, request.param))
    tailer.pause()


@pytest.mark.slow
def test_new_files_and_half_written_lines(tail):
    tail.follow("*.log")
    eventually(lambda: "matches no file yet" in (tail.start().status().error or ""))
    tail.add("b.log", b"\xef\xbb\xbfone\r\ntw")
    assert tail.has("one")
    tail.add("b.log", b"o \xe2\x82")
    tail.add("a.log", "new\nhalf")
    assert tail.has("one", "new")
    tail.add("b.log", b"\xac\n")
    assert tail.has("one", "new", "two €")
    tail.add("a.log", "\r\n\n")
    assert tail.has("one", "new", "two €", "half", "")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
def test_rotation_by_rename(tail, tmp_path, pattern):
    tail.follow(pattern)
    tail.add("app.log", "same\n")
    assert tail.has("same")
    tail.add("app.log", "old\n")
    (tmp_path / "in/app.log").rename(tmp_path / "in/app.log.1")
    tail.add("app.log", "same\nnew\n")
    assert tail.has("same", "old", "same", "new")
    (tmp_path / "in/app.log.1").rename(tmp_path / "in/app.log.2")
    (tmp_path / "in/app.log").rename(tmp_path / "in/app.log.1")
    tail.add("app.log.1", "straggler\n")
    tail.add("app.log", "newest\n")
    assert tail.has("same", "old", "same", "new", "straggler", "newest")


@pytest.mark.slow
def test_a_rotated_file_gives_up_its_unfinished_line(tail, tmp_path):
    tail.follow("app.log")
    tail.add("app.log", "a\nb")
    assert tail.has("a")
    (tmp_path / "in/app.log").rename(tmp_path / "in/app.log.1")
    assert tail.has("a", "b")


@pytest.mark.slow
@pytest.mark.parametrize("new", ["x\n", "a longer line than before\n", "1\nother\n"])
def test_rotation_by_truncation(tail, tmp_path, new):
    tail.follow("app.log")
    tail.add("app.log", "1\n2\n")
    assert tail.has("1", "2")
    tail.add("app.log", "3\n")
    shutil.copy(tmp_path / "in/app.log", tmp_path / "in/app.log.1")
    (tmp_path / "in/app.log").write_text(new)
    assert tail.has("1", "2", "3", *new.splitlines())
    (tmp_path / "in/app.log").write_text("no copy\n")
    assert tail.has("1", "2", "3", *new.splitlines(), "no copy")


def test_a_file_that_is_replaced_by_a_longer_copy_goes_on(tail, tmp_path):
    tail.follow("app.log")
    tail.add("app.log", "1\n")
    assert tail.has("1")
    tail.add(".draft", "1\n2\n")
    (tmp_path / "in/.draft").rename(tmp_path / "in/app.log")
    assert tail.has("1", "2")


def test_a_csv_row_waits_for_its_closing_quote(tail):
    tail.follow("t.csv", ab.read_csv, types={"id": int})
    tail.add("t.csv", 'id;t\n1;a\n2;"x\n')
    assert tail.has({"id": 1, "t": "a"})
    tail.add("t.csv", '3;y"\n4;b\n')
    assert tail.has({"id": 1, "t": "a"}, {"id": 2, "t": "x\n3;y"}, {"id": 4, "t": "b"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "lines"),
    [
        (ab.read_text, ["a", "", "b", "c"]),
        (ab.read_jsonl, ["1", "", '{"a": 2}', "3"]),
        (ab.read_csv, ["id,t", "1,a", '2,"x\ry"', "3,c"]),
    ],
)
def test_lines_that_end_in_cr_alone_do_not_wait(tail, tmp_path, read, lines):
    tail.follow("mac", read)
    for some in (lines[:3], lines[3:]):
        tail.add("mac", "".join(f"{line}\r" for line in some))
        assert tail.has(*read(tmp_path / "in/mac").with_engine("inline"))


@pytest.mark.slow
def test_an_lf_that_comes_after_its_cr_is_not_another_line(tail):
    tail.follow("in.jsonl", ab.read_jsonl)
    tail.add("in.jsonl", "1\r")
    assert tail.has(1)
    tail.add("in.jsonl", "\n2\r")
    assert tail.has(1, 2)
    tail.add("in.jsonl", "\n{oops\r\n")
    with pytest.raises(ab.ReadError, match="in.jsonl, line 3: This is not valid JSON"):
        tail.start().wait(10)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("above", "skip_rows"), [("Sales", 1), ("sep=;", None), ("", None)])
def test_a_csv_header_may_come_after_the_first_look(tmp_path, above, skip_rows, end):
    path, found = tmp_path / "t.csv", []
    follower = ab.sources.csv(path, follow=True, skip_rows=skip_rows).follower(None, {})
    for byte in end.join([above, "id;t", "1;a", "2;b", ""]).encode():
        with path.open("ab") as file:
            file.write(bytes([byte]))
        for piece in follower.poll(10, 0).pieces:
            found += [record for batch in piece.batches for record in batch.records]
    assert found == [{"id": "1", "t": "a"}, {"id": "2", "t": "b"}]


@pytest.mark.slow
def test_a_bad_line_pauses_the_job_until_it_is_diverted(tail, tmp_path):
    tail.follow("in.jsonl", ab.read_jsonl)
    tail.add("in.jsonl", "1\n\n2\n")
    assert tail.has(1, 2)
    tail.add("in.jsonl", "{oops\n3\n")
    with pytest.raises(ab.ReadError, match="in.jsonl, line 4: This is not valid JSON"):
        tail.start().wait(10)
    tail.follow("in.jsonl", ab.read_jsonl, on_error=ab.divert(sinks.jsonl(tmp_path / "bad.jsonl")))
    assert tail.has(1, 2, 3)
    tail.pause()
    assert [(e["line"], e["record"]) for e in written(tmp_path / "bad.jsonl")] == [(4, "{oops")]


def test_a_job_can_begin_and_cease_to_follow(tail):
    tail.add("app.log", "1\n")
    tail.follow("app.log", follow=False)
    tail.start().wait(10)
    tail.follow("app.log")
    tail.add("app.log", "2\n3")
    assert tail.has("1", "2")
    tail.follow("app.log", follow=False)
    tail.start().wait(10)
    assert tail.has("1", "2", "3")


def test_a_file_that_cannot_be_followed_is_named(tmp_path):
    (tmp_path / "a.log").write_bytes("a\n".encode("utf-16"))
    with pytest.raises(ab.ReadError, match=r"a\.log: .* cannot be followed"):
        ab.read_text(tmp_path, follow=True).with_engine(engines.Live(hosts=0)).first()


@pytest.mark.parametrize("seed", range(20))
def test_however_a_file_is_cut_it_gives_what_a_batch_job_reads(tmp_path, seed):
    luck, path = random.Random(seed), tmp_path / "t.csv"
    cells = ["a", "é€", '"q,""x"', '"two\nlines"', '"\r\n"', "long" * 400]
    rows = [f"{luck.choice(cells)},{n}" + luck.choice(["\n", "\r\n", "\r"]) for n in range(60)]
    data, found, positions = ("x,n\n" + "".join(rows) + "z,0\n").encode(), [], {}
    source = luck.choice([ab.sources.csv, ab.sources.text])
    follower = source(path, follow=True).follower(None, positions)
    for stop in [*sorted(luck.sample(range(len(data)), 30)), len(data)]:
        with path.open("ab") as file:
            file.write(data[file.tell() : stop])
        if luck.random() < 0.3:
            follower = source(path, follow=True).follower(None, positions)
        while (news := follower.poll(luck.randint(1, 9), 0)).pieces:
            for piece in news.pieces:
                positions[piece.track] = piece.position
                found += [record for batch in piece.batches for record in batch.records]
    assert found == ab.read(source(path)).with_engine("inline").to_list()

"""What the text, JSON Lines and CSV sinks write, the readers read."""

import json
import math
import os
import random

import numpy
import pytest

import anabranch as ab
from anabranch import sinks, sources
from anabranch.testing import Simulator

pytestmark = pytest.mark.usefixtures("inline")

ROUNDS = int(os.environ.get("ROUND_TRIPS", "120"))
NAMES = ["out/", "out.data", "out.gz", "out.bz2", "out.xz", "out.zst"]
LIKE_MAGIC = ["\ufeff", "PAR1\t", "PK\x03\x04", "BZh91AY&SY", "P*M\x18", "ÿþ", "x" * 257 + "ustar"]
PIECES = [
    *LIKE_MAGIC,
    *(
        "a",
        "name",
        "two words",
        "é€",
        "2025",
        "1",
        "1,5",
        "-3.5",
        "2026-01-02",
        "n/a",
        "# ",
        "sep=x",
    ),
    *(",", ", ", ";", "|", "\t", " ", '"', '""', "'", "\\", "\u2028", "\x0c", ":"),
]
BREAKS = ["\n", "\r", "\r\n", "\n\n"]


def some_text(luck, pieces):
    return "".join(luck.choices(pieces, k=luck.choice([0, 1, 1, 1, 2, 3])))


def some_json(luck, depth=2):
    makers = [
        lambda: some_text(luck, [*PIECES, *BREAKS, "\0", "\ud800"]),
        lambda: luck.choice([None, True, 0, -(2**70), 1e-300, 0.1]),
        lambda: [some_json(luck, depth - 1) for _ in range(luck.randrange(3))],
        lambda: {some_text(luck, PIECES): some_json(luck, depth - 1) for _ in range(2)},
    ]
    return luck.choice(makers if depth else makers[:2])()


def some_rows(luck, count):
    """Readers drop the spaces around a name, so these have none."""
    names = {some_text(luck, PIECES + BREAKS).strip(): None for _ in range(luck.randint(1, 4))}
    pieces = {name: luck.choice([PIECES + BREAKS, luck.sample(PIECES, 3), "12"]) for name in names}
    return [{name: some_text(luck, pieces[name]) for name in names} for _ in range(count)]


def some_records(luck, kind):
    count = luck.choice([0, 1, 2, 3, 5, 8, 8, 250])
    if kind == "csv":
        return some_rows(luck, count)
    return [some_text(luck, PIECES) if kind == "text" else some_json(luck) for _ in range(count)]


def write_live(records, sink, batch_size=3):
    flow = ab.Workflow("copy")
    flow.source(sources.items(records), batch_size=batch_size) >> flow.sink(sink)
    with Simulator(1, faults=False) as simulator:
        flow.deploy(simulator).wait()


def write(mode, records, sink):
    if mode == "live":
        write_live(records, sink)
    else:
        ab.stream(records, partitions=2).write(sink)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("kind", ["text", "jsonl", "csv"])
def test_what_a_sink_writes_is_read_back(tmp_path, caplog, kind, mode):
    rounds = ROUNDS // (1 if kind == "csv" else 3) // (4 if mode == "live" else 1)
    for seed in range(rounds):
        luck = random.Random(f"{seed} {mode}")
        records, name = some_records(luck, kind), luck.choice(NAMES)
        if mode == "live" and name == "out/" and not records:
            continue  # it has no file until its first record
        path = f"{tmp_path}/{seed}/{name}"
        options = {"delimiter": luck.choice(",,;\t|: ")} if kind == "csv" else {}
        write(mode, records, getattr(sinks, kind)(path, **options))
        told = options if options.get("delimiter", ",") in ": " else {}
        read = getattr(ab, f"read_{kind}")(path, block_size=luck.choice([None, 200]), **told)
        assert read.to_list() == records, f"seed {seed}"
    assert not caplog.messages


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("name", NAMES[1:])
def test_an_empty_output_is_a_whole_archive(tmp_path, name, mode):
    write(mode, [], sinks.jsonl(tmp_path / name))
    assert ab.read_jsonl(tmp_path / name).to_list() == []


@pytest.mark.parametrize("name", NAMES[2:])
@pytest.mark.parametrize("emptied", [False, True], ids=["begun by this release", "by an older"])
def test_starting_or_appending_to_an_archive_again_changes_nothing(tmp_path, name, emptied):
    appender = sinks.text(path := tmp_path / name).appender()
    for _ in range(2):
        appender.start(first=True)
    if emptied:
        path.write_bytes(b"")
    position = None
    for number, line in enumerate("ab"):
        piece, _ = appender.encode([line], None)
        for _ in range(2):
            after = appender.append(0, number, [piece], position)
            appender.start(first=False)
        position = after
    assert ab.read_text(path).to_list() == ["a", "b"]
    with pytest.raises(ab.OutputExistsError):
        appender.start(first=True)


def test_zstd_is_not_added_to_the_plain_text_of_an_older_release(tmp_path):
    (path := tmp_path / "out.zst").write_text("one line\n")
    with pytest.raises(ab.WriteError, match="holds plain text"):
        sinks.text(path).appender().start(first=False)


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("start", LIKE_MAGIC, ids=range(len(LIKE_MAGIC)))
def test_text_may_start_like_another_kind_of_file(tmp_path, start, mode):
    lines = [f"{start}line {n}" for n in range(4)]
    write(mode, lines, sinks.text(tmp_path / "out.txt"))
    assert ab.read_text(tmp_path / "out.txt").to_list() == lines


def test_spaces_around_a_name_are_written_but_not_read(tmp_path):
    ab.stream([{"a": " 1", " b ": " 2"}]).write(sinks.csv(path := tmp_path / "out.csv"))
    assert path.read_bytes() == b'a," b "\r\n 1, 2\r\n'
    assert ab.read_csv(path).to_list() == [{"a": " 1", "b": " 2"}]


@pytest.mark.parametrize("value", [math.nan, math.inf, [{"a": -math.inf}], numpy.float32("nan")])
def test_json_has_no_nan_or_infinity(tmp_path, value):
    with pytest.raises(ab.BadRecordError, match=r"record \{'v': .* cannot be written as JSON"):
        ab.stream([{"v": 1.5}, {"v": value}], partitions=1).write(sinks.jsonl(tmp_path / "out"))
    assert not list(tmp_path.iterdir())


class Unprintable:
    def __str__(self):
        raise LookupError("no name")


ROW, LAST = {"a": "1", "b": "2"}, {"a": "3", "b": "4"}
BAD_RECORDS = [
    ("text", ["a", "b"], ["\ud800", Unprintable()]),
    ("jsonl", [ROW, LAST], [{"v": math.nan}, {1}]),
    ("csv", [ROW, LAST], [{"c": "\ud800"}, {"\ud800": 1}, {"d": Unprintable()}, 7]),
]


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(("kind", "good", "bad"), BAD_RECORDS, ids=["text", "jsonl", "csv"])
def test_a_diverted_record_leaves_no_trace(tmp_path, kind, good, bad, mode):
    on_error = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
    sink = getattr(sinks, kind)(tmp_path / "out.data", on_error=on_error)
    write(mode, [*bad, good[0], *bad, good[1], *bad, *bad, *bad], sink)
    assert getattr(ab, f"read_{kind}")(tmp_path / "out.data").to_list() == good
    lines = (tmp_path / "bad.jsonl").read_text().splitlines()
    entries = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [entry["error"] for entry in entries] == ["BadRecordError"] * 5 * len(bad)


@pytest.mark.parametrize("name", ["out/", "out.csv"])
def test_a_csv_task_may_have_only_bad_records(tmp_path, name):
    sink = sinks.csv(f"{tmp_path}/{name}", on_error=ab.divert(sinks.jsonl(tmp_path / "bad.jsonl")))
    ab.stream([7, ROW, 8], partitions=3).write(sink)
    assert ab.read_csv(f"{tmp_path}/{name}").to_list() == [ROW]


def test_without_on_error_a_records_own_error_keeps_its_type(tmp_path):
    with pytest.raises(LookupError, match="no name"):
        ab.stream([Unprintable()]).write(sinks.text(tmp_path / "out"))


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(("row", "message"), [({}, "no fields"), ({"sep=;": 1}, "the delimiter")])
def test_a_row_that_would_be_lost_is_refused(tmp_path, row, message, mode):
    with pytest.raises(ab.WriteError, match=message):
        write(mode, [row], sinks.csv(tmp_path / "out.csv"))

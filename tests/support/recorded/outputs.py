"""A batch under way to each kind of sink: not yet written, half written, and written."""

import csv
import dataclasses
import gzip
import json
import time
from pathlib import Path

import anabranch as ab
from anabranch import sinks
from anabranch import strategies as s
from recorded import (
    PATIENCE,
    Feed,
    check_lines,
    in_second_half,
    lines,
    pause,
    require_second_half,
    rows,
    wait_until,
)

WAITING = ("promises",)
SIMULATED, TURNS_IN_A_COMMIT = False, 1000
"""So that the batches of all the sinks begin in one commit."""
RECORDS = [{"n": n, "word": f"word {n}"} for n in range(12)]
FILE_SINKS = 8


class PacedFeed(Feed):
    """Waits after its first batch, so that the second is written apart."""

    def poll(self, partition, position):
        start, polls = position or (0, 0)
        if polls == 1 and not in_second_half():
            time.sleep(1)
        records, start = super().poll(partition, start)
        return records, (start, min(polls + 1, 2))


class Numbered(ab.Appender):
    """Writes a file for each batch, and uses both its memo and its position."""

    def encode(self, records, memo):
        before = memo or 0
        text = "".join(f"{before + n} {record['n']}\n" for n, record in enumerate(records))
        return text.encode(), before + len(records)

    def append(self, writer, number, pieces, position):
        assert (position or 0) == number
        if number:
            require_second_half(ab.UnavailableError)
        Path("numbered").mkdir(exist_ok=True)
        Path(f"numbered/{writer}-{number:03}").write_bytes(b"".join(pieces))
        return number + 1


def note(record):
    require_second_half(ab.UnavailableError)
    Path("called").mkdir(exist_ok=True)
    Path(f"called/{record['n']:03}").write_text(json.dumps(record) + "\n")


def note_all(records):
    require_second_half(ValueError)
    Path("batches").mkdir(exist_ok=True)
    for record in records:
        Path(f"batches/{record['n']:03}").write_text(json.dumps(record) + "\n")


def start(cluster, name):
    flow = ab.Workflow(name)
    strategy = s.Single() if name == "files" else None
    outputs = {
        "files": [
            *(sinks.text("out.txt"), sinks.jsonl("out.jsonl"), sinks.csv("out.csv")),
            *(sinks.text("text/"), sinks.jsonl("jsonl/"), sinks.csv("csv/")),
            *(sinks.jsonl("out.jsonl.gz"), sinks.parquet("parquet/")),
        ],
        "unavailable": [sinks.function(note), Numbered()],
        "failing": [sinks.function(note_all, batches=True)],
    }
    feed = PacedFeed if name == "files" else Feed
    records = flow.source(feed(RECORDS, 3), readers=1)
    for n, sink in enumerate(outputs[name]):
        records >> flow.sink(sink, name=f"{name} {n}", strategy=strategy)
    return flow.deploy(cluster)


def begin(cluster):
    jobs = [start(cluster, "files")]
    wait_until(cluster, lambda: len(lines("out.txt")) == len(RECORDS) // 2)
    jobs += [start(cluster, "unavailable"), start(cluster, "failing")]
    pause(cluster, 2)
    assert [job.status().state for job in jobs] == ["running", "waiting", "paused"]


def finish(cluster):
    import pyarrow.parquet

    jobs = [start(cluster, name) for name in ("files", "unavailable", "failing")]
    last = ("out.txt", "called", "batches")
    wait_until(cluster, lambda: all(len(lines(path)) >= len(RECORDS) for path in last))
    for job in jobs:
        job.stop(PATIENCE)
    for path in ("out.txt", "text"):
        check_lines(path, RECORDS, ordered=True)
    for path in ("out.jsonl", "jsonl", "called", "batches"):
        assert rows(path) == RECORDS, path
    as_text = [{name: str(value) for name, value in record.items()} for record in RECORDS]
    for path in ("out.csv", "csv"):
        assert list(csv.DictReader(lines(path))) == as_text, path
    unzipped = gzip.decompress(Path("out.jsonl.gz").read_bytes())
    assert list(map(json.loads, unzipped.splitlines())) == RECORDS
    assert pyarrow.parquet.read_table("parquet").to_pylist() == RECORDS
    check_lines("numbered", [f"{n} {n}" for n in range(len(RECORDS))], ordered=True)


def moments(commits, halfway):
    """The store before the second batch was written, with the files as a crash may leave them."""
    names = [f"files {n}".encode() for n in range(FILE_SINKS)]
    before = commits[: commits.index(halfway)]
    unwritten = [c for c in before if all(c.count("effects", name) for name in names)][-1]
    growing = {
        path: data
        for path, data in halfway.files.items()
        if unwritten.files.get(path) not in (None, data)
    }
    assert len(growing) == FILE_SINKS - 1, list(growing)
    parquet = {path: data for path, data in halfway.files.items() if path.startswith("parquet")}
    torn = {path: data[:-5] for path, data in growing.items()}
    return {
        "unwritten": unwritten,
        "half-written": dataclasses.replace(unwritten, files=unwritten.files | torn),
        "written": dataclasses.replace(unwritten, files=unwritten.files | growing | parquet),
    }

"""Files that are followed, and files that are read once, each with a position in its middle."""

import json
from pathlib import Path

import anabranch as ab
from anabranch import engines, sinks, sources
from recorded import HERE, PATIENCE, check_lines, lines, pause, require_second_half, wait_until

WAITING = ("promises", "changes")
RECORDS = [{"n": n, "word": f"word {n}"} for n in range(12)]
TEXTS = {
    "text": "".join(f"{record}\n" for record in RECORDS),
    "csv": "n,word\n" + "".join(f"{record['n']},{record['word']}\n" for record in RECORDS),
    "jsonl": "{oops\n" + "".join(f"{json.dumps(record)}\n" for record in RECORDS) + "{oops\n",
}
MANY = [{"n": n} for n in range(400)]


def write_inputs(share):
    """Append, as a log is written. Half of a file ends in the middle of a line."""
    for kind, text in TEXTS.items():
        with open(f"in.{kind}", "a") as file:
            file.write(text[file.tell() : int(len(text) * share)])


def follow(cluster):
    diverted = ab.divert(sinks.jsonl("diverted.jsonl"))
    streams = {
        "text": ab.read_text(f"{HERE}/in.text", follow=True),
        "csv": ab.read_csv(f"{HERE}/in.csv", types={"n": int}, follow=True).named("table"),
        "jsonl": ab.read_jsonl(f"{HERE}/in.jsonl", follow=True, on_error=diverted),
    }
    return [
        stream.with_engine(engines.Live(cluster=cluster, name=kind)).start(
            sinks.text(f"{kind}.txt")
        )
        for kind, stream in streams.items()
    ]


class PauseInTheMiddle(ab.Operation):
    def react(self, state, record, ctx):
        if record["n"] == len(MANY) // 2:
            require_second_half(ValueError)
        ctx.emit(record["n"])


def read_once(cluster):
    import pyarrow.parquet

    if not Path("many.jsonl").exists():
        Path("many.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in MANY))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(MANY), "many.parquet")
    flow = ab.Workflow("once")
    inputs = {
        "items": sources.items(MANY),
        "lines": sources.jsonl(f"{HERE}/many.jsonl"),
        "parquet": sources.parquet(f"{HERE}/many.parquet"),
    }
    for name, source in inputs.items():
        numbers = flow.source(source, name=name, batch_size=5) >> flow.node(PauseInTheMiddle())
        numbers >> flow.sink(sinks.text(f"{name}.txt"), name=f"{name} sink")
    return flow.deploy(cluster)


def begin(cluster):
    write_inputs(0.55)
    follow(cluster)
    read_once(cluster)
    pause(cluster, 1)
    assert all(0 < len(lines(f"{kind}.txt")) < len(RECORDS) for kind in TEXTS)
    assert all(0 < len(lines(f"{name}.txt")) < len(MANY) for name in ("items", "lines", "parquet"))


def finish(cluster):
    write_inputs(1)
    jobs = follow(cluster)
    read_once(cluster).wait(PATIENCE)
    wait_until(cluster, lambda: all(len(lines(f"{kind}.txt")) >= len(RECORDS) for kind in TEXTS))
    wait_until(cluster, lambda: len(lines("diverted.jsonl")) >= 2)
    for job in jobs:
        job.stop(PATIENCE)
    for kind in TEXTS:
        check_lines(f"{kind}.txt", RECORDS, ordered=True)
    assert [json.loads(line)["line"] for line in lines("diverted.jsonl")] == [1, 14]
    for name in ("items", "lines", "parquet"):
        check_lines(f"{name}.txt", range(len(MANY)), ordered=True)

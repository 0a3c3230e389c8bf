"""Exactly once: a word count as a batch, and again as a live job whose host is killed."""

import os
import signal
import tempfile
import time
from typing import Annotated

import typer

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from anabranch.base.text import printable
from anabranch.examples.inputs import FilesArgument, lines_of


def counts(
    lines: ab.Stream[str], strategy: ab.Strategy | None = None
) -> ab.Stream[tuple[str, int]]:
    return lines.flat_map(str.split).group_by(str, c.count(), strategy=strategy, name="count")


def slowly(pause: float, lines: list[str]) -> list[str]:
    time.sleep(min(0.5, pause * len(lines)))
    return lines


def main(
    files: FilesArgument = None,
    top: int = 10,
    encoding: str | None = None,
    seconds: Annotated[float, typer.Option(help="About how long the live job is slowed to.")] = 3,
) -> None:
    """Count words; then count them live, kill a host in mid-run, and compare the two."""
    lines = lines_of(files, encoding)
    batch, total = dict(counts(lines).to_list()), lines.count()
    print("As a batch, on every core:")
    for word, count in sorted(batch.items(), key=lambda pair: (-pair[1], pair[0]))[:top]:
        print(f"{count:>8} {printable(word)}")

    print("\nThe same pipeline as a live job, with hot words spread over 4 workers (W-Choices):")
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(f"{folder}/store", hosts=2) as cluster:
        live = lines.with_engine(engines.Live(cluster=cluster, name="demo"))
        paced = live.map_batches(lambda batch: slowly(seconds / total, batch), size=10)
        job = counts(paced, s.WChoices(workers=4)).start(sinks.jsonl(f"{folder}/counts.jsonl"))
        words, seen = sum(batch.values()), 0
        while seen < words // 5:
            time.sleep(0.02)
            if (status := job.status()).state == "paused":
                job.wait()
            seen = status.nodes["count"].records_in
        host = cluster.hosts()[0]
        assert host.pid is not None
        os.kill(host.pid, signal.SIGKILL)
        print(f"  kill -9 {host.pid} ({host.name}), after {seen:,} of {words:,} words", flush=True)
        job.wait()
        loads = [w.load for w in job.status().nodes["count"].workers][:4]
        print(f"  it finished; the workers had {', '.join(f'{load:,}' for load in loads)} words")
        found = ab.read_jsonl(f"{folder}/counts.jsonl").with_engine("inline").map(tuple).to_list()
    if sorted(found) != sorted(batch.items()):
        raise SystemExit("The two answers differ.")
    print(f"\nAll {len(found):,} counts equal the batch's: nothing was lost, and nothing repeated.")

"""WordCount under each grouping. Only one argument differs."""

import operator
import tempfile

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from anabranch.base.text import printable
from anabranch.examples.inputs import FilesArgument, invented_text

GROUPINGS = (s.Keyed, s.Shuffle, s.PartialKey, s.WChoices, s.DChoices)


def workflow(lines: ab.Source[str], strategy: ab.Strategy, out: ab.Sink[object]) -> ab.Workflow:
    flow = ab.Workflow(type(strategy).__name__)
    count = ops.KeyedReduce(str, lambda n, word: n + 1, int, merge=operator.add, running=False)
    words = flow.source(lines) >> flow.node(ops.FlatMap(str.split))
    words >> flow.node(count, strategy=strategy, name="count") >> flow.sink(out)
    return flow


def main(
    files: FilesArgument = None, workers: int = 32, hosts: int = 2, encoding: str | None = None
) -> None:
    """Count words under each grouping, and print how evenly it spread them."""
    lines = sources.text(files, encoding=encoding) if files else sources.items(invented_text())
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(folder, hosts=hosts) as cluster:
        for grouping in GROUPINGS:
            out = f"{folder}/{grouping.__name__}.jsonl"
            flow = workflow(lines, grouping(workers), sinks.jsonl(out))
            (job := flow.deploy(cluster)).wait()
            counts = ab.read_jsonl(out).with_engine("inline").to_list()
            top = sorted(counts, key=lambda pair: (-pair[1], pair[0]))[:3]
            words = ", ".join(f"{printable(word)} {count}" for word, count in top)
            imbalance = job.status().nodes["count"].imbalance
            print(
                f"{grouping.__name__:<11} imbalance {imbalance:.5f}  {len(counts)} words: {words}"
            )

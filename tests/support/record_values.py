"""Record public values as a release pickles them, and a named collection that it wrote.

The results hold this file's path, so run a copy, with the release's `src` on PYTHONPATH:

    cp tests/support/record_values.py /tmp && python /tmp/record_values.py tests/released/format-N
"""

import dataclasses
import operator
import pickle
import sys
import tempfile
from pathlib import Path

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks, sources
from anabranch import operations as ops


@dataclasses.dataclass
class Point:
    x: int

    def doubled(self):
        return ab.Window(self.x, 2 * self.x)


def statuses():
    flow = ab.Workflow("sums")
    flow.source(sources.items([1, 2])) >> flow.node(ops.KeyedReduce(bool, operator.add, int))
    with tempfile.TemporaryDirectory() as store, ab.Cluster(store, hosts=0) as cluster:
        (job := flow.deploy(cluster)).wait()
        status = dataclasses.replace(cluster.status(), store="/store", hosts=[], owner=1)
        return {"job status": job.status(), "status": status}


def values():
    lines = ab.read_text("/proc/self/cwd/numbers.txt")
    numbers = lines.map(int).filter(bool).distinct().sorted().limit(3)
    windows = numbers.window(ab.tumbling(seconds=2), time=int)
    formats = ("text", "csv", "jsonl", "parquet")
    return statuses() | {
        "window": ab.Window(0, 10),
        "containers": [ab.Dict(a=1), ab.List([1]), ab.Set([1])],
        "collector": c.all_of(n=c.count(), top=c.top(1), by=c.group_by(str, c.sum())),
        "stream": windows.collect_to_stream(c.count()).sorted(),
        "ends": [getattr(module, name)("/data") for module in (sources, sinks) for name in formats],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "values.hex").write_text(pickle.dumps(values()).hex("\n", -48) + "\n")
    records = [(ab.Window(0, 10), ab.Dict(a=1), Point(2))]
    ab.stream(records).with_engine(engines.Inline(storage=folder / "collections")).persist("kept")

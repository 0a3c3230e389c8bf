"""State in pages, and a job whose keys are on their way to other workers."""

from collections import Counter

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from recorded import PATIENCE, bounded, pause, rows, wait

WAITING = ("pages", "segments")
MEMORY = 3000
"""So little that the few keys here go to pages."""
TURNS_IN_A_COMMIT = 3
KEYS = [n * 7 % 60 for n in range(120)]


class Index:
    def __init__(self):
        self.entries = ab.LargeDict({n: [str(n)] for n in range(100)})

    def change(self):
        self.entries.pop(3, None)
        self.entries[4] = ["four"]

    def all(self):
        return dict(self.entries.items())


def start(cluster):
    keys = bounded(KEYS, 30).with_engine(engines.Live(cluster=cluster, name="keys", readers=1))
    job = keys.running(int, c.count(), name="counts").start(sinks.jsonl("counts"))
    return job, cluster.spawn(Index, name="index")


def begin(cluster):
    job, index = start(cluster)
    pause(cluster, 5)
    wait(index.change())
    job.rescale("counts", workers=5)


def finish(cluster):
    job, index = start(cluster)
    wait(index.change())
    assert wait(index.all()) == {n: [str(n)] for n in range(100) if n != 3} | {4: ["four"]}
    job.wait(PATIENCE)
    expected = [[key, n + 1] for key, count in Counter(KEYS).items() for n in range(count)]
    assert sorted(rows("counts")) == sorted(expected)


def moments(commits, halfway):
    end = commits.index(halfway)
    return {f"rescaling-{n}": commits[n] for n in range(end - 15, end, 3)}

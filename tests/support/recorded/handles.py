"""A vat that keeps a service's method, a `once` stand-in and a job's state, and uses them later."""

from collections import Counter

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from recorded import PATIENCE, pause, wait
from recorded.objects import Tally

WAITING = ("promises",)


class Scores:
    points = ab.partitioned(Counter)

    def move(self, source, target, bonus):
        if bonus:
            extra = 10  # without a bonus, this variable crosses the cut with no value
        self.points[source] -= 1
        self.points[target] += 1
        if bonus:
            self.points[target] += extra

    def all(self):
        return dict(self.points)


class Holder:
    def __init__(self, move, tally, sums):
        self.move, self.once, self.sums = move, ab.once("key", tally), sums
        moves = [move("ann", name, False) for name in ("bob", "cy", "dee")]
        self.started = ab.gather([self.once.add(5), sums.get(1), *moves])

    def use(self):
        return ab.when(self.started, self._use)

    def _use(self, started):
        return ab.gather(
            [started, self.once.add(5), self.sums.get(0), self.move("ann", "bob", True)]
        )


def start(cluster):
    scores = ab.compile(Scores).deploy(cluster, workers=2)
    flow = ab.Workflow("sums")
    sums = ops.KeyedReduce(lambda n: n % 2, lambda total, n: total + n, int)
    node = flow.node(sums, name="sums", strategy=s.Keyed(1))
    flow.source(sources.items([1, 2, 3, 4])) >> node >> flow.sink(sinks.discard())
    job = flow.deploy(cluster)
    job.wait(PATIENCE)
    tally = cluster.spawn(Tally, name="tally")
    return scores, cluster.spawn(Holder, scores.move, tally, job.state("sums"), name="holder")


def begin(cluster):
    start(cluster)
    pause(cluster, 1)


def finish(cluster):
    scores, holder = start(cluster)
    assert wait(ab.once("use", holder).use()) == [[5, 4, None, None, None], 5, 6, None]
    assert wait(scores.all()) == {"ann": -4, "bob": 12, "cy": 1, "dee": 1}

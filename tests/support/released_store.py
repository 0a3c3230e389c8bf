"""The classes of the recording format-1/mixed. It has their names, and this module's."""

import operator
import os
from collections import Counter

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch import strategies as s


class Desk:
    def __init__(self):
        self.notes, self.cells, self.tags = ab.List(), ab.Matrix(), ab.Set("ab")
        self.cells["a", 1] = 2
        answer, self.resolver = ab.promise()
        ab.when(ab.timeout(answer, 1e10), self.notes.append)

    def note(self, text):
        if "RELEASED_STORE_IS_OPEN" not in os.environ:
            raise ab.Undo("not yet")
        self.notes.append(text)

    def later(self, far):
        self.far = far
        ab.after(30, self.notes.append, "timer")
        ab.when(ab.effect(only_when_open, retries=10**6), self.notes.append)

    def answer(self):
        self.resolver.resolve("promise")
        return len(self.notes)

    def all(self):
        return sorted(self.notes), self.cells["a", 1], sorted(self.tags), repr(self.far)


def only_when_open():
    return os.environ["RELEASED_STORE_IS_OPEN"]


class Words:
    counts = ab.partitioned(Counter)
    total = ab.partial(Counter, merge=operator.add)

    def add(self, word):
        self.counts[word] += 1
        self.total["words"] += 1

    def look(self):
        return dict(self.counts), sum(total["words"] for total in ab.replicas(self.total))


def deploy(cluster, count):
    flow = ab.Workflow("sums")
    sums = ops.KeyedReduce(lambda n: n % 3, operator.add, int)
    numbers = flow.source(sources.items(list(range(count))), name="numbers")
    numbers >> flow.node(sums, name="sums", strategy=s.Keyed(2))
    words = ab.compile(Words).deploy(cluster, workers=2)
    live = ab.stream(["abc"[n % 3] for n in range(count)], partitions=1)
    live = live.with_engine(engines.Live(cluster=cluster, name="words"))
    counted = live.tee(sinks.calls(words.add)).group_by(str, c.count(), name="counts")
    jobs = flow.deploy(cluster), counted.start(sinks.discard())
    for job in jobs:
        job.wait()
    return *jobs, words

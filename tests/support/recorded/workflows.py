"""A workflow with a node under each built-in strategy, and messages on their way to each."""

import operator
from collections import Counter

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from recorded import PATIENCE, check_lines, require_second_half, wait_until

WAITING = ("held", "holds", "promises")
WORDS = ["hot" if n % 3 else f"word {n % 5}" for n in range(40)]
NUMBERS = list(range(9))

GROUPINGS = {
    "keyed": s.Keyed(2),
    "partial-key": s.PartialKey(2),
    "d-choices": s.DChoices(2),
    "w-choices": s.WChoices(2),
    "shuffle": s.Shuffle(2),
}
STATELESS = {
    "local": s.Local(),
    "dealt": s.Shuffle(2),
    "repartitioned": s.RepartitionedOutput(2),
    "single": s.Single(),
}
JOINS = {
    "keyed-join": s.Keyed(2),
    "matrix": s.JoinMatrix(4),
    "biclique": s.JoinBiclique(2),
    "cont-rand": s.ContRand(4, groups=2),
}


def count(seen, word):
    return seen + 1


def count_or_pause(seen, word):
    if seen == 10:
        require_second_half(ValueError)
    return seen + 1


def tag(name):
    return ops.Map(lambda record: (name, record))


def start(cluster):
    flow = ab.Workflow("strategies")
    words = flow.source(sources.items(WORDS), name="words", batch_size=10)
    numbers = flow.source(sources.items(NUMBERS), name="numbers", batch_size=3)
    out = flow.sink(sinks.text("out.txt"), name="out")
    for name, strategy in GROUPINGS.items():
        reduce = count_or_pause if name == "keyed" else count
        counts = ops.KeyedReduce(str, reduce, int, merge=operator.add, running=False)
        words >> flow.node(counts, strategy=strategy, name=name) >> flow.node(tag(name)) >> out
    for name, strategy in STATELESS.items():
        words >> flow.node(tag(name), strategy=strategy, name=name) >> out
    for name, strategy in JOINS.items():
        join = flow.node(ops.Join(len, lambda number: number), strategy=strategy, name=name)
        words >> join["left"]
        numbers >> join["right"]
        join >> flow.node(tag(name)) >> out
    return flow.deploy(cluster)


def begin(cluster):
    job = start(cluster)
    wait_until(cluster, lambda: job.status().state == "paused")


def finish(cluster):
    start(cluster).wait(PATIENCE)
    pairs = [(word, number) for word in WORDS for number in NUMBERS if len(word) == number]
    expected = [
        *((name, total) for name in GROUPINGS for total in Counter(WORDS).items()),
        *((name, word) for name in STATELESS for word in WORDS),
        *((name, pair) for name in JOINS for pair in pairs),
    ]
    check_lines("out.txt", expected)


def moments(commits, halfway):
    def with_most(text):
        best = max(commits, key=lambda commit: commit.count("batches", text))
        assert best.count("batches", text), text
        return best

    return {"records-in-flight": with_most(b"hot"), "probes-in-flight": with_most(b"probe")}

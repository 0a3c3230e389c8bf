"""Steps that have no name, two of each kind.

A job tells such steps apart by a fingerprint, and refuses to start if those of both have changed.
So this fails if the fingerprint of an unchanged step changes. The fingerprint has the step's file
and line, and the bytecode of its functions.
"""

from collections import Counter

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import operations as ops
from anabranch import strategies as s
from recorded import PATIENCE, Feed, bounded, check_lines, lines, pause, wait_until

WAITING = ("promises", "changes")
NUMBERS = list(range(12))


def in_a_fixed_file(function):
    """Have its steps come from the same file and lines, wherever the project is checked out."""
    function.__code__ = function.__code__.replace(co_filename="/job.py", co_firstlineno=1)
    return function


def add(total, number):
    return total + number, total + number


@in_a_fixed_file
def pipeline(numbers, one):
    numbers = numbers.stateful_map(lambda n: n % 2, add, initial=int, strategy=one)
    numbers = numbers.stateful_map(lambda n: n % 3, add, initial=lambda: 0, strategy=one)
    numbers = numbers.distinct(strategy=one).distinct(lambda n: n // 2, strategy=one)
    numbers = numbers.skip(1).skip(1)
    pairs = numbers.lookup(ab.stream([0, 1]), lambda n: n % 2, int)
    pairs = pairs.join(ab.stream([0, 1]), lambda pair: pair[1], int, strategy=one)
    pairs = pairs.join(ab.stream([1, 0]), lambda pair: pair[1], abs, strategy=one)
    return pairs.map(lambda pair: pair[0][0][0])


@in_a_fixed_file
def windows(numbers, one):
    counts = numbers.window(ab.tumbling(2), time=int).collect_to_stream(c.count(), strategy=one)
    wider = counts.window(ab.tumbling(4), time=lambda pair: pair[0].start)
    sums = wider.collect_to_stream(c.sum(lambda pair: pair[1]), strategy=one)
    groups = sums.group_by(lambda pair: pair[1], c.count(), strategy=one)
    return groups.group_by(lambda pair: pair[0], c.to_list(), strategy=one)


@in_a_fixed_file
def workflow(one):
    flow = ab.Workflow("workflow")
    first = ops.KeyedReduce(lambda n: n % 2, lambda total, n: total + n, int)
    second = ops.KeyedReduce(lambda pair: pair[0], lambda count, pair: count + 1, int)
    numbers = flow.source(Feed(NUMBERS), readers=1)
    counts = numbers >> flow.node(first, strategy=one) >> flow.node(second, strategy=one)
    counts >> flow.sink(sinks.text("workflow.txt"))
    return flow


def start(cluster):
    jobs = []
    for build in (pipeline, windows):
        live = engines.Live(cluster=cluster, name=build.__name__, readers=1)
        stream = build(bounded(NUMBERS).with_engine(live), s.Keyed(1))
        jobs.append(stream.start(sinks.text(f"{build.__name__}.txt")))
    return jobs, workflow(s.Keyed(1)).deploy(cluster)


def running_totals(numbers, modulus):
    totals = Counter()
    for number in numbers:
        totals[number % modulus] += number
        yield totals[number % modulus]


def begin(cluster):
    start(cluster)
    wait_until(cluster, lambda: lines("pipeline.txt") and lines("workflow.txt"))
    pause(cluster, 2)


def finish(cluster):
    streams, job = start(cluster)
    for stream in streams:
        stream.wait(PATIENCE)
    wait_until(cluster, lambda: len(lines("workflow.txt")) >= len(NUMBERS))
    job.stop(PATIENCE)
    firsts = {}
    for total in running_totals(running_totals(NUMBERS, 2), 3):
        firsts.setdefault(total // 2, total)
    check_lines("pipeline.txt", list(firsts.values())[2:])
    check_lines("windows.txt", [(4, [(4, 3)])])
    check_lines("workflow.txt", [(n % 2, n // 2 + 1) for n in NUMBERS])

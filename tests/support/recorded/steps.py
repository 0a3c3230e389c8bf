"""The stateful steps of a live stream, each half way through its input. Most have no name."""

import itertools
from collections import Counter

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from recorded import PATIENCE, bounded, check_lines, lines, pause, rows, wait, wait_until

WAITING = ("promises", "changes", "timers")
NUMBERS = [n * 7 % 23 for n in range(36)]
ONE = {"strategy": s.Keyed(1)}
CENTURIES = 1e10


def add(total, number):
    return total + number, (number, total + number)


def running_totals(modulus):
    totals = Counter()
    for number in NUMBERS:
        totals[number % modulus] += number
        yield number, totals[number % modulus]


def local_class_step():
    class Total:
        """Pickle cannot find this class by its name."""

        amount = 0

    def step(total, number):
        total.amount += number
        return total, (number, total.amount)

    return lambda numbers: numbers.stateful_map(lambda n: n % 6, step, initial=Total, **ONE)


BRANCHES = {
    "named": (
        lambda numbers: numbers.stateful_map(lambda n: n % 4, add, initial=int, name="totals"),
        running_totals(4),
    ),
    "ttl": (
        lambda numbers: numbers.stateful_map(
            lambda n: n % 5, add, initial=int, ttl=CENTURIES, **ONE
        ),
        running_totals(5),
    ),
    "local-class": (local_class_step(), running_totals(6)),
    "distinct": (lambda numbers: numbers.distinct(**ONE), set(NUMBERS)),
    "group-by": (
        lambda numbers: numbers.group_by(lambda n: n % 2, **ONE),
        [(rest, [n for n in NUMBERS if n % 2 == rest]) for rest in (0, 1)],
    ),
    "frequencies": (
        lambda numbers: numbers.collect_to_stream(c.frequencies(), name="counts", **ONE),
        Counter(NUMBERS).items(),
    ),
    "collect": (
        lambda numbers: numbers.collect_to_stream(c.all_of(c.to_list(), c.mean())),
        [(NUMBERS, sum(NUMBERS) / len(NUMBERS))],
    ),
    "skip": (lambda numbers: numbers.skip(25), NUMBERS[25:]),
    "limit": (lambda numbers: numbers.map(lambda n: -n).limit(25), [-n for n in NUMBERS[:25]]),
    "sorted": (lambda numbers: numbers.sorted(reverse=True), sorted(NUMBERS, reverse=True)),
    "repartition": (lambda numbers: numbers.repartition(2), NUMBERS),
}
EXPECTED = {name: list(records) for name, (_, records) in BRANCHES.items()}


def start(cluster):
    stream = bounded(NUMBERS).with_engine(engines.Live(cluster=cluster, name="steps"))
    for name, (branch, _) in BRANCHES.items():
        stream = stream.tee(sinks.text(f"{name}.txt"), through=branch, name=f"{name} sink")
    diverted = ab.divert(sinks.jsonl("diverted.jsonl"), limit=100)
    return stream.map(lambda n: 60 // (n % 4), on_error=diverted).start(sinks.text("end.txt"))


def begin(cluster):
    job = start(cluster)
    wait_until(cluster, lambda: len(lines("limit.txt")) == len(NUMBERS) // 2)
    pause(cluster, 2)
    assert wait(job.state("totals").get(1)) == sum(n for n in NUMBERS[:18] if n % 4 == 1)
    assert (len(lines("limit.txt")), lines("skip.txt"), lines("sorted.txt")) == (18, [], [])


def finish(cluster):
    job = start(cluster)
    job.wait(PATIENCE)
    for name, records in EXPECTED.items():
        check_lines(f"{name}.txt", records, ordered=name in ("skip", "limit", "sorted"))
    check_lines("end.txt", [60 // (n % 4) for n in NUMBERS if n % 4], ordered=True)
    failing = itertools.filterfalse(lambda n: n % 4, NUMBERS)
    assert [entry["record"] for entry in rows("diverted.jsonl")] == list(failing)
    assert wait(job.state("totals").get(1)) == sum(n for n in NUMBERS if n % 4 == 1)
    assert job.status().nodes["totals"].records_in == len(NUMBERS)

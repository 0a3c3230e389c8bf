"""Random pipelines against plain Python, from a fixed seed."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anabranch as ab
from anabranch import collectors as c
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import parts

Numbers = list[int]


class RandomStep(NamedTuple):
    """One step on streams of ints, given a small positive `n`, and the same on lists."""

    on_stream: Callable[[ab.Stream[int], int], ab.Stream[int]]
    on_list: Callable[[Numbers, int], Numbers]
    needs_order: bool = False
    leaves_order: bool | None = None
    """None if it is as it was."""


def _digest(numbers: Numbers) -> int:
    """Depends on the order."""
    return sum(index * x for index, x in enumerate(numbers, 1)) % 1009


def _groups(numbers: Numbers, n: int) -> list[Numbers]:
    return [[x for x in numbers if x % n == key] for key in {x % n for x in numbers}]


def _running(numbers: Numbers, n: int) -> Numbers:
    return [sum(group[: i + 1]) for group in _groups(numbers, n) for i in range(len(group))]


def _pairs(numbers: Numbers, n: int) -> Numbers:
    return [x + y for x in numbers for y in [y for y in range(4) if y // 2 == x % n] or [100]]


STEPS = {
    "map": RandomStep(lambda s, n: s.map(lambda x: x * n - 7), lambda v, n: [x * n - 7 for x in v]),
    "filter": RandomStep(
        lambda s, n: s.filter(lambda x: x % n), lambda v, n: [x for x in v if x % n]
    ),
    "flat_map": RandomStep(
        lambda s, n: s.flat_map(lambda x: range(x, x + x % 3)),
        lambda v, n: [y for x in v for y in range(x, x + x % 3)],
    ),
    "map_batches": RandomStep(
        lambda s, n: s.map_batches(lambda batch: [-x for x in batch], size=n),
        lambda v, n: [-x for x in v],
    ),
    "concat": RandomStep(lambda s, n: s.concat(ab.stream(range(n))), lambda v, n: [*v, *range(n)]),
    "repartition": RandomStep(lambda s, n: s.repartition(n), lambda v, n: v),
    "persist": RandomStep(lambda s, n: s.persist().stream(), lambda v, n: v),
    "limit": RandomStep(lambda s, n: s.limit(3 * n), lambda v, n: v[: 3 * n], True),
    "skip": RandomStep(lambda s, n: s.skip(n), lambda v, n: v[n:], True),
    "sorted": RandomStep(
        lambda s, n: s.sorted(lambda x: x % n, reverse=n > 3),
        lambda v, n: sorted(v, key=lambda x: x % n, reverse=n > 3),
        True,
    ),
    "distinct": RandomStep(lambda s, n: s.distinct(), lambda v, n: list(set(v)), False, False),
    "group_by": RandomStep(
        lambda s, n: s.group_by(lambda x: x % n).map(lambda pair: _digest(pair[1])),
        lambda v, n: list(map(_digest, _groups(v, n))),
        True,
        False,
    ),
    "stateful_map": RandomStep(
        lambda s, n: s.stateful_map(lambda x: x % n, lambda t, x: (t + x, t + x), initial=int),
        _running,
        True,
        False,
    ),
    "join": RandomStep(
        lambda s, n: s.join(ab.stream(range(4)), lambda x: x % n, lambda y: y // 2, "left").map(
            lambda pair: pair[0] + (100 if pair[1] is None else pair[1])
        ),
        _pairs,
        False,
        False,
    ),
}

TERMINALS: dict[str, tuple[Callable[[ab.Stream[int]], Any], Callable[[Numbers], Any]]] = {
    "to_list": (lambda s: s.to_list(), list),
    "iterate": (list, list),
    "count": (lambda s: s.count(), len),
    "reduce": (lambda s: s.reduce(operator.add, 5), lambda v: sum(v, 5)),
    "frequencies": (lambda s: s.collect(c.frequencies()), Counter),
    "top": (lambda s: s.collect(c.top(3)), lambda v: sorted(v, reverse=True)[:3]),
}


class RandomPipelineTests:
    random_pipelines = 150
    """How many to try. Lower it for an engine that is slow to start a task."""

    def test_random_pipelines_equal_plain_python(self, engine: Engine) -> None:
        @settings(
            max_examples=self.random_pipelines,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.lists(st.lists(st.integers(-20, 20), max_size=12), min_size=1, max_size=6),
            st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 6)), max_size=6),
            st.sampled_from(list(TERMINALS)),
        )
        def check(partitions: list[Numbers], steps: list[tuple[str, int]], terminal: str) -> None:
            stream, ordered = parts(engine, *partitions), True
            expected = [x for partition in partitions for x in partition]
            for name, n in steps:
                step = STEPS[name]
                if step.needs_order and not ordered:
                    stream, expected, ordered = stream.sorted(), sorted(expected), True
                stream, expected = step.on_stream(stream, n), step.on_list(expected, n)
                ordered = ordered if step.leaves_order is None else step.leaves_order
            on_stream, on_list = TERMINALS[terminal]
            result, wanted = on_stream(stream), on_list(expected)
            if on_list is list and not ordered:
                result, wanted = sorted(result), sorted(wanted)
            assert result == wanted

        check()

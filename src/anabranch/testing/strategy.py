"""The conformance suite for strategies: under faults, the answer of one worker."""

import contextlib
import operator
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

import anabranch as ab
from anabranch import operations as ops
from anabranch import sources
from anabranch.flows.groups import moves_groups
from anabranch.testing.collected import Collected
from anabranch.testing.simulator.simulator import Simulator

_KEY = operator.itemgetter(0)
_KEYS = [*"aaaaaaaaaaaabbbbccdef", 1, 1.0, True, None, ("a", 2)]


class _Totals(ab.Operation):
    """Keeps a mutable state, from two inputs, and emits it at the end."""

    inputs, outputs = ("plus", "minus"), ("total", "unused")
    key = _KEY

    def initial(self) -> list[int]:
        return []

    def react(self, state: list[int], record: Any, ctx: Any) -> list[int]:
        state.append(record[1] if ctx.port == "plus" else -record[1])
        return state

    def merge(self, a: list[int], b: list[int]) -> list[int]:
        return a + b

    def report(self, state: list[int], ctx: Any) -> None:
        """Only the end counts."""

    def finish(self, state: list[int], ctx: Any) -> None:
        ctx.emit((ctx.key, tuple(sorted(state))), port="total")


def _totals(plus: list[Any], minus: list[Any]) -> list[Any]:
    signed = [*plus, *((key, -n) for key, n in minus)]
    return [(key, tuple(sorted(n for k, n in signed if k == key))) for key in dict(signed)]


def _are_near(left: Any, right: Any) -> bool:
    return bool(abs(left[1] - right[1]) % 11 < 2)


class _Case(NamedTuple):
    operation: Callable[[], ab.Operation]
    expected: Callable[..., list[Any]]
    """What one worker gives, as a plain loop over each input's records."""
    last_only: bool = False


_CASES = {
    "flat map": _Case(
        lambda: ops.FlatMap(lambda record: [record] * (record[1] % 3)),
        lambda records: [record for record in records for _ in range(record[1] % 3)],
    ),
    "running count": _Case(
        lambda: ops.KeyedReduce(_KEY, lambda n, _: n + 1, int, merge=operator.add),
        lambda records: list(Counter(map(_KEY, records)).items()),
        last_only=True,
    ),
    "totals": _Case(_Totals, _totals),
    "join": _Case(
        lambda: ops.Join(_KEY, _KEY),
        lambda lefts, rights: [(a, b) for a in lefts for b in rights if a[0] == b[0]],
    ),
    "predicate join": _Case(
        lambda: ops.Join(predicate=_are_near),
        lambda lefts, rights: [(a, b) for a in lefts for b in rights if _are_near(a, b)],
    ),
}


class StrategySuite:
    """Define `make_strategy(self, workers)`, and name in `runs` what the strategy can run.

    The choices are "flat map", "running count", "totals", "join" and "predicate join". By default
    they are all that it does not refuse. Each has three senders for each input, and skewed keys.
    """

    runs: tuple[str, ...] | None = None
    seeds = 10

    def make_strategy(self, workers: int) -> ab.Strategy:
        raise NotImplementedError("Define make_strategy(self, workers) in your subclass.")

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self._cases())
        if "seed" in metafunc.fixturenames:
            metafunc.parametrize("seed", range(self.seeds))

    def test_it_runs_something(self) -> None:
        assert self._cases()

    def test_under_faults_it_gives_the_result_of_one_worker(self, case: str, seed: int) -> None:
        inputs, out = _inputs(case, seed), Collected()
        workers = (4, 1, 6, 2, 3)[seed % 5]
        with Simulator(seed) as sim:
            job = self._flow(case, workers, inputs, out).deploy(sim)
            job.wait()
            assert [node.backlog for node in job.status().nodes.values() if node.backlog] == []
        _compare(case, inputs, out)

    def test_it_goes_on_after_stops_and_restarts(self, case: str, seed: int) -> None:
        """If it has a `rescale` hook, with another number of workers each time."""
        inputs, out, luck = _inputs(case, seed), Collected(), random.Random(seed)
        rescales = self.make_strategy(4).rescale is not None
        with Simulator(seed) as sim:
            for _ in range(3):
                workers = luck.choice((1, 2, 4)) if rescales else 4
                job = self._flow(case, workers, inputs, out).deploy(sim)
                sim.advance(luck.random() / 20)
                if luck.random() < 0.5:
                    job.stop()
                sim.restart(hosts=luck.randint(1, 3))
            self._flow(case, 4, inputs, out).deploy(sim).wait()
        _compare(case, inputs, out)

    def test_it_goes_on_with_little_memory_and_other_workers(self, case: str, seed: int) -> None:
        """If it has `moves_groups`, or no state, it is rescaled while it runs."""
        inputs, out, luck = _inputs(case, seed), Collected(), random.Random(seed)
        strategy = self.make_strategy(4)
        is_movable = moves_groups(strategy) or not strategy.keeps_state(_CASES[case].operation())
        with Simulator(seed, memory=500 if is_movable else None) as sim:
            job = self._flow(case, 4, inputs, out).deploy(sim)
            for workers in luck.sample((1, 2, 3, 6), 2) if is_movable else ():
                with contextlib.suppress(ab.UsageError):  # it may have no workers, or just one
                    job.rescale("tested", workers=workers)
            job.wait()
        _compare(case, inputs, out)

    def test_it_ends_on_empty_input(self, case: str) -> None:
        out = Collected()
        with Simulator(0) as sim:
            self._flow(case, 4, [[] for _ in _inputs(case, 0)], out).deploy(sim).wait()
        assert out.records == []

    def _flow(self, case: str, workers: int, inputs: list[Any], out: Collected) -> ab.Workflow:
        flow, operation = ab.Workflow(case), _CASES[case].operation()
        node = flow.node(operation, strategy=self.make_strategy(workers), name="tested")
        for port, records in zip(operation.inputs, inputs, strict=True):
            flow.source(sources.items(records), name=port, readers=3, batch_size=6) >> node[port]
        node[operation.outputs[0]] >> flow.sink(out)
        return flow

    def _cases(self) -> list[str]:
        if self.runs is not None:
            if unknown := set(self.runs) - _CASES.keys():
                pytest.fail(f"runs has {unknown}. The choices are: {', '.join(_CASES)}.")
            return list(self.runs)
        return [case for case in _CASES if self._accepts(case)]

    def _accepts(self, case: str) -> bool:
        try:
            self._flow(case, 4, _inputs(case, 0), Collected()).plan()
        except ab.UsageError:
            return False
        return True


def _inputs(case: str, seed: int) -> list[list[Any]]:
    luck, ports = random.Random(seed), _CASES[case].operation().inputs
    return [[(luck.choice(_KEYS), n) for n in range(90 // len(ports))] for _ in ports]


def _compare(case: str, inputs: list[Any], out: Collected) -> None:
    """Pairs are compared, never counted: those that are missed and repeated can cancel."""
    found = out.records
    if _CASES[case].last_only:
        assert len(set(found)) == len(found), "a result was emitted twice"
        found = list(dict(sorted(found, key=operator.itemgetter(1))).items())
    assert Counter(found) == Counter(_CASES[case].expected(*inputs))

"""The tester of overlapping calls rejects what the manual rules out, and shrinks a failure."""

import ast
import math
from dataclasses import replace

import pytest
from random_programs.checking import check, check_commuting
from random_programs.generator import scenario_of
from random_programs.interleavings import unexplained
from random_programs.methods import source_of
from random_programs.running import BrokenPromiseError, History, Observed, Resize, returned
from random_programs.scenario import Call, CrashHosts, Pause, Scenario, Stream
from random_programs.script import script_of
from random_programs.shrinking import failure_of, shrink
from random_programs.tasks import SteppedProgram


def program(**bodies):
    methods = [
        [f"    def {name}(self, k, j=1):", *(f"        {line}" for line in lines)]
        for name, lines in bodies.items()
    ]
    return source_of(methods)


SOURCE = program(
    count=["z = self.c[k]", "self.c[k] = z + 1", "return z"],
    count_cut=["z = self.c[k]", "self.s.discard(j)", "self.c[k] = z + 1", "return z"],
    add=["self.c[k] += 1", "self.c[j] += 1"],
    note=["self.p += 1", "self.s.discard(k)", "self.p += 1"],
)


def dump(**fields):
    p = fields.setdefault("p", [0])
    return {"a": [], "c": [], "d": [], "s": [], "m": [], "q": [[]] * len(p)} | fields


def seen(caller, method, result, sent=0, answered=math.inf, **more):
    return Observed(caller, method, (0,), {}, {0}, sent, answered, returned(result), **more)


def is_allowed(calls, after, before=None, resizes=()):
    history = History(before or dump(), calls, list(resizes), after)
    return unexplained([SteppedProgram(SOURCE)], history) is None


@pytest.mark.parametrize(("method", "allowed"), [("count", False), ("count_cut", True)])
def test_an_update_can_be_lost_only_across_a_cut(method, allowed):
    calls = [seen("ann", method, 0), seen("bob", method, 0)]
    assert is_allowed(calls, dump(c=[(0, 1)])) == allowed


@pytest.mark.parametrize(
    ("second_caller", "first_answered", "allowed"),
    [("bob", 3, True), ("ann", 3, False), ("bob", 1, False)],
)
def test_only_an_overlapping_call_of_another_caller_overtakes(
    second_caller, first_answered, allowed
):
    calls = [seen("ann", "count", 1, 0, first_answered), seen(second_caller, "count", 0, 2)]
    assert is_allowed(calls, dump(c=[(0, 2)])) == allowed


@pytest.mark.parametrize(
    ("counts", "may_be_lost", "allowed"),
    [
        ([(0, 1), (1, 1)], False, True),
        ([], False, False),
        ([], True, True),
        ([(0, 1)], True, False),
        ([(0, 1), (1, 2)], False, False),
    ],
)
def test_a_call_runs_whole_and_once(counts, may_be_lost, allowed):
    calls = [seen("client", "add", None, may_be_lost=may_be_lost)]
    assert is_allowed(calls, dump(c=counts)) == allowed
    history = History(dump(), calls, [], dump(c=counts))
    failure = failure_of(history, lambda h: check_commuting([SteppedProgram(SOURCE)], h))
    assert (failure is None) == allowed


def test_a_call_keeps_its_replica_and_fewer_workers_merge_them():
    calls = [seen("ann", "note", None)]
    assert is_allowed(calls, dump(p=[0, 2]), dump(p=[0, 0]))
    assert not is_allowed(calls, dump(p=[1, 1]), dump(p=[0, 0]))
    assert is_allowed([], dump(p=[2, 5]), dump(p=[1, 2, 4]), [Resize(2, 0, 1)])
    assert not is_allowed([], dump(p=[1, 2]), dump(p=[1, 2, 4]), [Resize(2, 0, 1)])


def test_a_seed_gives_one_scenario():
    assert scenario_of(5) == scenario_of(5) != scenario_of(8)


def test_shrinking_leaves_only_what_the_failure_needs():
    def fail(scenario):
        steps = [step for steps in scenario.rounds for step in steps]
        calls_f1 = any(getattr(step, "method", None) == "f1" for step in steps)
        if calls_f1 and CrashHosts() in steps and "self.p += i4" in scenario.versions[0]:
            raise BrokenPromiseError("It fails.")

    loop = ["for i4 in range(3):", "    if j:", "        self.p += i4", "    self.s.add(k)"]
    source = program(f0=["z = 1", "self.a[k] = z"], f1=["z = 1", "self.c[k] += 1", *loop])
    steps = [Call("bob", "f0", (1,)), Stream("f1", [(2,), (0,)]), Pause(0.1), CrashHosts()]
    scenario = Scenario([source, source], [steps[:1], steps], workers=4, hosts=3, faults=True)
    small = shrink(scenario, fail)
    assert small == Scenario(small.versions[:1], [[Call("ann", "f1", (2,)), CrashHosts()]])
    methods = small.versions[0].partition("    def f1(self, k, j=1):\n")
    assert "def f0" not in methods[0]
    assert list(map(str.strip, methods[2].splitlines())) == ["z = 1", "i4 = 1", "self.p += i4"]


@pytest.mark.slow
def test_a_shrunk_failure_is_a_script_that_fails_alone(scripts):
    # These calls are said to commute, and do not: the service and the plain class then differ.
    source = program(f0=["z = 1", "self.s.add(k)", "self.c[k] += 1", "return self.c[k]"])
    steps = [Call("client", "f0", (1,)), Pause(0.1), Call("ann", "f0", (1,))]
    wrong = shrink(Scenario([source], [steps], commutes=True, workers=2))
    with pytest.raises(BrokenPromiseError, match="plain class's result"):
        check(wrong)
    assert len(wrong.rounds[0]) == 2
    assert "self.s.add" not in wrong.versions[0]

    process = scripts.start(script_of(wrong))
    assert "BrokenPromiseError: A call gives the plain class's result" in process.communicate()[1]
    scripts.run(script_of(replace(wrong, commutes=False)))


def test_a_script_imports_only_public_modules():
    nodes = list(ast.walk(ast.parse(script_of(scenario_of(0)))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    ours = {name for name in modules if name.startswith(("anabranch", "random_programs"))}
    assert ours == {"anabranch", "anabranch.testing"}

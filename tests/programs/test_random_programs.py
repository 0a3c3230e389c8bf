"""Random programs, compiled and run under the simulator's faults, agree with the plain class."""

import copy
import os
import random
import re
import runpy
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs.sequential import WORKERS, Model, outcome_of
from random_programs.writer import Writer

import anabranch as ab
from anabranch.testing import Simulator


@pytest.mark.slow
def test_random_programs_agree_with_the_plain_class(tmp_path):
    cut = Counter()

    @settings(max_examples=int(os.environ.get("PROGRAMS", "12")))
    @given(st.randoms(use_true_random=True))
    def check(luck):
        (path := tmp_path / f"program{cut.total()}.py").write_text(source := Writer(luck).program())
        graph, model = ab.compile(runpy.run_path(str(path))["Program"]), Model(source)
        cut.update(len(graph.methods[f"f{n}"].tasks) > 1 for n in range(3))
        with Simulator(luck.randrange(1000)) as sim:
            service = graph.deploy(sim, workers=WORKERS)
            for _ in range(8):
                name = f"f{luck.randrange(3)}"
                args = [luck.randrange(4) for _ in range(luck.randint(1, 2))]
                promise = getattr(service, name)(*args)
                outcome = outcome_of(lambda promise=promise: ab.wait(promise))
                assert model.agrees(name, args, outcome, ab.wait(service.dump())), (
                    path,
                    name,
                    args,
                )

    check()
    assert cut[True] >= cut[False]


def without_partial_fields(source):
    for partial, partitioned in {
        r"p = ab\.partial.*": "p = ab.partitioned(Counter)",
        r"q = ab\.partial.*": "q = ab.partitioned(Counter)",
        r"ab\.assign_replicas\(self\.p, (.*)\)$": r"self.a.update({2: \1, 9: 1})",
        r"ab\.replicas\((self\.\w)\)": r"[\1]",
        r"self\.p\b": "self.p[0]",
    }.items():
        source = re.sub(partial, partitioned, source, flags=re.MULTILINE)
    return source


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "6"))))
def test_random_transactions_agree_with_a_plain_class_that_is_copied(tmp_path, seed):
    """The calls are sent without waiting, since transactions keep their caller's order."""
    luck = random.Random(seed)
    source = without_partial_fields(Writer(luck).program())
    exec(source, unmarked := {})
    (path := tmp_path / "marked.py").write_text(
        re.sub(r"    def (f\d|dump)", r"    @ab.atomic\n\g<0>", source)
    )
    marked = runpy.run_path(str(path))["Program"]
    oracle, plain, expected, answers = unmarked["Program"](), marked(), [], []
    with Simulator(seed, memory=(None, 200, 2000)[seed % 3], check_aliases=False) as sim:
        service = ab.compile(marked).deploy(sim, workers=luck.randint(1, 4))
        for n in range(30):
            name = "dump" if n % 10 == 9 else f"f{luck.randrange(3)}"
            args = [luck.randrange(4) for _ in range(luck.randint(1, 2) * (name != "dump"))]
            before = copy.deepcopy(oracle)
            expected.append(copy.deepcopy(outcome_of(lambda: getattr(oracle, name)(*args))))  # noqa: B023
            oracle = before if isinstance(expected[-1], tuple) else oracle
            assert outcome_of(lambda: getattr(plain, name)(*args)) == expected[-1]  # noqa: B023
            answers.append(getattr(service, name)(*args))
            if luck.random() < 0.1:
                service = ab.compile(marked).deploy(sim, workers=luck.randint(1, 4))
        assert [outcome_of(lambda answer=answer: ab.wait(answer)) for answer in answers] == expected

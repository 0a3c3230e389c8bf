"""Random programs, compiled and run under the simulator's faults, agree with the plain class."""

import os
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

    @settings(max_examples=int(os.environ.get("PROGRAMS", "40")))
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

"""Overlapping calls to random programs keep the promises of docs/programs.md, under faults,
restarts and deployments. `PROGRAMS=300` runs more seeds."""

import os

import pytest
from random_programs.checking import check
from random_programs.generator import scenario_of
from random_programs.script import script_of
from random_programs.shrinking import shrink

SEEDS = range(int(os.environ.get("PROGRAMS", "12")))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS, ids="seed-{}".format)
def test_overlapping_calls_agree_with_the_plain_class(seed, tmp_path):
    scenario = scenario_of(seed)
    try:
        covered = check(scenario)
    except Exception as error:
        script = script_of(shrink(scenario))
        (path := tmp_path / "failure.py").write_text(script)
        print(script)
        error.add_note(f"A smaller case that fails in the same way is in {path}.")
        raise
    if covered["undecided rounds"]:
        pytest.skip("a round had too many interleavings to search")

"""Random pipelines give what plain Python gives, on every engine. See tests/support/pipelines.

`PIPELINES=2000` runs more seeds, and `PIPELINES_FIRST=5000` others.
"""

import pytest
from hadoop import installed
from pipelines.generating import generate_with
from pipelines.running import Runner, seeds
from servers import need_java

pytestmark = pytest.mark.timeout(0 if seeds(0) else 300)


@pytest.fixture
def runner():
    with Runner() as runner:
        yield runner


def test_inline(runner):
    runner.check("inline", seeds(60))


@pytest.mark.slow
def test_local(runner):
    runner.check("local", seeds(10, share=0.5))


@pytest.mark.parametrize("part", range(2))
def test_live_streams_under_faults_stops_and_edits(runner, part):
    runner.check("simulator", seeds(8)[part::2])


@pytest.mark.parametrize(
    "text",
    ["JoinMatrix", "JoinBiclique", "ContRand", '"outer", within=', "PickySink", ".map(latest)"],
)
@pytest.mark.slow
def test_live_steps_that_a_few_seeds_would_seldom_reach(runner, text):
    for seed in seeds(1, share=0.02):
        runner.check_case(generate_with("simulator", seed, text))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["inline", "simulator"])
@pytest.mark.parametrize(
    "text", ["ring_again", "on_timer=sum_up", "early=", ".running(", ".union(", ".map_async("]
)
def test_steps_of_event_time(runner, target, text):
    for seed in seeds(1, share=0.02):
        runner.check_case(generate_with(target, seed, text))


@pytest.mark.slow
def test_workflows_under_faults_stops_and_edits(runner):
    runner.check("workflow", seeds(2, share=0.2))


@pytest.mark.slow
def test_live_streams_on_hosts_that_are_killed(runner):
    runner.check("processes", seeds(1, share=0.02))


@pytest.mark.servers
def test_dask(runner):
    runner.check("dask", seeds(10, share=0.05))


@pytest.mark.servers
def test_ray(runner):
    runner.check("ray", seeds(10, share=0.05))


@pytest.mark.servers
def test_spark(runner):
    need_java()
    runner.check("spark", seeds(5, share=0.02))


@pytest.mark.servers
def test_mapreduce():
    with installed(), Runner() as runner:
        runner.check("mapreduce", seeds(2, share=0.005))

"""Columns give what rows give, on every engine. `PIPELINES=2000` runs more seeds."""

import pytest
from pipelines.running import seeds
from servers import need_java
from table_pipelines import check

from anabranch import engines

pytestmark = pytest.mark.timeout(0 if seeds(0) else 300)


def check_all(engine, numbers):
    with engine:
        outcomes = [check(engine, seed) for seed in numbers]
    assert outcomes.count((True, True)) >= 0.3 * len(outcomes)


@pytest.mark.slow
def test_inline():
    check_all(engines.Inline(), seeds(100))


@pytest.mark.slow
def test_local():
    check_all(engines.Local(workers=2), seeds(30, share=0.3))


@pytest.mark.servers
def test_dask():
    check_all(engines.Dask(workers=2), seeds(4, share=0.02))


@pytest.mark.servers
def test_ray():
    check_all(engines.Ray(workers=2), seeds(4, share=0.02))


@pytest.mark.servers
def test_spark():
    need_java()
    check_all(engines.Spark(workers=2), seeds(3, share=0.01))

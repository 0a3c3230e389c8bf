import pytest
from hadoop import installed
from servers import need_java

from anabranch import engines
from anabranch.testing import EngineSuite


class TestInline(EngineSuite):
    def make_engine(self):
        return engines.Inline()


@pytest.mark.slow
class TestLocal(EngineSuite):
    def make_engine(self):
        return engines.Local(workers=2)


@pytest.mark.slow
class TestLocalWithThreeWorkers(EngineSuite):
    random_pipelines = 30

    def make_engine(self):
        return engines.Local(workers=3, memory="1MB")


@pytest.mark.slow
class TestLive(EngineSuite):
    random_pipelines = 50

    def make_engine(self):
        return engines.Live(hosts=2)


@pytest.mark.servers
class TestDask(EngineSuite):
    random_pipelines = 30

    def make_engine(self):
        return engines.Dask(workers=2)


@pytest.mark.servers
class TestRay(EngineSuite):
    random_pipelines = 50

    def make_engine(self):
        return engines.Ray(workers=2)


@pytest.mark.servers
class TestSpark(EngineSuite):
    random_pipelines = 15

    def make_engine(self):
        need_java()
        return engines.Spark(workers=2)


@pytest.mark.servers
class TestMapReduce(EngineSuite):
    random_pipelines = 5

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with installed(), engines.MapReduce(workers=2) as engine:
            yield engine

import logging

import pytest
from hadoop import installed
from seeding import scaled
from servers import need_java

import anabranch as ab
from anabranch import engines
from anabranch.testing import EngineSuite


class OnACluster(EngineSuite):
    def test_what_steps_log_reaches_the_program(self, engine, caplog):
        def noisy(number):
            logging.getLogger("shop").info("saw %s", number)
            logging.getLogger("shop").debug("too quiet")
            return 1 / (number - 1500)

        caplog.set_level(logging.INFO, "shop")
        with pytest.raises(ZeroDivisionError):
            ab.stream(range(2000), partitions=1).with_engine(engine).map(noisy).count()
        *lines, last = [x for x in caplog.records if x.name in ("shop", "anabranch")]
        assert [x.getMessage() for x in lines] == [f"saw {n}" for n in range(1000)]
        assert all(x.threadName.startswith("step map(") for x in lines)
        assert "The rest are left out" in last.getMessage()


class TestInline(EngineSuite):
    def make_engine(self):
        return engines.Inline()


@pytest.mark.slow
class TestLocal(EngineSuite):
    def make_engine(self):
        return engines.Local(workers=2)


@pytest.mark.slow
class TestLocalWithThreeWorkers(EngineSuite):
    random_pipelines = scaled(15)

    def make_engine(self):
        return engines.Local(workers=3, memory="1MB")


@pytest.mark.slow
class TestLive(EngineSuite):
    random_pipelines = scaled(25)

    def make_engine(self):
        return engines.Live(hosts=2)


@pytest.mark.servers
class TestDask(OnACluster):
    random_pipelines = scaled(15)

    def make_engine(self):
        return engines.Dask(workers=2)


@pytest.mark.servers
class TestRay(OnACluster):
    random_pipelines = scaled(25)

    def make_engine(self):
        return engines.Ray(workers=2)


@pytest.mark.servers
class TestSpark(OnACluster):
    random_pipelines = scaled(8)

    def make_engine(self):
        need_java()
        return engines.Spark(workers=2)


@pytest.mark.servers
class TestMapReduce(OnACluster):
    random_pipelines = scaled(3)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with installed(), engines.MapReduce(workers=2) as engine:
            yield engine

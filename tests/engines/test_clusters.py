"""Attaching to clusters, starting private ones, and failing to."""

import signal
import subprocess
import sys

import psutil
import pytest
from servers import (
    NO_ROUTE_OUT,
    SUPPORT,
    eventually,
    is_alive,
    need_java,
    need_namespaces,
    other_python,
    weed,
)

import anabranch as ab
from anabranch import engines

pytestmark = pytest.mark.servers

SYSTEMS = ["ray", "spark", "dask"]


@pytest.fixture(autouse=True)
def java(request):
    if "spark" in request.node.name:
        need_java()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("system", SYSTEMS)
def test_a_cluster_that_was_started_apart(system, tmp_path):
    need_namespaces()
    weed()  # fetched while there is a route
    command = [*NO_ROUTE_OUT, sys.executable, SUPPORT / "clusters.py", system, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "second passed" in done.stdout


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_a_private_cluster_goes_with_its_client(scripts, system, how):
    client = scripts.start(
        """
        import pathlib, sys, time
        import anabranch as ab
        print("no guard is needed", flush=True)

        def wait(_):
            pathlib.Path("started").touch()
            time.sleep(600)

        ab.stream([1]).map(abs).with_engine(sys.argv[1]).for_each(wait)
        """,
        system,
    )
    eventually(lambda: (scripts.folder / "started").exists() or client.poll() is not None, 120)
    family = psutil.Process(client.pid).children(recursive=True)
    client.send_signal(how)
    assert client.wait(20) != 0
    eventually(lambda: not any(map(is_alive, family)), 20)
    assert client.stdout.read() == "no guard is needed\n"
    eventually(lambda: not list(scripts.tmp.iterdir()))


def test_a_spark_session_of_the_users_is_used_and_left_running(scripts):
    scripts.run(
        """
        import anabranch as ab
        from pyspark.sql import SparkSession

        builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
        session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
        for engine in (ab.engines.Spark(session=session), ab.engines.Spark()):
            with engine:
                assert ab.stream("aba").with_engine(engine).distinct().count() == 2
                assert engine.session is session
        assert session.sparkContext._jsc.getPersistentRDDs().isEmpty()
        assert session.range(3).count() == 3
        """,
        env={"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable},
    )


def test_a_dask_client_of_the_users_is_used_and_left_running():
    from distributed import Client

    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, **loopback) as client:
        for engine in (engines.Dask(client=client), engines.Dask()):
            with engine:
                assert ab.stream("aba").with_engine(engine).distinct().count() == 2
                assert engine.client is client
        eventually(lambda: not client.who_has())
        assert client.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: engines.Ray("127.0.0.1:1"),
        lambda: engines.Spark(master="spark://127.0.0.1:1"),
        lambda: engines.Dask(address="tcp://127.0.0.1:1"),
    ],
    ids=SYSTEMS,
)
def test_an_unreachable_cluster_says_what_to_do(make):
    with pytest.raises(ab.EngineError, match=r"(?s)answers at \S*127.0.0.1:1 .*private"):
        ab.stream([1]).with_engine(make()).count()


def test_missing_java_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(ab.EngineError, match=r"(?s)needs Java.*Install Java 17"):
        ab.stream([1]).with_engine(engines.Spark()).count()


@pytest.mark.parametrize(
    ("name", "module"), [("ray", "ray"), ("spark", "pyspark"), ("dask", "distributed")]
)
def test_a_missing_extra_says_what_to_do(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ab.MissingExtraError, match=rf"anabranch\[{name}\]"):
        getattr(engines, name.title())()


def test_another_python_on_spark_says_what_to_do(scripts):
    out = scripts.run(
        """
        import anabranch as ab
        engine = ab.engines.Spark(master="local[1]", config={"spark.driver.host": "127.0.0.1"})
        try:
            ab.stream([1]).with_engine(engine).count()
        except ab.EngineError as error:
            print(error)
        """,
        env={"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": other_python()},
    )
    assert "cluster runs Python 3." in out
    assert "Set PYSPARK_PYTHON" in out

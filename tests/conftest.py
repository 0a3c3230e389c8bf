import gc
import os
import subprocess
import sys
import textwrap

import pytest
from data_servers import Kafka, Postgres
from edited_code import load  # noqa: F401
from hypothesis import HealthCheck, settings
from servers import ROOT, s3_server, unavailable

from anabranch.base import stored
from anabranch.vats.store.database import seal

# A stray call to Ray must fail, not start a Ray with defaults that call out.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
# Otherwise each process that imports numpy starts threads that spin for a tenth of a second.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The tests' JVMs are short-lived: with the default compiler and collector they take twice the CPU.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Mark the tests that get a server through a fixture, and a slow one of `StrategySuite`."""
    for item in items:
        if item.name.startswith("test_it_goes_on_after_stops_and_restarts"):
            item.add_marker(pytest.mark.slow)
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if {"postgres", "kafka", "s3"} & set(item.fixturenames) or parameters.get(
            "new_store"
        ) == "postgres":
            item.add_marker(pytest.mark.servers)


def pytest_collection_finish():
    """The collector would otherwise spend a tenth of the run on thousands of tests and modules."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["ANABRANCH_HOME"] = str(tmp_path_factory.mktemp("home"))
    for name in ("ANABRANCH_ENGINE", "ANABRANCH_STAGING"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def only_stored_names(monkeypatch, request):
    """Fail a test whose hosts in this process store something of ours under its path."""
    paths = set()

    def checking_seal(data):
        paths.update(stored.paths_in(data))
        return seal(data)

    monkeypatch.setattr("anabranch.vats.store.tables.seal", checking_seal)
    monkeypatch.setattr("anabranch.vats.store.pages.seal", checking_seal)
    yield
    allowed = {"anabranch.base.stored:find"}
    if request.path.parent.name == "released":  # old pickles are passed on unopened
        allowed |= {row.format_1 for row in stored.names.values()}
    as_user = ("anabranch.examples.", "anabranch.testing.")
    unnamed = {path for path in paths - allowed if not path.startswith(as_user)}
    assert not unnamed, "add these to anabranch/stored_names.py"


@pytest.fixture(scope="session")
def data():
    """Real data that is not ours to ship."""
    shared = ROOT.parent / "shared"
    if not shared.exists():
        pytest.skip("the real data is in ../shared, which is absent")
    if not (shared / "data").is_dir():
        unavailable("../shared is there, but has no folder of data")
    return shared / "data"


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setenv("ANABRANCH_ENGINE", "inline")


class Scripts:
    """Runs programs in a folder of their own, with a TMPDIR of their own."""

    def __init__(self, folder):
        self.folder, self.tmp = folder, folder / "tmp"
        self.tmp.mkdir()
        self.started = []

    def start(self, source, *arguments, env=(), **options):
        (self.folder / "script.py").write_text(textwrap.dedent(source))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [sys.executable, "script.py", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "TMPDIR": str(self.tmp), **dict(env)},
            **{**pipes, **options},
        )
        self.started.append(process)
        return process

    def run(self, source, *arguments, env=()):
        process = self.start(source, *arguments, env=env)
        out, errors = process.communicate(timeout=200)
        assert process.returncode == 0, errors
        return out


@pytest.fixture
def scripts(tmp_path):
    yield (scripts := Scripts(tmp_path))
    for process in scripts.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def kafka():
    with Kafka() as server:
        yield server


@pytest.fixture(scope="session")
def one_s3_server(tmp_path_factory):
    """s3fs keeps its connections, with their address, for as long as a process lives."""
    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(scope="module")
def s3(one_s3_server):
    """While it lasts, s3://data is a bucket."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in one_s3_server.items():
            patch.setenv(name, value)
        yield one_s3_server


@pytest.fixture
def schema(postgres):
    return f"{postgres.url}?schema=s{os.urandom(4).hex()}"


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path):
    return tmp_path / "store" if request.param == "sqlite" else request.getfixturevalue("schema")

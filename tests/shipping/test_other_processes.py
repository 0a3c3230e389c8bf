"""A step may start processes of its own, and a module need not be on `sys.path`."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

POOLS = """
    import dataclasses, multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    import anabranch as ab
    from anabranch import engines

    @dataclasses.dataclass
    class Row:
        n: int

    def prepare(given):
        global factor
        factor = given

    def scale(row):
        return Row(row.n * factor)

    def work(n):
        context = multiprocessing.get_context(sys.argv[1])
        with ProcessPoolExecutor(1, context, prepare, (3,)) as pool:
            row = pool.submit(scale, Row(n)).result()
        assert type(row) is Row
        return row.n

    class Worker:
        def work(self, n):
            with multiprocessing.get_context(sys.argv[1]).Pool(1, prepare, (5,)) as pool:
                return pool.map(scale, [Row(n)])

    if __name__ == "__main__":
        print(ab.stream([1]).map(work).map(work).to_list())
        with ab.Cluster("store", hosts=1) as cluster:
            print(ab.stream([2]).with_engine(engines.Live(cluster=cluster)).map(work).to_list())
            print(ab.wait(cluster.spawn(Worker).work(1)))
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_pool_in_a_step_runs_the_scripts_functions(scripts, start_method):
    assert scripts.run(POOLS, start_method).split() == ["[9]", "[6]", "[Row(n=5)]"]


TEST_FILE = """
import typing
import anabranch as ab

class Pair(typing.NamedTuple):
    n: int

class Maker:
    def make(self):
        return Pair(2)

def test_it(tmp_path):
    assert [type(pair) for pair in ab.stream([1]).map(Pair)] == [Pair]
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        assert type(ab.wait(cluster.spawn(Maker).make(), timeout=20)) is Pair
"""


def test_pytest_may_import_by_path(tmp_path):
    for folder in ("tests/unit", "checks/package", "test"):  # Python has a package called test
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "test_it.py").write_text(TEST_FILE)
    (tmp_path / "checks/package/__init__.py").touch()
    (tmp_path / "pytest.ini").touch()
    command = [sys.executable, "-P", "-m", "pytest", "--import-mode=importlib"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert "3 passed" in run.stdout, run.stdout


TERMINATING = """
    import multiprocessing, os, signal, sys, threading, time
    import anabranch as ab
    from anabranch import engines

    def terminate_a_child(_=None):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10,))
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    def while_it_runs():
        while signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            time.sleep(0.01)
        print(terminate_a_child(), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)

    with ab.Cluster("store", hosts=1) as cluster:
        if sys.argv[1] == "host":
            numbers = ab.stream(range(10)).with_engine(engines.Live(cluster=cluster))
            print(*set(numbers.map(terminate_a_child).to_list()))
        elif sys.argv[1] == "job":
            with ab.stream([1]).with_engine(engines.Live(cluster=cluster)).start():
                assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
                print(terminate_a_child())
        else:
            threading.Thread(target=while_it_runs).start()
            cluster.run()
"""


@pytest.mark.parametrize("parent", ["host", "job", "owner"])
def test_sigterm_ends_a_forked_child_though_its_parent_handles_it(scripts, parent):
    assert scripts.run(TERMINATING, parent).split() == ["-15"]

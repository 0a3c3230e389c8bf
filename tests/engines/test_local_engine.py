"""Worker processes: warm, private, and gone when their client is."""

import os
import pty
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from servers import eventually, is_alive

import anabranch as ab
from anabranch import engines


def worker_pids(engine, folder):
    """Each task waits until there is one on every worker."""

    def meet(_):
        (folder / str(os.getpid())).touch()
        eventually(lambda: len(list(folder.iterdir())) >= engine.workers, 60)
        return os.getpid()

    folder.mkdir()
    return set(ab.stream(range(20)).with_engine(engine).map(meet).to_list())


def test_the_default_uses_every_core_and_stays_warm(tmp_path):
    first, second = (worker_pids(engines.Local(), tmp_path / name) for name in "ab")
    assert len(first) == len(os.sched_getaffinity(0))
    assert first == second
    assert ab.stream([0]).map(lambda _: os.getpid()).first() in first


def test_a_worker_that_died_while_idle_is_replaced():
    pid = ab.stream([0]).map(lambda _: os.getpid()).first()
    os.kill(pid, signal.SIGKILL)
    assert ab.stream([0]).map(lambda _: os.getpid()).first() != pid


def test_a_worker_that_died_between_tasks_leaves_nothing_running():
    def start(_):
        return os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    for pids in ab.stream([0]).map(start):
        worker, sleeper = map(psutil.Process, pids)
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    eventually(lambda: not is_alive(sleeper))


def test_a_death_by_a_signal_without_a_name_is_reported():
    with pytest.raises(ab.WorkerLostError, match=f"signal {signal.SIGRTMIN + 1}"):
        ab.stream([0]).for_each(lambda _: os.kill(os.getpid(), signal.SIGRTMIN + 1))


def test_warm_workers_follow_the_clients_folder_and_environment(tmp_path, monkeypatch):
    probe = ab.stream([0]).map(lambda _: (os.getcwd(), os.environ.get("COLOUR")))
    probe.first()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "red")
    assert probe.first() == (str(tmp_path), "red")


@pytest.mark.slow
def test_jobs_may_overlap():
    nested = [ab.stream(range(n)).map(abs).count() for n in ab.stream(range(6)).map(abs)]
    with ThreadPoolExecutor(4) as threads:
        parallel = list(threads.map(lambda n: ab.stream(range(n)).distinct().count(), range(6)))
    assert nested == parallel == list(range(6))


def test_a_lock_held_by_another_thread_is_not_inherited():
    import logging

    held, done = threading.Event(), threading.Event()

    def hold():
        with logging._lock:
            held.set()
            done.wait()

    engines.Local().close()
    threading.Thread(target=hold).start()
    held.wait()
    try:
        assert ab.stream("a").map(lambda name: logging.getLogger(name).name).to_list() == ["a"]
    finally:
        done.set()


@pytest.mark.slow
def test_a_long_chain_of_stages():
    stream = ab.stream(range(5))
    for _ in range(400):
        stream = stream.distinct().map(lambda x: x + 1)
    assert sorted(stream.to_list()) == [400, 401, 402, 403, 404]


STUCK_JOB = """
    import os, pathlib, re, subprocess
    import anabranch as ab

    def work(n):
        if n == 0:
            subprocess.Popen(["sleep", "600"])
            pathlib.Path("started").touch()
            re.match("(a+)+$", "a" * 99 + "b")  # stuck in C, holding the interpreter's lock
        return n

    kept = ab.stream(range(9)).persist()
    kept.stream().distinct().map(work).write(ab.sinks.text("results/out"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_client(scripts, how):
    client = scripts.start(STUCK_JOB)
    eventually((scripts.folder / "started").exists, 60)
    family = psutil.Process(client.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    assert list(scripts.tmp.iterdir())
    client.send_signal(how)
    client.wait(5)
    eventually(lambda: not any(map(is_alive, family)))
    assert list(scripts.tmp.iterdir()) == list((scripts.folder / "results").iterdir()) == []
    if how == signal.SIGINT:
        assert client.stderr.read().count("Traceback") == 1


@pytest.mark.slow
def test_clean_removes_what_a_killed_tree_left_and_nothing_else(scripts):
    def clean():
        return scripts.run("from anabranch.cli.app import main; main()", "clean")

    client = scripts.start(STUCK_JOB)
    eventually((scripts.folder / "started").exists, 60)
    assert clean() == "nothing to remove\n"
    family = psutil.Process(client.pid).children(recursive=True)
    for process in [psutil.Process(client.pid), *family]:
        process.suspend()
    for process in [*family, client]:
        process.kill()
    client.wait()
    assert "results/.out.anabranch-" in clean()
    assert list(scripts.tmp.iterdir()) == list((scripts.folder / "results").iterdir()) == []


@pytest.mark.slow
def test_an_interrupted_session_can_go_on(scripts):
    scripts.run("""
        import os, signal, tempfile, time
        import anabranch as ab

        client = os.getpid()
        try:
            ab.stream([0]).for_each(lambda _: (os.kill(client, signal.SIGINT), time.sleep(600)))
        except KeyboardInterrupt:
            assert os.listdir(tempfile.gettempdir()) == []
        assert ab.stream(range(9)).distinct().count() == 9
        assert os.listdir(tempfile.gettempdir()) == []
        unfinished = iter(ab.stream([0, 600]).peek(time.sleep))
        next(unfinished)
    """)
    eventually(lambda: not list(scripts.tmp.iterdir()))


@pytest.mark.slow
def test_a_million_keys_fit_a_small_budget(scripts):
    out = scripts.run("""
        import resource
        import anabranch as ab
        from anabranch import collectors as c

        def peak(_):
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

        one = ab.stream([0]).with_engine(ab.engines.Local(workers=1, memory="32MB"))
        before = one.map(peak).first()
        keys = one.flat_map(lambda _: (f"key number {n:040}" for n in range(1_000_000)))
        counts = keys.collect_to_stream(c.frequencies()).map(lambda pair: pair[1])
        assert counts.collect(c.frequencies()) == {1: 1_000_000}
        assert ab.last_report().stages[1].bytes_spilled
        print(one.map(peak).first() - before)
    """)
    assert int(out) < 48  # megabytes; one dict of these keys takes 140


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "shown"), [(0, False), (2, True)])
def test_a_long_job_shows_progress_on_a_terminal(scripts, seconds, shown):
    source = f"""
        import time, anabranch as ab
        from anabranch.streams.running import progress
        if not {shown}:  # on a busy machine even an empty job takes a second
            progress._DELAY = 50
        ab.stream([{seconds}]).for_each(time.sleep)
    """
    ours, theirs = pty.openpty()
    job = scripts.start(source, stderr=theirs, stdout=subprocess.DEVNULL, env={"TERM": "xterm"})
    assert job.wait(60) == 0
    os.write(theirs, b".")
    assert (b"stage 1/1 on local" in os.read(ours, 100_000)) == shown
    os.close(ours)
    os.close(theirs)

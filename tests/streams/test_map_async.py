"""`map_async`, `per_worker`, and what a `map_batches` that diverts gives its function again."""

import asyncio
import itertools
import textwrap
import threading
import time
from collections import Counter

import pytest
from live_jobs import Feed, kill_a_host, on, same, written
from servers import patiently

import anabranch as ab
from anabranch import engines, sinks
from anabranch.streams.tasks import async_calls


@pytest.fixture(params=["inline", "live"])
def stream(request):
    engine = engines.Live(hosts=0) if request.param == "live" else "inline"
    return lambda items: ab.stream(items, partitions=7).with_engine(engine)


class Service:
    """It answers only once `wanted` calls have been under way at the same time."""

    def __init__(self, wanted):
        self.wanted, self.now, self.most, self.lock = wanted, 0, 0, threading.Lock()

    def count(self, change):
        with self.lock:
            self.now += change
            self.most = max(self.most, self.now)

    def blocking(self, n):
        self.count(1)
        patiently(lambda: self.most >= self.wanted)
        time.sleep(n % 3 / 1000)
        self.count(-1)
        return -n

    async def awaited(self, n):
        self.count(1)
        async with asyncio.timeout(20):
            while self.most < self.wanted:
                await asyncio.sleep(0.001)
        await asyncio.sleep(n % 3 / 1000)
        self.count(-1)
        return -n


@pytest.mark.parametrize("method", ["blocking", "awaited"])
def test_so_many_calls_overlap_and_results_keep_their_order(stream, method):
    service = Service(100)
    results = stream(range(500)).map_async(getattr(service, method), concurrency=100)
    assert results.to_list() == [-n for n in range(500)]
    assert service.most == 100


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_timeouts_and_failures_are_retried_and_then_diverted(stream, tmp_path, is_async):
    attempts = Counter()

    def delay(n):
        attempts[n] += 1
        if n == 2 or (n == 3 and attempts[n] == 1):
            raise KeyError(n)
        return 5 * (n == 1)

    async def awaited(n):
        return await asyncio.sleep(delay(n), n)

    function = awaited if is_async else lambda n: time.sleep(delay(n)) or n
    bad = ab.divert(sinks.jsonl(tmp_path / "bad"))
    results = stream(range(5)).map_async(function, timeout=0.3, retries=1, on_error=bad)
    assert results.to_list() == [0, 3, 4]
    entries = [(entry["record"], entry["error"]) for entry in written(tmp_path / "bad")]
    assert entries == [(1, "TimedOutError"), (2, "KeyError")]
    assert attempts == {0: 1, 1: 2, 2: 2, 3: 2, 4: 1}


@pytest.mark.parametrize("error", [KeyError, StopIteration, asyncio.CancelledError, SystemExit])
def test_any_error_fails_the_job_and_names_its_record(stream, error):
    def call(n):
        if n == 77:
            raise error

    with pytest.raises((KeyError, RuntimeError)) as caught:
        stream(range(200)).map_async(call).to_list()
    assert "record: 77" in "".join(caught.value.__notes__)


def test_a_batch_job_reads_an_endless_input_only_a_little_ahead():
    seen = []
    results = ab.stream(itertools.count()).map_async(lambda n: seen.append(n) or n, concurrency=4)
    assert results.limit(3).to_list() == [0, 1, 2]
    assert len(seen) < 1000


def test_a_paused_job_goes_on_with_mended_code(tmp_path):
    def write(function):
        numbers = ab.stream(range(300)).with_engine(engines.Live(tmp_path / "s", hosts=0))
        numbers.map_async(function).write(sinks.jsonl(tmp_path / "out.jsonl"))

    with pytest.raises(ZeroDivisionError):
        write(lambda n: n + 0 // (n - 200))
    write(same)
    assert written(tmp_path / "out.jsonl") == list(range(300))


@pytest.mark.slow
def test_services_that_hang_or_are_down_hold_up_no_other_job(tmp_path, monkeypatch):
    monkeypatch.setattr("anabranch.flows.status.report._SILENCE", 1)
    is_up, feed = threading.Event(), Feed(list(range(1000)))

    def down(n):
        if not is_up.is_set():
            raise ab.UnavailableError("503")
        return n

    with ab.Cluster(tmp_path / "s", hosts=0) as cluster:
        jobs = [
            on(cluster, feed, f"j{n}")
            .map_async(down if n else lambda n: is_up.wait(60) and n)
            .start(sinks.jsonl(tmp_path / f"{n}.jsonl"))
            for n in range(10)
        ]
        on(cluster, feed, "quick").start(sinks.jsonl(tmp_path / "quick.jsonl"))
        patiently(lambda: len(written(tmp_path / "quick.jsonl")) == 1000)
        patiently(lambda: jobs[1].status().state == "waiting")
        assert "503" in jobs[1].status().error
        assert jobs[0].status().nodes["source"].records_out < 200
        patiently(lambda: "mapasync: no answer" in (jobs[0].status().error or ""))
        assert jobs[0].status().nodes["mapasync"].backlog > 0
        is_up.set()
        for n in (0, 1):
            patiently(lambda n=n: written(tmp_path / f"{n}.jsonl") == list(range(1000)))


@pytest.mark.slow
def test_each_result_counts_once_through_kills(tmp_path):
    async def call(n):
        return await asyncio.sleep(0.01, n)

    out = tmp_path / "out.jsonl"
    numbers = ab.stream(range(6000)).with_engine(engines.Live(tmp_path / "s", hosts=2))
    with numbers.map_async(call, concurrency=50).start(sinks.jsonl(out)) as job:
        for kill in range(2):
            patiently(lambda kill=kill: len(written(out)) > 1000 * (kill + 1))
            kill_a_host(job, kill)
        job.wait(60)
    assert written(out) == list(range(6000))


MODELS = """
    import os
    import anabranch as ab

    def note(what):
        with open("log", "a") as file:
            print(what, os.getpid(), file=file)

    class Model:
        def __init__(self):
            note("made")
        async def aclose(self):
            note("closed")

    model = ab.per_worker(Model)

    def use(n):
        return id(model())
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ['"inline"', '"local"', 'ab.engines.Live("s", hosts=2)'])
@pytest.mark.parametrize("imported", [False, True])
def test_each_process_makes_one_object_and_closes_it(scripts, engine, imported):
    (scripts.folder / "models.py").write_text(code := textwrap.dedent(MODELS))
    scripts.run(
        ("from models import *" if imported else code)
        + f"\nnumbers = ab.stream(range(3000)).with_engine({engine}).repartition(4)"
        + "\nassert numbers.map(use).map(lambda made: made == id(model())).all()"
    )
    log = Counter((scripts.folder / "log").read_text().splitlines())
    assert set(log.values()) == {1}
    made = {line.split()[1] for line in log if line.startswith("made")}
    assert made == {line.split()[1] for line in log if line.startswith("closed")} != set()


def diverting(stream, function, folder, records):
    bad = ab.divert(sinks.jsonl(folder / "bad"))
    found = stream(records).repartition(1).map_batches(function, on_error=bad).to_list()
    return found, [entry["record"] for entry in written(folder / "bad")]


@pytest.mark.parametrize("yields, most", [(True, 1), (False, 2)])
def test_map_batches_does_not_go_over_good_records_again_and_again(stream, tmp_path, yields, most):
    seen = Counter()

    def each(batch):
        for n in batch:
            seen[n] += 1
            yield 1 // (n % 40) * 0 + n

    function = each if yields else lambda batch: list(each(batch))
    good, bad = diverting(stream, function, tmp_path, range(1, 100))
    assert (good, bad) == ([n for n in range(1, 100) if n % 40], [40, 80])
    assert max(seen[n] for n in good) == most


def checks_first(batch):
    for n in batch:
        1 // (n % 40)
    yield from batch


def lags(batch):
    held = []
    for n in batch:
        yield from held
        held = [1 // (n % 40) * 0 + n]
    yield from held


def fails_at_the_end(batch):
    yield from batch
    assert all(n % 40 for n in batch[:])


@pytest.mark.parametrize("function", [checks_first, lags, fails_at_the_end])
def test_a_generator_that_is_not_one_for_one_loses_nothing(stream, tmp_path, function):
    found = diverting(stream, function, tmp_path, range(1, 100))
    assert found == ([n for n in range(1, 100) if n % 40], [40, 80])


def test_map_batches_does_not_change_a_record_twice(stream, tmp_path):
    def to_cents(batch):
        for row in batch:
            row["price"] = row["price"] * 100 + 0
        return batch

    rows = [{"price": price} for price in (1, 2, None, 3)]
    good, bad = diverting(stream, to_cents, tmp_path, rows)
    assert ([row["price"] for row in good], bad) == ([100, 200, 300], [{"price": None}])


def test_calls_get_a_thread_after_the_pool_was_full_and_then_idle(monkeypatch):
    monkeypatch.setattr(async_calls, "_IDLE_SECONDS", 0.01)
    before, pool, gate = set(threading.enumerate()), async_calls._Threads(2), threading.Event()
    calls = [pool.run(gate.wait, 10) for _ in range(3)]
    own = {thread for thread in threading.enumerate() if thread.name == "anabranch-call"} - before
    gate.set()
    for thread in own:
        thread.join()
    assert len(own) == 2 and all(call.done() for call in calls)
    assert pool.run(abs, -1).result(10) == (1, None)

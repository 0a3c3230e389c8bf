"""Vats, durable throughout, against a bare SQLite commit, DBOS and a Ray actor."""

import contextlib
import itertools
import os
import signal
import sqlite3
import statistics
import tempfile
import time

import psutil

import anabranch as ab
from anabranch import engines
from bench import inputs
from bench.measure import latencies, race, ratio


class Counter:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return self.count


class Table:
    def __init__(self, size):
        self.rows = ab.Dict((f"key {n}", n) for n in range(size))

    def put(self, key, value):
        previous, self.rows[key] = self.rows[key], value
        return previous


@contextlib.contextmanager
def folder():
    """Beside the inputs, since the system's temporary folder may be in memory."""
    inputs.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as path:
        yield path


def counting(call):
    expected = itertools.count(1)

    def checked():
        if call() != next(expected):
            raise AssertionError("a wrong count")

    return checked


def updating(table, size):
    """Update entries all over the table, checking each one's previous value."""
    model, steps = {}, itertools.count(1)

    def update():
        n = (step := next(steps)) * 7919 % size
        if ab.wait(table.put(f"key {n}", step)) != model.get(n, n):
            raise AssertionError("a wrong entry")
        model[n] = step

    return update


@contextlib.contextmanager
def bare_commit(path):
    with contextlib.closing(sqlite3.connect(f"{path}/bare.sqlite", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; "
            "CREATE TABLE counter (count); INSERT INTO counter VALUES (0)"
        )
        yield lambda: db.execute("UPDATE counter SET count = count + 1")


@contextlib.contextmanager
def dbos_workflow(path):
    """The least that DBOS makes durable: a workflow of one step, on its SQLite defaults."""
    from dbos import DBOS

    url = f"sqlite:///{path}/dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    counter = Counter()

    @DBOS.step()
    def step():
        return counter.add()

    @DBOS.workflow()
    def workflow():
        return step()

    DBOS.launch()
    try:
        yield workflow
    finally:
        DBOS.destroy(destroy_registry=True)


def call():
    """One durable call at a time"""
    with folder() as path, ab.Cluster(f"{path}/store", hosts=1) as cluster:
        counter = cluster.spawn(Counter)
        with bare_commit(path) as commit, dbos_workflow(path) as workflow:
            vat = counting(lambda: ab.wait(counter.add()))
            took = latencies({"SQLite commit": commit, "vat": vat, "DBOS": counting(workflow)})
    ratio("vat / SQLite commit", took["vat"] / took["SQLite commit"], at_most=3)
    ratio("DBOS / vat", took["DBOS"] / took["vat"], at_least=15)


def pipelined():
    """20,000 calls, all sent before any answer is awaited"""
    import ray

    def rebased(counts):
        return [count - counts[0] for count in counts]

    calls = range(20_000)
    with engines.Ray() as engine, folder() as path, ab.Cluster(path, hosts=1) as cluster:
        ab.stream([1]).with_engine(engine).count()  # starts the private Ray
        actor, counter = ray.remote(Counter).remote(), cluster.spawn(Counter)
        contenders = {
            "vat": lambda: rebased(ab.wait(ab.gather([counter.add() for _ in calls]))),
            "Ray actor": lambda: rebased(ray.get([actor.add.remote() for _ in calls])),
        }
        took = race(contenders, list(calls), rounds=3)
    ratio("Ray actor / vat", took["Ray actor"] / took["vat"], at_least=10)


def large_state():
    """One update at a time to an ab.Dict"""
    with folder() as path, ab.Cluster(path, hosts=1) as cluster:
        sizes = {"10 entries": 10, "1,000,000 entries": 1_000_000}
        tables = {name: cluster.spawn(Table, size, name=name) for name, size in sizes.items()}
        updates = {name: updating(tables[name], size) for name, size in sizes.items()}
        took = latencies(updates)
        ratio("large / small", took["1,000,000 entries"] / took["10 entries"], at_most=1.5)

        # An update counts if the store held two generations before or after it.
        during, snapshots, was = [], 0, False
        with contextlib.closing(sqlite3.connect(f"{path}/store.sqlite")) as db:
            ends = [
                f"(SELECT {end}(generation) FROM changes WHERE vat = v.vat)"
                for end in ("MIN", "MAX")
            ]
            query = f"SELECT {' < '.join(ends)} FROM vats v WHERE name = '1,000,000 entries'"
            while snapshots < 2:
                start = time.perf_counter()
                updates["1,000,000 entries"]()
                seconds = time.perf_counter() - start
                [(under_way,)] = db.execute(query).fetchall()
                during += [seconds * 1000] * bool(was or under_way)
                snapshots, was = snapshots + bool(was and not under_way), under_way
    print(f"  {len(during)} updates during 2 compactions; the slowest took {max(during):.0f} ms")
    p99 = statistics.quantiles(during, n=100, method="inclusive")[98]
    ratio("p99 during compaction", p99, at_most=50, unit="ms")


def many_vats():
    """Spawn vats and call each; memory is the host's"""
    memory = {}
    for count in (10_000, 100_000):
        with folder() as path, ab.Cluster(path, hosts=1) as cluster:
            start = time.perf_counter()
            vats = [cluster.spawn(Counter) for _ in range(count)]
            for expected in (1, 2):  # the second round finds them in the store
                if ab.wait(ab.gather(vat.add() for vat in vats)) != [expected] * count:
                    raise AssertionError("a wrong count")
            memory[count] = psutil.Process(cluster.hosts()[0].pid).memory_info().rss / 2**20
            seconds = time.perf_counter() - start
            print(f"  {count:>7,} vats, called twice: {seconds:5.1f} s, {memory[count]:.0f} MB")
    ratio("memory, for ten times the vats", memory[100_000] / memory[10_000])


def recovery():
    """From kill -9 of a host to the next answer, with 100,000 entries of state"""
    with folder() as path, ab.Cluster(path, hosts=2) as cluster:
        update, times = updating(cluster.spawn(Table, 100_000, host="host-0"), 100_000), []
        for _ in range(5):
            for _ in range(3000):
                update()
            start = time.perf_counter()
            os.kill(cluster.hosts()[0].pid, signal.SIGKILL)
            update()
            times.append(time.perf_counter() - start)
    ratio("the slowest of 5", max(times), at_most=2, unit="s")


BENCHMARKS = {run.__name__: run for run in (call, pipelined, large_state, many_vats, recovery)}

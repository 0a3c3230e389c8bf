"""State beyond the budget, rescaling while a job runs, and `Adaptive`."""

import contextlib
import json
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anabranch as ab
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch import strategies as s
from anabranch.base.sizes import MB
from bench.large_state_job import visit
from bench.measure import race, ratio
from bench.nexmark.peers import JVM_OPTIONS, flink_python, need_java, peer
from bench.vats import folder

KEYS = int(os.environ.get("LARGE_STATE_KEYS", "20000000"))


def write_keys(path, name, count, stride, keys=KEYS):
    """Each of the first `count` steps of a stride that visits every key, in two files."""
    path.mkdir(exist_ok=True)
    for half in (0, 1):
        with open(path / f"{name}{half}.txt", "w") as file:
            file.writelines(f"{n * stride % keys}\n" for n in range(half, count, 2))


@contextlib.contextmanager
def program(home):
    command = [sys.executable, "-m", "bench.large_state_job", home, "256MB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield lambda: json.loads(process.stdout.readline())
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def large_state():
    """20 million keys of 200 bytes on two hosts of 256 MB: each once, then half of them again."""
    need_java()
    with folder() as home:
        write_keys(keys := Path(home, "keys"), "a", KEYS, 7919)
        write_keys(keys, "b", KEYS // 2, 104_729)
        inverse = pow(104_729, -1, KEYS)
        with program(home) as answer:
            answer()
            ours, peaks, records, counts = answer()
        assert records == KEYS + KEYS // 2
        assert counts == [1 + (key * inverse % KEYS < KEYS // 2) for key in range(100)]
        size = Path(home, "state/store.sqlite").stat().st_size
        print(f"  anabranch {records / ours:,.0f} records/s, and a store of {size / MB:,.0f} MB")
        ratio("the larger host's peak memory", max(peaks) / MB, at_most=512, unit="MB")

        write_keys(keys, "c", KEYS // 4, 15_485_863)
        waits = []
        for seconds in (12, 5, 3, 0):
            start = time.perf_counter()
            with program(home) as answer:
                assert answer() in (2, 3)
                waits.append(time.perf_counter() - start)
                time.sleep(seconds)
        print("  first answers:", *(f"{wait:.2f} s" for wait in waits))
        ratio("first answer after kill -9", max(waits), at_most=3, unit="s")

        for path in keys.glob("c*"):
            path.unlink()
        with peer(flink_python(), "bench.flink_rocksdb", JVM_ARGS=JVM_OPTIONS) as flink:
            theirs = flink.call("seconds", str(keys), "512m", limit := 1.5 * ours)
        bound, theirs = ("", theirs) if theirs else ("was stopped, below ", limit)
        print(f"  Flink SQL with RocksDB {bound}{records / theirs:,.0f} records/s")
        ratio("uniform keys / Flink with RocksDB", theirs / ours, at_least=1)


def hot_set():
    """100,000 hot keys among 600,000, with a budget that holds only the hot ones, and with none."""
    hot, cold, records = 100_000, 500_000, 2_000_000

    def run(cluster, path):
        lines = ab.read_text(path).with_engine(engines.Live(cluster=cluster))
        return lines.stateful_map(str, visit, initial=tuple, name="visits").start()

    def timed(cluster, path):
        """Only the records are timed, and not the deployment before them."""
        rounds[path] += 1
        os.link(source, path / f"round{rounds[path]}.txt")
        job = run(cluster, path)
        start = time.perf_counter()
        job.wait()
        seconds = time.perf_counter() - start
        assert ab.wait(job.state("visits").get("0"))[0] == 1 + rounds[path] * records // hot
        return seconds

    with folder() as home, contextlib.ExitStack() as stack:
        source, rounds, jobs = Path(home, "hot.txt"), {}, []
        source.write_text("".join(f"{n * 7919 % hot}\n" for n in range(records)))
        for memory in (None, "64MB"):
            write_keys(path := Path(home, f"keys {memory}"), "all", hot + cold, 7919, hot + cold)
            cluster = stack.enter_context(ab.Cluster(f"{path} state", hosts=2, memory=memory))
            run(cluster, path).wait()
            jobs.append((cluster, path))
            rounds[path] = 0
        times = [[timed(*job) for job in jobs] for _ in range(4)][1:]
    free, budgeted = (sorted(column)[1] for column in zip(*times, strict=True))
    print(f"  {records / free:,.0f} records/s in memory, {records / budgeted:,.0f} with the budget")
    ratio("a hot set / the rate in memory", free / budgeted, at_least=0.8)


def key_of_line(line):
    return line.partition(" ")[0]


def waited(state, line):
    key, _, sent = line.partition(" ")
    return visit(state, key)[0], (time.time(), time.time() - float(sent)) if sent else None


def rescaling():
    """How long records wait, at 2,000 a second, while 2 million keys of 200 bytes move."""
    keys, stopping = 2_000_000, threading.Event()

    def send():
        luck = random.Random(1)
        with open(path / "live.txt", "a", buffering=1) as file:
            while not stopping.wait(0.01):
                file.write("".join(f"{luck.randrange(keys)} {time.time()}\n" for _ in range(20)))

    with folder() as home:
        write_keys(path := Path(home, "keys"), "all", keys, 7919, keys)
        live = engines.Live(Path(home, "state"), hosts=2, memory="256MB")
        lines = ab.read_text(path, follow=True).with_engine(live)
        waits = lines.stateful_map(key_of_line, waited, initial=tuple, name="visits").filter(bool)
        with waits.start(sinks.jsonl(out := Path(home, "waits"))) as job:
            while job.status().nodes["visits"].records_out < keys:
                time.sleep(0.2)
            (sender := threading.Thread(target=send)).start()
            changes = {
                "no change": lambda: time.sleep(3),
                "2 to 4 workers": lambda: job.rescale("visits", workers=4),
                "2 to 3 hosts": lambda: job.cluster.scale(3),
                "3 to 2 hosts": lambda: job.cluster.scale(2),
                "4 to 2 workers": lambda: job.rescale("visits", workers=2),
            }
            spans = {}
            try:
                for name, change in changes.items():
                    time.sleep(3)
                    start = time.time()
                    change()
                    spans[name] = start, time.time()
                time.sleep(3)
            finally:
                stopping.set()
                sender.join()
            assert sum(1 for _ in job.state("visits").items()) == keys
        seen = list(ab.read_jsonl(out).with_engine("inline"))
    longest = {}
    for name, (start, end) in spans.items():
        longest[name] = max(wait for at, wait in seen if start < at < end + 2.9)
        print(f"  {name:<20} took {end - start:5.1f} s; the longest wait was {longest[name]:.2f} s")
    for word, what in (("workers", "job.rescale"), ("hosts", "cluster.scale")):
        worst = max(wait for name, wait in longest.items() if word in name)
        ratio(f"the longest wait during {what}", worst, at_most=1, unit="s")


def slow_count(count, record):
    time.sleep(0.001)
    return count + 1


def adaptive():
    """A count whose step sleeps 1 ms, on 8 hosts. A hot key has half of the records, and moves."""
    luck, count = random.Random(1), 24_000
    even = [luck.randrange(10_000) for _ in range(count)]
    skewed = [f"hot {n * 4 // count}" if luck.random() < 0.5 else k for n, k in enumerate(even)]

    def counted(strategy, keys):
        flow = ab.Workflow(f"count {time.time()}")
        counts = ops.KeyedReduce(str, slow_count, int, merge=operator.add, running=False)
        flow.source(sources.items(keys)) >> flow.node(counts, strategy=strategy, name="counts")
        (job := flow.deploy(cluster)).wait()
        total = sum(n for _, n in job.state("counts").items())
        job.delete()
        return total

    with folder() as home, ab.Cluster(f"{home}/store", hosts=8) as cluster:
        for name, keys, least in (("a moving hot key", skewed, 2), ("no skew", even, 0.95)):
            contenders = {
                f"{kind.__name__}, {name}": lambda kind=kind, keys=keys: counted(kind(), keys)
                for kind in (s.Keyed, s.Adaptive)
            }
            keyed, ours = race(contenders, count, rounds=5 if least < 1 else 1).values()
            ratio(f"Adaptive / Keyed, {name}", keyed / ours, at_least=least)


BENCHMARKS = {f.__name__: f for f in (large_state, hot_set, rescaling, adaptive)}

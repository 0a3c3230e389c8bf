"""Live streams where the work is uneven: overlapping windows, records that expand, and no input."""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from operator import itemgetter
from pathlib import Path

import psutil

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from bench.live import TimedEvents
from bench.measure import race, ratio
from bench.vats import folder
from bench.workflows import warm_cluster

EVENTS, LINES, WORDS_IN_A_LINE = 600_000, 100_000, 10


def outputs_of(stream):
    """Run a job to its end, and give the count of its outputs."""
    (job := stream.start()).wait()
    count = job.status().nodes["sink"].records_in
    job.delete()
    return count


def overlaps():
    """A count in windows that start each minute: 1,000 keys, and 60 events of each in a minute."""

    def counted(overlap):
        events = ab.read(TimedEvents(0, EVENTS)).with_engine(
            engines.Live(cluster=cluster, readers=2)
        )
        windows = events.with_time(itemgetter(1)).window(ab.sliding(minutes=overlap, every=60))
        counts = windows.group_by(itemgetter(0), c.count())
        return counts.map(itemgetter(1)).collect(c.sum()) / overlap

    with warm_cluster() as (cluster, _):
        few, many = race(
            {f"{n} overlaps": lambda n=n: counted(n) for n in (2, 60)}, EVENTS, rounds=3
        ).values()
    ratio("60 overlaps / 2 overlaps", many / few, at_most=1.5)


def count_word(count, word):
    return count + 1, (word, count + 1)


def expanding():
    """Lines of one file, flat_map into words, and a running count of each word."""

    def plain_loop():
        counts, outputs = {}, 0
        with open(path) as lines:
            for line in lines:
                for word in line.split():
                    counts[word], _ = count_word(counts.get(word, 0), word)
                    outputs += 1
        return outputs

    def live():
        # Under an earlier job's name, new code would have the hosts restarted.
        engine = engines.Live(cluster=cluster, name=f"words {time.time()}")
        words = ab.read_text(path).with_engine(engine).flat_map(str.split)
        return outputs_of(words.stateful_map(lambda word: word, count_word, initial=int))

    with warm_cluster() as (cluster, home):
        luck, vocabulary = random.Random(1), [f"word{n}" for n in range(10_000)]
        lines = (" ".join(luck.choices(vocabulary, k=WORDS_IN_A_LINE)) for _ in range(LINES))
        (path := Path(home, "words.txt")).write_text("\n".join(lines))
        contenders = {"the plain loop": plain_loop, "anabranch": live}
        plain, ours = race(contenders, LINES * WORDS_IN_A_LINE, rounds=3).values()
    ratio("flat_map and a keyed step / the loop", plain / ours, at_least=0.5)


def one_file():
    """A windowed count of one JSON Lines file, with the other host helping and without."""

    def counted(readers):
        live = engines.Live(cluster=cluster, readers=readers)
        timed = ab.read_jsonl(path).with_engine(live).with_time(itemgetter("t"))
        counts = timed.window(ab.tumbling(60)).group_by(itemgetter("key"), c.count())
        return counts.map(itemgetter(1)).collect(c.sum())

    with warm_cluster() as (cluster, home):
        events = ({"key": n * 7919 % 100, "t": n / 1000, "note": "x" * 40} for n in range(EVENTS))
        (path := Path(home, "events.jsonl")).write_text("\n".join(map(json.dumps, events)))
        contenders = {"one host reads": lambda: counted(1), "shared": lambda: counted(None)}
        alone, shared = race(contenders, EVENTS, rounds=3).values()
    ratio("shared / one host", alone / shared)


def _peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def large_records():
    """50,000 small records, then 1,000 that each become 1 MB and cross a shuffle."""
    with warm_cluster() as (cluster, _):
        numbers = ab.stream(range(51_000), partitions=1).with_engine(engines.Live(cluster=cluster))
        loaded = numbers.map(lambda n: (n % 100, "x" * (1_000_000 if n >= 50_000 else 8)))
        sizes = loaded.stateful_map(itemgetter(0), lambda _, pair: (0, len(pair[1])), initial=int)
        if sizes.collect(c.sum()) != 1000 * 1_000_000 + 50_000 * 8:
            raise AssertionError("a wrong result")
        peak = max(_peak_megabytes(host.pid) for host in cluster.hosts())
    ratio("1 MB records: the largest host", peak, at_most=400, unit="MB")


def _used():
    """Give the bytes that this process and its hosts have written, and their seconds of CPU."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    written = sum(process.io_counters().write_bytes for process in processes)
    return written, sum(sum(process.cpu_times()[:2]) for process in processes)


def idle():
    """A followed file that stays as it is, with ttl=, idle= and an open window, for 20 seconds."""
    with folder() as home:
        (path := Path(home, "in.jsonl")).write_text(f"{time.time()}\n")
        times = ab.read_jsonl(path, follow=True).with_engine(engines.Live(f"{home}/store", hosts=2))
        seen = times.stateful_map(bool, lambda n, t: (n + 1, t), initial=int, ttl=3600)
        windows = seen.with_time(float, idle=1).window(ab.session(hours=1))
        with windows.group_by(bool, c.count()).start(sinks.text(f"{home}/out.txt")) as job:
            before = []  # from 5 s on, since starting the job and asking to wait both commit
            threading.Timer(5, lambda: before.extend(_used())).start()
            with contextlib.suppress(ab.TimedOutError):
                job.wait(25)
            written, seconds = ((b - a) / 20 for a, b in zip(before, _used(), strict=True))
    ratio("idle: written", written / 1000, at_most=1, unit="KB/s")
    ratio("idle: CPU of all processes", 100 * seconds, at_most=1, unit="%")


SMALL_JOB = """
import sys, time
start = time.perf_counter()
import anabranch as ab
from anabranch import engines, sinks
stream = ab.stream(range(10)).with_engine(engines.Live(sys.argv[1] + "/store", hosts=2))
totals = stream.stateful_map(bool, lambda total, n: (total + n, total + n), initial=int)
totals.write(sinks.jsonl(sys.argv[1] + "/out.jsonl"))
print(time.perf_counter() - start)
"""


def start_and_stop():
    """A job of ten records in a new store, from before the imports, with two hosts to start."""
    seconds = []
    for _ in range(8):
        with folder() as home:
            output = subprocess.check_output([sys.executable, "-c", SMALL_JOB, home])
            if Path(home, "out.jsonl").read_text().split().count("45") != 1:
                raise AssertionError("a wrong result")
        seconds.append(float(output))
    print(f"  {min(seconds[1:]):.2f} to {max(seconds[1:]):.2f} s")
    ratio("starting and stopping", statistics.median(seconds[1:]), at_most=0.5, unit="s")


BENCHMARKS = {
    f.__name__: f for f in (overlaps, expanding, one_file, large_records, idle, start_and_stop)
}

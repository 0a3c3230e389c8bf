"""Live streams, exactly-once and synced to disk throughout.

`python -m bench.live PEER ARGUMENTS...` runs one process of a peer.
"""

import array
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from operator import itemgetter
from pathlib import Path

import psutil

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from bench import keyed
from bench.keyed import KEYS, PER_SECOND, WINDOW
from bench.measure import ratio
from bench.vats import folder
from bench.workflows import EVENTS, ours, rates, timed, warm_cluster

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
from data_servers import Kafka
from servers import eventually

MESSAGES = 1_000_000


def running_total(state, event):
    state = state[0] + 1, state[1] + event[1]
    return state, (event[0], state)


def totals(stream):
    return stream.stateful_map(itemgetter(0), running_total, initial=lambda: (0, 0))


def run(build, source):
    with warm_cluster() as (cluster, _):
        stream = ab.read(source).with_engine(engines.Live(cluster=cluster, readers=2))
        build(ab.stream([]).with_engine(engines.Live(cluster=cluster))).count()  # imports

        def finish():
            (job := build(stream).start()).wait()
            return job

        job, seconds = timed(finish)
        return seconds, job.status().nodes


def shorthand():
    """The keyed job, written with stateful_map, beside the workflow that is wired by hand."""

    def as_stream():
        seconds, nodes = run(totals, keyed.Events(10_000, EVENTS))
        return seconds, nodes["sink"].records_in

    speeds = rates({"stateful_map": as_stream, "by hand": lambda: ours(10_000)}, rounds=5)
    ratio("time, over the workflow's", speeds[1] / speeds[0], at_most=1.2)


class TimedEvents(keyed.Events):
    def batches(self, partition):
        return (
            keyed.SourceBatch(keyed.timed_events(start))
            for start in keyed.starts(partition, self.count)
        )


def counts(stream):
    return stream.window(ab.tumbling(WINDOW), time=itemgetter(1)).group_by(itemgetter(0), c.count())


def windows():
    """A tumbling count by event time: 1,000 keys, and 60 events of each in a window."""

    def here():  # one output for each event that was counted, so that the count is checked
        seconds, nodes = run(
            lambda s: counts(s).flat_map(lambda r: range(r[1])), TimedEvents(0, EVENTS)
        )
        return seconds, nodes["sink"].records_in

    def bytewax(recovery, processes):
        with folder() as path:
            return keyed.on_bytewax(0, EVENTS, path if recovery else None, processes)

    peers = {
        f"Bytewax, {n} process{'es' * (n > 1)}{', recovery' * safe}": lambda n=n, safe=safe: (
            bytewax(safe, n)
        )
        for n, safe in ((1, True), (2, True), (2, False))
    }
    speeds = rates({"anabranch": here} | peers)
    ratio("over the fastest Bytewax", speeds[0] / max(speeds[1:]), at_least=3)


def enrich(value):
    return {"id": value["id"], "total": value["price"] * value["count"]}


def kafka():
    """Kafka to Kafka, exactly once: JSON in, one function, JSON out. Four partitions."""

    def contender(peer, processes):
        def go():
            copy = server.topic(4)
            with folder() as path:
                command = [
                    sys.executable,
                    "-Wignore",
                    "-m",
                    __name__,
                    peer,
                    server.brokers,
                    topic,
                    copy,
                    path,
                ]
                children = [subprocess.Popen(command) for _ in range(processes)]
                try:
                    seconds = _writing_span(server, copy)
                    time.sleep(2)
                finally:
                    for child in children:
                        child.terminate()
                    for child in children:
                        child.wait()
            found = server.messages(copy)
            assert sorted(json.loads(m.value())["id"] for m in found) == list(range(MESSAGES))
            return seconds

        return go

    with Kafka() as server:
        topic = server.topic(4)
        values = (
            {"id": n, "price": n % 100, "count": 3, "note": "x" * 40} for n in range(MESSAGES)
        )
        server.put(topic, values, lambda value: value["id"] % 4)
        contenders = {"anabranch": contender("ours", 1)}
        contenders |= {
            f"Quix Streams, {n} process{'es' * (n > 1)}": contender("quix", n) for n in (1, 2)
        }
        times = {name: [] for name in contenders}
        for _ in range(4):
            for name, go in contenders.items():
                times[name].append(go())
    speeds = {name: MESSAGES / statistics.median(own[1:]) for name, own in times.items()}
    for name, speed in speeds.items():
        print(f"  {name:<44}{speed / 1000:8.0f} k messages/s")
    ratio(
        "over the faster Quix Streams", speeds.pop("anabranch") / max(speeds.values()), at_least=1
    )


def _writing_span(server, topic):
    """The seconds from the first message being written to the last, so that the wait for a peer's
    next commit is not held against it."""
    from confluent_kafka import TopicPartition

    consumer = server.client("Consumer", group_id="bench", isolation_level="read_uncommitted")

    def reach(count):
        ends = (consumer.get_watermark_offsets(TopicPartition(topic, n))[1] for n in range(4))
        return sum(ends) >= count and time.perf_counter()

    start = eventually(lambda: reach(1), 120)
    return eventually(lambda: reach(MESSAGES), 300) - start


def _ours_process(brokers, topic, copy, path):
    live = engines.Live(f"{path}/store", hosts=2)
    records = ab.read_kafka(topic, brokers=brokers).with_engine(live)
    records.map(enrich).write(sinks.kafka(copy, brokers=brokers))


def _quix_process(brokers, topic, copy, path):
    from quixstreams import Application

    app = Application(
        brokers,
        consumer_group=copy,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=1.0,
        state_dir=path,
        loglevel="ERROR",
    )
    app.dataframe(app.topic(topic)).apply(enrich).to_topic(app.topic(copy))
    app.run()


class Paced(ab.PolledSource):
    """Event n is due at a fixed time, which it carries. With no rate, all are due at once."""

    every = 0.002

    def __init__(self, rate, count, start):
        self.rate, self.count, self.start = rate, count, start

    def partitions(self):
        return [0, 1]

    def poll(self, partition, position):
        first, gap = position or 0, 2 / self.rate if self.rate else 0
        due = int((time.time() - self.start) / gap) if gap else self.count
        stop = max(first, min(due, first + 4000, self.count // 2))
        return [(str(i * 7919 % 10_000), self.start + i * gap) for i in range(first, stop)], stop


def stamped(state, event):
    return state + 1, event[1]


class Delays(ab.Appender):
    """Syncs each batch to disk, and then notes how old its events are."""

    def __init__(self, path):
        self.path = path

    def encode(self, records, memo):
        return array.array("d", records).tobytes(), None

    def append(self, writer, number, pieces, position):
        with open(f"{self.path}/{writer}.events", "ab") as file:
            file.write(data := b"".join(pieces))
            file.flush()
            os.fsync(file.fileno())
        with open(f"{self.path}/{writer}.times", "a") as file:
            print(time.time(), len(data) // 8, file=file)


def _delays(rate, count):
    with warm_cluster() as (cluster, path):
        totals(ab.stream([]).with_engine(engines.Live(cluster=cluster))).count()
        source = Paced(rate, count, time.time() + 0.5 * bool(rate))
        stream = ab.read(source).with_engine(engines.Live(cluster=cluster))
        with stream.stateful_map(itemgetter(0), stamped, initial=int).start(Delays(path)) as job:
            time.sleep(count / rate + 0.5 if rate else 0)
            while job.status().nodes["sink"].records_out < count:
                time.sleep(0.2)
        delays = []
        for file in Path(path).glob("*.events"):
            due = iter(array.array("d", file.read_bytes()))
            for at, number in map(str.split, file.with_suffix(".times").read_text().splitlines()):
                delays += [
                    (t - source.start, float(at) - t) for t in itertools.islice(due, int(number))
                ]
        return delays


def latency():
    """From an event being due to its result being synced by the sink, through a keyed step."""
    full = statistics.median(EVENTS / max(map(itemgetter(1), _delays(0, EVENTS))) for _ in range(3))
    print(f"  {'full load':<44}{full / 1000:8.0f} k events/s")
    p99s = []
    for _ in range(3):
        delays = [delay for due, delay in _delays(full / 2, int(full * 3) * 2) if due > 2]
        cuts = statistics.quantiles(delays[::7], n=100)
        print(
            f"  {'half of that, for 10 s':<44}{cuts[49] * 1000:8.1f} ms (p99 {cuts[98] * 1000:.1f})"
        )
        p99s.append(cuts[98] * 1000)
    ratio("latency at half load, p99", statistics.median(p99s), at_most=25, unit="ms")


def flat():
    """The peak of the hosts' memory and of the store, over 34 windows and over 334."""
    peaks = []
    for count in (EVENTS, 10 * EVENTS):
        with warm_cluster() as (cluster, path):
            stream = ab.read(TimedEvents(0, count)).with_engine(
                engines.Live(cluster=cluster, readers=2)
            )
            job, memory, store = counts(stream).start(), 0, 0
            hosts = [psutil.Process(host.pid) for host in cluster.hosts()]
            while job.status().state == "running":
                memory = max(memory, sum(host.memory_info().rss for host in hosts))
                store = max(store, sum(file.stat().st_size for file in Path(path).rglob("*")))
                time.sleep(0.1)
            assert job.status().nodes["sink"].records_in == KEYS * -(
                -count // (WINDOW * PER_SECOND)
            )
        print(f"  {f'{count:,} events':<44}{memory / 1e6:8.0f} MB, store {store / 1e6:.1f} MB")
        peaks.append((memory, store))
    for name, short, long in zip(("memory", "store"), *peaks, strict=True):
        ratio(f"{name} over ten times as many windows", long / short, at_most=1.5)


BENCHMARKS = {f.__name__: f for f in (shorthand, windows, kafka, latency, flat)}

if __name__ == "__main__":
    {"ours": _ours_process, "quix": _quix_process}[sys.argv[1]](*sys.argv[2:])

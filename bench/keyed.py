"""The keyed job, (count, sum) for each key, as a workflow, directly on vats, and on Bytewax.

Each calls one Python function of the user's for each event, and reads the same two partitions.

`python -m bench.keyed KEYS EVENTS FOLDER PROCESS PORT...` runs one process of Bytewax. With 0
keys it counts timed events in tumbling windows instead.
"""

import datetime
import socket
import subprocess
import sys
import time
from operator import itemgetter

import anabranch as ab
from anabranch import sinks
from anabranch import strategies as s
from anabranch.connectors.source import SourceBatch

BATCH, PARTITIONS = 1000, 2
KEYS, PER_SECOND, WINDOW = 1000, 1000, 60


def starts(partition, count):
    return range(partition * BATCH, count, PARTITIONS * BATCH)


def events(start, keys):
    return [(str(i * 7919 % keys), i % 100) for i in range(start, start + BATCH)]


def timed_events(start):
    return [(str(i * 7919 % KEYS), i / PER_SECOND) for i in range(start, start + BATCH)]


def step(state, value):
    return state[0] + 1, state[1] + value


def expected(keys, count):
    states = {}
    for start in range(0, count, BATCH):
        for key, value in events(start, keys):
            states[key] = step(states.get(key, (0, 0)), value)
    return states


class Events(ab.Source):
    def __init__(self, keys, count):
        self.keys, self.count = keys, count

    def partitions(self):
        return list(range(PARTITIONS))

    def read(self, partition):
        return (event for batch in self.batches(partition) for event in batch.records)

    def batches(self, partition):
        return (SourceBatch(events(start, self.keys)) for start in starts(partition, self.count))


class CountAndSum(ab.Operation):
    strategy, key = s.Keyed(), itemgetter(0)

    def initial(self):
        return 0, 0

    def react(self, state, record, ctx):
        state = state[0] + 1, state[1] + record[1]
        ctx.emit((record[0], state))
        return state


def workflow(name, keys, count, sink=None):
    flow = ab.Workflow(name)
    totals = flow.source(Events(keys, count), readers=PARTITIONS) >> flow.node(
        CountAndSum(), name="totals"
    )
    totals >> flow.sink(sink or sinks.discard())
    return flow


class Keeper:
    def __init__(self):
        self.states = ab.Dict()

    def take(self, batch):
        keys, get, put = self.states.edit(list(map(itemgetter(0), batch)))
        outputs = []
        for key, record in zip(keys, batch, strict=True):
            put(key, state := step(get(key, (0, 0)), record[1]))
            outputs.append((key, state))
        return len(outputs)


class Feeder:
    """By hand: a fixed window of batches in flight, and the position in its state."""

    def run(self, keepers, keys, starts):
        self.keepers, self.keys, self.starts = keepers, keys, starts
        self.position = self.outputs = 0
        done, self.resolver = ab.promise()
        for _ in range(128):
            ab.export(self).feed()
        return done

    def feed(self, counts=()):
        self.outputs += sum(counts)
        if self.position < len(self.starts):
            batch = events(self.starts[self.position], self.keys)
            self.position += 1
            parts = ab.scatter(batch, itemgetter(0), self.keepers)
            ab.when(ab.gather(keeper.take(part) for keeper, part in parts), self.feed)
        elif self.outputs == len(self.starts) * BATCH:
            self.resolver.resolve(self.outputs)


def on_vats(cluster, keys, count):
    keepers = [cluster.spawn(Keeper, host=host.name) for host in cluster.hosts()]
    feeders = [cluster.spawn(Feeder, host=f"host-{n}") for n in range(PARTITIONS)]
    runs = (feeder.run(keepers, keys, starts(n, count)) for n, feeder in enumerate(feeders))
    return sum(ab.wait(ab.gather(runs)))


def on_bytewax(keys, count, folder, processes):
    """Give the seconds from its first batch to its end, and its count of outputs."""
    if folder:
        from bytewax.recovery import init_db_dir

        init_db_dir(folder, processes)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(processes)]
    ports = [str(listener.getsockname()[1]) for listener in listeners]
    for listener in listeners:
        listener.close()
    command = [sys.executable, "-m", __name__, str(keys), str(count), str(folder or "")]
    children = [
        subprocess.Popen([*command, str(n), *ports], stdout=subprocess.PIPE, text=True)
        for n in range(processes)
    ]
    reports = [list(map(float, child.communicate()[0].split()[-3:])) for child in children]
    starts, ends, outputs = zip(*reports, strict=True)
    return max(ends) - min(starts), sum(outputs)


def _bytewax_process(keys, count, folder, process, ports):
    from bytewax import operators
    from bytewax.dataflow import Dataflow
    from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
    from bytewax.outputs import DynamicSink, StatelessSinkPartition
    from bytewax.recovery import RecoveryConfig
    from bytewax.testing import cluster_main, run_main

    seen = {"start": float("inf"), "outputs": 0}

    class Partition(StatefulSourcePartition):
        def __init__(self, partition, position):
            self.starts, self.position = starts(partition, count), position or 0

        def next_batch(self):
            seen["start"] = min(seen["start"], time.time())
            if self.position == len(self.starts):
                raise StopIteration
            self.position += 1
            start = self.starts[self.position - 1]
            return events(start, keys) if keys else timed_events(start)

        def snapshot(self):
            return self.position

    class Source(FixedPartitionedSource):
        def list_parts(self):
            return list(map(str, range(PARTITIONS)))

        def build_part(self, step_id, for_part, resume_state):
            return Partition(int(for_part), resume_state)

    class Discard(DynamicSink, StatelessSinkPartition):
        def build(self, step_id, worker_index, worker_count):
            return self

        def write_batch(self, items):
            seen["outputs"] += len(items)

    def mapper(state, value):
        state = (state[0] + 1, state[1] + value) if state else (1, value)
        return state, state

    flow = Dataflow("keyed")
    given = operators.input("events", flow, Source())
    totals = operators.stateful_map("totals", given, mapper) if keys else _bytewax_windows(given)
    operators.output("discard", totals, Discard())
    options = {
        "epoch_interval": datetime.timedelta(seconds=1),
        "recovery_config": RecoveryConfig(folder) if folder else None,
    }
    if len(ports) == 1:
        run_main(flow, **options)
    else:
        cluster_main(flow, [f"127.0.0.1:{port}" for port in ports], process, **options)
    print(seen["start"], time.time(), seen["outputs"])


def _bytewax_windows(given):
    from bytewax import operators
    from bytewax.operators import windowing

    def moment(seconds):
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC)

    # Its clock is for each key, not for each partition, so it must wait for the slower partition.
    clock = windowing.EventClock(moment, datetime.timedelta(seconds=10 * WINDOW))
    windows = windowing.TumblingWindower(datetime.timedelta(seconds=WINDOW), moment(0))
    counted = windowing.fold_window(
        "counts", given, clock, windows, int, lambda n, _: n + 1, int.__add__, ordered=False
    )
    return operators.flat_map("each", counted.down, lambda result: range(result[1][1]))


if __name__ == "__main__":
    keys, count, folder, process, *ports = sys.argv[1:]
    _bytewax_process(int(keys), int(count), folder, int(process), ports)

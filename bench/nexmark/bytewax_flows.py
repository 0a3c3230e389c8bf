"""Run a query on a Bytewax cluster, with recovery and a snapshot each second. A peer process."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import orjson
from bytewax import operators as op
from bytewax.connectors.files import DirSource
from bytewax.dataflow import Dataflow
from bytewax.outputs import DynamicSink, StatelessSinkPartition
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.testing import TestingSink, cluster_main

from bench.nexmark.bytewax_queries import QUERIES, UPDATING
from bench.nexmark.commands import serve

BATCH = 1000
ADDRESSES = ["127.0.0.1:2101", "127.0.0.1:2102"]  # free, since the network namespace is our own


class Discard(DynamicSink, StatelessSinkPartition):
    def build(self, step_id, worker_index, worker_count):
        return self

    def write_batch(self, items):
        pass


def run_process(number, query, folder, store, keep):
    """Give the times of its first batch and of its end, and its output if that is to be kept."""
    batch_times, output = [], []

    def parse(lines):
        batch_times.append(time.monotonic())
        return list(map(orjson.loads, lines))

    flow = Dataflow("nexmark")
    lines = op.input("lines", flow, DirSource(Path(folder), batch_size=BATCH))
    results = QUERIES[query](op.flat_map_batch("parse", lines, parse))
    op.output("output", results, TestingSink(output) if keep else Discard())
    recovery = RecoveryConfig(store)
    cluster_main(
        flow, ADDRESSES, number, epoch_interval=timedelta(seconds=1), recovery_config=recovery
    )
    return batch_times[0], time.monotonic(), output


def run(query, folder, *, keep):
    processes, spawn = len(ADDRESSES), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as store, ProcessPoolExecutor(processes, spawn) as pool:
        init_db_dir(store, processes)
        runs = [pool.submit(run_process, n, query, folder, store, keep) for n in range(processes)]
        starts, ends, outputs = zip(*(run.result() for run in runs), strict=True)
    return max(ends) - min(starts), [item for output in outputs for item in output]


def seconds(query, folder):
    return run(query, folder, keep=False)[0]


def rows(query, folder):
    _, output = run(query, folder, keep=True)
    if query in UPDATING:
        return [row for latest in dict(output).values() for row in latest]
    return output


if __name__ == "__main__":
    serve(seconds, rows)

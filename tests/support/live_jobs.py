"""What the tests of live streams share."""

import json
import os
import signal
from pathlib import Path

from servers import eventually

import anabranch as ab
from anabranch import engines


class Feed(ab.PolledSource):
    """Endless partitions that are lists, which a test appends to."""

    def __init__(self, *lists):
        self.lists = list(lists)

    def partitions(self):
        return range(len(self.lists))

    def poll(self, partition, position):
        records = self.lists[partition][position or 0 :][:7]
        return records, (position or 0) + len(records)


def on(cluster, source, name="stream", **options):
    stream = source if isinstance(source, ab.Stream) else ab.read(source)
    return stream.with_engine(engines.Live(cluster=cluster, name=name, **options))


def same(record):
    return record


def count(n, record):
    return n + 1, (record, n + 1)


def written(path):
    """The whole lines of a JSON Lines file or folder, which may be growing."""
    path = Path(path)
    files = sorted(path.iterdir()) if path.is_dir() else [path] * path.exists()
    return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]


def kill_a_host(job, number):
    os.kill(eventually(lambda: job.cluster.hosts()[number].pid), signal.SIGKILL)


def holds(folder, text):
    return any(
        text.encode() in file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    )

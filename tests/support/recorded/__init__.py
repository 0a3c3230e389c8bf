"""The programs whose stores are recorded in tests/released/format-N.

The stores name these modules, their classes and their functions, and hold a fingerprint of each
step that has no name. So add a new program rather than edit one, and use only the public API.

A program works in the current folder, and has:

- `begin(cluster)`, which takes it half way, and returns when it can get no further;
- `finish(cluster)`, which goes on from any commit, and checks the results against plain Python;
- `WAITING`, the tables that must have rows at the half-way point;
- optionally `moments(commits, halfway)`, which picks further commits to keep, by name;
- optionally `surroundings()`, a context manager for what it needs before the store is opened;
- optionally `SIMULATED = False`, to be recorded with `hosts=0` and not on the simulator;
- optionally `TURNS_IN_A_COMMIT`, by default 1, so that each message is in the store at some time;
- optionally `MEMORY`, each simulated host's budget in bytes;
- optionally `ONLY_HALFWAY = True`, if `finish` can go on only from there.

The file `SECOND_HALF` is made between the two calls. Except in `unnamed`, a job has at most one
unnamed step of a kind, since the fingerprint of a step has the path of its source file.
"""

import contextlib
import json
import os
import time
import urllib.request
from pathlib import Path

import anabranch as ab
from anabranch.testing import Simulator

SECRET = "a secret for the released stores only"
SECOND_HALF = "second-half"
HERE = "/proc/self/cwd"
"""The current folder, for paths that are stored as absolute ones. It needs Linux."""
PATIENCE = 60


def surroundings_of(program):
    return getattr(program, "surroundings", contextlib.nullcontext)()


def in_second_half():
    return os.path.exists(SECOND_HALF)


def require_second_half(error=ab.Undo):
    if not in_second_half():
        raise error("not yet")


def pause(cluster, seconds):
    (cluster.advance if isinstance(cluster, Simulator) else time.sleep)(seconds)


def wait(promise):
    return ab.wait(promise, PATIENCE)


def wait_until(cluster, condition):
    deadline = ab.now() + PATIENCE
    while not condition():
        assert ab.now() < deadline, f"it did not happen in time\n{cluster.status()}"
        pause(cluster, 0.02)


def post(webkey, method):
    """Call a web-key as curl would."""
    address, _, key = webkey.partition("#")
    request = urllib.request.Request(
        f"{address}call/{method}", b"", {"Authorization": f"Bearer {key}"}
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=PATIENCE) as response:
        return json.load(response)["result"]


def lines(path):
    """Give the whole lines of a file, or of the files in a folder."""
    path = Path(path)
    files = sorted(path.iterdir()) if path.is_dir() else [path] * path.exists()
    return [line for file in files for line in file.read_text().split("\n")[:-1]]


def rows(path):
    return [json.loads(line) for line in lines(path)]


def check_lines(path, expected, *, ordered=False):
    """Compare what a text sink wrote with the records that it should have had."""
    found, expected = lines(path), [str(record) for record in expected]
    if not ordered:
        found, expected = sorted(found), sorted(expected)
    assert found == expected, f"{path}:\n{found}\nis not\n{expected}"


class Feed(ab.PolledSource):
    """Endless input, a few records at a time. It holds back its second half."""

    def __init__(self, records, size=6):
        self.records, self.size = records, size

    def poll(self, partition, position):
        start = position or 0
        available = len(self.records) if in_second_half() else len(self.records) // 2
        records = self.records[start:available][: self.size]
        return records, start + len(records)


def bounded(records, size=6):
    """Give a stream that stalls half way, and ends after its last record."""
    return ab.read(Feed(records, size)).limit(len(records))

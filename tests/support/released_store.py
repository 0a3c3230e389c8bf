"""The program of the stores in released/. Its names are in them, so they must stay.

`python -c "import released_store as r; r.record()"`, in this folder, records today's format.
"""

import contextlib
import operator
import os
import sqlite3
import tempfile
from collections import Counter
from pathlib import Path

from servers import eventually
from vat_classes import Account, Teller

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch import strategies as s
from anabranch.vats.store.schema import FORMAT

SECRET = "a secret for the released stores only"
FOLDER = Path(__file__).parents[1] / "released"


class Desk:
    def __init__(self):
        self.notes, self.cells, self.tags = ab.List(), ab.Matrix(), ab.Set("ab")
        self.cells["a", 1] = 2
        answer, self.resolver = ab.promise()
        ab.when(ab.timeout(answer, 1e10), self.notes.append)

    def note(self, text):
        if "RELEASED_STORE_IS_OPEN" not in os.environ:
            raise ab.Undo("not yet")
        self.notes.append(text)

    def later(self, far):
        self.far = far
        ab.after(30, self.notes.append, "timer")
        ab.when(ab.effect(only_when_open, retries=10**6), self.notes.append)

    def answer(self):
        self.resolver.resolve("promise")
        return len(self.notes)

    def all(self):
        return sorted(self.notes), self.cells["a", 1], sorted(self.tags), repr(self.far)


def only_when_open():
    return os.environ["RELEASED_STORE_IS_OPEN"]


class Words:
    counts = ab.partitioned(Counter)
    total = ab.partial(Counter, merge=operator.add)

    def add(self, word):
        self.counts[word] += 1
        self.total["words"] += 1

    def look(self):
        return dict(self.counts), sum(total["words"] for total in ab.replicas(self.total))


def deploy(cluster, count):
    flow = ab.Workflow("sums")
    sums = ops.KeyedReduce(lambda n: n % 3, operator.add, int)
    numbers = flow.source(sources.items(list(range(count))), name="numbers")
    numbers >> flow.node(sums, name="sums", strategy=s.Keyed(2))
    words = ab.compile(Words).deploy(cluster, workers=2)
    live = ab.stream(["abc"[n % 3] for n in range(count)], partitions=1)
    live = live.with_engine(engines.Live(cluster=cluster, name="words"))
    counted = live.tee(sinks.calls(words.add)).group_by(str, c.count(), name="counts")
    jobs = flow.deploy(cluster), counted.start(sinks.discard())
    for job in jobs:
        job.wait()
    return *jobs, words


def record():
    os.environ["ANABRANCH_SECRET"] = SECRET
    with tempfile.TemporaryDirectory() as folder:
        with ab.Cluster(folder, hosts=2) as cluster, ab.serve(cluster) as server:
            deploy(cluster, 30)
            desk = cluster.spawn(Desk, name="desk")
            ab.wait(desk.later(ab.connect(f"http://127.0.0.1:1/#{'0' * 40}")))
            reader = ab.wait(cluster.revocable(desk, only=["all"]))[0]
            key = server.webkey(reader).partition("#")[2]
            ab.wait(ab.once("first", cluster.maker).spawn(Account, "made", 5, name="made"))
            desk.note("kept")
            accounts = [cluster.spawn(Account, n, 100, name=str(n)) for n in range(3)]
            teller = cluster.spawn(Teller, accounts, 10**9, name="teller")
            eventually(lambda: cluster.status().held_vats and ab.wait(teller.progress()))
            ab.backup(folder, f"{folder}/copy")
            ab.destroy(teller)
        with contextlib.closing(sqlite3.connect(f"{folder}/copy/store.sqlite")) as database:
            names = ("application_id", "user_version", "journal_mode")
            pragmas = [
                f"PRAGMA {n} = {database.execute(f'PRAGMA {n}').fetchone()[0]};" for n in names
            ]
            lines = [f"-- {key}", *pragmas, *database.iterdump()]
    (FOLDER / f"store-{FORMAT}.sql").write_text("\n".join(lines) + "\n")

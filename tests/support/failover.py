"""Four programs on three machines, through every fault. Run it with `machines.isolated`."""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from machines import Machines, address_of
from servers import eventually
from vat_classes import Account, check_books

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch import strategies as s
from anabranch.examples.recommender import Recommender
from anabranch.vats.status import status_of


class Payroll:
    """It goes by a schedule, so a host that is cut off still has something to commit."""

    def __init__(self, accounts):
        self.accounts, self.paid, self.answered = accounts, 0, 0
        self.schedule = ab.every(0.1, self._begin_payment)

    def _begin_payment(self):
        ab.start(self._pay())

    async def _pay(self):
        payer, payee, *hops = random.choices(self.accounts, k=4)
        self.paid += 1
        await payer.pay(self.paid - 1, payee, 3, hops)
        self.answered += 1

    def finish(self):
        ab.cancel(self.schedule)
        return ab.when(self.schedule, None, self._count_if_done)

    def _count_if_done(self, cancelled):
        return self.paid == self.answered and self.paid


def events_in(path):
    lines = path.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


def drive(url, folder, last):
    events, labels = folder / "events.jsonl", {"host-2": {"disk": "ssd"}}
    with ab.Cluster(url, on="ray", hosts=3, labels=labels) as cluster:
        accounts = [cluster.spawn(Account, n, 1000, name=f"account {n}") for n in range(6)]
        payrolls = [
            cluster.spawn(Payroll, accounts, name=host.name, host=host.name)
            for host in cluster.hosts()
        ]
        flow = ab.Workflow("pairs")
        source = flow.source(sources.jsonl(events, follow=True), name="events")
        join = ops.Join(left_key=lambda e: e["n"] // 4, right_key=lambda e: e["n"] // 4)
        join = flow.node(join, strategy=s.JoinBiclique(workers=4), name="join")
        source >> flow.node(ops.Filter(lambda e: e["n"] % 2)) >> join["left"]
        source >> flow.node(ops.Filter(lambda e: not e["n"] % 2)) >> join["right"]
        pairs = flow.node(ops.Map(lambda pair: [pair[0]["n"], pair[1]["n"]]))
        join >> pairs >> flow.sink(sinks.jsonl(folder / "pairs.jsonl"), name="out")
        flow.deploy(cluster)

        def live(name):
            return ab.read_jsonl(events, follow=True).with_engine(
                engines.Live(cluster=cluster, name=name)
            )

        windows = live("windows").window(ab.tumbling(seconds=50), time=lambda e: e["n"])
        counts = windows.group_by(lambda e: e["item"], c.count())
        counts.map(lambda x: [x[0][0].start, x[0][1], x[1]]).start(
            sinks.jsonl(folder / "counts.jsonl")
        )
        films = ab.compile(Recommender).deploy(cluster)
        ratings = live("ratings").map(lambda e: (e["user"], e["item"], e["n"] % 5))
        ratings.start(sinks.calls(films.add_rating, star=True))
        if not last:
            return cluster.run()

        cluster.scale(4)
        assert [host.labels for host in cluster.hosts()][2] == {"disk": "ssd"}
        assert len({host.machine for host in cluster.hosts()}) == 3
        given, plain = events_in(events), Recommender()
        for e in given:
            plain.add_rating(e["user"], e["item"], e["n"] % 5)
        count, users = len(given), range(0, 300, 20)
        joined = [[a, b] for a in range(1, count, 2) for b in (a // 4 * 4, a // 4 * 4 + 2)]
        closed = Counter((e["n"] // 50 * 50, e["item"]) for e in given[: (count - 1) // 50 * 50])
        for name, wanted in (("pairs", joined), ("counts", [[*k, n] for k, n in closed.items()])):
            path = folder / f"{name}.jsonl"
            eventually(lambda path=path, wanted=wanted: len(events_in(path)) >= len(wanted), 60)
            assert sorted(events_in(path)) == sorted(wanted), name
        expected = list(map(plain.recommend, users))
        eventually(lambda: ab.wait(ab.gather(map(films.recommend, users))) == expected, 60)
        paid = sum(eventually(lambda p=payroll: ab.wait(p.finish()), 60) for payroll in payrolls)
        books = ab.wait(ab.gather(account.books() for account in accounts))
        check_books(accounts, books, 6000)
        assert sum(len(book["orders"]) for book in books) == paid
        return print(f"{count} events and {paid} payments came through")


def write_events(path, stop):
    luck, n = random.Random(1), 0
    while not stop.wait(0.1):
        with path.open("a") as file:
            for _ in range(4):
                event = {"n": n, "user": luck.randrange(300), "item": luck.randrange(12)}
                file.write(json.dumps(event) + "\n")
                n += 1


def strike(machines):
    folder, url, stop = machines.folder, machines.postgres.url, threading.Event()
    (writer := threading.Thread(target=write_events, args=(folder / "events.jsonl", stop))).start()
    machines.callback(stop.set)
    command = [sys.executable, __file__, url, str(folder)]

    def going_on():
        outputs = [folder / "pairs.jsonl", folder / "counts.jsonl"]
        eventually(lambda: all(path.exists() for path in outputs), 90)
        written = len(events_in(folder / "events.jsonl"))
        eventually(lambda: len(events_in(outputs[0])) > written - 20, 90)
        assert driver.poll() is None

    def places():
        return {host.machine for host in status_of(url).hosts}

    def say(text):
        print(f"{time.monotonic() - start:.0f} s: {text}", flush=True)

    with pytest.raises(ab.UsageError, match="SQLite cannot be shared"):
        ab.Cluster(folder / "store", on="ray")
    driver, start = subprocess.Popen(command), time.monotonic()
    going_on()
    assert places() == set(map(address_of, range(3)))

    say("killing a machine")
    machines.kill(0)
    eventually(lambda: address_of(0) not in places(), 60)
    eventually(lambda: address_of(0) not in machines.alive(), 60)
    machines.start(0)
    going_on()

    say("cutting one off")
    refusals = "SELECT refused FROM anabranch.cluster"
    assert machines.postgres.run(refusals) == [(0,)]
    machines.cut_off(1)
    eventually(lambda: address_of(1) not in places(), 60)
    eventually(lambda: machines.postgres.run(refusals) != [(0,)], 30)
    say("the store has refused the replaced host")
    eventually(lambda: address_of(1) not in machines.alive(), 60)
    machines.let_back(1)
    going_on()

    say("restarting PostgreSQL")
    machines.postgres.kill()
    time.sleep(2)
    machines.postgres.start()
    going_on()

    say("killing the driver")
    assert machines.alive() == {address_of(0), address_of(2)}  # Ray takes no machine back
    machines.kill(1)
    machines.start(1)
    driver.kill()
    driver.wait()
    stop.set()
    writer.join()
    subprocess.run([*command, "last"], check=True, timeout=150)


if __name__ == "__main__":
    if sys.argv[1:]:
        drive(sys.argv[1], Path(sys.argv[2]), bool(sys.argv[3:]))
    else:
        with Machines() as cluster:
            strike(cluster)

"""Revocable references, virtual clusters and FarFile, under the simulator's faults."""

import os
import signal
from collections import Counter

import pytest

import anabranch as ab
from anabranch.examples.key_value import Visits
from anabranch.testing import Simulator

seeds = pytest.mark.parametrize("seed", range(4))


class Account:
    def __init__(self, balance=0):
        self.balance = 1 * balance

    def deposit(self, amount):
        self.balance += amount
        return self.balance

    def statement(self):
        return self.balance

    def me(self):
        return ab.export(self)

    def fail(self):
        raise ValueError(ab.export(self))

    def where(self):
        return os.getpid()


class Bank:
    def __init__(self):
        self.accounts = {}

    def open(self, name):
        return {"account": [ab.export(self.accounts.setdefault(name, Account()))]}

    def lend(self, name):
        return ab.revocable(ab.export(self.accounts[name]), only=["statement"])


def refused(promise, error=ab.RevokedError, match=None):
    with pytest.raises(error, match=match):
        ab.wait(promise)


@seeds
def test_a_narrowed_reference_cannot_be_widened(seed):
    with Simulator(seed) as cluster:
        ann = cluster.spawn(Account, 5)
        reader, _ = ab.wait(cluster.revocable(ann, only=["statement", "me", "fail"]))
        wider, _ = ab.wait(cluster.revocable(reader, only=["statement", "deposit"]))
        with pytest.raises(ValueError) as caught:
            ab.wait(reader.fail())
        for ref in (reader, wider, reader.me(), caught.value.args[0]):
            assert ab.wait(ref.statement()) == 5
            refused(ref.deposit(1), ab.UnknownMethodError, "does not allow deposit")
        refused(reader.revoke(), ab.UnknownMethodError)
        assert ab.wait(ann.statement()) == 5


@seeds
def test_revoking_cuts_all_that_was_derived_and_nothing_else(seed):
    with Simulator(seed) as cluster:
        bank = cluster.spawn(Bank)
        teller, revoker = ab.wait(cluster.revocable(bank))
        other, _ = ab.wait(cluster.revocable(bank))
        deputy, _ = ab.wait(cluster.revocable(teller))
        [account], [same] = (ab.wait(ref.open("cy"))["account"] for ref in (deputy, other))
        reader, _ = ab.wait(teller.lend("cy"))
        counts = [account.deposit(1) for _ in range(20)]
        assert ab.wait(ab.gather(counts)) == list(range(1, 21))
        assert [ab.wait(ab.once("a", account).deposit(1)) for _ in range(2)] == [21, 21]
        cluster.restart()
        assert ab.wait(reader.statement()) == 21
        ab.wait(ab.gather([revoker.revoke(), revoker.revoke()]))
        for call in (teller.open("x"), deputy.open("x"), account.deposit(1), reader.statement()):
            refused(call)
        refused(ab.once("a", account).deposit(1))
        assert ab.wait(ab.once("a", same).deposit(1)) == 22


def test_a_program_can_be_narrowed():
    with Simulator(1) as cluster:
        visits = ab.compile(Visits).deploy(cluster)
        reader, _ = ab.wait(cluster.revocable(visits, only=["visits_of"]))
        ab.wait(visits.count_visit(7))
        assert ab.wait(reader.visits_of(7)) == 1
        refused(reader.count_visit(7), ab.UnknownMethodError)
        for wrong in ("visits_of", [1], ["_steward"]):
            with pytest.raises(ab.Error):
                cluster.revocable(visits, only=wrong)


@seeds
@pytest.mark.parametrize("vats", [False, True])
def test_the_delegation_chain_of_figure_1(seed, vats):
    with Simulator(seed, hosts=4) as cluster:
        admin = cluster.maker
        owner, owners_end = ab.wait(admin.subcluster(["host-1", "host-2", "host-3"]))
        team, _ = ab.wait(owner.subcluster(["host-2", "host-3"]))
        assert ab.wait(team.hosts()) == ["host-2", "host-3"]
        made = [
            ab.wait(maker.spawn(Account, n, name="a"))
            for n, maker in enumerate([admin, owner, team])
        ]
        assert ab.wait(team.spawn(Account, 9, name="a")) == ab.wait(team.find("a")) == made[2]
        ab.wait(owner.spawn(Account, name="the owner's"))
        assert ab.wait(team.find("the owner's")) is None
        refused(team.spawn(Account, host="host-1"), ab.UsageError, "no host 'host-1'")
        refused(team.subcluster(["host-0"]), ab.UsageError, "no host 'host-0'")
        cluster.restart()
        ab.wait(owners_end.revoke(vats=vats))
        for maker in (owner, team):
            refused(maker.spawn(Account))
            refused(maker.subcluster())
        assert ab.wait(made[0].statement()) == ab.wait(admin.spawn(Account).statement()) == 0
        for n in (1, 2):
            if vats:
                refused(made[n].statement(), ab.NoSuchVatError)
            else:
                assert ab.wait(made[n].statement()) == n


def test_vats_run_where_their_maker_may_put_them(tmp_path):
    with ab.Cluster(tmp_path, hosts=3) as cluster:
        team, _ = ab.wait(cluster.maker.subcluster(["host-0", "host-2"]))
        found = Counter(ab.wait(ab.gather(team.spawn(Account).where() for _ in range(60))))
        first, _, last = (host.pid for host in cluster.hosts())
        assert found.keys() == {first, last} and min(found.values()) > 10
        assert ab.wait(team.spawn(Account, host="host-2").where()) == last


def test_a_maker_spawns_only_listed_classes_and_forgets_dead_names():
    with Simulator(1) as cluster:
        refused(cluster.maker.spawn("Account"), ab.UsageError, "may not spawn")
        team, _ = ab.wait(cluster.maker.subcluster(classes=[Account]))
        child, _ = ab.wait(team.subcluster())
        for maker in (team, child):
            for cls in (Bank, "Bank", "os:system"):
                refused(maker.spawn(cls), ab.UsageError, "may not spawn")
                refused(maker.subcluster(classes=[cls]), ab.UsageError, "may not spawn")
        refused(child.spawn("Account", None, name="a"), ab.NoSuchVatError, "TypeError")
        assert ab.wait(child.find("a")) is None
        assert ab.wait(child.spawn("Account", 3, name="a").statement()) == 3
        ab.wait(child.destroy("a"))
        assert ab.wait(child.spawn("Account", 4, name="a").statement()) == 4


@seeds
def test_a_far_file_holds_each_append_once(seed, tmp_path):
    path, lines = tmp_path / "logs/a.log", [f"é{n}\n" for n in range(60)]
    with Simulator(seed) as cluster:
        file = cluster.spawn(ab.FarFile, path)
        lengths = ab.wait(ab.gather(map(file.append, lines)))
        data = "".join(lines).encode()
        assert lengths[-1] == len(data) and path.read_bytes() == data
        cluster.restart()
        path.write_bytes(data + b"never committed")
        assert ab.wait(file.length()) == len(data) and path.read_bytes() == data
        reader, revoker = ab.wait(file.read_only())
        assert ab.wait(reader.read(3, 9)) == data[3:12] and ab.wait(reader.read(10**30)) == b""
        assert ab.wait(reader.lines(4, 9)) == {"lines": ["é1", "é2"], "next": 12}
        assert ab.wait(reader.lines(4, 1)) == {"lines": ["é1"], "next": 8}
        refused(reader.append("x"), ab.UnknownMethodError)
        refused(reader.read_only(), ab.UnknownMethodError)
        refused(file.read(-1), ab.UsageError)
        ab.wait(revoker.revoke())
        refused(reader.read())
        assert ab.wait(cluster.spawn(ab.FarFile, path).append(b"!")) == len(data) + 1


@seeds
def test_appends_that_are_not_waited_for_reach_the_file_unasked(seed, tmp_path):
    with Simulator(seed) as cluster:
        file = cluster.spawn(ab.FarFile, tmp_path / "log")
        for n in range(1, 40):
            assert ab.wait(file.append(chr(64 + n), wait=n % 9 == 0)) == n
            if n % 13 == 0:
                cluster.restart()
        cluster.drain()
        cluster.advance(1)
        cluster.drain()
        assert (tmp_path / "log").read_bytes() == bytes(range(65, 104))


@pytest.mark.slow
def test_a_far_file_under_real_kills(tmp_path):
    with ab.Cluster(tmp_path / "store", hosts=1) as cluster:
        file = cluster.spawn(ab.FarFile, tmp_path / "log")
        for part in range(4):
            appended = [file.append(f"{n}\n") for n in range(500 * part, 500 * part + 500)]
            ab.wait(appended[0])
            os.kill(cluster.hosts()[0].pid, signal.SIGKILL)
            ab.wait(appended[-1])
    assert (tmp_path / "log").read_text() == "".join(f"{n}\n" for n in range(2000))

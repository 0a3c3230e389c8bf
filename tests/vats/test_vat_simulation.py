"""The protocol under the simulator's faults, and the simulator's power to catch a broken one."""

import pickle
import random
from collections import Counter as Tally

import pytest
from seeding import scaled
from vat_classes import Account, Counter, Script, check_books

import anabranch as ab
from anabranch.testing import Crash, Simulator
from anabranch.vats.core import host
from anabranch.vats.core.journal import Journal
from anabranch.vats.core.messages import Packet
from anabranch.vats.store.tables import Store


def run_bank(seed, **options):
    luck = random.Random(seed)
    with Simulator(seed, hosts=luck.randint(1, 3), **options) as sim:
        accounts = [sim.spawn(Account, n, 100) for n in range(4)]
        orders, amounts, answers, receipts = {account: [] for account in accounts}, [], [], 0
        for order in range(24):
            payer, payee, amount = *luck.choices(accounts, k=2), luck.randint(1, 9)
            method = luck.choice(["pay", "pay", "pay_later", "pay_with_receipt"])
            hops = [luck.choices(accounts, k=luck.randint(0, 3))] if method == "pay" else []
            answers.append(getattr(payer, method)(order, payee, amount, *hops))
            orders[payer].append(order)
            amounts.append(amount)
            receipts += method == "pay_with_receipt"
            if luck.random() < 0.4:
                sim.advance(luck.random() / 200)
        sim.advance(luck.random() / 5)
        sim.drain()
        assert ab.wait(ab.gather(answers)) == amounts
        sim.restart(hosts=luck.randint(1, 3))
        books = ab.wait(ab.gather(account.books() for account in accounts))
        check_books(accounts, books, 400)
        assert [book["orders"] for book in books] == list(orders.values())
        assert sum(book["receipts"] for book in books) == receipts
        assert sim.status().waiting == []
        assert sim.log == []
        return sim.struck, [book["balance"] for book in books], ab.now()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, scaled(400), 100))
def test_money_is_conserved_and_order_kept(first):
    struck = sum((run_bank(seed)[0] for seed in range(first, first + 100)), Tally())
    assert set(struck) == {
        *("lost", "repeated", "delayed", "crashed", "crashed in recovery", "suspended"),
        *("commit failed", "commit in doubt", "old host refused"),
    }


def send_before_commit(monkeypatch):
    seal = host.Host._build_commit

    def hasty(self):
        group = seal(self)
        for peer, batch in group.batches:
            if peer != group.host:
                self._output.append(Packet(group.host, peer, 0, batch.first, batch.data))
        return group

    monkeypatch.setattr(host.Host, "_build_commit", hasty)


def no_dedup(monkeypatch):
    receive = host.Host.receive

    def gullible(self, packet):
        inlet = self._receivers[packet.sender]
        if packet.sender >= 0 and 0 < packet.first <= inlet.received + len(inlet.queue):
            self._context.local.extend(pickle.loads(packet.data))
        receive(self, packet)

    monkeypatch.setattr(host.Host, "receive", gullible)


class Overwriting:
    def __init__(self, sql):
        self._sql = sql

    def execute(self, statement, values):
        self._sql.execute(statement.replace("INSERT INTO", "REPLACE INTO"), values)

    def executemany(self, statement, rows):
        for values in rows:
            self.execute(statement, values)


def no_epoch_check(monkeypatch):
    """The store's keys and counts of rows would catch nearly every such commit, so they go too."""
    write, replay = Store.commit, Journal.replay

    def lax(self, commit):
        [(epoch,)] = self.database.query("SELECT epoch FROM hosts WHERE host = ?", commit.host)
        if epoch == commit.epoch:
            return write(self, commit)
        with self.database.transaction() as sql:
            return self._write(commit, Overwriting(sql))

    def uncounted(self, generation, rows, count):
        return replay(self, generation, rows := list(rows), len(rows))

    monkeypatch.setattr(Store, "commit", lax)
    monkeypatch.setattr(Journal, "replay", uncounted)


@pytest.mark.slow
@pytest.mark.parametrize("plant", [send_before_commit, no_dedup, no_epoch_check])
def test_a_planted_bug_is_caught_by_the_books(plant, monkeypatch):
    plant(monkeypatch)
    for seed in range(200):
        try:
            run_bank(seed, max_steps=20_000)
        except AssertionError as error:
            assert f"Simulator(seed={seed})" in error.__notes__[-1]
            return
        except ab.Error:
            pass  # stuck, or refused by the store: caught too, but wrong books are the proof
    pytest.fail("no seed gave wrong books")


def test_a_seed_repeats_its_run_exactly():
    assert [run_bank(seed) for seed in (1, 2, 3)] == [run_bank(seed) for seed in (1, 2, 3)]
    assert run_bank(1) != run_bank(2)


def test_the_seed_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("ANABRANCH_SEED", "77")
    with pytest.raises(ZeroDivisionError) as caught, Simulator():
        raise ZeroDivisionError
    assert caught.value.__notes__ == ["To repeat this run: Simulator(seed=77)"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_messages_under_way_survive_a_change_of_hosts(seed):
    luck = random.Random(seed)
    with Simulator(seed) as sim:
        accounts = [sim.spawn(Account, n, 100) for n in range(5)]
        for order in range(40):
            luck.choice(accounts).pay(order, luck.choice(accounts), 1, luck.choices(accounts, k=6))
            if order % 8 == 7:
                sim.advance(luck.random() / 20)
                sim.restart(hosts=luck.randint(1, 4))
        sim.drain()
        check_books(accounts, ab.wait(ab.gather(account.books() for account in accounts)), 500)


def remind(self, days):
    return ab.after(days * 86400, self.note, days)


def test_time_is_fake_and_ab_now_follows_it():
    with Simulator(3) as sim:
        start, vat = ab.now(), sim.spawn(Script)
        late = vat.run(remind, 30)
        vat.run(remind, 1)
        sim.advance(2 * 86400)
        assert ab.wait(vat.get()) == [1]
        assert ab.wait(late) == 2
        assert ab.now() - start == pytest.approx(30 * 86400, abs=60)


def crash(self):
    self.note("half done")
    raise Crash


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_only_the_message_that_kills_its_host_is_given_up(seed):
    with Simulator(seed, hosts=1) as sim:
        vat, counter = sim.spawn(Script), sim.spawn(Counter)
        before = [(vat.note(n), counter.add()) for n in range(5)]
        poison = vat.run(crash)
        after = [(vat.note(n), counter.add()) for n in range(5, 10)]
        with pytest.raises(ab.PoisonError, match=r"run\(\) on vat \w+ \(Script\)"):
            ab.wait(poison)
        assert [ab.wait(ab.gather(pair)) for pair in before + after] == [
            [n, n] for n in range(1, 11)
        ]
        assert ab.wait(vat.get()) == list(range(10))


def bounce(self, other):
    other.run(bounce, ab.export(self))


def test_what_never_drains_fails_with_the_seed():
    with pytest.raises(ab.StuckError, match="did not drain") as caught:  # noqa: SIM117
        with Simulator(5, max_steps=2000) as sim:
            sim.spawn(Script).run(bounce, sim.spawn(Script))
    assert "seed=5" in caught.value.__notes__[0]


def never(self):
    promise, self.resolver = ab.promise()
    return promise


def test_a_wait_that_nothing_can_end_says_so():
    with Simulator(1) as sim, pytest.raises(ab.StuckError, match="1 promise waiting"):
        ab.wait(sim.spawn(Script).run(never))


def alias_in_attribute(self):
    self.carts = ab.Dict(ann=[])
    self.current = self.carts["ann"]


def alias_between_entries(self):
    self.carts = ab.List([("cart", Counter())] * 2)


def harmless_sharing(self):
    row, tag = [1], ("a", frozenset([1]))
    self.first = self.second = row
    self.carts = ab.Dict(ann={"x": (own := []), "y": own, "tag": tag}, bob=tag, owner=self)
    self.carts["shared"] = self.shared = ab.List()
    self.carts["exported"] = self.exported = Counter()
    ab.export(self.exported)


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        (alias_in_attribute, ["self.current", "self.carts['ann']"]),
        (alias_between_entries, ["self.carts[0][1]", "self.carts[1][1]"]),
    ],
)
def test_an_alias_that_outlasts_its_turn_is_reported(script, paths):
    with pytest.raises(ab.AliasError) as caught, Simulator(1) as sim:
        sim.spawn(Script).run(script)
    assert all(path in str(caught.value) for path in paths)


def test_sharing_that_survives_a_restart_is_not_reported():
    with Simulator(1) as sim:
        assert ab.wait(sim.spawn(Script).run(harmless_sharing)) is None

"""Atomic methods: what they mean, their limits, and what happens to them in crashes and edits."""

import copy
import dataclasses
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter

import psutil
import pytest
from live_jobs import on, written
from seeding import scaled
from servers import eventually, is_alive

import anabranch as ab
from anabranch import sinks
from anabranch.examples.shop import PRICES, Shop
from anabranch.programs.runtime.transactions import coordinator, running
from anabranch.testing import Crash, Simulator


@dataclasses.dataclass
class Card:
    owner: str
    uses: list


class Bank:
    balance = ab.partitioned(dict)
    cards = ab.partitioned(dict)

    def open(self, account, amount):
        self.balance[account] = amount

    def get(self, account):
        return self.balance.get(account)

    def unmarked_total(self, accounts):
        return sum([self.balance[account] for account in accounts])

    def _withdraw(self, account, amount=1):
        self.balance[account] -= amount
        if self.balance[account] < 0:
            raise ValueError("not enough")

    @ab.atomic
    def transfer(self, source, target, amount, tell=None):
        self.balance[target] += amount
        if tell is not None:
            tell.see(source)
        self._withdraw(source, amount)

    @ab.atomic
    def pay_all(self, source, targets):
        while targets:
            self.transfer(source, targets.pop(), 1)

    @ab.atomic
    def audit(self):
        return dict(self.balance), dict(self.cards)

    @ab.atomic
    def add_up(self, accounts):
        total = sum(self.balance[n] for n in accounts if n in self.balance)
        for n in accounts:
            try:
                total += self.cards[-n]
            except BaseException:
                continue
        return total

    @ab.atomic
    def issue(self, owner):
        number = len(self.cards)
        self.cards[number] = Card(owner, [])
        return number, len(self.cards)

    @ab.atomic
    def use(self, one, other, amount):
        first, second = self.cards[one], self.cards[other]
        first.uses.append(amount)
        second.uses.append(len(first.uses))
        self._withdraw(first.owner, amount)

    @ab.atomic
    def close(self, account, *, reopen=False, fail=False):
        amount = self.balance.pop(account)
        if reopen:
            self.balance[account] = amount
        assert not fail
        return list(self.balance)

    @ab.atomic
    def chain(self, account):
        while (following := self.balance.get(account)) is not None:
            account = following
        return account

    @ab.atomic
    def misbehave(self, how, other=None):
        self.balance["a"] = -1
        if how == "spin":
            while True:
                pass
        elif how == "sleep":
            time.sleep(60)
        elif how == "crash":
            raise Crash
        elif how == "exit":
            os._exit(1)
        elif how == "value":
            self.cards[1] = threading.Lock()
        elif how == "result":
            return threading.Lock()
        elif how == "key":
            self.cards[object()] = 1
        elif how == "alias":
            self.cards[1] = self.cards[2] = Card("a", [])
        elif how == "promise":
            return other.see(1)
        elif how == "bytes":
            for n in range(30):
                self.cards[n] = bytes(1_000_000)
        elif how == "keys":
            for n in itertools.count():
                try:
                    self.cards[n] = 1
                except Exception:
                    return None
        return None


class Witness:
    def __init__(self):
        self.seen = []

    def see(self, what):
        self.seen.append(what)
        return self.seen


def outcome(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except (ValueError, KeyError, AssertionError) as error:
        return type(error)


def opened(cluster, accounts="ab", workers=3):
    bank = ab.compile(Bank).deploy(cluster, workers=workers)
    for account in accounts:
        bank.open(account, 10)
    return bank


def random_call(luck):
    a, b, card = luck.choice("abcd"), luck.choice("abcde"), lambda: luck.randrange(4)
    closing = {"reopen": luck.random() < 0.8, "fail": luck.random() < 0.3}
    return luck.choice(
        [
            *[("transfer", (a, b, luck.randint(1, 9)), {})] * 3,
            ("open", (a, 10), {}),
            ("get", (a,), {}),
            ("pay_all", (a, [b, a, b]), {}),
            ("issue", (a,), {}),
            ("use", (card(), card()), {"amount": 2}),
            ("close", (a,), closing),
            ("audit", (), {}),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(3)))
def test_one_caller_that_never_waits_gets_what_the_plain_class_gives(seed):
    luck, plain = random.Random(seed), Bank()
    calls = [call for key in "abcd" for call in [("open", (key, 10), {}), ("audit", (), {})]]
    calls += [random_call(luck) for _ in range(80)]
    calls = [x for call in calls for x in [call, ("audit", (), {})][: 1 + (call[0] == "open")]]
    with Simulator(seed, memory=(None, 300)[seed % 2]) as sim:
        bank = ab.compile(Bank).deploy(sim, workers=3)
        answers = [getattr(bank, name)(*args, **kwargs) for name, args, kwargs in calls]
        for (name, args, kwargs), answer in zip(copy.deepcopy(calls), answers, strict=True):
            expected = outcome(getattr(plain, name), *args, **kwargs)
            assert repr(outcome(ab.wait, answer)) == repr(expected), (name, args)


def test_an_exception_undoes_the_writes_of_a_plain_object():
    bank = Bank()
    balance = bank.balance
    for account in "abc":
        bank.open(account, 10)
    bank.issue("a")
    for call in (
        lambda: bank.transfer("a", "b", 11),
        lambda: bank.pay_all("a", ["b"] * 11),
        lambda: bank.use(0, 0, 11),
        lambda: bank.close("a", fail=True),
    ):
        assert outcome(call) in (ValueError, AssertionError)
        assert repr(bank.audit()) == repr(({"a": 10, "b": 10, "c": 10}, {0: Card("a", [])}))
    assert bank.balance is balance


def test_a_plain_object_is_undone_where_its_source_cannot_be_read():
    source = """
class Loose:
    names, calls = ab.partitioned(dict), ab.partial(list)

    @ab.atomic
    def add(self, name):
        self.calls.append(name)
        self.names[name] = self.last = name.upper() + str(1 / len(name))
"""
    exec(source, names := {"ab": ab})
    loose = names["Loose"]()
    loose.add("a")
    with pytest.raises(ZeroDivisionError):
        loose.add("")
    assert vars(loose) == {"names": {"a": "A1.0"}, "calls": ["a"], "last": "A1.0"}


def test_the_mark_needs_declared_fields_and_a_method():
    class Vat:
        @ab.atomic
        def add(self):
            self.count = 1

    with pytest.raises(ab.UsageError, match="Vat has none"):
        Vat().add()
    with pytest.raises(ab.UsageError, match="written with def"):
        ab.atomic(property(len))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_calls_leave_once_and_only_from_transactions_that_commit(seed):
    with Simulator(seed) as sim:
        bank, witness = opened(sim), sim.spawn(Witness)
        answers = [ab.once(n % 15, bank).transfer("a", "b", 1, witness) for n in range(30)]
        assert Counter(outcome(ab.wait, answer) for answer in answers) == {None: 20, ValueError: 10}
        sim.drain()
        assert ab.wait(witness.see("end")) == [*"a" * 10, "end"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(3)))
def test_an_unmarked_method_that_is_cut_never_sees_half_of_one(seed):
    luck, totals = random.Random(seed), []
    with Simulator(seed) as sim:
        bank = opened(sim, range(5))
        ab.wait(bank.audit())
        moves = [(*luck.sample(range(5), 2), luck.randint(1, 3)) for _ in range(150)]
        calls = sinks.calls(bank.transfer, star=True, on_error=ab.divert(sinks.discard()))
        job = on(sim, ab.stream(moves)).start(calls)
        reads = on(sim, ab.stream([range(5)] * 20), "reads").call(bank.unmarked_total)
        reading = reads.start(seen := ab.testing.Collected())
        while job.status().state == "running":
            totals += ab.wait(ab.gather([bank.unmarked_total(range(5)) for _ in range(2)]))
        reading.wait()
        assert {*totals, *seen.records} == {50}


def test_a_failed_transaction_of_a_stream_is_diverted_with_its_line(tmp_path):
    with Simulator(1) as sim:
        bank, bad = opened(sim), ab.divert(sinks.jsonl(tmp_path / "bad"))
        moves = ab.stream([("a", "b", 6), ("a", "b", 6), ("b", "a", 1), ("a",)])
        on(sim, moves).write(sinks.calls(bank.transfer, star=True, on_error=bad))
        assert ab.wait(bank.audit())[0] == {"a": 5, "b": 15}
        with pytest.raises(ValueError, match="not enough") as caught:
            ab.wait(bank.transfer("a", "b", 6))
    assert [entry.name for entry in caught.traceback[-2:]] == ["transfer", "_withdraw"]
    assert str(caught.traceback[-1].statement).strip() == 'raise ValueError("not enough")'
    assert [entry["error"] for entry in written(tmp_path / "bad")] == ["ValueError", "TypeError"]


def test_a_loop_gets_its_keys_in_a_few_fetches_and_no_handler_sees_a_miss():
    with Simulator(1, faults=False, check_aliases=False) as sim:
        bank = opened(sim, range(400))
        assert ab.wait(bank.add_up(list(range(500)))) == 4000
        assert ab.Deployment(sim, "Bank").status().transactions.reruns < 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("spin", ab.TransactionLimitError, "endless loop"),
        ("sleep", ab.TransactionLimitError, "endless loop"),
        ("crash", ab.PoisonError, "given up"),
        ("value", ab.ShippingError, r"self.cards\[1\]"),
        ("result", ab.ShippingError, "The result of misbehave"),
        ("key", ab.UnroutableKeyError, "cannot be a key"),
        ("alias", ab.AliasError, "Store a copy"),
        ("promise", ab.UsageError, "cannot use or return their promises"),
        ("bytes", ab.TransactionLimitError, "at most 250,000 keys and 24 MB"),
        ("keys", ab.TransactionLimitError, "at most 250,000 keys"),
    ],
)
def test_a_transaction_that_misbehaves_is_refused_whole_and_alone(monkeypatch, how, error, words):
    monkeypatch.setattr(running, "MAX_SECONDS", 0.5 if how in ("spin", "sleep") else 60)
    with Simulator(1, faults=False) as sim:
        bank, witness = opened(sim), sim.spawn(Witness)
        before = [bank.transfer("a", "b", 1) for _ in range(3)]
        bad, after = bank.misbehave(how, witness), bank.transfer("a", "b", 1)
        with pytest.raises(error, match=words):
            ab.wait(bad)
        ab.wait(ab.gather([*before, after]))
        assert ab.wait(bank.audit()) == ({"a": 6, "b": 14}, {})
        assert ab.wait(witness.see("end")) == ["end"]


def test_a_long_chain_of_keys_is_refused(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_FETCHES", 10)
    with Simulator(1, faults=False) as sim:
        bank = opened(sim, ())
        ab.wait(ab.gather(bank.open(n, n + 1) for n in range(40)))
        assert ab.wait(bank.chain(36)) == 40
        with pytest.raises(ab.TransactionLimitError, match="follows a chain"):
            ab.wait(bank.chain(0))


@pytest.mark.slow
def test_large_values_are_left_to_unmarked_methods(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        bank = opened(cluster)
        ab.wait(bank.transfer("a", "b", 1))
        bank.open("large", bytes(30_000_000))
        with pytest.raises(ab.TransactionLimitError, match=r"self.balance\['large'\]"):
            ab.wait(bank.close("large"))
        with pytest.raises(ab.TransactionLimitError, match="limit is 24 MB"):
            ab.wait(bank.audit())
        assert len(ab.wait(bank.get("large"))) == 30_000_000
        for key in ("large", *range(30)):
            bank.open(key, bytes(1_000_000))
        with pytest.raises(ab.TransactionLimitError, match="reads all of self.balance"):
            ab.wait(bank.audit())


@pytest.mark.slow
def test_a_transaction_that_kills_its_host_fails_alone(tmp_path):
    with ab.Cluster(tmp_path, hosts=2) as cluster:
        bank = opened(cluster)
        first, bad, last = bank.pay_all("a", ["b"]), bank.misbehave("exit"), bank.audit()
        with pytest.raises(ab.PoisonError):
            ab.wait(bad)
        assert (ab.wait(first), ab.wait(last)[0]) == (None, {"a": 9, "b": 11})


class UnmarkedBank(Bank):
    @ab.atomic(False)
    def transfer(self, source, target, amount):
        self.balance[source] -= amount
        self.balance[target] += amount

    pay_all = None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("old", "new"), [(Bank, UnmarkedBank), (UnmarkedBank, Bank)])
def test_calls_that_wait_in_a_stopped_store_go_on_with_or_without_the_mark(seed, old, new):
    def run(sim, bank):
        moves = ab.stream([("a", "b", 1)] * 40)
        return on(sim, moves).start(sinks.calls(bank.transfer, star=True))

    with Simulator(seed, faults=False) as sim:
        bank = ab.compile(old).deploy(sim, "bank", workers=1)
        ab.wait(ab.gather([bank.open("a", 100), bank.open("b", 0)]))
        run(sim, bank)
        sim.advance(0.003 * seed)
        sim.restart()
        run(sim, bank := ab.compile(new).deploy(sim, "bank", workers=2)).wait()
        assert ab.wait(bank.audit())[0] == {"a": 60, "b": 40}


def test_status_shows_conflicts_and_their_keys():
    with Simulator(1, faults=False) as sim:
        bank = opened(sim, ["hot", *range(9)])
        ab.wait(ab.gather(bank.transfer(n, "hot", 1) for n in range(9)))
        outcome(ab.wait, bank.transfer(1, 2, 99))
        status = ab.Deployment(sim, "Bank").status()
        assert (status.transactions.committed, status.transactions.failed) == (9, 1)
        assert status.transactions.conflict_keys == [
            ("balance['hot']", status.transactions.conflicts)
        ]
        assert sim.status().services == [status]
        assert "conflicts, most at balance['hot']" in str(sim.status())


@pytest.mark.parametrize("by_name", [True, False])
def test_a_service_is_rescaled_and_deleted(by_name):
    with Simulator(1) as sim:
        bank, deployment = opened(sim), ab.Deployment(sim, "Bank")
        bank.transfer("a", "b", 1)
        deployment.rescale(workers=5)
        assert (deployment.status().workers, ab.wait(bank.get("b"))) == (5, 11)
        answers = [bank.transfer("a", "a", 1) for _ in range(20)]
        deployment.delete() if by_name else ab.wait(ab.destroy(bank))
        ends = [ab.when(answer, None, type) for answer in [*answers, bank.get("a")]]
        assert set(ab.wait(ab.gather(ends))) <= {None, ab.NoSuchVatError}
        sim.drain()
        assert sim.status().vats == 0
        with pytest.raises(ab.UsageError, match="has no service 'Bank'. It has: none"):
            deployment.status()
        assert ab.wait(opened(sim, "x").audit()) == ({"x": 10}, {})


def test_explain_and_the_picture_show_which_methods_are_atomic():
    graph = ab.compile(Shop)
    assert "checkout: atomic\n  self.carts: by customer\n  self.stock: by item" in graph.explain()
    assert "deliver: one task" in graph.explain()
    assert graph.to_svg().count("@atomic") == graph.to_dot().count("@atomic") == 2


def test_the_shop_takes_stock_and_money_or_neither_over_http(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        shop = ab.compile(Shop).deploy(cluster, workers=3)
        shop.deliver("pot", 1)
        shop.fill_cart("ann", {"pot": 1})
        far = ab.connect(ab.serve(cluster).webkey(shop))
        with pytest.raises(ValueError, match="not enough money"):
            ab.wait(far.checkout("ann"))
        assert ab.wait(shop.books()) == (PRICES["pot"], 0)
        ab.wait(far.top_up("ann", 30))
        assert (ab.wait(far.checkout("ann")), ab.wait(shop.books())) == (25, (0, 25))


TRANSFERS = """
    import random, sys
    import anabranch as ab
    from anabranch import engines, sinks

    class Bank:
        balance = ab.partitioned(dict)

        def open(self, account):
            self.balance.setdefault(account, 100)

        @ab.atomic
        def transfer(self, source, target, amount):
            if self.balance[source] >= amount:
                self.balance[source] -= amount
                self.balance[target] += amount
            self.balance["calls"] = self.balance.get("calls", 0) + 1

        @ab.atomic
        def audit(self):
            balance = dict(self.balance)
            return balance.pop("calls", 0), sum(balance.values()), min(balance.values())

    def transfer(n):
        luck = random.Random(n)
        return luck.randrange(1000), luck.randrange(1000), luck.randint(1, 90)

    with ab.Cluster(sys.argv[1], hosts=2, memory="4MB") as cluster:
        bank = ab.compile(Bank).deploy(cluster, workers=3)
        ab.wait(ab.gather(map(bank.open, range(1000))))
        live = engines.Live(cluster=cluster, name="load")
        moves = ab.stream(range(100_000)).with_engine(live).map(transfer)
        job, is_running = moves.start(sinks.calls(bank.transfer, star=True)), True
        while is_running:
            is_running = job.status().state == "running"
            print(*ab.wait(bank.audit()), flush=True)
"""


@pytest.mark.slow
@pytest.mark.servers
def test_100_000_transfers_with_audits_keep_their_total_across_kills(scripts, new_store):
    kills = [(10_000, "host"), (25_000, "all"), (40_000, "host"), (55_000, "all"), (70_000, "host")]
    done = 0
    while done < 100_000:
        process = scripts.start(TRANSFERS, new_store)
        for line in process.stdout:
            count, total, lowest = map(int, line.split())
            assert (total, lowest >= 0, done <= count <= 100_000) == (100_000, True, True)
            done = count
            if kills and 100_000 > done >= kills[0][0]:
                hosts = psutil.Process(process.pid).children()
                if kills.pop(0)[1] == "host":
                    hosts[len(kills) // 2 % len(hosts)].kill()
                    continue
                process.send_signal(signal.SIGKILL)
                eventually(lambda hosts=hosts: not any(map(is_alive, hosts)))
                break
        else:
            assert (process.wait(), done) == (0, 100_000), process.stderr.read()
    assert len(kills) <= 2


def test_an_empty_batch_of_transactions_is_answered():
    with Simulator(1) as sim:
        assert ab.wait(opened(sim).transfer.call_all([], True), 60) == []

"""Deployed programs: streams in and out, redeployment, and the paper's three on real data."""

import operator
import random
import signal
import threading
from collections import Counter

import numpy
import psutil
import pytest
from live_jobs import Feed, on, written
from seeding import scaled
from servers import eventually, is_alive

import anabranch as ab
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch.examples import logistic
from anabranch.examples.key_value import Visits
from anabranch.examples.recommender import Recommender, parse
from anabranch.testing import Collected, Simulator


class Bank:
    balances = ab.partitioned(Counter)
    moved = ab.partial(int, merge=operator.add)

    def move(self, payer, payee, amount):
        self.balances[payer] -= amount
        self.balances[payee] += amount
        self.moved += amount
        return 12 // amount

    def books(self):
        return dict(self.balances), ab.replicas(self.moved)

    def balance(self, name):
        return self.balances[name]

    def keep(self, name):
        self.balances[name] = threading.Lock() if name == "lock" else 1


class EditedBank(Bank):
    notes = ab.partitioned(lambda: {"hello": 1})

    def move(self, payer, payee, amount):
        self.notes[payee] = amount
        return super().move(payer, payee, amount)

    def note(self, name):
        return self.notes.get(name), len(self.notes)


def moves(count):
    luck = random.Random(count)
    return [(luck.randrange(9), luck.randrange(9), luck.randint(1, 5)) for _ in range(count)]


def plain_books(records):
    bank = Bank()
    for record in records:
        bank.move(*record)
    return dict(bank.balances), bank.moved


def books(service):
    balances, moved = ab.wait(service.books())
    return balances, sum(moved)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(4)))
def test_a_stream_calls_exactly_once_and_gets_its_results_in_order(seed):
    records, out = moves(150), Collected()
    with Simulator(seed) as sim:
        service = ab.compile(Bank).deploy(sim)
        both = on(sim, ab.stream(records)).tee(sinks.calls(service.move, star=True))
        both.call(service.move, star=True).start(out).wait()
        assert books(service) == plain_books(records * 2)
    assert out.records == [12 // amount for *_, amount in records]


class Teller:
    def __init__(self):
        self.seen = []

    def pay(self, bank):
        bank.move("a", "b", 3)
        return bank.balance("a")

    def see(self, record):
        self.seen.append(record)
        return len(self.seen)


def test_a_service_is_a_reference_and_any_vat_can_be_fed():
    with Simulator(1) as sim:
        service, teller = ab.compile(Bank).deploy(sim), sim.spawn(Teller)
        assert ab.wait(teller.pay(service)) == -3
        assert [ab.wait(ab.once("k", service).move("c", "d", 1)) for _ in range(2)] == [12, 12]
        assert ab.wait(service.balance("c")) == -1
        with pytest.raises(ab.UnknownMethodError, match="It has: move"):
            service.settle  # noqa: B018
        with pytest.raises(ab.UnknownMethodError):
            ab.wait(ab.once("j", service).close())
        flow, out = ab.Workflow("feed"), Collected()
        flow.source(sources.items("xyz")) >> flow.node(ops.Call(teller.see)) >> flow.sink(out)
        flow.deploy(sim).wait()
    assert out.records == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["local", "live"])
def test_a_failed_call_from_a_stream_follows_on_error(tmp_path, where):
    records = [(1, 2, 3), (1, 2, 0), (2, 3, 4), (1,)]
    with ab.Cluster(tmp_path / "state", hosts=2) as cluster:
        service = ab.compile(Bank).deploy(cluster)
        engine = engines.Live(cluster=cluster) if where == "live" else where
        stream, bad = (
            ab.stream(records).with_engine(engine),
            ab.divert(sinks.jsonl(tmp_path / "bad")),
        )
        with pytest.raises(ZeroDivisionError, match=r"record: \(1, 2, 0\)"):
            stream.write(sinks.calls(service.move, star=True))
        before = books(service)[1]
        stream.write(sinks.calls(service.move, star=True, on_error=bad))
        assert books(service)[1] == (7 if where == "live" else before + 7)
        assert ab.stream([3]).with_engine(engine).call(service.balance).first() > 0
    failed = [(e["error"], e["record"]) for e in written(tmp_path / "bad")]
    assert failed == [("ZeroDivisionError", [1, 2, 0]), ("TypeError", [1])]


def test_state_that_cannot_be_saved_fails_only_its_call(tmp_path):
    names = [*map(str, range(30)), "lock", "last"]
    with Simulator(1) as sim:
        service, bad = ab.compile(Bank).deploy(sim), ab.divert(sinks.jsonl(tmp_path / "bad"))
        on(sim, ab.stream(names)).write(sinks.calls(service.keep, on_error=bad))
        assert set(books(service)[0]) == set(names) - {"lock"}
    assert [(e["error"], e["record"]) for e in written(tmp_path / "bad")] == [
        ("StateError", "lock")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_redeploying_under_load_keeps_the_state(seed):
    records, feed = moves(200), Feed([])
    with Simulator(seed) as sim:
        service = ab.compile(Bank).deploy(sim, "bank", workers=2)
        job = on(sim, feed).start(sinks.calls(service.move, star=True))
        for n, (cls, workers) in enumerate(
            [(Bank, 5), (EditedBank, 5), (EditedBank, 3), (EditedBank, 1)]
        ):
            feed.lists[0] += records[n * 50 : n * 50 + 40]
            promises = [service.move(*record) for record in records[n * 50 + 40 : n * 50 + 50]]
            sim.advance(0.3)
            ab.compile(cls).deploy(sim, "bank", workers=workers)
            ab.wait(ab.gather(promises))
            assert len(ab.wait(service.books())[1]) == workers
        sim.faults = False
        sim.advance(20)
        job.stop()
        assert books(service) == plain_books(records)
        assert ab.wait(service.note("hello"))[0] == 1


@pytest.mark.slow
def test_calls_that_were_cut_off_need_their_old_code():
    refused = 0
    for seed in range(6):
        with Simulator(seed, faults=False) as sim:
            service = ab.compile(Bank).deploy(sim, "bank", workers=3)
            for record in moves(30):
                service.move(*record)
            sim.advance(0.004 * (seed + 1))
            sim.restart()
            try:
                service = ab.compile(EditedBank).deploy(sim, "bank", workers=2)
            except ab.UsageError as error:
                assert "Deploy the old code once" in str(error)
                refused += 1
                ab.compile(Bank).deploy(sim, "bank")
                service = ab.compile(EditedBank).deploy(sim, "bank", workers=2)
            assert sum(books(service)[0].values()) == 0
    assert refused


def test_a_deployment_that_would_lose_state_is_refused():
    class Other:
        store = ab.partial(dict)

        def size(self):
            return len(self.store)

    with Simulator(1) as sim:
        service = ab.compile(Visits).deploy(sim, "x")
        ab.wait(service.count_visit(1))
        with pytest.raises(ab.UsageError, match="stored as a partitioned dict"):
            ab.compile(Other).deploy(sim, "x")
        with pytest.raises(ab.UsageError, match=r"drop=\['store'\]"):
            ab.compile(Recommender).deploy(sim, "x")
        assert ab.wait(service.visits_of(1)) == 1
        ab.compile(Recommender).deploy(sim, "x", drop=["store"])
        with pytest.raises(ab.UsageError, match="merge=function"):
            ab.compile(Recommender).deploy(sim, "x", workers=2)
        assert (
            ab.wait(
                ab.compile(Visits)
                .deploy(sim, "x", drop=["user_item", "co_occurrence"])
                .visits_of(1)
            )
            == 0
        )


class Index:
    keyed_methods = ("note", "places")

    def __init__(self):
        self._places = {}

    def note(self, word, place):
        self._places.setdefault(word, []).append(place)

    def places(self, word):
        return list(self._places.get(word, ()))

    def vocabulary(self):
        return sorted(self._places)

    def split_by_key(self):
        return self._places

    def absorb(self, word, places):
        self._places[word] = places


class Search:
    index = ab.partitioned(Index)

    def add(self, place, text):
        for word in text.split():
            self.index.note(word, place)

    def find(self, word):
        return self.index.places(word), self.index.vocabulary()


def test_a_type_of_ones_own_is_partitioned_and_split_again():
    with Simulator(1) as sim:
        for place, (text, workers) in enumerate([("to be or", 2), ("not to be", 4)]):
            service = ab.compile(Search).deploy(sim, workers=workers)
            ab.wait(service.add(place, text))
        assert ab.wait(service.find("be")) == ([0, 1], ["be", "not", "or", "to"])


LOAD = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks
    from anabranch.examples.recommender import Recommender, parse

    with ab.Cluster("state", hosts=2) as cluster:
        service = ab.compile(Recommender).deploy(cluster, name="films", workers=3)
        ratings = ab.read_text(sys.argv[1]).with_engine(engines.Live(cluster=cluster, name="load"))
        job = ratings.map(parse).start(sinks.calls(service.add_rating, star=True))
        while job.status().state == "running":
            ab.wait(service.recommend("1"))
            print(job.status().nodes["source"].records_in, flush=True)
"""


@pytest.mark.slow
def test_the_recommender_on_real_ratings_after_kills_in_mid_load(data, scripts):
    path, plain = data / "ratings/ratings.dat", Recommender()
    for reached in (20_000, 55_000):
        process = scripts.start(LOAD, path)
        read = next(int(line) for line in process.stdout if int(line) >= reached)
        hosts = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
        eventually(lambda hosts=hosts: not any(map(is_alive, hosts)))
        assert read < 100_000
    scripts.run(LOAD, path)
    ratings = list(map(parse, path.read_text().splitlines()))
    for rating in ratings:
        plain.add_rating(*rating)
    users = [user for user, *_ in ratings[::2500]]
    with ab.Cluster(scripts.folder / "state", hosts=2) as cluster:
        service = ab.compile(Recommender).deploy(cluster, name="films")
        assert ab.wait(ab.gather(map(service.recommend, users))) == list(
            map(plain.recommend, users)
        )


@pytest.mark.slow
def test_logistic_regression_is_as_accurate_as_scikit_learn(data, tmp_path):
    from sklearn.linear_model import LogisticRegression

    table = numpy.loadtxt(data / "uci/breast_cancer.csv", delimiter=",", skiprows=1)
    table = numpy.random.default_rng(1).permutation(table)
    x, y, held = table[:, :-1], table[:, -1].astype(int), slice(400, None)
    x = (x - x[:400].mean(0)) / x[:400].std(0)
    theirs = LogisticRegression().fit(x[:400], y[:400]).score(x[held], y[held])
    samples = [([*row, 1.0], label) for row, label in zip(x.tolist(), y.tolist(), strict=True)]
    with ab.Cluster(tmp_path, hosts=2) as cluster:
        service = ab.compile(logistic.LogisticRegression, 31).deploy(cluster, workers=3)
        logistic.fit(service, samples[:400], epochs=15)
        assert abs(logistic.accuracy(service, samples[held]) - theirs) <= 0.02


class Learner:
    seen = ab.partial(list)

    def train(self, batch):
        doubled = batch * 2
        self.seen.append(doubled)

    def sizes(self):
        return [len(seen) for seen in ab.replicas(self.seen)]


def test_calls_of_a_partial_field_are_spread_over_all_replicas():
    with Simulator(1) as sim:
        service = ab.compile(Learner).deploy(sim, workers=3)
        ab.wait(ab.gather(map(service.train, range(9))))
        on(sim, ab.stream(range(30))).write(sinks.calls(service.train))
        assert ab.wait(service.sizes()) == [13, 13, 13]


class Stock:
    items = ab.partitioned(dict)

    def toggle(self, key):
        if self.items.pop(key, None) is None:
            self.items[key] = 12 // key

    def count(self, key):
        return self.items.get(key)

    def size(self, blob):
        return len(blob)


def test_what_a_batch_wrote_and_removed_is_there_after_a_restart(tmp_path):
    keys = [n * n % 23 for n in range(1, 500)]
    plain, failed = Stock(), sinks.discard()
    for key in filter(None, keys):
        plain.toggle(key)
    for part in (keys[:250], keys, keys):
        with ab.Cluster(tmp_path, hosts=0) as cluster:
            stock = ab.compile(Stock).deploy(cluster, workers=2)
            calls = sinks.calls(stock.toggle, on_error=ab.divert(failed))
            ab.stream(part).with_engine(engines.Live(cluster=cluster, name="load")).write(calls)
            counts = ab.wait(ab.gather(map(stock.count, range(23))))
    assert counts == list(map(plain.count, range(23)))


@pytest.mark.slow
def test_a_batch_of_calls_above_the_message_limit_is_split(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        stock = ab.compile(Stock).deploy(cluster)
        sizes = ab.stream([3_000_000 + n for n in range(40)], partitions=1)
        blobs = sizes.with_engine(engines.Live(cluster=cluster)).map(bytes)
        assert blobs.call(stock.size).to_list() == sizes.to_list()

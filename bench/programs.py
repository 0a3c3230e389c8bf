"""Compiled classes, against the same job wired by hand and against the plain class."""

import array
import os
import random
import statistics
import time
from pathlib import Path

import anabranch as ab
from anabranch import engines, sinks
from anabranch import strategies as s
from anabranch.examples import logistic, recommender
from anabranch.examples.key_value import Visits
from bench import keyed
from bench.measure import latencies, ratio
from bench.vats import Counter
from bench.workflows import EVENTS, rates, run_job, timed, warm_cluster

KEYS = 10_000
RATINGS = Path(__file__).parents[2] / "shared/data/ratings/ratings.dat"


class Users(keyed.Events):
    def batches(self, partition):
        for start in keyed.starts(partition, self.count):
            yield keyed.SourceBatch(
                [i * 7919 % self.keys for i in range(start, start + keyed.BATCH)]
            )


class CountVisits(ab.Operation):
    strategy, key = s.Keyed(), int

    def initial(self):
        return 0

    def react(self, visits, uid, ctx):
        return visits + 1


def load(cluster, service, count=EVENTS):
    live = engines.Live(cluster=cluster, name="load", readers=2)
    users = ab.read(Users(KEYS, count)).with_engine(live)
    return users.start(sinks.calls(service.count_visit))


def compiled():
    with warm_cluster() as (cluster, _):
        service = ab.compile(Visits).deploy(cluster)
        seconds = timed(lambda: load(cluster, service).wait())[1]
        return seconds, sum(ab.wait(ab.gather(map(service.visits_of, range(KEYS)))))


def wired():
    flow = ab.Workflow("visits")
    flow.source(Users(KEYS, EVENTS), readers=2) >> flow.node(CountVisits(), name="visits")
    with warm_cluster() as (cluster, _):
        job, seconds = run_job(cluster, flow)
        return seconds, sum(ab.wait(ab.gather(map(job.state("visits").get, range(KEYS)))))


def key_value():
    """The key/value store, fed from a stream"""
    ours, by_hand = rates({"compiled class": compiled, "Keyed workflow": wired})
    ratio("compiled / by hand, in time", by_hand / ours, at_most=1.5)


def queries():
    """A query of the key/value store, when idle and during a bulk load"""
    with warm_cluster() as (cluster, _):
        service, plain = ab.compile(Visits).deploy(cluster), cluster.spawn(Counter)
        luck = random.Random(1)
        query, call = latencies(
            {
                "a query": lambda: ab.wait(service.visits_of(luck.randrange(KEYS))),
                "a plain vat's call": lambda: ab.wait(plain.add()),
            }
        ).values()
        ratio("query / plain call, p50", query / call, at_most=2)
        job, times = load(cluster, service, 10 * EVENTS), []
        while len(times) % 50 or job.status().state == "running":
            times.append(timed(lambda: ab.wait(service.visits_of(luck.randrange(KEYS))))[1])
            time.sleep(0.005)
        if ab.wait(service.visits_of(0)) != 10 * EVENTS // KEYS:
            raise AssertionError("a wrong count")
    print(f"  {len(times):,} queries during the load, p50 {statistics.median(times) * 1e3:.1f} ms")
    ratio(
        "p99 during the load", statistics.quantiles(times, n=100)[98] * 1e3, at_most=100, unit="ms"
    )


def regression():
    """The logistic regression example, on two hosts and as a plain class"""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    features, epochs, size = 200, 20, 500
    data = [(array.array("d", x), label) for x, label in logistic.invent(45_000, features)]
    learn, held = data[:40_000], data[40_000:]

    def plain():
        model, start = logistic.LogisticRegression(features), time.perf_counter()
        for _ in range(epochs):
            for n in range(0, len(learn), size):
                model.train(learn[n : n + size])
            model.synchronise()
        seconds = time.perf_counter() - start
        return seconds, statistics.mean((model.test(x) > 0.5) == label for x, label in held)

    def deployed():
        with warm_cluster() as (cluster, _):
            service = ab.compile(logistic.LogisticRegression, features).deploy(cluster)
            seconds = timed(lambda: logistic.fit(service, learn, epochs, size))[1]
            return seconds, logistic.accuracy(service, held)

    (slow, right), (fast, also_right) = medians({"plain class": plain, "two hosts": deployed})
    print(f"  accuracy: {right:.1%} and {also_right:.1%}")
    if also_right < right - 0.005:
        raise AssertionError("less accurate")
    ratio("two hosts / plain, in speed", slow / fast, at_least=1.5)


def ratings():
    """Loading the MovieTweetings ratings into the recommender"""
    if not RATINGS.exists():
        return print(f"  skipped: {RATINGS} is missing")
    users = [line.split("::")[0] for line in RATINGS.read_text().splitlines()[::20_000]]

    def plain():
        model, start = recommender.Recommender(), time.perf_counter()
        with RATINGS.open() as lines:
            for line in lines:
                model.add_rating(*recommender.parse(line))
        return time.perf_counter() - start, list(map(model.recommend, users))

    def deployed():
        with warm_cluster() as (cluster, _):
            service = ab.compile(recommender.Recommender).deploy(cluster)
            lines = ab.read_text(RATINGS).with_engine(engines.Live(cluster=cluster, name="load"))
            sink = sinks.calls(service.add_rating, star=True)
            seconds = timed(lambda: lines.map(recommender.parse).write(sink))[1]
            return seconds, ab.wait(ab.gather(map(service.recommend, users)))

    (base, expected), (ours, found) = medians({"plain class": plain, "two hosts": deployed})
    if found != expected:
        raise AssertionError("wrong recommendations")
    return ratio("two hosts / plain, in time", ours / base, at_most=2)


def medians(contenders, rounds=3):
    """Each gives its seconds and a result. Give each one's median run."""
    runs = [[run() for run in contenders.values()] for _ in range(rounds)]
    found = []
    for name, own in zip(contenders, zip(*runs, strict=True), strict=True):
        own = sorted(own, key=lambda run: run[0])
        found.append(middle := own[rounds // 2])
        print(f"  {name:<44}{middle[0]:8.2f} s  ({own[0][0]:.2f} to {own[-1][0]:.2f})", flush=True)
    return found


BENCHMARKS = {
    "key-value": key_value,
    "queries": queries,
    "regression": regression,
    "ratings": ratings,
}

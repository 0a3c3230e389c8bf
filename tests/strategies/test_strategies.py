"""Every built-in strategy passes the suite, and spreads load and state as it claims."""

import inspect
import itertools
import operator
import random
import subprocess
import sys
from collections import Counter

import pytest
from seeding import scaled
from servers import ROOT

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from anabranch.flows.status.hotkeys import HotKeys
from anabranch.strategies.choices import fewest_choices
from anabranch.testing import Collected, Simulator, StrategySuite

GROUPING, JOINS = ("running count", "totals"), ("join", "predicate join")


def suite(make, *cases):
    class Suite(StrategySuite):
        def pytest_generate_tests(self, metafunc):
            is_slowest = "little_memory" in metafunc.function.__name__
            self.seeds = scaled(2 if is_slowest else 3)
            super().pytest_generate_tests(metafunc)

        def make_strategy(self, workers):
            return make(workers)

        def test_it_accepts_what_it_should(self):
            assert tuple(self._cases()) == cases

    return Suite


TestLocal = suite(lambda workers: s.Local(), "flat map")
TestSingle = suite(lambda workers: s.Single(), "flat map")
TestRepartitionedOutput = suite(s.RepartitionedOutput, "flat map")
TestKeyed = suite(s.Keyed, *GROUPING, "join")
TestAdaptive = suite(
    lambda n: s.Adaptive(n, merge_every=0.01, check_every=0.001, min_records=1), *GROUPING, "join"
)
TestShuffle = suite(lambda n: s.Shuffle(n, merge_every=0.01), "flat map", *GROUPING)
TestPartialKey = suite(lambda n: s.PartialKey(n, merge_every=0.01), *GROUPING)
TestWChoices = suite(lambda n: s.WChoices(n, merge_every=0.02), *GROUPING)
TestDChoices = suite(s.DChoices, *GROUPING)
TestJoinMatrix = suite(s.JoinMatrix, *JOINS)
TestJoinBiclique = suite(s.JoinBiclique, *JOINS)
TestContRand = suite(lambda n: s.ContRand(n, groups=2), "join")


class NaiveBiclique(s.JoinBiclique):
    """Senders store and probe directly, with no protocol."""

    def deliver(self, ctx, batch):
        other = "left" if batch.port == "right" else "right"
        for worker, part in ab.deal(batch, ctx.deployment[batch.port][0], ctx):
            ctx.send(worker, part)
        for worker in ctx.deployment[other][0]:
            ctx.send(worker, batch)

    def process(self, ctx, batch, state, role):
        kept = state.setdefault("kept", [])
        if batch.port == role:
            kept += batch
        else:
            for record in batch:
                same = [ctx.operation.keep(other) for other in kept if other[0] == record[0]]
                ctx.operation.meet([record], same, ctx)


def test_the_suite_catches_a_join_with_no_ordering_protocol():
    with pytest.raises(AssertionError):
        suite(NaiveBiclique)().test_under_faults_it_gives_the_result_of_one_worker("join", 0)


def zipf(z, count, keys=2000):
    weights = list(itertools.accumulate(n**-z for n in range(1, keys + 1)))
    return random.Random(1).choices(range(keys), cum_weights=weights, k=count)


def count_under(strategy, records, **options):
    flow, out = ab.Workflow("count"), Collected()
    count = ops.KeyedReduce(int, lambda n, _: n + 1, int, **options)
    source = flow.source(sources.items(records), readers=3)
    source >> flow.node(count, strategy=strategy, name="count") >> flow.sink(out)
    with Simulator(1, faults=False, check_aliases=False) as sim:
        (job := flow.deploy(sim)).wait()
        return job.status().nodes["count"], out.records


@pytest.mark.slow
def test_the_groupings_trade_balance_for_memory_as_their_authors_found():
    records, found = zipf(1.4, 40_000), {}
    for grouping in (s.PartialKey, s.DChoices, s.WChoices, s.Shuffle):
        node, partials = count_under(grouping(20, merge=False), records, running=False)
        totals = Counter()
        for key, count in partials:
            totals[key] += count
        assert totals == Counter(records)
        found[grouping] = (
            node.imbalance,
            len(partials),
            max(Counter(k for k, _ in partials).values()),
        )
    imbalance, pairs, widest = zip(*found.values(), strict=True)
    assert imbalance[0] > 0.1 and max(imbalance[1:]) < 1e-3
    assert list(pairs) == sorted(set(pairs))
    assert (widest[0], widest[2]) == (2, 20)


@pytest.mark.parametrize(
    ("z", "n", "published"), [(1.0, 50, 6), (1.4, 20, 10), (1.4, 100, 43), (2, 50, 49)]
)
def test_d_is_near_the_reference_simulations(z, n, published):
    weights = [k**-z for k in range(1, 10_001)]
    total = sum(weights)
    shares = [weight / total for weight in weights if weight / total > 1 / (5 * n)]
    assert fewest_choices(shares, n) == pytest.approx(published, abs=1 + published // 10)


def test_the_sketch_never_overstates_and_follows_a_change():
    records, sketch = zipf(1.1, 50_000), HotKeys(50)
    for start in range(0, len(records), 500):
        sketch.add(Counter(records[start : start + 500]))
    counts, hot = Counter(records), sketch.above(0.03)
    assert all(share <= counts[key] / len(records) for key, share in hot.items())
    assert {key for key, n in counts.items() if n > 0.04 * len(records)} <= hot.keys()
    for _ in range(2000):
        sketch.add({"new": 1000})
    assert list(sketch.above(0.01)) == ["new"]


@pytest.mark.slow
def test_status_finds_the_hot_key_and_names_a_better_strategy():
    records = zipf(2, 30_000)
    node, _ = count_under(s.Keyed(8), records)
    assert (node.records_in, node.records_out, node.backlog) == (30_000, 30_000, 0)
    assert sum(worker.load for worker in node.workers) == 30_000
    assert node.imbalance == max(worker.load for worker in node.workers) / 30_000 - 1 / 8
    assert node.hottest_keys[0] == ("0", pytest.approx(0.61, abs=0.1))
    assert "WChoices would split the hot keys, once the operation has a merge" in node.advice
    assert count_under(s.WChoices(8), records, merge=operator.add)[0].advice is None
    assert count_under(s.Keyed(8), list(range(30_000)))[0].advice is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "copies", "probes"),
    [
        (s.Keyed(6), 1, 0),
        (s.JoinMatrix(6), 2.5, 0),
        (s.JoinBiclique(8), 1, 4),
        (s.ContRand(8), 1, 2),
    ],
    ids=repr,
)
def test_a_join_sends_each_record_as_often_as_it_should(strategy, copies, probes):
    flow = ab.Workflow("join")
    join = flow.node(ops.Join(int, int), strategy=strategy)
    flow.source(sources.items(range(600))) >> [join["left"], join["right"]]
    join >> flow.sink(sinks.discard())
    with Simulator(1, faults=False, check_aliases=False) as sim:
        (job := flow.deploy(sim)).wait()
        node = job.status().nodes["join"]
    assert node.records_out == 600
    assert sum(worker.load for worker in node.workers) == 1200 * (copies + probes)


class Expiring(ab.Operation):
    strategy, key = s.Keyed(2), str

    def react(self, state, record, ctx):
        ctx.wake_at(ab.now() + 1)
        ctx.set_timer(60)

    def on_watermark(self, state, ctx):
        ctx.emit(("expired", ctx.key))
        return ab.DROP

    def on_timer(self, state, ctx):
        ctx.emit(("rang", ctx.key))


def test_a_key_that_is_dropped_at_a_watermark_loses_its_timer():
    flow, out = ab.Workflow("expiring"), Collected()
    flow.source(sources.items(["a", "b"])) >> flow.node(Expiring()) >> flow.sink(out)
    with Simulator(1) as sim:
        flow.deploy(sim).wait()
    assert sorted(out.records) == [("expired", "a"), ("expired", "b")]


def test_the_strategies_use_only_what_a_user_could():
    for name in ("choices", "joins", "keyed", "splitting", "stateless"):
        source = inspect.getsource(getattr(s, name))
        assert "ctx._" not in source and "vats.core" not in source


@pytest.fixture(scope="module")
def tpch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tpch")
    program = ROOT / sys.prefix / "bin" / "tpchgen-cli"
    subprocess.run(
        [program, "tbl", "-s", "0.005", "--output-dir", folder], check=True, capture_output=True
    )
    return folder


TABLES = {
    "region": "r_regionkey r_name",
    "nation": "n_nationkey n_name n_regionkey",
    "supplier": "s_suppkey s_name s_address s_nationkey",
    "customer": "c_custkey c_name c_address c_nationkey",
    "orders": "o_orderkey o_custkey o_status o_total o_orderdate",
    "lineitem": "l_orderkey l_partkey l_suppkey l_number l_quantity l_price l_discount l_tax "
    "l_flag l_status l_shipdate",
}
REVENUE = "SUM(l_price::DECIMAL(15, 2) * (1 - l_discount::DECIMAL(15, 2)))"
SQL = {
    5: f"""SELECT n_name, {REVENUE} FROM customer, orders, lineitem, supplier, nation, region
        WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND l_suppkey = s_suppkey
        AND c_nationkey = s_nationkey AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey
        AND r_name = 'ASIA' AND year(o_orderdate) = 1994 GROUP BY ALL ORDER BY ALL""",
    7: f"""SELECT a.n_name, b.n_name, year(l_shipdate), {REVENUE}
        FROM supplier, lineitem, orders, customer, nation a, nation b
        WHERE s_suppkey = l_suppkey AND o_orderkey = l_orderkey AND c_custkey = o_custkey
        AND s_nationkey = a.n_nationkey AND c_nationkey = b.n_nationkey
        AND list_sort([a.n_name, b.n_name]) = ['FRANCE', 'GERMANY']
        AND year(l_shipdate) IN (1995, 1996) GROUP BY ALL ORDER BY ALL""",
}


def example(*arguments):
    command = [sys.executable, "-m", "anabranch", "example", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("join", ["Keyed", "JoinMatrix", "JoinBiclique", "ContRand"])
@pytest.mark.parametrize("query", SQL)
def test_tpch_equals_duckdb(tpch, query, join):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for table, columns in TABLES.items():
            options = {"sep": "|", "header": False, "names": columns.split()}
            database.read_csv(str(tpch / f"{table}.tbl"), **options).create(table)
        expected = [" ".join(map(str, row)) for row in database.sql(SQL[query]).fetchall()]
    assert len(expected) >= 2
    assert example("tpch", tpch, "--query", query, "--join", join) == expected


@pytest.mark.slow
def test_the_ads_example_gives_each_ads_rate():
    from anabranch.examples.ads import invent

    clicks, sales = invent(5000)
    clicked = Counter(click["ad"] for click in clicks)
    sold = Counter(clicks[sale["user"]]["ad"] for sale in sales)
    expected = [f"ad {ad}: {sold[ad] / clicked[ad]:.4f}" for ad in sorted(clicked)]
    assert example("ads", "--users", 5000) == expected


@pytest.mark.slow
def test_the_groupings_example_gives_the_same_counts_under_each():
    counts = Counter((ROOT / "README.md").read_text().split())
    word, count = counts.most_common(1)[0]
    lines = example("groupings", ROOT / "README.md", "--workers", 4)
    assert len(lines) == 5
    assert all(f"{len(counts)} words: {word} {count}," in line for line in lines)

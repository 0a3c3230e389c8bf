"""Workflows, exactly-once and synced to disk throughout."""

import ast
import contextlib
import inspect
import itertools
import operator
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from anabranch.examples import tpch
from anabranch.strategies import choices
from anabranch.testing import Collected
from bench import inputs, keyed
from bench.measure import ratio
from bench.vats import folder

EVENTS = 2_000_000
GROUPINGS = (s.Keyed, s.Shuffle, s.PartialKey, s.WChoices, s.DChoices)


def timed(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


@contextlib.contextmanager
def warm_cluster(hosts=2):
    """Its hosts have started, and have imported what a job needs."""
    with folder() as path, ab.Cluster(f"{path}/store", hosts=hosts) as cluster:
        ab.wait(ab.gather(cluster.spawn(Slow, host=h.name).start(True) for h in cluster.hosts()))
        (job := keyed.workflow("warm-up", 100, 2000).deploy(cluster)).wait()
        job.delete()
        yield cluster, path


def run_job(cluster, flow):
    def run():
        (job := flow.deploy(cluster)).wait()
        return job

    return timed(run)


def ours(keys):
    with warm_cluster() as (cluster, _):
        job, seconds = run_job(cluster, keyed.workflow("keyed", keys, EVENTS))
        return seconds, job.status().nodes["sink"].records_in


def by_hand(keys):
    with warm_cluster() as (cluster, _):
        outputs, seconds = timed(lambda: keyed.on_vats(cluster, keys, EVENTS))
        return seconds, outputs


def bytewax(keys, recovery, processes):
    with folder() as path:
        return keyed.on_bytewax(keys, EVENTS, path if recovery else None, processes)


def rates(contenders, rounds=3):
    """Each gives its seconds and its count of outputs. They take turns."""
    found = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            seconds, outputs = run()
            if outputs != EVENTS:
                raise AssertionError(f"{name} gave {outputs} outputs")
            found[name].append(EVENTS / seconds / 1e6)
    for name, all in found.items():
        spread = f"{min(all):.2f} to {max(all):.2f}"
        print(f"  {name:<44}{statistics.median(all):8.2f} M events/s ({spread})", flush=True)
    return [statistics.median(all) for all in found.values()]


def against_bytewax(keys, recovery, rounds):
    with warm_cluster() as (cluster, path):  # the timed runs discard their results
        run_job(cluster, keyed.workflow("check", keys, 100_000, sinks.jsonl(f"{path}/out")))
        found = {
            key: tuple(state) for key, state in ab.read_jsonl(f"{path}/out").with_engine("inline")
        }
        if found != keyed.expected(keys, 100_000):
            raise AssertionError("a wrong result")
    mine, *theirs = rates(
        {
            "workflow, 2 hosts": lambda: ours(keys),
            "Bytewax, 1 process": lambda: bytewax(keys, recovery, 1),
            "Bytewax, 2 processes": lambda: bytewax(keys, recovery, 2),
        },
        rounds,
    )
    ratio("workflow / the faster Bytewax", mine / max(theirs), at_least=4)


def few_keys():
    """The keyed job with 10,000 keys; Bytewax with recovery"""
    against_bytewax(10_000, recovery=True, rounds=3)


def many_keys():
    """The keyed job with 1,000,000 keys; Bytewax without recovery"""
    against_bytewax(1_000_000, recovery=False, rounds=3)


def overhead():
    """The keyed job with 10,000 keys, against the same written directly on vats"""
    flow, hand = rates(
        {"workflow": lambda: ours(10_000), "vats": lambda: by_hand(10_000)}, rounds=7
    )
    ratio("workflow's time / vats' time", hand / flow, at_most=1.2)


class Slow(ab.Appender):
    """Each writer takes 25,000 records a second."""

    def encode(self, records, memo):
        return "".join(f"{record}\n" for record in records).encode(), memo

    def append(self, writer, number, pieces, position):
        time.sleep(sum(piece.count(b"\n") for piece in pieces) / 25_000)


def slow_sink():
    """A fast source and a slow sink: the peaks of the hosts' memory and of the store"""
    peaks = []
    for count in (200_000, 2_000_000):
        with warm_cluster() as (cluster, path):
            job, memory = keyed.workflow("slow", 10_000, count, Slow()).deploy(cluster), 0
            hosts = [psutil.Process(host.pid) for host in cluster.hosts()]
            while job.status().state == "running":
                memory = max(memory, sum(host.memory_info().rss for host in hosts))
                time.sleep(0.1)
            if job.status().nodes["sink"].records_out != count:
                raise AssertionError("a wrong count")
            store = sum(file.stat().st_size for file in Path(path, "store").iterdir())
        print(
            f"  {count:>9,} events: {memory / 2**20:.0f} MB in memory, {store / 2**20:.1f} stored"
        )
        peaks.append((memory, store))
    for name, small, large in zip(("memory", "store"), *peaks, strict=True):
        ratio(f"{name}, for ten times the input", large / small)


def zipf(z, count, keys=10_000):
    weights = list(itertools.accumulate(n**-z for n in range(1, keys + 1)))
    return random.Random(1).choices(range(keys), cum_weights=weights, k=count)


def add_one(count, record):
    return count + 1


def sleep_and_add_one(count, record):
    time.sleep(0.001)
    return count + 1


def counting(name, records, strategy, out, reduce=add_one, readers=1):
    flow = ab.Workflow(name)
    count = ops.KeyedReduce(int, reduce, int, merge=operator.add, running=False)
    source = flow.source(sources.items(records), readers=readers)
    source >> flow.node(count, strategy=strategy, name="count") >> flow.sink(out)
    return flow


def check_counts(pairs, records):
    totals = Counter()
    for key, count in pairs:
        totals[key] += count
    if totals != Counter(records):
        raise AssertionError("wrong counts")


def throughputs(cluster, path, z, count, reduce):
    records, found = zipf(z, count), {}
    for grouping in GROUPINGS:
        out = f"{path}/{grouping.__name__} {z}"
        job, seconds = run_job(
            cluster, counting(out[-20:], records, grouping(), sinks.jsonl(out + "/"), reduce)
        )
        check_counts(ab.read_jsonl(out).with_engine("inline"), records)
        found[grouping.__name__] = count / seconds
        job.delete()
    print(
        f"  z = {z}, records/s: " + ", ".join(f"{k} {v:,.0f}" for k, v in found.items()), flush=True
    )
    return found


def skew():
    """16 hosts, a 1 ms sleep for each record, key merging; draws docs/strategies.svg with PLOT=1"""
    with warm_cluster(hosts=16) as (cluster, path):
        found = {
            z: throughputs(cluster, path, z, 40_000, sleep_and_add_one) for z in (0, 1, 1.4, 2)
        }
    for name in ("WChoices", "DChoices"):
        ratio(f"z = 2: {name} / PartialKey", found[2][name] / found[2]["PartialKey"], at_least=2.5)
    if os.environ.get("PLOT"):
        plot(found, Path(__file__).parent.parent / "docs" / "strategies.svg")


def plot(found, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    )
    axes = Figure(figsize=(7, 3.6), layout="tight").subplots()
    for grouping, marker in zip(GROUPINGS, "os^Dv", strict=True):
        rates = [row[grouping.__name__] for row in found.values()]
        axes.plot(list(found), rates, marker=marker, label=grouping.__name__)
    axes.set(xlabel="skew (Zipf exponent)", ylabel="records a second", ylim=0, xticks=list(found))
    axes.set_title("16 workers, 1 ms for each record")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def no_skew():
    """2 hosts, no work for each record, key merging"""
    with warm_cluster() as (cluster, path):
        throughputs(cluster, path, 0, 2_000_000, add_one)


def imbalance():
    """10,000 keys, 5 senders, 300,000 records: imbalance / (key, worker) pairs"""
    worst = 0
    for z, n in ((0, 20), (1.0, 50), (1.4, 20), (1.4, 100), (2.0, 50)):
        records, cells = zipf(z, 300_000), []
        for grouping in GROUPINGS:
            strategy, out = (
                grouping(n) if grouping is s.Keyed else grouping(n, merge=False),
                Collected(),
            )
            with folder() as path, ab.Cluster(path, hosts=0) as cluster:
                job, _ = run_job(cluster, counting("count", records, strategy, out, readers=5))
                found = job.status().nodes["count"].imbalance
            check_counts(out.records, records)
            cells.append(f"{grouping.__name__} {found:.0e} / {len(out.records):,}")
            worst = max(worst, found) if issubclass(grouping, s.WChoices) else worst
        print(f"  z = {z}, n = {n}: " + ", ".join(cells), flush=True)
    ratio("the worst of WChoices and DChoices", worst * 1000, at_most=1, unit="‰")


def joins():
    """TPC-H at scale 0.05, 8 workers for each join on 2 hosts: seconds / records stored"""
    tables = inputs.FOLDER / "tpch"
    if not (tables / "lineitem.tbl").exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([generator, "tbl", "-s", "0.05", "--output-dir", tables], check=True)
    for number, query in tpch.QUERIES.items():
        results, cells = [], []
        for name, strategy in tpch.JOINS.items():
            with warm_cluster() as (cluster, path):
                flow = query(
                    tpch.TpchQuery("tpch", str(tables), strategy(8)), sinks.jsonl(f"{path}/out")
                )
                job, seconds = run_job(cluster, flow)
                nodes = [
                    node for node in job.status().nodes.values() if node.name.startswith("join")
                ]
                results.append(sorted(ab.read_jsonl(f"{path}/out").with_engine("inline")))
            # A cell of the matrix stores all that it is sent. The others store a record once.
            sent = sum(worker.load for node in nodes for worker in node.workers)
            stored = sent if strategy is s.JoinMatrix else sum(node.records_in for node in nodes)
            cells.append(f"{name} {seconds:.1f} / {stored:,}")
        if any(result != results[0] for result in results):
            raise AssertionError("the joins disagree")
        print(f"  Q{number}: " + ", ".join(cells), flush=True)


def code_lines(*things):
    """Count the lines that are not blank, comments or docstrings."""
    total = 0
    for thing in things:
        source = inspect.getsource(thing)
        texts = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Expr))
        docs = {
            i
            for n in texts
            if isinstance(n.value, ast.Constant)
            for i in range(n.lineno, n.end_lineno + 1)
        }
        lines = enumerate(map(str.strip, source.splitlines()), 1)
        total += sum(bool(line) and line[0] != "#" and n not in docs for n, line in lines)
    return total


def lines():
    """The lines of each strategy, with its base classes up to Splitting, beside Skitter's"""
    pair = [s.PartialKey, choices._pair]
    hot = [*pair, s.WChoices, choices._candidates, choices.HotKeys]
    biclique = [s.JoinBiclique, s.joins._store, s.joins._by_key, s.joins.appended]
    for name, things, skitter in [
        ("Shuffle", [s.Shuffle], "8"),
        ("PartialKey", pair, "46"),
        ("WChoices", hot, "71"),
        ("DChoices", [*hot, s.DChoices, choices.fewest_choices], "107"),
        ("Splitting: key merging, shared", [s.Splitting], "19 more for each"),
        ("Keyed, with timers and rescaling", [s.Keyed], "-"),
        ("JoinMatrix", [s.JoinMatrix, *biclique[1:]], "-"),
        ("JoinBiclique", biclique, "119"),
        ("ContRand", [*biclique, s.ContRand], "134"),
    ]:
        print(f"  {name:<36}{code_lines(*things):4}   Skitter: {skitter}")


BENCHMARKS = {
    run.__name__: run
    for run in (few_keys, many_keys, overhead, slow_sink, skew, no_skew, imbalance, joins, lines)
}

"""Check each contender's results, time them in turns, and print the ratios.

Everyone reads the same two files with parallelism 2, and saves its state each second or oftener.
The environment can select less: `ROUNDS=1 QUERIES=q0,q5 PEERS=flink python -m bench nexmark`.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

from anabranch.examples.nexmark.events import generate
from bench.measure import ratio
from bench.nexmark import expected, ours, peers

FEW, MANY, PER_SECOND, PARTITIONS = 200_000, 1_200_000, 10_000, 2
PEERS = {"flink": peers.flink_sql, "bytewax": peers.bytewax}


def selected(variable, names):
    chosen = os.environ.get(variable, ",".join(names)).replace(",", " ").split()
    if unknown := set(chosen) - set(names):
        raise SystemExit(f"{variable} has {', '.join(unknown)}. Choose from: {', '.join(names)}.")
    return chosen


def write_events(folder, count):
    """Deal them out in turn, as to the partitions of a topic."""
    lines = [json.dumps(event) + "\n" for event in generate(count, per_second=PER_SECOND)]
    for partition in range(PARTITIONS):
        Path(folder, f"{partition}.jsonl").write_text("".join(lines[partition::PARTITIONS]))


def check(contenders, queries, folder):
    """This is also the warm-up."""
    events = list(generate(FEW, per_second=PER_SECOND))
    for query in queries:
        for name, contender in contenders.items():
            if not expected.is_right(query, contender.rows(query, folder), events):
                raise AssertionError(f"{name} gave a wrong result for {query}")


def median_rates(contenders, query, few, many):
    """Give each one's thousands of events a second. The difference of two runs omits start-up."""
    rates = {name: [] for name in contenders}
    for _ in range(int(os.environ.get("ROUNDS", "3"))):
        for name, contender in contenders.items():
            short, long = contender.seconds(query, few), contender.seconds(query, many)
            if long <= short:
                raise RuntimeError(f"{name} took no longer for more events. Is the machine busy?")
            rates[name].append((MANY - FEW) / (long - short) / 1000)
    for name, each in rates.items():
        label, spread = f"{query}, {name}", f"{min(each):.0f} to {max(each):.0f}"
        print(f"  {label:<44}{median(each):8.0f} k events/s  ({spread})", flush=True)
    return {name: median(each) for name, each in rates.items()}


def nexmark():
    """Eight Nexmark queries, beside Flink SQL and Bytewax, the fastest with Python functions."""
    queries = selected("QUERIES", expected.QUERIES)
    ratios = {name: [] for name in selected("PEERS", PEERS)}
    with contextlib.ExitStack() as stack:
        few, many = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        write_events(few, FEW)
        write_events(many, MANY)
        contenders = {"anabranch": stack.enter_context(ours.anabranch())}
        contenders |= {name: stack.enter_context(PEERS[name]()) for name in ratios}
        check(contenders, queries, few)
        for query in queries:
            rates = median_rates(contenders, query, few, many)
            for name, so_far in ratios.items():
                so_far.append(rates["anabranch"] / rates[name])
                ratio(f"{query} over {name}", so_far[-1])
    if over_flink := ratios.get("flink"):
        ratio("geometric mean over Flink SQL", geometric_mean(over_flink), at_least=1)
        ratio("the least query over Flink SQL", min(over_flink), at_least=0.5)
    if over_bytewax := ratios.get("bytewax"):
        ratio("geometric mean over Bytewax", geometric_mean(over_bytewax), at_least=3)


BENCHMARKS = {"nexmark": nexmark}

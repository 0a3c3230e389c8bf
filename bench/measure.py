"""Time contenders in turns, so that a machine's drift touches all alike, and print ratios."""

import gc
import operator
import statistics
import time

targets = []
"""A line for each target that has been measured."""


def race(contenders, expected, *, rounds=5, same=operator.eq):
    """Give each one's median seconds. The first round warms up, and is not counted."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            gc.collect()
            start = time.perf_counter()
            result = run()
            times[name].append(time.perf_counter() - start)
            if not same(result, expected):
                raise AssertionError(f"{name} gave a wrong result")
            del result
    for name, (_, *counted) in times.items():
        spread = f"{min(counted):.3f} to {max(counted):.3f}"
        print(f"  {name:<44}{statistics.median(counted):8.3f} s  ({spread})", flush=True)
    return {name: statistics.median(counted) for name, (_, *counted) in times.items()}


def latencies(contenders, *, rounds=10, seconds=0.3):
    """Give each one's median seconds for a call. Each calls for `seconds` in its turn."""
    times = {name: [] for name in contenders}
    for round in range(rounds + 1):
        for name, call in contenders.items():
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                if round:
                    times[name].append(time.perf_counter() - start)
    for name, counted in times.items():
        p50, p99 = (statistics.quantiles(counted, n=100)[n] * 1000 for n in (49, 98))
        print(f"  {name:<44}{p50:8.3f} ms (p99 {p99:.3f})", flush=True)
    return {name: statistics.median(counted) for name, counted in times.items()}


def ratio(what, value, *, at_most=None, at_least=None, unit="x"):
    verdict = ""
    if at_most is not None:
        verdict = f"target at most {at_most}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target at least {at_least}: {'met' if value >= at_least else 'MISSED'}"
    line = f"{what:<41}{value:8.2f} {unit:<4} {verdict}"
    print(f"  => {line}", flush=True)
    if verdict:
        targets.append(line)

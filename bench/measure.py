"""Time contenders in turns, so that a machine's drift touches all alike, and print ratios."""

import gc
import operator
import statistics
import time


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


def ratio(what, value, *, at_most=None, at_least=None):
    verdict = ""
    if at_most is not None:
        verdict = f"target at most {at_most}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target at least {at_least}: {'met' if value >= at_least else 'MISSED'}"
    print(f"  => {what:<41}{value:8.2f} x  {verdict}", flush=True)

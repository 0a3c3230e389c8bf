"""python -m bench [NAME...] runs the named benchmarks, or all of them, and lists their targets."""

import os
import platform
import sys

from bench import (
    columns,
    event_time,
    federated,
    lake,
    large_state,
    live,
    live_limits,
    machines,
    mapreduce,
    measure,
    one_machine,
    operating,
    programs,
    sharing,
    transactions,
    vats,
    web,
    workflows,
)
from bench.durable import compare as durable
from bench.nexmark import compare as nexmark

BENCHMARKS = one_machine.BENCHMARKS | federated.BENCHMARKS | vats.BENCHMARKS | workflows.BENCHMARKS
BENCHMARKS |= live.BENCHMARKS | programs.BENCHMARKS | web.BENCHMARKS | machines.BENCHMARKS
BENCHMARKS |= mapreduce.BENCHMARKS | event_time.BENCHMARKS | nexmark.BENCHMARKS
BENCHMARKS |= live_limits.BENCHMARKS | columns.BENCHMARKS | lake.BENCHMARKS
BENCHMARKS |= large_state.BENCHMARKS | durable.BENCHMARKS | transactions.BENCHMARKS
BENCHMARKS |= sharing.BENCHMARKS | operating.BENCHMARKS
GROUPS = {"live": ["nexmark", *live_limits.BENCHMARKS, "latency", "overhead", "few_keys"]}
GROUPS["columns"] = list(columns.BENCHMARKS)
GROUPS["state"] = list(large_state.BENCHMARKS)
GROUPS["async"] = list(durable.BENCHMARKS)
GROUPS["transactions"] = list(transactions.BENCHMARKS)
GROUPS["sharing"] = list(sharing.BENCHMARKS)
GROUPS["operating"] = list(operating.BENCHMARKS)
GROUPS["lake"] = list(lake.BENCHMARKS)


def main(names):
    names = [name for given in names for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"Unknown: {', '.join(unknown)}. The benchmarks are: {', '.join(BENCHMARKS)}.")
    print(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores")
    table = []
    for name in names or BENCHMARKS:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        first = len(measure.targets)
        BENCHMARKS[name]()
        table += [f"{name:<16}{line}" for line in measure.targets[first:]]
    print("\nTargets", *table, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])

"""python -m bench [NAME...] runs the named benchmarks, or all of them."""

import os
import platform
import sys

from bench import (
    event_time,
    federated,
    live,
    machines,
    mapreduce,
    one_machine,
    programs,
    vats,
    web,
    workflows,
)
from bench.nexmark import compare as nexmark

BENCHMARKS = one_machine.BENCHMARKS | federated.BENCHMARKS | vats.BENCHMARKS | workflows.BENCHMARKS
BENCHMARKS |= live.BENCHMARKS | programs.BENCHMARKS | web.BENCHMARKS | machines.BENCHMARKS
BENCHMARKS |= mapreduce.BENCHMARKS | event_time.BENCHMARKS | nexmark.BENCHMARKS


def main(names):
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"Unknown: {', '.join(unknown)}. The benchmarks are: {', '.join(BENCHMARKS)}.")
    print(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores")
    for name in names or BENCHMARKS:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])

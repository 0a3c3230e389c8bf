"""The job of the large-state benchmarks, as a program of its own, so that it can be killed.

    python -m bench.large_state_job FOLDER MEMORY

It prints its first answer, and at the end its seconds, its hosts' peak memory and some results.
"""

import json
import re
import sys
import time
from pathlib import Path

import anabranch as ab
from anabranch import engines

VALUE_BYTES = 200


def visit(state, key):
    """A key's state is its count, and 200 bytes."""
    count, text = state or (0, key.rjust(VALUE_BYTES, "x"))
    return (count + 1, text), count + 1


def peak_of(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def main(folder, memory):
    live = engines.Live(Path(folder, "state"), hosts=2, memory=memory, readers=2)
    lines = ab.read_text(Path(folder, "keys")).with_engine(live)
    with lines.stateful_map(str, visit, initial=tuple, name="visits").start() as job:
        start = time.perf_counter()
        print(json.dumps(ab.wait(job.state("visits").get("0", (0,)))[0]), flush=True)
        job.wait()
        seconds, peaks = time.perf_counter() - start, [peak_of(h.pid) for h in job.cluster.hosts()]
        records = job.status().nodes["visits"].records_out
        counts = [ab.wait(job.state("visits").get(str(key)))[0] for key in range(100)]
        print(json.dumps([seconds, peaks, records, counts]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

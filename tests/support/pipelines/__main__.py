"""Run many seeds, going on after a failure, and save a script for the first few of each kind."""

import argparse
import logging
import math
import sys
import time
from collections import Counter
from pathlib import Path

from pipelines import scripts
from pipelines.cases import BATCH_ENGINES, LIVE_TARGETS
from pipelines.generating import generate
from pipelines.running import Runner, kind_of

parser = argparse.ArgumentParser(prog="python -m pipelines", description=__doc__)
parser.add_argument("target", choices=[*BATCH_ENGINES, *LIVE_TARGETS])
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--save", type=Path, help="the folder for the scripts")
parser.add_argument("--each", type=int, default=2, help="how many of each kind to shrink and save")
parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
options = parser.parse_args()

logging.disable(logging.CRITICAL)
kinds, done, deadline = Counter(), 0, time.monotonic() + options.seconds
with Runner() as runner:
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() > deadline:
            break
        case, done = generate(options.target, seed), done + 1
        if (error := runner.error_of(case)) is None:
            continue
        kinds[kind_of(error)] += 1
        print(f"seed {seed}: {type(error).__name__}: {error!s:.200}".split("\n")[0], flush=True)
        if options.save and kinds[kind_of(error)] <= options.each:
            small, error = runner.shrunk(case, error)
            remark = "".join(f"# {line}\n" for line in f"{error!s:.2000}".splitlines())
            options.save.mkdir(parents=True, exist_ok=True)
            path = options.save / f"{options.target}_{seed}.py"
            path.write_text(f"{scripts.standalone(small)}\n{remark}")
print(f"{kinds.total()} of {done} failed", dict(kinds))
sys.exit(bool(kinds))

"""How many seeds a test in the simulator takes. `SEEDS=10` gives each ten times as many."""

import os


def scaled(usual):
    return usual * int(os.environ.get("SEEDS", "1"))

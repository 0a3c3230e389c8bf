"""How many seeds a random test takes. `SEEDS=10` gives each ten times as many."""

import os


def scaled(usual):
    return usual * int(os.environ.get("SEEDS", "1"))

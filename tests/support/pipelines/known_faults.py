"""The pipelines that are left out, because the library is known to get them wrong.

Nothing else may keep the generator from a fault. When one is mended, delete its rule.
`PIPELINES_ALLOW=rule,rule` or `PIPELINES_ALLOW=all` runs without those rules.
"""

import os

RULES = {}


def rule(function):
    RULES[function.__name__] = function
    return function


def meets_one(pipeline):
    allowed = os.environ.get("PIPELINES_ALLOW", "").split(",")
    rules = [] if "all" in allowed else [RULES[name] for name in RULES if name not in allowed]
    return any(applies(pipeline.case, pipeline.parts.notes) for applies in rules)


@rule
def readers_gain_follow(case, notes):
    """Files that several readers have read cannot be followed."""
    return case.gains_follow and (case.readers or 1) > 1 and "followed files" in notes

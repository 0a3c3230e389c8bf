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
def emptied_partition(case, notes):
    """A partition whose records are all dropped before a timed step holds its watermark back."""
    return "emptied partition" in notes


@rule
def timed_step_after_a_timed_step(case, notes):
    """The watermark does not pass through the first. When it does, have the first leave a
    `Shape.time`, so that results of the second become due."""
    return "timed step after a timed step" in notes


@rule
def edges_between_seconds(case, notes):
    """A time such as 0.3 falls on the wrong side of an edge, since the sums are of floats."""
    return "time in tenths" in notes


@rule
def ttl_and_divert(case, notes):
    """On the live engine, a diverted record keeps its key's state alive."""
    return "ttl and divert" in notes


@rule
def readers_gain_follow(case, notes):
    """Files that several readers have read cannot be followed."""
    return case.gains_follow and (case.readers or 1) > 1 and "followed files" in notes

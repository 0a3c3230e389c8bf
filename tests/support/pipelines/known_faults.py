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
def client_input_in_the_simulator(case, notes):
    """An iterator or a batch stage runs the simulator from a second thread, which can crash."""
    return case.target == "simulator" and "passed on by the client" in notes


@rule
def watermark_waits_for_a_table(case, notes):
    """The watermark waits for the table's partitions, whose records never reach the timed step."""
    return "timed step after a lookup in an endless table" in notes


@rule
def repartition_loses_follow(case, notes):
    """It is another node on bounded input, so the job is refused."""
    return "repartition of endless input" in notes


@rule
def join_loses_follow(case, notes):
    """It keeps another state when its right side is bounded, so the job is refused."""
    return "keyed join of an endless right side" in notes


@rule
def all_of_reordered(case, notes):
    """The parts' states are kept by position."""
    return any(edit.name == "all_of_reordered" for edit in case.edits)


@rule
def count_lost_by_an_edit(case, notes):
    """skip and limit count in the worker before them, under a name that edits change."""
    return "skip or limit" in notes and bool(case.edits)


@rule
def equal_engines(case, notes):
    """Two equal Live objects are taken for two jobs."""
    return any(edit.name == "equal_engines" for edit in case.edits)

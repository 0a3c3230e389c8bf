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


@rule
def count_with_readers_loses_follow(case, notes):
    """Once the files are not followed, the count would move to a worker, so the job is refused."""
    return (case.readers or 1) > 1 and {"followed files", "skip or limit"} <= notes


@rule
def inline_branch_shares_records(case, notes):
    """On the inline engine, a branch of tee changes the records of the main stream."""
    return {"inline", "records changed in a branch"} <= notes


@rule
def edited_part_taken_for_reordered(case, notes):
    """Parts that share a function seem to have changed places when each is edited in turn."""
    edits = {edit.name for edit in case.edits}
    return "all_of without names" in notes and "function_bodies" in edits

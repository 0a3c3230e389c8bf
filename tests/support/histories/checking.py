"""Find lost writes, stale reads and cycles of dependencies. It knows nothing of the runtime."""

import graphlib
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Call:
    numbers: list[int]
    """All that it may append."""
    sent: int
    answered: float = math.inf
    outcome: str = "unknown"
    """committed, failed or unknown."""
    events: list[tuple] = field(default_factory=list)
    """If it committed: ("append", key, number) and ("read", key, the list), in its order."""
    caller: object = None
    """Calls of the same caller must take effect in the order in which they were sent."""


class Anomaly(NamedTuple):
    kind: str
    detail: str


def anomalies(calls, final):
    """`final` has each key's list after all calls."""
    found = [*_wrong_writes(calls, final), *_wrong_reads(calls, final)]
    return found or list(_cycles(calls, final))


def _wrong_writes(calls, final):
    counts = Counter(itertools.chain(*final.values()))
    for number, count in counts.items():
        if count > 1:
            yield Anomaly("repeated write", f"{number} is there {count} times")
    for call in calls:
        kept = [number for number in call.numbers if number in counts]
        if call.outcome == "failed" and kept:
            yield Anomaly("write of a failed call", f"{kept} of {call}")
        if call.outcome == "unknown" and kept and kept != call.numbers:
            yield Anomaly("half of a call", f"{kept} of {call}")
        for kind, key, number in call.events:
            if kind == "append" and number not in final[key]:
                yield Anomaly("lost write", f"{number} is not in {key}: {final[key]}")


def _wrong_reads(calls, final):
    writers = {number: call for call in calls for number in call.numbers}
    for call in calls:
        for kind, key, seen in call.events:
            if kind == "read" and seen != final[key][: len(seen)]:
                yield Anomaly("impossible read", f"{seen} is no start of {key}: {final[key]}")
            elif kind == "read":
                for number in final[key][len(seen) :]:
                    if writers[number].answered < call.sent:
                        yield Anomaly("stale read", f"{call} missed {number} in {key}")


def _cycles(calls, final):
    writers = {number: call for call in calls for number in call.numbers}
    after = defaultdict(set)

    def order(earlier, later):
        if earlier is not later:
            after[later].add(earlier)

    for numbers in final.values():
        for earlier, later in itertools.pairwise(numbers):
            order(writers[earlier], writers[later])
    for call in calls:
        for kind, key, seen in call.events:
            if kind == "read":
                for number in seen[-1:]:
                    order(writers[number], call)
                for number in final[key][len(seen) : len(seen) + 1]:
                    order(call, writers[number])
    for one, other in itertools.permutations(calls, 2):
        is_same_caller = one.caller is not None and one.caller == other.caller
        if one.answered < other.sent or (is_same_caller and one.sent < other.sent):
            order(one, other)
    try:
        graphlib.TopologicalSorter(after).prepare()
    except graphlib.CycleError as error:
        yield Anomaly("cycle", " -> ".join(map(str, error.args[1])))

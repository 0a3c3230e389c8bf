"""The records of one key that wait for the watermark, as (time, record) pairs.

A few are a plain list, which is saved whole and sorted when it is needed. Many are a sorted
container, of which a commit saves only the changes.
"""

import math
from bisect import bisect_right
from operator import itemgetter
from typing import Any

from anabranch.vats.containers import List
from anabranch.vats.containers.lists import unmarked

Waiting = list[tuple[float, Any]] | List[tuple[float, Any]]
_TIME = itemgetter(0)
_FEW = 100


def with_added(waiting: Waiting, time: float, record: Any) -> Waiting:
    if type(waiting) is list:
        waiting.append((time, record))
        return waiting if len(waiting) <= _FEW else List(sorted(waiting, key=_TIME))
    pairs = unmarked(waiting)
    if pairs[-1][0] <= time:
        waiting.append((time, record))
    else:
        waiting.insert(bisect_right(pairs, time, key=_TIME), (time, record))
    return waiting


def split_at(waiting: Waiting, watermark: float) -> tuple[list[tuple[float, Any]], Waiting]:
    """Give those up to the watermark, and the rest. Those of one time keep their order."""
    pairs = unmarked(waiting)
    if pairs is waiting:
        pairs.sort(key=_TIME)
    count = bisect_right(pairs, watermark, key=_TIME)
    reached = pairs[:count]
    if pairs is waiting or len(pairs) - count < _FEW // 2:
        return reached, pairs[count:]
    del waiting[:count]
    return reached, waiting


def first_time(waiting: Waiting) -> float:
    """For what `split_at` has left."""
    pairs = unmarked(waiting)
    return pairs[0][0] if pairs else math.inf

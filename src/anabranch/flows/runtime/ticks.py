"""Work out when the clock will next bring a watermark to something that is due.

Until then an idle job has no timer running, and so commits nothing.
"""

import math
from collections.abc import Mapping

from anabranch.flows.runtime.watermarks import Watermarks

_SHORTEST_PAUSE = 0.1


class Ticks:
    """The controller's side. Each worker says at which watermark it next has work."""

    def __init__(self) -> None:
        self._due: dict[str, dict[int, float]] = {}
        self.planned = math.inf
        """When the next tick comes."""

    def expect(self, node: str, worker: int, watermark: float) -> None:
        self._due.setdefault(node, {})[worker] = watermark

    def plan(self, time_from: Mapping[str, list[str]], marks: Watermarks, now: float) -> bool:
        """Give True if a tick is needed earlier than was planned."""
        at = math.inf
        for node, stampers in time_from.items():
            due = min(self._due.get(node, {}).values(), default=math.inf)
            due = max(due, marks.reached[node][1])
            if not stampers:
                at = min(at, due)
            elif due < math.inf:
                target = marks.target(stampers, now)
                follows_clock = target.overdue < math.inf and math.isfinite(target.low)
                reached_at = now + due - target.low if follows_clock else math.inf
                at = min(at, reached_at, marks.next_quiet(now))
        at = max(at, now + _SHORTEST_PAUSE)
        is_earlier = at < self.planned - _SHORTEST_PAUSE
        self.planned = at if is_earlier else self.planned
        return is_earlier

"""One key's sliding windows, kept as panes so that each record is added once.

A pane is a stretch of time that no window's edge cuts. A window's result is its panes combined in
the order of time, and that must equal its records added in the order in which they came. Where it
might not, the key goes back to a state for each window.
"""

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from anabranch.streams.collecting.collector import Collector
from anabranch.streams.time.placing import Placing, Span
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import thread

Panes = list[Any]
"""[the panes' starts in order, their states, the form, the end of the last window that closed]"""
_END = itemgetter(0)


class PaneLogic:
    def __init__(self, collector: Collector[Any, Any], placing: Placing) -> None:
        self._collector, self._placing = collector, placing

    def new(self, form: int) -> Panes:
        return [[], [], form, -math.inf]

    def add(self, panes: Panes, since: float, state: Any) -> bool:
        """Add the state of later records to a pane. Give False if their order would be lost."""
        starts, states, collector = panes[0], panes[1], self._collector
        index = bisect_left(starts, since)
        is_there = index < len(starts) and starts[index] == since
        later = () if collector.commutative else states[index + is_there :]
        if later and not all(collector.commutes(state, other) for other in later):
            return False
        if is_there:
            states[index] = collector.combine(states[index], state)
        else:
            starts.insert(index, since)
            states.insert(index, state)
        return True

    def next_window(self, panes: Panes) -> Span:
        spans = self._placing.around(panes[0][0], panes[2])[3]
        return spans[bisect_right(spans, panes[3], key=_END)]

    def close(self, panes: Panes, span: Span) -> Any:
        """Give the state of the next window, and forget the panes that are in no later one."""
        starts, states, form, _ = panes
        parts = self.copied(states[: bisect_left(starts, span[0])])
        panes[3] = span[0]
        while starts and self._placing.around(starts[0], form)[3][-1][0] <= span[0]:
            del starts[0], states[0]
        return functools.reduce(self._collector.combine, parts)

    def windows(self, panes: Panes) -> Iterator[tuple[Span, Any]]:
        """Give a state for each open window, which shares nothing that could change."""
        left = [list(panes[0]), list(panes[1]), *panes[2:]]
        while left[0]:
            span = self.next_window(left)
            state = self.close(left, span)
            yield span, thread.scope.copy(state) if is_mutable(state) else state

    def copied(self, states: list[Any]) -> list[Any]:
        if self._collector.keeps_arguments or not any(map(is_mutable, states)):
            return states
        copies: list[Any] = thread.scope.copy(states)
        return copies

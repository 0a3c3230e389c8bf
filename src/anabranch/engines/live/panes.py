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
_MOST_CACHED = 10_000


class PaneLogic:
    def __init__(self, collector: Collector[Any, Any], placing: Placing) -> None:
        self._collector, self._placing = collector, placing
        self._known: dict[tuple[float, int, float], tuple[Span, float]] = {}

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
            self._check_fits(panes, index, since, state)
            starts.insert(index, since)
            states.insert(index, state)
        return True

    def _check_fits(self, panes: Panes, index: int, since: float, state: Any) -> None:
        """Raise now, while the record is known, what combining it with its neighbours would."""
        spans = self._placing.around(since, panes[2])[3]
        if index and panes[0][index - 1] >= spans[0][1]:
            self._combined([panes[1][index - 1], state])
        if index < len(panes[0]) and panes[0][index] < spans[-1][0]:
            self._combined([state, panes[1][index]])

    def next_window(self, panes: Panes) -> Span:
        return self._next(panes[0][0], panes[2], panes[3])[0]

    def close(self, panes: Panes, span: Span) -> Any:
        """Give the state of the next window, and forget the panes that are in no later one."""
        (starts, states, form, closed), end = panes, span[0]
        parts = states[: bisect_left(starts, end)]
        panes[3] = end
        while starts and self._next(starts[0], form, closed)[1] <= end:
            del starts[0], states[0]
        return self._combined(parts)

    def _combined(self, parts: list[Any]) -> Any:
        if not self._collector.keeps_arguments and any(map(is_mutable, parts)):
            parts = thread.scope.copy(parts)
        return functools.reduce(self._collector.combine, parts)

    def windows(self, panes: Panes) -> Iterator[tuple[Span, Any]]:
        """Give a state for each open window, which shares nothing that could change."""
        left = [list(panes[0]), list(panes[1]), *panes[2:]]
        while left[0]:
            span = self.next_window(left)
            state = self.close(left, span)
            yield span, thread.scope.copy(state) if is_mutable(state) else state

    def _next(self, since: float, form: int, closed: float) -> tuple[Span, float]:
        """Give a pane's first window that ends after `closed`, and the end of its last.

        Many keys ask the same, so the answers are kept.
        """
        if (found := self._known.get((since, form, closed))) is None:
            spans = self._placing.around(since, form)[3]
            if len(self._known) > _MOST_CACHED:
                self._known.clear()
            found = spans[bisect_right(spans, closed, key=_END)], spans[-1][0]
            self._known[since, form, closed] = found
        return found

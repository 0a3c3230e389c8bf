"""Find the windows of a record, and make a window's result. Batch and live engines share this."""

from bisect import bisect_right
from dataclasses import replace
from datetime import UTC
from typing import Any

from anabranch.base.seconds import last_instant
from anabranch.streams import plan
from anabranch.streams.windows import NAIVE, Grid, Window, Windows

Span = tuple[float, float, int]
"""A window's end, its start and its form. They sort in the order in which windows close."""
Pane = tuple[float, float, int, list[Span]]
"""A stretch of time that no window's edge cuts: its start, its end, the form, and its windows."""
_KEPT = 200


class Placing:
    def __init__(self, step: plan.WindowedStep) -> None:
        """`with_time` reads a datetime without a zone as UTC, since it knows of no window's zone.
        So after it, the days of such times are those of UTC, which has the same dates."""
        self._windows = self._for_naive = step.windows
        if step.timed and step.windows.zone is not None:
            self._for_naive = replace(step.windows, zone=UTC)
        self._is_keyed = step.key is not None
        self._windows_shown: dict[Span, tuple[Window, float]] = {}
        self._known: dict[int, tuple[list[float], list[Pane]]] = {}
        """For each form: the panes that were asked for lately, in order, and their starts."""

    def around(self, time: float, form: int) -> Pane:
        starts, panes = self._known.get(form) or self._known.setdefault(form, ([], []))
        index = bisect_right(starts, time)
        if index and time < (pane := panes[index - 1])[1]:
            return pane
        grid = self.windows_for(form)
        assert isinstance(grid, Grid)
        if grid.zone:
            grid.check(time, form)
        spans = [(end, start, form) for start, end in grid.spans(time)]
        pane = (*grid.stretch(time), form, spans)
        # New lists, since the threads of a batch engine may share this.
        known = [*panes[max(0, index - _KEPT) : index], pane, *panes[index : index + _KEPT]]
        self._known[form] = [own[0] for own in known], known
        return pane

    def next_end(self, time: float) -> float:
        grids = {self._windows, self._for_naive}
        return min(grid.next_end(time) for grid in grids if isinstance(grid, Grid))

    def windows_for(self, form: int) -> Windows:
        return self._for_naive if form == NAIVE else self._windows

    def show(self, span: Span) -> Window:
        return self._shown(span)[0]

    def result(self, span: Span, key: Any, value: Any) -> Any:
        return (self.show(span), key) if self._is_keyed else self.show(span), value

    def timed_result(self, span: Span, key: Any, value: Any) -> tuple[float, int, Any]:
        window, time = self._shown(span)
        return time, span[2], ((window, key) if self._is_keyed else window, value)

    def _shown(self, span: Span) -> tuple[Window, float]:
        """Give the window and its last instant. Results share it, so it is pickled once."""
        if (shown := self._windows_shown.get(span)) is None:
            end, start, form = span
            shown = self.windows_for(form).show(start, end, form), max(start, last_instant(end))
            if len(self._windows_shown) > _KEPT:
                self._windows_shown = {}
            self._windows_shown[span] = shown
        return shown

"""Find the windows of a record, and make a window's result. Batch and live engines share this."""

from dataclasses import replace
from datetime import UTC
from typing import Any

from anabranch.base.seconds import last_instant
from anabranch.streams import plan
from anabranch.streams.windows import NAIVE, Grid, Window, Windows

Span = tuple[float, float, int]
"""A window's end, its start and its form. They sort in the order in which windows close."""


class Placing:
    def __init__(self, step: plan.WindowedStep, is_carried: bool) -> None:
        """`with_time` reads a datetime without a zone as UTC, since it knows of no window's zone.
        So with `is_carried`, the days of such times are those of UTC, which has the same dates."""
        self._windows = self._for_naive = step.windows
        if is_carried and step.windows.zone is not None:
            self._for_naive = replace(step.windows, zone=UTC)
        self._is_keyed = step.key is not None
        self._recent: tuple[float, float, int, list[Span]] = (0, 0, 0, [])

    def around(self, time: float, form: int) -> tuple[float, float, int, list[Span]]:
        """Give a stretch of time around this one, the form, and the windows that hold all of it."""
        since, until, usual, _ = recent = self._recent
        if since <= time < until and form == usual:
            return recent
        grid = self.windows_for(form)
        assert isinstance(grid, Grid)
        if grid.zone:
            grid.check(time, form)
        spans = [(end, start, form) for start, end in grid.spans(time)]
        self._recent = recent = (*grid.stretch(time), form, spans)
        return recent

    def next_end(self, time: float) -> float:
        grids = {self._windows, self._for_naive}
        return min(grid.next_end(time) for grid in grids if isinstance(grid, Grid))

    def windows_for(self, form: int) -> Windows:
        return self._for_naive if form == NAIVE else self._windows

    def show(self, span: Span) -> Window:
        end, start, form = span
        return self.windows_for(form).show(start, end, form)

    def result(self, span: Span, key: Any, value: Any) -> Any:
        return (self.show(span), key) if self._is_keyed else self.show(span), value

    def timed_result(self, span: Span, key: Any, value: Any) -> tuple[float, int, Any]:
        end, start, form = span
        return max(start, last_instant(end)), form, self.result(span, key, value)

"""Decide whether a batch of lines is tried on columns. Trying in vain costs a second parse."""

from collections.abc import Mapping
from typing import Any

from anabranch.columns.library import Declined, is_usable
from anabranch.connectors.source import SourceBatch
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.shortcuts import Advanced

_FEWEST_LINES = 2000
_LONGEST_PAUSE = 256
"""The most batches that go untried after one has been declined."""
_LINES_FIRST = 1_000_000
"""Importing pyarrow takes about as long as columns save on this many lines."""


class ColumnShortcut:
    """Implements `TextShortcut`. Each host has its own, and none of its state is saved."""

    def __init__(self, source: str, always: bool) -> None:
        self._source, self._always = source, always
        self._route: Any = None
        self._lines = self._pause = 0
        self._next_pause = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnShortcut, (self._source, self._always)

    @property
    def lines_wanted(self) -> int:
        is_possible = self._route is None or bool(self._route.actions and self._route.is_worthwhile)
        return 2 * _FEWEST_LINES if is_possible and self._lines > _LINES_FIRST else 0

    def advance(self, specs: Mapping[str, NodeSpec], lines: SourceBatch) -> Advanced | None:
        self._lines += (count := len(lines.records))
        is_enough = count >= _FEWEST_LINES and self._lines > _LINES_FIRST
        if not (count and (is_enough or self._always)):
            return None
        if self._pause:
            self._pause -= 1
            return None
        from anabranch.engines.live.columns.advancing import advanced
        from anabranch.engines.live.columns.route import ColumnRoute

        route = self._route = self._route or ColumnRoute(specs, self._source)
        if not (route.actions and (route.is_worthwhile or self._always) and is_usable()):
            return None
        try:
            done = advanced(route, lines, even_if_slower=self._always)
        except Declined:
            self._pause = 0 if self._always else self._next_pause
            self._next_pause = min(4 * self._next_pause, _LONGEST_PAUSE)
            return None
        self._next_pause = 1
        return done

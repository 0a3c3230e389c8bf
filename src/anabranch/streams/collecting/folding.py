"""Run a collector one record at a time, outside a stage's loop: for one key, or its sessions."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import Collector

OpenSession = list[Any]
"""[start, end, state]"""
_START, _END = itemgetter(0), itemgetter(1)


class Folding:
    def __init__(self, collector: Collector[Any, Any]) -> None:
        self.collector = collector

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.collector,)

    @functools.cached_property
    def add(self) -> Any:
        """`add(state, record)` gives the next state."""
        return self._compiled[0]

    @functools.cached_property
    def add_all(self) -> Any:
        """`add_all(state, records)` gives the state after all of them."""
        with (code := Code()).block("for record in records:"):
            self.collector.emit(code, "state", "record")
        code.add("return state")
        return code.compile("state, records")[0]

    @functools.cached_property
    def seeders(self) -> list[Any]:
        """For a seeded sample: call each with what tells these records from others."""
        return self._compiled[1]

    @functools.cached_property
    def _compiled(self) -> tuple[Any, list[Any]]:
        self.collector.emit(code := Code(), "state", "record")
        code.add("return state")
        return code.compile("state, record")[0], code.on_partition


class SessionFolding(Folding):
    """A record may join two sessions, and their states are then combined. For a collector that
    depends on order, a session keeps its numbered records instead, and is collected at its end."""

    def take(
        self, sessions: list[OpenSession], span: tuple[float, float], number: int, record: Any
    ) -> OpenSession:
        session = self._join(sessions, [*span, None], fresh=True)
        if self.collector.ordered:
            session[2].append((number, record))
        else:
            for seed in self.seeders:
                seed((span[0], number))
            session[2] = self.add(session[2], record)
        return session

    def merge(self, sessions: list[OpenSession], others: list[OpenSession]) -> None:
        for other in others:
            self._join(sessions, other, fresh=False)

    def results(self, sessions: list[OpenSession]) -> Iterator[tuple[float, float, Any]]:
        for start, end, state in sessions:
            if self.collector.ordered:
                records = map(_END, sorted(state, key=_START))
                state = functools.reduce(self.add, records, self.collector.start())
            yield start, end, self.collector.finish(state)

    def _join(self, sessions: list[OpenSession], new: OpenSession, *, fresh: bool) -> OpenSession:
        first = bisect_right(sessions, new[0], key=_END)
        stop = bisect_left(sessions, new[1], key=_START)
        met, ordered = sessions[first:stop], self.collector.ordered
        states = [session[2] for session in met] + ([] if fresh else [new[2]])
        if met:
            new[:2] = min(new[0], met[0][0]), max(new[1], met[-1][1])
        if states:
            new[2] = functools.reduce(list.__iadd__ if ordered else self.collector.combine, states)
        else:
            new[2] = [] if ordered else self.collector.start()
        sessions[first:stop] = [new]
        return new

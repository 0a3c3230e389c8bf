"""The timers of one key of `process`: for each tag, when it is due.

They are a plain dict, in the order in which they were set. That is saved whole and searched whole,
so a key with many gets `ManyTimers` instead.
"""

import heapq
import itertools
from typing import Any

from anabranch.vats.containers import Dict

_FEW = 32


class ManyTimers:
    def __init__(self, due: dict[Any, float]) -> None:
        self.__setstate__({"due": Dict(due)})

    def __getstate__(self) -> dict[str, Any]:
        return {"due": self._due}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The entries of a Dict are loaded later, so the heap is made at first use."""
        self._due: Dict[Any, float] = state["due"]
        self._heap: list[tuple[float, int, Any]] = []
        self._numbers: dict[Any, int] = {}
        """For each tag, the number of its entry in the heap. Its other entries are outdated."""
        self._count = itertools.count()

    def __len__(self) -> int:
        return len(self._due)

    def __setitem__(self, tag: Any, time: float) -> None:
        self._due[tag] = time
        if self._heap:
            self._numbers[tag] = number = next(self._count)
            heapq.heappush(self._heap, (time, number, tag))

    def pop(self, tag: Any, default: None) -> None:
        self._due.pop(tag, None)
        self._numbers.pop(tag, None)
        if len(self._heap) > 2 * len(self._due):
            self._heap = []

    def items(self) -> Any:
        return dict.items(self._due)

    def earliest(self) -> tuple[Any, float]:
        if not self._heap:
            self._numbers = dict(zip(self._due, self._count, strict=False))
            self._heap = sorted((time, self._numbers[tag], tag) for tag, time in self.items())
        while self._numbers.get(self._heap[0][2]) != self._heap[0][1]:
            heapq.heappop(self._heap)
        return self._heap[0][2], self._heap[0][0]


Timers = dict[Any, float] | ManyTimers


def changed(timers: Timers | None, changes: list[tuple[Any, float | None]]) -> Timers | None:
    """Set these timers, or cancel those whose time is None. Give None if none is left."""
    timers = timers or {}
    for tag, time in changes:
        timers.pop(tag, None)
        if time is not None:
            timers[tag] = time
    return ManyTimers(timers) if type(timers) is dict and len(timers) > _FEW else timers or None


def earliest(timers: Timers) -> tuple[Any, float]:
    """Give a tag and its time. Of timers with one time, it is the one that was set first."""
    if isinstance(timers, ManyTimers):
        return timers.earliest()
    tag = next(iter(timers)) if len(timers) == 1 else min(timers, key=timers.__getitem__)
    return tag, timers[tag]

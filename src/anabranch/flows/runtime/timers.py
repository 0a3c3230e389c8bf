"""A worker's timers, one for each key, on top of a single timer of its vat."""

import heapq
import itertools
from typing import Any

from anabranch.vats.containers import Dict


class KeyTimers:
    def __init__(self) -> None:
        self.due: Dict[Any, float] = Dict()
        self._index()

    def __getstate__(self) -> dict[str, Any]:
        return {"due": self.due}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.due = state["due"]
        self._heap: list[tuple[float, int, Any]] | None = None  # the entries are loaded later

    def set(self, key: Any, due: float) -> None:
        """A timer that is put off keeps its place in the heap, and is moved when that comes up."""
        heap, before = self._index_once(), self.due.get(key)
        self.due[key] = due
        if before is None or due < before:
            heapq.heappush(heap, (due, next(self._order), key))

    def earliest(self) -> float | None:
        heap = self._index_once()
        while heap and (due := self.due.get(heap[0][2])) != heap[0][0]:
            key = heapq.heappop(heap)[2]
            if due is not None:
                heapq.heappush(heap, (due, next(self._order), key))
        return heap[0][0] if heap else None

    def take(self, until: float, count: int) -> list[Any]:
        keys: list[Any] = []
        while len(keys) < count and (due := self.earliest()) is not None and due <= until:
            keys.append(heapq.heappop(self._index_once())[2])
            del self.due[keys[-1]]
        return keys

    def _index_once(self) -> list[tuple[float, int, Any]]:
        return self._index() if self._heap is None else self._heap

    def _index(self) -> list[tuple[float, int, Any]]:
        self._order = itertools.count()
        heap = sorted((due, next(self._order), key) for key, due in dict.items(self.due))
        self._heap = heap
        return heap

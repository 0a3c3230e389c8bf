"""A worker's timers, one for each key, on top of a single timer of its vat."""

import heapq
from typing import Any

from anabranch.base.keys import PLAIN
from anabranch.base.stored import HasOldFields
from anabranch.vats.containers import Dict
from anabranch.vats.containers.dicts import remove_all
from anabranch.vats.containers.tracking import as_key


class KeyTimers(HasOldFields):
    _keys: dict[float, list[Any]] = None  # type: ignore[assignment]
    """For each time in the heap, the keys that were due then. Windows have many at one time."""

    def __init__(self) -> None:
        self.due: Dict[Any, float] = Dict()
        self._index()

    def __getstate__(self) -> dict[str, Any]:
        return {"due": self.due}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._heap: list[float] | None = None  # the entries are loaded later

    def set(self, key: Any, due: float) -> None:
        """A timer that is put off keeps its place, and is moved when that comes up."""
        if not self.set_if_earlier(key, due):
            self.due[key] = due

    def set_if_earlier(self, key: Any, due: float) -> bool:
        key = key if type(key) in PLAIN else as_key(key)
        if (before := dict.get(self.due, key)) is not None and before <= due:
            return False
        if self._heap is None:
            self._index()
        self.due[key] = due
        if (keys := self._keys.get(due)) is None:
            self._file(key, due)
        else:
            keys.append(key)
        return True

    def earliest(self) -> float | None:
        heap = self._index() if self._heap is None else self._heap
        while heap:
            keys = self._keys[time := heap[0]]
            while keys and not self._is_due_at(keys[-1], time):
                keys.pop()
            if keys:
                return time
            del self._keys[heapq.heappop(heap)]
        return None

    def take(self, until: float, count: int) -> list[Any]:
        """Give keys in the order of their times, and those of one time as they were set."""
        taken: list[Any] = []
        while len(taken) < count and (time := self.earliest()) is not None and time <= until:
            keys, room = self._keys[time], count - len(taken)
            first = dict.fromkeys([key for key in keys[:room] if self._is_due_at(key, time)])
            del keys[:room]
            remove_all(self.due, first)
            taken += first
        return taken

    def _is_due_at(self, key: Any, time: float) -> bool:
        """If its timer has been put off, move it now."""
        due = dict.get(self.due, key)
        if due is not None and due > time:
            self._file(key, due)
        return due == time

    def _file(self, key: Any, due: float) -> None:
        assert self._heap is not None
        if due not in self._keys:
            self._keys[due] = []
            heapq.heappush(self._heap, due)
        self._keys[due].append(key)

    def _index(self) -> list[float]:
        self._keys, self._heap = {}, []
        for key, due in dict.items(self.due):
            self._file(key, due)
        return self._heap

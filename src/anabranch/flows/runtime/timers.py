"""A worker's timers, one for each key, on top of a single timer of its vat.

When they are too many for memory, the later ones become `FarTimers`.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any

from anabranch.base.keys import PLAIN
from anabranch.base.stored import HasOldFields
from anabranch.flows.runtime.far_timers import FarTimers
from anabranch.vats.containers import Dict
from anabranch.vats.containers.dicts import remove_all
from anabranch.vats.containers.tracking import as_key

_MOST_WITHOUT_BUDGET = 500_000
_BUDGET_PER_TIMER = 32 * 250
"""A timer takes about 250 bytes, and those in memory get a 32nd of the budget."""
_LARGEST_CHUNK, _CHUNKS_AT_ONCE = 1024, 8


class KeyTimers(HasOldFields):
    _keys: dict[float, list[Any]] = None  # type: ignore[assignment]
    """For each time in the heap, the keys that were due then. Windows have many at one time."""

    far: FarTimers | None = None

    def __init__(self) -> None:
        self.due: Dict[Any, float] = Dict()
        """Those in memory. No key has a timer both here and in `far`."""
        self._index()

    def __getstate__(self) -> dict[str, Any]:
        return {"due": self.due} if self.far is None else {"due": self.due, "far": self.far}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._heap: list[float] | None = None  # the entries are loaded later

    def set(self, key: Any, due: float) -> None:
        """A timer that is put off keeps its place, and is moved when that comes up."""
        if not self.set_if_earlier(key, due):
            (self.due if self.far is None or key in self.due else self.far.due)[key] = due

    def cancel(self, key: Any) -> None:
        if self.due.pop(key, None) is None and self.far and self.far.get(as_key(key)) is not None:
            del self.far.due[key]

    def as_mapping(self) -> Mapping[Any, float]:
        """It is right until the next `limit_memory`."""
        return self.due if self.far is None else _AllTimers(self.due, self.far)

    def set_if_earlier(self, key: Any, due: float) -> bool:
        key = key if type(key) in PLAIN else as_key(key)
        if (before := dict.get(self.due, key)) is not None and before <= due:
            return False
        if self.far is not None and before is None and (before := self.far.get(key)) is not None:
            if before <= due:
                return False
            del self.far.due[key]
        if self._heap is None:
            self._index()
        self.due[key] = due
        if (keys := self._keys.get(due)) is None:
            self._file(key, due)
        else:
            keys.append(key)
        return True

    def earliest(self) -> float | None:
        """No timer is earlier. With far timers, there may be none at just this time."""
        near = self._earliest_near()
        far = None if self.far is None else self.far.earliest()
        return near if far is None or (near is not None and near <= far) else far

    def _earliest_near(self) -> float | None:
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
        """Give keys in the order of their times, and those of one time as they were set.

        With far timers it may give none, although `earliest` says that there is more to do.
        """
        taken, chunks = list[Any](), 0
        while len(taken) < count and (time := self.earliest()) is not None and time <= until:
            if self.far is not None and time != self._earliest_near():
                if (chunks := chunks + 1) > _CHUNKS_AT_ONCE:
                    break
                for key, due in self.far.take_chunk().items():
                    self.due[key] = due
                    self._file(key, due)
                continue
            keys, room = self._keys[time], count - len(taken)
            first = dict.fromkeys([key for key in keys[:room] if self._is_due_at(key, time)])
            del keys[:room]
            remove_all(self.due, first)
            taken += first
        return taken

    def limit_memory(self, budget: int | None, groups: int, *, keep_none: bool = False) -> None:
        """Call it between hooks. `groups` is for the order of the far timers' keys."""
        most = _MOST_WITHOUT_BUDGET if budget is None else max(2, budget // _BUDGET_PER_TIMER)
        if len(self.due) > (0 if keep_none else most):
            later = sorted(dict.items(self.due), key=itemgetter(1))[0 if keep_none else most // 2 :]
            self.far = self.far or FarTimers(groups)
            self.far.add(later, max(2, min(most // 16, _LARGEST_CHUNK)))
            remove_all(self.due, [key for key, _ in later])
            self._heap = None
        elif self.far is not None and not self.far.due:
            self.far = None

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


class _AllTimers(Mapping[Any, float]):
    def __init__(self, near: Dict[Any, float], far: FarTimers) -> None:
        self._near, self._far = near, far

    def __getitem__(self, key: Any) -> float:
        due = self._near[key] if key in self._near else self._far.get(as_key(key))
        if due is None:
            raise KeyError(key)
        return due

    def __iter__(self) -> Iterator[Any]:
        return chain(self._near, self._far.due)

    def __len__(self) -> int:
        return len(self._near) + len(self._far.due)

"""The later timers of a worker that has more than memory should hold.

One `LargeDict` has each key's time. Another has the keys again, in chunks that were sorted by time,
and only the first time of each chunk stays in memory. A key's timer is never earlier than its
chunk's first time, but it may have been put off or cancelled since.
"""

import heapq
from operator import itemgetter
from typing import Any

from anabranch.vats.containers import Dict, LargeDict
from anabranch.vats.containers.large.mapping import entries_of, look_at, remove_all


class FarTimers:
    def __init__(self, groups: int) -> None:
        self.due: LargeDict[Any, float] = LargeDict()
        entries_of(self.due).groups = groups
        self._chunks: LargeDict[int, list[Any]] = LargeDict()
        self._starts: Dict[int, float] = Dict()
        self._count = 0
        self._heap: list[tuple[float, int]] = []
        self._expected: list[Any] = []
        self._absent: set[Any] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_heap": [], "_expected": [], "_absent": set()}

    def expect(self, keys: list[Any]) -> None:
        """If one key is asked for, load all of these together."""
        self._expected = keys

    def get(self, key: Any) -> float | None:
        if self._expected:
            keys, self._expected = self._expected, []
            times = zip(keys, look_at(self.due, keys, None), strict=True)
            self._absent = {key for key, time in times if time is None}
        return None if key in self._absent else self.due.get(key)

    def add(self, timers: list[tuple[Any, float]], chunk_size: int) -> None:
        """They are sorted by time, and it has none of their keys."""
        heap, self._absent = self._chunk_heap(), set()
        entries_of(self.due).add_new(timers)
        chunks = []
        for start in range(0, len(timers), chunk_size):
            self._count += 1
            chunks.append((self._count, [*map(itemgetter(0), timers[start : start + chunk_size])]))
            self._starts[self._count] = timers[start][1]
            heapq.heappush(heap, (timers[start][1], self._count))
        entries_of(self._chunks).add_new(chunks)

    def earliest(self) -> float | None:
        """None of its timers is earlier than this."""
        heap = self._chunk_heap()
        return heap[0][0] if heap else None

    def take_chunk(self) -> dict[Any, float]:
        _, number = heapq.heappop(self._chunk_heap())
        del self._starts[number]
        return self.take(self._chunks.pop(number))

    def take(self, keys: list[Any]) -> dict[Any, float]:
        """Remove and give the timers of those keys that have one."""
        keys, get, _ = self.due.edit(keys)
        timers = {key: time for key in keys if (time := get(key)) is not None}
        remove_all(self.due, timers)
        return timers

    def _chunk_heap(self) -> list[tuple[float, int]]:
        if not self._heap:
            self._heap = sorted((time, number) for number, time in dict.items(self._starts))
        return self._heap

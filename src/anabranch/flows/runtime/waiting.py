"""The batches that a worker keeps until the watermark reaches their records.

Each is stored once, as the bytes in which it came, beside a count of how many of its records have
been taken. When they are too many for memory, their records are sorted into *chunks*, which lie in
a `LargeDict` until the watermark reaches them.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

from anabranch.base.chunks import cut_evenly
from anabranch.base.sizes import MB
from anabranch.vats.containers import Dict, LargeDict
from anabranch.vats.core.names import unpack
from anabranch.vats.scope import thread

TimeOf = Callable[[Any], float]
Pickles = tuple[bytes, ...]
"""A batch as it is sent: one or more pickled lists of records."""
_AT_ONCE = 2000
_MOST_BYTES, _BUDGET_PER_BYTE = 32 * MB, 64
"""For the pickles of the batches in memory. Their records take several times as much."""
_CHUNKS = 16
"""How many are made at once, and loaded at once."""


def unpickled(data: Pickles) -> list[Any]:
    records: list[Any] = []
    for part in data:
        records += unpack(part, thread.scope)
    return records


class WaitingBatches:
    def __init__(self) -> None:
        self._data: Dict[int, Pickles] = Dict()
        self._taken: Dict[int, int] = Dict()
        self._count = 0
        self._left: dict[int, list[Any]] | None = None
        """The records that have not been taken, in the order of time. It is not saved."""
        self._chunks: LargeDict[int, bytes] = LargeDict()
        self._starts: Dict[int, float] = Dict()
        """The first time of each chunk."""
        self._heap: list[tuple[float, int]] = []
        self._last_chunk = self._new_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_left": None, "_heap": []}

    def __bool__(self) -> bool:
        return bool(self._data or self._starts)

    def add(self, records: list[Any], data: Pickles, time_of: TimeOf) -> None:
        """`records` are those in `data`, sorted by time."""
        left, memory = self._loaded(time_of), thread.scope.host.limits.memory
        self._count += 1
        self._data[self._count], left[self._count] = data, records
        self._new_bytes += sum(map(len, data))
        if self._new_bytes > (_MOST_BYTES if memory is None else memory // _BUDGET_PER_BYTE):
            self._make_chunks(time_of)

    def earliest(self, time_of: TimeOf) -> float:
        firsts = [time_of(records[0]) for records in self._loaded(time_of).values()]
        return min([self._next_chunk()[0], *firsts])

    def take(self, watermark: float, time_of: TimeOf) -> list[Any]:
        """Give some of the earliest records up to the watermark. Ties are in order of arrival."""
        while not (taken := self._take_loaded(watermark, time_of)):
            if not self._starts or self._next_chunk()[0] > watermark:
                break
            for _ in range(min(_CHUNKS, len(self._starts))):
                if self._next_chunk()[0] <= watermark:
                    self._load_chunk(time_of)
        return taken

    def _take_loaded(self, watermark: float, time_of: TimeOf) -> list[Any]:
        left, (chunk_time, chunk) = self._loaded(time_of), self._next_chunk()
        due = {n: left[n] for n in sorted(left) if time_of(left[n][0]) <= watermark}
        until, count = min(watermark, chunk_time), 0
        for end, size in sorted((time_of(records[-1]), len(records)) for records in due.values()):
            if (count := count + size) >= _AT_ONCE:
                until = min(end, until)
                break
        taken: list[Any] = []
        for number, records in due.items():
            find = bisect_left if until == chunk_time and number > chunk else bisect_right
            if count := find(records, until, key=time_of):
                taken += records[:count]
                del records[:count]
                self._taken[number] = self._taken.get(number, 0) + count
            if not records:
                self._remove(number)
        taken.sort(key=time_of)
        return taken

    def _remove(self, number: int) -> None:
        assert self._left is not None
        size = sum(map(len, self._data.pop(number)))
        self._new_bytes -= size if number > self._last_chunk else 0
        self._taken.pop(number, None)
        del self._left[number]

    def _make_chunks(self, time_of: TimeOf) -> None:
        """Of the batches that came since the last chunks. So numbers keep the order of arrival."""
        left, records = self._loaded(time_of), list[Any]()
        for number in sorted(n for n in left if n > self._last_chunk):
            records += left[number]
            self._remove(number)
        records.sort(key=time_of)
        self._next_chunk()
        for run in cut_evenly(len(records), min(_CHUNKS, len(records))):
            number = self._last_chunk = self._count = self._count + 1
            self._chunks[number] = thread.scope.dumps(records[run.start : run.stop])
            self._starts[number] = time_of(records[run.start])
            heapq.heappush(self._heap, (self._starts[number], number))

    def _next_chunk(self) -> tuple[float, float]:
        """Give the first time and the number of the earliest."""
        if not self._heap and self._starts:
            self._heap = sorted((time, number) for number, time in dict.items(self._starts))
        return self._heap[0] if self._heap else (math.inf, math.inf)

    def _load_chunk(self, time_of: TimeOf) -> None:
        left, (_, number) = self._loaded(time_of), heapq.heappop(self._heap)
        del self._starts[number]
        self._data[number] = data = (self._chunks.pop(number),)
        left[number] = unpickled(data)

    def _loaded(self, time_of: TimeOf) -> dict[int, list[Any]]:
        if self._left is None:
            self._left = {
                number: sorted(unpickled(data), key=time_of)[self._taken.get(number) :]
                for number, data in sorted(dict.items(self._data))
            }
        return self._left

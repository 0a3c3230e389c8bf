"""The batches that a worker keeps until the watermark reaches their records.

Each is stored once, as the bytes in which it came, beside a count of how many of its records have
been taken.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from anabranch.vats.containers import Dict
from anabranch.vats.core.names import unpack
from anabranch.vats.scope import thread

TimeOf = Callable[[Any], float]
Pickles = tuple[bytes, ...]
"""A batch as it is sent: one or more pickled lists of records."""
_AT_ONCE = 2000


def unpickled(data: Pickles) -> list[Any]:
    records: list[Any] = []
    for part in data:
        records += unpack(part, thread.scope)
    return records


class WaitingBatches:
    size = 0
    """The bytes of their pickles."""

    def __init__(self) -> None:
        self._data: Dict[int, Pickles] = Dict()
        self._taken: Dict[int, int] = Dict()
        self._count = 0
        self._left: dict[int, list[Any]] | None = None
        """The records that have not been taken, in the order of time. It is not saved."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_left": None}

    def __bool__(self) -> bool:
        return bool(self._data)

    def add(self, records: list[Any], data: Pickles, time_of: TimeOf) -> None:
        """`records` are those in `data`, sorted by time."""
        left = self._loaded(time_of)
        self._count, self.size = self._count + 1, self.size + sum(map(len, data))
        self._data[self._count], left[self._count] = data, records

    def earliest(self, time_of: TimeOf) -> float:
        firsts = (time_of(records[0]) for records in self._loaded(time_of).values())
        return min(firsts, default=float("inf"))

    def take(self, watermark: float, time_of: TimeOf) -> list[Any]:
        """Give some of the earliest records up to the watermark. Ties are in order of arrival."""
        left = self._loaded(time_of)
        due = {n: records for n, records in left.items() if time_of(records[0]) <= watermark}
        until, count = watermark, 0
        for end, size in sorted((time_of(records[-1]), len(records)) for records in due.values()):
            if (count := count + size) >= _AT_ONCE:
                until = min(end, watermark)
                break
        taken: list[Any] = []
        for number, records in due.items():
            if count := bisect_right(records, until, key=time_of):
                taken += records[:count]
                del records[:count]
                self._taken[number] = self._taken.get(number, 0) + count
            if not records:
                self.size -= sum(map(len, self._data.pop(number)))
                del left[number], self._taken[number]
        taken.sort(key=time_of)
        return taken

    def _loaded(self, time_of: TimeOf) -> dict[int, list[Any]]:
        if self._left is None:
            self._left = {
                number: sorted(unpickled(data), key=time_of)[self._taken.get(number) :]
                for number, data in sorted(dict.items(self._data))
            }
        return self._left

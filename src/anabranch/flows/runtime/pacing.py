"""Stop a step's loop when it has run for long enough, at almost no cost for each record.

Making data takes time, so this also bounds what a step can make before it is passed on.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from anabranch.vats.core.records import Limits

T = TypeVar("T")
_SLICE_SECONDS = 0.01
_LONGEST_STRIDE = 32
"""The most records between two looks at the clock."""


class Cost(NamedTuple):
    """Of one record, in the last slice of a hook that this host ran."""

    seconds: float = 0
    bytes: float = 0


class Pace:
    """For one call of a hook, with a batch of `count` records."""

    def __init__(self, ticks: Callable[[], float], count: int, usual: Cost, limits: Limits) -> None:
        self._ticks = ticks
        # A step that has just become slower may have begun to make large records.
        self._longest_stride = 0.0005 + 4 * usual.seconds * _LONGEST_STRIDE
        fitting = limits.step_bytes / 4 / (usual.bytes or 1)
        self._most = min(max(limits.slice_records, count // 2), fitting)
        self.taken = count
        """How many of the records the hook has had."""
        self._seconds, self._last_share = 0.0, 0.0
        """The part of the slice's time that one record of its last stride took."""

    def cost(self, size: int) -> Cost:
        """`size` is that of the output. The last records have made as much of it as they have
        taken of the time, so records that have just grown are not hidden by small ones."""
        return Cost(self._seconds / self.taken, size * max(self._last_share, 1 / self.taken))

    def over(self, items: Iterable[T], unit: int) -> Iterator[T]:
        return chain.from_iterable(self._strides(iter(items), unit))

    def _strides(self, items: Iterator[T], unit: int) -> Iterator[Iterator[T]]:
        ticks, count, most = self._ticks, self.taken, self._most
        start, stride, given = ticks(), unit, 0
        until, longest, before = start + _SLICE_SECONDS, self._longest_stride, start
        while True:
            yield islice(items, stride)
            given, now = given + stride, ticks()
            if now - before > longest or given >= count or given >= most or now > until:
                self.taken, self._seconds = min(given, count), now - start
                if now > start:
                    self._last_share = (now - before) / (now - start) / stride
                return
            before = now
            if stride < _LONGEST_STRIDE:
                stride *= 2

"""Stop a step's loop when it has run for long enough, at almost no cost for each record.

Making data takes time, so this also bounds what a step can make before it is passed on.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
_SLICE_SECONDS = 0.01
_LONGEST_STRIDE = 32
"""The most records between two looks at the clock."""


class Pace:
    """For one call of a hook, with a batch of `count` records."""

    def __init__(self, ticks: Callable[[], float], count: int, most: int) -> None:
        self._ticks, self._most = ticks, most
        self.taken = count
        """How many of the records the hook has had."""

    def over(self, items: Iterable[T], unit: int) -> Iterator[T]:
        return chain.from_iterable(self._strides(iter(items), unit))

    def _strides(self, items: Iterator[T], unit: int) -> Iterator[Iterator[T]]:
        ticks, count, most = self._ticks, self.taken, self._most
        until, stride, given = ticks() + _SLICE_SECONDS, unit, 0
        while True:
            yield islice(items, stride)
            given += stride
            if given >= count:
                return
            if ticks() > until or given >= most:
                self.taken = given
                return
            if stride < _LONGEST_STRIDE:
                stride *= 2

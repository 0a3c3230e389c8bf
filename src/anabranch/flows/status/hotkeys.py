"""Follow the commonest keys of a stream in bounded memory: SpaceSaving, a batch at a time."""

import heapq
from collections.abc import Mapping
from typing import Any

_HALF_LIFE = 200_000
"""Counts are halved after this many records, so that a changing hot set is followed."""


class HotKeys:
    def __init__(self, capacity: int) -> None:
        self.total = 0.0
        self._capacity = capacity
        self._counts: dict[Any, float] = {}
        self._errors: dict[Any, float] = {}
        self._floor = 0.0
        """No key without a counter has come more often than this."""

    def add(self, counts: Mapping[Any, float]) -> None:
        known, floor = self._counts, self._floor
        for key, count in counts.items():
            if key in known:
                known[key] += count
            else:
                known[key], self._errors[key] = floor + count, floor
        self.total += sum(counts.values())
        if len(known) > self._capacity:
            *kept, dropped = heapq.nlargest(self._capacity + 1, known, key=known.__getitem__)
            self._floor = known[dropped]
            self._keep(kept, 1)
        if self.total > 2 * _HALF_LIFE:
            self.fade(0.5)

    def fade(self, factor: float) -> None:
        """Have all that came so far count for less."""
        self.total, self._floor = self.total * factor, self._floor * factor
        self._keep(list(self._counts), factor)

    def above(self, share: float) -> dict[Any, float]:
        """Give the keys that surely have more than this share, with the share that is sure."""
        least, errors = share * self.total, self._errors
        sure = ((key, count - errors[key]) for key, count in self._counts.items())
        return {key: count / self.total for key, count in sure if count > least}

    def _keep(self, keys: list[Any], factor: float) -> None:
        self._counts = {key: self._counts[key] * factor for key in keys}
        self._errors = {key: self._errors[key] * factor for key in keys}

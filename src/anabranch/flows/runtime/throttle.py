"""Decide how much a reader may have in flight.

A record is in flight until all that it caused is done, so a slow step anywhere downstream slows
the reading.
"""

import math

from anabranch.base.stored import HasOldFields

_QUEUEING = 0.25
"""The window grows until records wait this many seconds in queues."""
_LEAST, _MOST_BATCHES = 4, 128


class Throttle(HasOldFields):
    _least = _LEAST

    def __init__(self) -> None:
        self.in_flight = 0
        self._window, self._quickest = float(_LEAST), math.inf
        self._unavoidable = 0.0
        """How long a flight took that was slow in the least window, as with a distant sink."""

    def begin(self, least: int) -> None:
        self._quickest, self._least = math.inf, max(_LEAST, least)
        self._window = max(self._window, self._least)

    @property
    def is_open(self) -> bool:
        return self.in_flight < self._window

    def share(self, batch_size: int, parts: int) -> int:
        """Give the records in one of so many parts of the window."""
        self._window = min(self._window, max(self._least, _MOST_BATCHES * batch_size))
        return max(1, int(self._window) // parts)

    def finished(self, count: int, took: float) -> None:
        """Grow by what finished quickly, and shrink by what did not. A trickle proves nothing about
        a burst, so it grows no further than that pace would bear."""
        self._quickest = min(self._quickest, took) if count else self._quickest
        speedup = _QUEUEING / 2 / (took or 1e-9)
        self._unavoidable *= 0.9 if took < _QUEUEING else 1
        if took >= max(_QUEUEING, 3 * self._quickest, 2 * self._unavoidable):
            self._unavoidable = took if self._window <= self._least else self._unavoidable
            self._window = max(self._least, self._window - count / 2)
        elif self._window < 16 * self.in_flight * max(speedup, 1):
            self._window += min(max(speedup, 1), 30) * count
        self.in_flight -= count

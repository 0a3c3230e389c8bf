"""Add seconds as they are written, so that 0.1 + 0.2 is 0.3.

Floats would put a record that lies exactly on an edge on either side of it. So a time and a length
that are both whole microseconds are added as integers.
"""

import math

_MICRO = 1_000_000
_LARGEST = 2**53 / _MICRO
"""Beyond the year 2255, a float no longer holds microseconds."""


def microseconds(seconds: float) -> int | None:
    """Give None unless it is a whole number of them."""
    if not -_LARGEST < seconds < _LARGEST:
        return None
    count = round(seconds * _MICRO)
    return count if count / _MICRO == seconds else None


def plus(time: float, seconds: float) -> float:
    if time % 1 == 0 == seconds % 1:
        return time + seconds
    start, length = microseconds(time), microseconds(seconds)
    return time + seconds if start is None or length is None else (start + length) / _MICRO


class Interval:
    """A quicker way to get `plus(time, least)` and `plus(time, most)` for many times."""

    def __init__(self, least: float, most: float) -> None:
        self._seconds, self._exact = (least, most), (microseconds(least), microseconds(most))

    def around(self, time: float) -> tuple[float, float]:
        least, most = self._exact
        if least is not None and most is not None and -_LARGEST < time < _LARGEST:
            count = round(time * _MICRO)
            if count / _MICRO == time:
                return (count + least) / _MICRO, (count + most) / _MICRO
        return plus(time, self._seconds[0]), plus(time, self._seconds[1])


def just_after(time: float) -> float:
    return math.nextafter(time, math.inf)


def last_instant(end: float) -> float:
    """Give the last time before `end`: a microsecond earlier, if it is whole microseconds."""
    count = microseconds(end)
    return math.nextafter(end, -math.inf) if count is None else (count - 1) / _MICRO


def whole_microseconds(time: float) -> float:
    """Round down. The last instant before any later time is then not below the result."""
    if not -_LARGEST < time < _LARGEST:
        return time
    count = round(time * _MICRO)
    return time if count / _MICRO == time else (count - (count / _MICRO > time)) / _MICRO

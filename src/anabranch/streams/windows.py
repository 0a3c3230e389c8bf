"""Times, and the windows that they fall in. Every engine uses these, so all give the same windows.

Inside, a time is seconds since 1970, with a *form* that says how to show a window's ends.
"""

import functools
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.base.seconds import microseconds

Duration = float | timedelta
NUMBER, AWARE, NAIVE = range(3)
MAX_OVERLAP = 1000
_DAY = 86_400
MILLISECONDS_FROM = 1e11
"""As seconds this is the year 5138, and as milliseconds 1973."""


class Window(NamedTuple):
    """From `start` up to, but without, `end`. They are numbers or datetimes, as the times were."""

    start: Any
    end: Any


def read_time(value: Any, zone: tzinfo | None = None) -> tuple[float, int]:
    """Give the seconds and the form. A datetime without a zone is in `zone`, or else in UTC."""
    if isinstance(value, date) and value == value:
        moment = value if isinstance(value, datetime) else datetime(*value.timetuple()[:3])
        if moment.utcoffset() is not None:
            return moment.timestamp(), AWARE
        return moment.replace(tzinfo=zone or UTC).timestamp(), NAIVE
    if isinstance(value, numbers.Number) and not isinstance(value, bool | complex):
        number: Any = value
        if math.isfinite(number):
            return int(number) if isinstance(number, numbers.Integral) else float(number), NUMBER
    hint = "\nParse it first, as with datetime.fromisoformat." * isinstance(value, str)
    raise UsageError(
        f"A time is a finite number of seconds or a datetime, not {value!r:.60}.{hint}"
    )


def milliseconds_warning(step: object) -> str:
    return (
        f"The times in the step {step} are beyond the year 5000, so they look like milliseconds. "
        "Times are seconds since 1970: divide them by 1000."
    )


@dataclass(frozen=True)
class Windows:
    """What `ab.tumbling`, `ab.sliding` and `ab.session` give."""

    size: float
    zone: tzinfo | None = None

    def check(self, time: float, form: int) -> None:
        """Raise now for a time whose windows could not be shown."""
        try:
            self.show(time - self.size - _DAY, time + self.size + _DAY, form)
        except (OverflowError, ValueError, OSError):
            raise UsageError(
                f"The time {time!r} lies outside the years 1 to 9999. Is it in milliseconds?"
            ) from None

    def show(self, start: float, end: float, form: int) -> Window:
        if form == NUMBER and self.zone is None:
            return Window(start, end)
        ends = (datetime.fromtimestamp(t, self.zone or UTC) for t in (start, end))
        return Window(*(t.replace(tzinfo=None) if form == NAIVE else t for t in ends))


class Sessions(Windows):
    """`size` is the gap."""

    def __str__(self) -> str:
        return f"session({self.size:g} s)"


@dataclass(frozen=True)
class Grid(Windows):
    """Window n starts at `n * every + offset`: in seconds, or with a zone, on its calendar."""

    every: float = 0
    offset: float = 0

    def __str__(self) -> str:
        more = f", in {self.zone}" if self.zone else ""
        more += f", offset {self.offset} s" if self.offset else ""
        if self.every == self.size:
            return f"tumbling({self.size} s{more})"
        return f"sliding({self.size} s, every {self.every} s{more})"

    def spans(self, time: float) -> list[tuple[float, float]]:
        """Give the (start, end) of each window that holds the time, the earliest first."""
        n, found = self._last_begun(time), list[tuple[float, float]]()
        while (span := self._span(n))[1] > time:
            found.append(span)
            n -= 1
        return found[::-1]

    def stretch(self, time: float) -> tuple[float, float]:
        """Give the times around this one that are in the same windows."""
        n = self._last_begun(time)
        ended = self._span(n - len(self.spans(time)))[1]
        return max(self._span(n)[0], ended), min(self._span(n + 1)[0], self.next_end(time))

    def next_end(self, time: float) -> float:
        spans = self.spans(time)
        return spans[0][1] if spans else self._span(self._last_begun(time) + 1)[1]

    def _last_begun(self, time: float) -> int:
        n = int((time - (4 * _DAY if self.zone else 0) - self.offset) // self.every)
        while self._span(n)[0] > time:  # rounding, or a zone's offset, may put it one off
            n -= 1
        while self._span(n + 1)[0] <= time:
            n += 1
        return n

    @functools.cached_property
    def has_fractions(self) -> bool:
        return any(length % 1 for length in (self.every, self.offset, self.size))

    @functools.cached_property
    def _exact(self) -> tuple[Any, ...] | None:
        """Its lengths in microseconds, where sums of floats would miss the edges."""
        given = self.every, self.offset, self.size
        # Rounding, since as floats 1.1 hours are 3960.0000000000005 seconds.
        lengths = tuple(microseconds(float(f"{length:.15g}")) for length in given)
        return lengths if self.has_fractions and None not in lengths else None

    def _span(self, n: int) -> tuple[float, float]:
        if self._exact is not None:
            every, offset, size = self._exact
            start, end = (n * every + offset) / 1e6, (n * every + offset + size) / 1e6
        else:
            start = n * self.every + self.offset
            is_tumbling = self.size == self.every
            end = (n + 1) * self.every + self.offset if is_tumbling else start + self.size
        if self.zone is None:
            if start == end:
                raise UsageError(f"The time {start!r} is too large for windows of {self.size} s.")
            return start, end
        monday = datetime(1970, 1, 5, tzinfo=self.zone)
        return tuple((monday + timedelta(seconds=s)).timestamp() for s in (start, end))  # type: ignore[return-value]


def tumbling(
    size: Duration = 0,
    *,
    seconds: float = 0,
    minutes: float = 0,
    hours: float = 0,
    days: float = 0,
    tz: str | tzinfo | None = None,
    offset: Duration = 0,
) -> Windows:
    """Windows that follow each other. With `tz` they are calendar days there, and weeks start on
    Monday. `offset` shifts their starts."""
    length = _length("A window's size", size, seconds, minutes, hours, days)
    return sliding(length, length, tz=tz, offset=offset)


def sliding(
    size: Duration = 0,
    every: Duration = 0,
    *,
    seconds: float = 0,
    minutes: float = 0,
    hours: float = 0,
    days: float = 0,
    tz: str | tzinfo | None = None,
    offset: Duration = 0,
) -> Windows:
    """Windows that start `every` so many seconds, and so may overlap."""
    length = _length("A window's size", size, seconds, minutes, hours, days)
    step = _length("every", every)
    if length / step > MAX_OVERLAP:
        raise UsageError(
            f"Each record would be in {length / step:,.0f} windows, and the limit is "
            f"{MAX_OVERLAP:,}.\nRaise every=."
        )
    if tz is not None and (length % _DAY or step % _DAY):
        raise UsageError("tz= is for windows of whole days. To shift shorter ones, pass offset=.")
    return Grid(length, _zone(tz), step, _whole(require_seconds("offset", offset)))


def session(
    gap: Duration = 0, *, seconds: float = 0, minutes: float = 0, hours: float = 0, days: float = 0
) -> Windows:
    """A key's window goes on while its records are less than `gap` apart, and `gap` beyond."""
    return Sessions(_length("A session's gap", gap, seconds, minutes, hours, days))


def _length(what: str, *parts: Duration) -> float:
    if any(isinstance(part, numbers.Real) and part < 0 for part in parts):
        raise UsageError(f"{what} must be more than 0 seconds.")
    units = zip(parts, (1, 1, 60, 3600, _DAY), strict=False)
    total = sum(require_seconds(what, part) * unit for part, unit in units)
    if not 0 < total < math.inf:
        raise UsageError(f"{what} must be more than 0 seconds, and finite.")
    return _whole(total)


def _whole(seconds: float) -> float:
    return int(seconds) if seconds.is_integer() else seconds


def _zone(tz: str | tzinfo | None) -> tzinfo | None:
    if tz is None or isinstance(tz, tzinfo):
        return tz
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(tz)
    except (LookupError, ValueError, TypeError, OSError):
        raise UsageError(
            f'There is no time zone {tz!r:.60}. Use a name such as "Europe/Berlin".\n'
            "If this machine has no zones at all: pip install tzdata."
        ) from None


def bounds_of(within: Duration | Iterable[Duration]) -> tuple[float, float]:
    """Give how much later than the left record of a pair the right one may be: least and most."""
    if not isinstance(within, tuple | list):
        return -(reach := require_seconds("within", within)), reach
    bounds: list[Any] = [x.total_seconds() if isinstance(x, timedelta) else x for x in within]
    numeric = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in bounds)
    if len(bounds) != 2 or not numeric or bounds[0] > bounds[1]:
        raise UsageError(f"within is a duration, or (least, most) in seconds, not {within!r:.60}.")
    return bounds[0], bounds[1]

"""The `ctx` that the functions of `Stream.process` are given."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from anabranch.base.keys import PLAIN, canonical
from anabranch.streams.windows import read_time


class ProcessContext:
    """It is valid during the call. If the call raises, what it emitted and set has no effect."""

    __slots__ = ("_changes", "emit", "key", "time")

    key: Any
    time: float
    """Seconds since 1970: the time of the record or the timer, or without one, of the clock."""
    emit: Callable[[Any], None]
    """Output a record."""

    def __init__(self, emitted: list[Any], changes: list[tuple[Any, float | None]]) -> None:
        self.emit, self._changes = emitted.append, changes

    def at(self, time: float | datetime, tag: Any = None) -> None:
        """Have `on_timer` called with this tag. It replaces the key's timer of the same tag.

        A time that has passed counts as `ctx.time`.
        """
        seconds = time if type(time) is float and time - time == 0 else read_time(time)[0]
        tag = tag if type(tag) in PLAIN else canonical(tag)
        self._changes.append((tag, seconds if seconds > self.time else self.time))

    def cancel(self, tag: Any = None) -> None:
        """Remove the key's timer of this tag, if it has one."""
        self._changes.append((tag if type(tag) in PLAIN else canonical(tag), None))

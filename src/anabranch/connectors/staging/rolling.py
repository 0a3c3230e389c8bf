"""When staged records are published, and how large a file may grow."""

from datetime import timedelta
from typing import NamedTuple

from anabranch.base.checks import require_seconds
from anabranch.base.sizes import MB, parse_size

_USUAL_SIZE, _USUAL_SECONDS = 128 * MB, 1.0
_SECONDS_TO_FILL = 60.0
"""With only `roll_size`, a file that does not reach it appears after this long."""


class Rolling(NamedTuple):
    size: int
    seconds: float | None

    @classmethod
    def of(cls, size: int | str | None, seconds: float | timedelta | None) -> "Rolling":
        if seconds is not None:
            seconds = require_seconds("roll_seconds", seconds)
        if size is None:
            return cls(_USUAL_SIZE, seconds)
        return cls(parse_size("roll_size", size), _SECONDS_TO_FILL if seconds is None else seconds)

    def seconds_to_wait(self, last_publishing: float) -> float:
        """Say how long a staged record waits, given the seconds that the last publishing took.

        It waits at least that long, so publishing takes half the time at most, and a slow
        destination gets fewer and larger files.
        """
        return max(_USUAL_SECONDS if self.seconds is None else self.seconds, last_publishing)

"""How long a node waits for records that come out of order."""

import math
from typing import NamedTuple

NEVER = -math.inf
"""The watermark before any record has come."""


class Timing(NamedTuple):
    lateness: float = 0.0
    idle: float | None = None


class TimeLinks(NamedTuple):
    """How one node's place in event time depends on others. `flows/time_links.py` works it out."""

    waits_for: tuple[str, ...] = ()
    """For a stamping node: the origins whose slowest partition counts. Of others, the newest."""
    earlier: tuple[str, ...] = ()
    """For a stamping node: the nearest nodes before it that have a watermark in event time."""
    clocks: tuple[str, ...] = ()
    """For a node that inherits time: the stamping nodes that its records' times stem from."""

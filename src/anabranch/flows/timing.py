"""How long a node waits for records that come out of order."""

import math
from typing import NamedTuple

NEVER = -math.inf
"""The watermark before any record has come."""


class Timing(NamedTuple):
    lateness: float = 0.0
    idle: float | None = None

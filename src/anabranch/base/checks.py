"""Refuse a bad argument at the caller's line."""

import math
from typing import Any

from anabranch.base.errors import UsageError


def require_seconds(name: str, value: object) -> float:
    """Give a duration, which may be a `timedelta`, in seconds. Refuse anything else."""
    seconds: Any = value.total_seconds() if hasattr(value, "total_seconds") else value
    if isinstance(seconds, bool) or not hasattr(seconds, "__float__") or not seconds >= 0:
        raise UsageError(f"{name} must be a number of seconds, zero or more, not {value!r}.")
    return float(seconds)


def require_count(name: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    """Refuse an argument that is not a whole number in this range."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if value.__index__() > maximum:
        raise UsageError(f"{name} can be at most {maximum:,}, not {value:,}.")

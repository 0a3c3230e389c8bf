"""pyarrow, and the exception that sends a batch back to the user's functions."""

import functools
import importlib
from typing import Any

from anabranch.base.extras import LazyModule

pa: Any = LazyModule("pyarrow", "parquet")
pc: Any = LazyModule("pyarrow.compute", "parquet")

OLDEST_PYARROW = 19
_sequences: dict[int, Any] = {}


class Declined(Exception):
    """This batch cannot be done in columns. Nothing has been changed."""


@functools.cache
def is_usable() -> bool:
    """A worker may lack the pyarrow that its client has."""
    try:
        version = importlib.import_module("pyarrow").__version__
    except ImportError:
        return False
    return int(version.partition(".")[0]) >= OLDEST_PYARROW


def row_numbers(count: int, step: int = 1) -> Any:
    """Give an array of `count` numbers: 0, `step`, twice `step` and so on."""
    known = _sequences.get(step)
    if known is None or len(known) < count:
        known = pc.cumulative_sum(pa.repeat(integer(step), count), start=integer(-step))
        _sequences[step] = known
    return known[:count]


def integer(value: int) -> Any:
    """Give an Arrow scalar. A kernel is far slower if it must infer a Python number's type."""
    return pa.scalar(value, pa.int64())


def real(value: float) -> Any:
    return pa.scalar(value, pa.float64())


def string(value: str) -> Any:
    return pa.scalar(value, pa.string())


def without_nulls(mask: Any) -> Any:
    """Give the mask with False for each null."""
    return pc.coalesce(mask, pa.scalar(False, pa.bool_())) if mask.null_count else mask


def least_and_greatest(numbers: Any) -> tuple[int, int]:
    """Both are 0 if there are no numbers."""
    ends = pc.min_max(numbers)
    return ends[0].as_py() or 0, ends[1].as_py() or 0

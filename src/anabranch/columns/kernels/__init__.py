"""Arrow's kernels, for the cases in which they are known to agree with Python.

A function here takes values, and gives the result, or None if it is not sure of it. A null in a
column stands for a record that does not matter, except in `comparing.TAKING_NONE`.
"""

from collections.abc import Sequence
from typing import Any

from anabranch.columns.functions.expressions import Function
from anabranch.columns.kernels import comparing, numbers, parsing, text, times
from anabranch.columns.library import pa, pc
from anabranch.columns.values import Column, Same, Value

_TABLES = [comparing.KERNELS, numbers.KERNELS, text.KERNELS, parsing.KERNELS, times.KERNELS]


def run(function: Function, arguments: Sequence[Value], guard: Any) -> Value | None:
    """`guard` is a mask of the records that matter, or None for all."""
    columns = [argument for argument in arguments if isinstance(argument, Column)]
    if not columns or not all(isinstance(argument, Column | Same) for argument in arguments):
        return None
    if function not in comparing.TAKING_NONE and any(_has_none(c, guard) for c in columns):
        return None
    for kernel in filter(None, (table.get(function) for table in _TABLES)):
        try:
            if result := kernel(arguments):
                return result
        except (pa.ArrowException, ArithmeticError, ValueError):
            return None
    return None


def _has_none(column: Column, guard: Any) -> bool:
    array = column.stored()
    if guard is None or not array.null_count:
        return bool(array.null_count)
    return bool(pc.and_(guard, pc.is_null(array)).true_count)

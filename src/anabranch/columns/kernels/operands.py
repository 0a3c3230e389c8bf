"""Prepare columns and constants for a kernel, and mend the results that it may have got wrong."""

import decimal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anabranch.columns.by_value import by_value
from anabranch.columns.functions.expressions import Function
from anabranch.columns.library import integer, pa, pc, real, string, without_nulls
from anabranch.columns.making import LONGEST_REPEATED, MOST_DIGITS, as_column
from anabranch.columns.values import Column, Kind, Same, Selection, Value

Arguments = Sequence[Value]
Kernels = dict[Any, Callable[[Arguments], Value | None]]
"""By the Python function that each stands in for."""

LARGEST = 2**63 - 1
LARGEST_IN_FLOAT = 2**53


class Exact(NamedTuple):
    """Integers or decimals, in units of their last digit."""

    units: Any
    """An Arrow array or scalar."""
    least: int
    greatest: int
    scale: int = 0
    is_decimal: bool = False

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.greatest)

    def at_scale(self, scale: int) -> "Exact":
        if (factor := 10 ** (scale - self.scale)) == 1:
            return self
        least, greatest = fitting(self.least * factor, self.greatest * factor)
        return Exact(pc.multiply(self.units, integer(factor)), least, greatest, scale, True)

    def column(self) -> Column:
        kind = Kind.DECIMAL if self.is_decimal else Kind.INT
        return Column(kind, self.units, self.scale, (self.least, self.greatest))


def fitting(*numbers: int) -> tuple[int, int]:
    """Give the least and the greatest, or raise `OverflowError` if they do not fit 64 bits."""
    if max(map(abs, numbers)) > LARGEST:
        raise OverflowError
    return min(numbers), max(numbers)


def exact(value: Value) -> Exact | None:
    match value:
        case Column(kind=Kind.BOOL):
            return Exact(value.array.cast(pa.int64()), 0, 1)
        case Column(kind=Kind.INT | Kind.DECIMAL):
            return Exact(value.array, *value.bounds, value.scale, value.kind is Kind.DECIMAL)
        case Same(value=number) if type(number) in (int, bool):
            return Exact(integer(int(number)), *fitting(int(number)))
        case Same(value=number) if type(number) is decimal.Decimal and number.is_finite():
            sign, digits, exponent = number.as_tuple()
            if isinstance(exponent, int) and 0 <= -exponent <= MOST_DIGITS and (number or not sign):
                units = int(decimal.Decimal((sign, digits, 0)))
                return Exact(integer(units), *fitting(units), -exponent, True)
    return None


def is_float(value: Value) -> bool:
    if isinstance(value, Same):
        return type(value.value) is float
    return isinstance(value, Column) and value.kind is Kind.FLOAT


def floats(value: Value) -> Any:
    """Give floats as they are, and integers if floats hold them exactly."""
    if is_float(value):
        return value.array if isinstance(value, Column) else real(value.to_list(1)[0])
    whole = exact(value)
    if whole is None or whole.is_decimal or whole.magnitude > LARGEST_IN_FLOAT:
        return None
    return whole.units.cast(pa.float64(), safe=False)


def texts(value: Value) -> Any:
    if isinstance(value, Same):
        is_short = type(value.value) is str and len(value.value) <= LONGEST_REPEATED
        return string(value.value) if is_short else None
    return value.array if isinstance(value, Column) and value.kind is Kind.TEXT else None


def all_bytes(strings: Any) -> bytes:
    """Give the bytes of all the strings, one after another."""
    _, offsets, data = strings.buffers()
    ends = memoryview(offsets).cast("B")[4 * strings.offset :][: 4 * len(strings) + 4].cast("i")
    return bytes(memoryview(data or b"")[ends[0] : ends[-1]])


def mended(result: Column, unsure: Any, function: Function, arguments: Arguments) -> Column | None:
    """Let Python's function give the result for the records in the mask `unsure`."""
    unsure = without_nulls(unsure)
    if not unsure.true_count:
        return result
    some = Selection.where(unsure)
    right = as_column(
        by_value(function, list(map(some.of, arguments)), some.count), some.count, result
    )
    return right and result.with_array(pc.replace_with_mask(result.array, unsure, right.array))

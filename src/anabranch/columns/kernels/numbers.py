"""Arithmetic. Integers and decimals are done only if their bounds show that nothing overflows."""

import decimal
import math
import operator
from functools import partial
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.kernels.operands import (
    LARGEST_IN_FLOAT,
    Arguments,
    Exact,
    Kernels,
    exact,
    fitting,
    floats,
    is_float,
    mended,
)
from anabranch.columns.library import integer, pa, pc, real
from anabranch.columns.making import MOST_DIGITS
from anabranch.columns.values import Column, Kind, Same, Value

_ROUNDED_BELOW, _NEAR_A_HALF = 1e9, 0.499999
"""`round` multiplies by a power of ten. While the product is below `_ROUNDED_BELOW`, its error is
less than 0.5 - `_NEAR_A_HALF`. So it rounds as in Python, unless it is that close to a half."""


def decimals_are_exact() -> bool:
    """Does the decimal context leave all results that fit 64 bits as they are?"""
    context = decimal.getcontext()
    is_wide = min(context.prec, context.Emax - context.prec, -context.Emin) > MOST_DIGITS
    return is_wide and context.rounding != decimal.ROUND_FLOOR  # under which x - x is -0


def _exact_pair(arguments: Arguments) -> tuple[Exact, Exact] | None:
    if len(arguments) != 2 or any(map(is_float, arguments)):
        return None
    one, other = map(exact, arguments)
    if not (one and other) or ((one.is_decimal or other.is_decimal) and not decimals_are_exact()):
        return None
    return one, other


def _on_floats(name: str, arguments: Arguments) -> Value | None:
    operands = list(map(floats, arguments))
    if len(operands) != 2 or any(operand is None for operand in operands):
        return None
    return Column(Kind.FLOAT, getattr(pc, name)(*operands))


def _added(name: str, arguments: Arguments) -> Value | None:
    if (pair := _exact_pair(arguments)) is None:
        return _on_floats(name, arguments)
    scale = max(number.scale for number in pair)
    one, other = (number.at_scale(scale) for number in pair)
    least, greatest = (
        (other.least, other.greatest) if name == "add" else (-other.greatest, -other.least)
    )
    bounds = fitting(one.least + least, one.greatest + greatest)
    units = getattr(pc, name)(one.units, other.units)
    return Exact(units, *bounds, scale, one.is_decimal or other.is_decimal).column()


def _multiplied(arguments: Arguments) -> Value | None:
    if (pair := _exact_pair(arguments)) is None:
        return _on_floats("multiply", arguments)
    one, other = pair
    bounds = fitting(
        *(a * b for a in (one.least, one.greatest) for b in (other.least, other.greatest))
    )
    units, scale = pc.multiply(one.units, other.units), one.scale + other.scale
    is_decimal = one.is_decimal or other.is_decimal
    if is_decimal and min(one.least, other.least) < 0:
        zero = integer(0)
        is_negative = pc.or_(pc.less(one.units, zero), pc.less(other.units, zero))
        if pc.and_(is_negative, pc.equal(units, zero)).true_count:  # a decimal has a -0
            return None
    return Exact(units, *bounds, scale, is_decimal).column() if scale <= MOST_DIGITS else None


def _divided(wants_remainder: bool, arguments: Arguments) -> Value | None:
    """Arrow rounds a quotient towards zero, and Python rounds it down."""
    if (pair := _exact_pair(arguments)) is None or pair[0].is_decimal or pair[1].is_decimal:
        return None
    one, other = pair
    quotient = pc.divide_checked(one.units, other.units)
    remainder = pc.subtract(one.units, pc.multiply(quotient, other.units))
    if min(one.least, other.least) < 0:
        zero = integer(0)
        signs_differ = pc.less(pc.bit_wise_xor(remainder, other.units), zero)
        too_high = pc.and_(signs_differ, pc.not_equal(remainder, zero)).cast(pa.int64())
        quotient = pc.subtract(quotient, too_high)
        remainder = pc.add(remainder, pc.multiply(too_high, other.units))
    return Column(Kind.INT, remainder if wants_remainder else quotient)


def _signed(name: str, arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.FLOAT) as column]:
            return column.with_array(getattr(pc, name)(column.array))
        case [Column(kind=Kind.INT | Kind.DECIMAL) as column] if decimals_are_exact():
            fitting(*column.bounds)
            return column.with_array(getattr(pc, name)(column.array))
    return None


def _whole(name: str, arguments: Arguments) -> Value | None:
    """The cast raises for NaN, for infinity and beyond 64 bits."""
    match arguments:
        case [Column(kind=Kind.INT) as column]:
            return column
        case [Column(kind=Kind.FLOAT) as column]:
            if pc.greater_equal(pc.abs(column.array), real(LARGEST_IN_FLOAT)).true_count:
                return None
            return Column(Kind.INT, getattr(pc, name)(column.array).cast(pa.int64()))
    return None


def _rounded(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.FLOAT) as column, Same(value=int(digits))] if 0 <= digits <= 15:
            factor = real(10**digits)
            scaled = pc.multiply(column.array, factor)
            # Python is asked about all that are near a half, so any rule for ties will do.
            nearest = pc.floor(pc.add(scaled, real(0.5)))
            is_clear = pc.less(pc.abs(pc.subtract(scaled, nearest)), real(_NEAR_A_HALF))
            is_small = pc.less(pc.abs(scaled), real(_ROUNDED_BELOW))
            unsure = pc.invert(pc.and_(is_clear, is_small))
            result = _with_sign_of(column.array, pc.divide(nearest, factor))
            return mended(column.with_array(result), unsure, round, arguments)
    return _whole("round", arguments)


def _with_sign_of(signed: Any, numbers: Any) -> Any:
    """A small negative number rounds to -0.0."""
    sign = pc.bit_wise_and(signed.view(pa.int64()), integer(-(2**63)))
    return pc.bit_wise_or(numbers.view(pa.int64()), sign).view(pa.float64())


def _as_float(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.FLOAT) as column]:
            return column
        case [column] if (number := exact(column)) and number.magnitude <= LARGEST_IN_FLOAT:
            units = number.units.cast(pa.float64(), safe=False)
            return Column(Kind.FLOAT, pc.divide(units, real(float(10**number.scale))))
    return None


def _of_float(name: str, kind: Kind, arguments: Arguments) -> Value | None:
    numbers = floats(arguments[0]) if len(arguments) == 1 else None
    return None if numbers is None else Column(kind, getattr(pc, name)(numbers))


def _unchangeable(arguments: Arguments) -> Value | None:
    (column,) = arguments
    return column if isinstance(column, Column) and column.kind is not Kind.WORDS else None


KERNELS: Kernels = {
    operator.add: partial(_added, "add"),
    operator.sub: partial(_added, "subtract"),
    operator.mul: _multiplied,
    operator.truediv: partial(_on_floats, "divide_checked"),
    operator.floordiv: partial(_divided, False),
    operator.mod: partial(_divided, True),
    operator.neg: partial(_signed, "negate"),
    abs: partial(_signed, "abs"),
    round: _rounded,
    int: partial(_whole, "trunc"),
    float: _as_float,
    math.floor: partial(_whole, "floor"),
    math.ceil: partial(_whole, "ceil"),
    math.sqrt: partial(_of_float, "sqrt_checked", Kind.FLOAT),
    math.isnan: partial(_of_float, "is_nan", Kind.BOOL),
    math.isfinite: partial(_of_float, "is_finite", Kind.BOOL),
    e.unchangeable: _unchangeable,
}

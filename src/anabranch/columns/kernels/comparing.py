"""Comparisons, `in`, `is None` and truth."""

import datetime
import decimal
import math
import operator
from fractions import Fraction
from functools import partial
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.kernels.operands import Arguments, Kernels, exact, floats, is_float
from anabranch.columns.library import integer, pa, pc, real, string, without_nulls
from anabranch.columns.making import as_column
from anabranch.columns.values import Column, Kind, Same, Value

TAKING_NONE = frozenset({operator.eq, operator.ne, operator.contains, e.is_none, bool})
_MIRRORED = {
    "equal": "equal",
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_CLASSES = {Kind.TEXT: str, Kind.INT: int, Kind.DATE: datetime.date}
_LARGEST_EXPONENT = 400


def _mask(array: Any) -> Column | None:
    return None if array is None else Column(Kind.BOOL, array)


def _ordered(name: str, arguments: Arguments) -> Value | None:
    return _mask(_compared(name, *arguments))


def _compared(name: str, one: Value, other: Value) -> Any:
    if not isinstance(one, Column):
        return _compared(_MIRRORED[name], other, one)
    if one.kind in (Kind.INT, Kind.DECIMAL) and isinstance(other, Same):
        return _with_number(name, one, other.value)
    pair = _operands(one, other)
    return None if pair is None or any(x is None for x in pair) else getattr(pc, name)(*pair)


def _operands(one: Column, other: Value) -> tuple[Any, Any] | None:
    if isinstance(other, Column) and one.is_like(other) and one.kind is not Kind.WORDS:
        return one.array, other.array
    if is_float(one) or is_float(other):
        return floats(one), floats(other)
    if (first := exact(one)) and (second := exact(other)):
        scale = max(first.scale, second.scale)
        return first.at_scale(scale).units, second.at_scale(scale).units
    if one.kind is Kind.UTC and isinstance(other, Same) and type(other.value) is datetime.datetime:
        is_fixed = type(other.value.tzinfo) is datetime.timezone
        return (one.array, pa.scalar(other.value, one.array.type)) if is_fixed else None
    constant = (
        as_column(other, 1, one) if isinstance(other, Same) and other.value is not None else None
    )
    return (one.array, constant.array[0]) if constant else None


def _with_number(name: str, column: Column, number: Any) -> Any:
    """Python compares numbers of different types exactly. Find the nearest in whole units."""
    if type(number) is decimal.Decimal:
        if not number.is_finite() or abs(number.adjusted()) > _LARGEST_EXPONENT:
            return None
    elif type(number) not in (int, bool, float):
        return None
    if type(number) is float and decimal.getcontext().traps[decimal.FloatOperation]:
        return None
    units = Fraction(number) * 10**column.scale
    if name == "equal" and units.denominator != 1:
        return pc.not_equal(column.array, column.array)
    nearest = math.ceil(units) if name in ("less", "greater_equal") else math.floor(units)
    return getattr(pc, name)(column.array, integer(nearest))


def _equal(arguments: Arguments) -> Column | None:
    one, other = arguments if isinstance(arguments[0], Column) else arguments[::-1]
    assert isinstance(one, Column)
    if isinstance(other, Same) and other.value is None:
        return _mask(pc.is_null(one.array))
    mask = _compared("equal", one, other)
    if mask is None or not mask.null_count:
        return _mask(mask)
    if isinstance(other, Column):
        return _mask(pc.coalesce(mask, pc.and_(pc.is_null(one.array), pc.is_null(other.array))))
    return _mask(without_nulls(mask))


def _unequal(arguments: Arguments) -> Value | None:
    equal = _equal(arguments)
    return equal and _mask(pc.invert(equal.array))


def _contains(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.TEXT) as whole, Same(value=part)] if type(part) is str and part:
            return None if whole.array.null_count else _mask(pc.match_substring(whole.array, part))
        case [Same(value=members), Column() as item] if item.kind in _CLASSES:
            is_container = type(members) in (tuple, list, set, frozenset, dict)
            if not is_container or len(members) > max(64, len(item.array)):
                return None
            if set(map(type, members)) <= {_CLASSES[item.kind], type(None)}:
                return _mask(pc.is_in(item.array, pa.array(list(members), item.array.type)))
    return None


def _truth(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.BOOL) as column]:
            mask = column.array
        case [Column(kind=Kind.INT | Kind.DECIMAL) as column]:
            mask = pc.not_equal(column.array, integer(0))
        case [Column(kind=Kind.FLOAT) as column]:
            mask = pc.not_equal(column.array, real(0))
        case [Column(kind=Kind.TEXT) as column]:
            mask = pc.not_equal(column.array, string(""))
        case [Column(kind=Kind.DATE | Kind.DATETIME | Kind.UTC) as column]:
            mask = pc.is_valid(column.array)
        case _:
            return None
    return _mask(without_nulls(mask))


def _not(arguments: Arguments) -> Value | None:
    truth = _truth(arguments)
    return _mask(pc.invert(truth.array)) if isinstance(truth, Column) else None


def _is_none(arguments: Arguments) -> Value | None:
    (column,) = arguments
    assert isinstance(column, Column)
    return _mask(pc.is_null(column.stored()))


def _extreme(name: str, arguments: Arguments) -> Value | None:
    """Python's `min` and `max` keep the first argument, unless the second beats it."""
    if len(arguments) != 2:
        return None
    like = next(argument for argument in arguments if isinstance(argument, Column))
    first, second = (as_column(argument, len(like.array), like) for argument in arguments)
    mask = _compared(name, *arguments[::-1])
    if first is None or second is None or mask is None:
        return None
    return like.with_array(pc.if_else(mask, second.array, first.array))


KERNELS: Kernels = {
    operator.lt: partial(_ordered, "less"),
    operator.le: partial(_ordered, "less_equal"),
    operator.gt: partial(_ordered, "greater"),
    operator.ge: partial(_ordered, "greater_equal"),
    operator.eq: _equal,
    operator.ne: _unequal,
    operator.contains: _contains,
    operator.not_: _not,
    bool: _truth,
    e.is_none: _is_none,
    min: partial(_extreme, "less"),
    max: partial(_extreme, "greater"),
}

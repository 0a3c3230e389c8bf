"""Make a `Value` from Python objects, from an Arrow array, or from other values."""

import datetime
import decimal
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, filterfalse
from operator import attrgetter
from types import NoneType
from typing import Any

from anabranch.columns.library import (
    least_and_greatest,
    pa,
    pc,
    row_numbers,
    without_nulls,
)
from anabranch.columns.values import (
    EPOCH_ORDINAL,
    FALSE,
    NONE,
    TRUE,
    Absent,
    Built,
    Column,
    Kind,
    Objects,
    Same,
    Selection,
    Sometimes,
    Value,
    may_be_absent,
)

MOST_DIGITS = 18
"""Of a decimal in a column. Any such number fits 64 bits."""
LONGEST_REPEATED = 256
"""A longer string is not copied into a column for each record."""
_DAYS = range(1 - EPOCH_ORDINAL, datetime.date.max.toordinal() + 1 - EPOCH_ORDINAL)
_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6}


def from_values(values: list[Any], is_plain: bool | None = None) -> Value:
    """Give a column if the values are of one type, and will come out of it as they went in."""
    return _from_classes(values, set(map(type, values)), is_plain)


def _from_classes(values: list[Any], classes: set[type], is_plain: bool | None) -> Value:
    classes = classes - {NoneType}
    if not classes:
        return NONE
    try:
        column = _column_of(values, classes.pop()) if len(classes) == 1 else None
    except (OverflowError, ValueError):  # too large, or text with a lone surrogate
        column = None
    return column or Objects(values, is_plain)


def _column_of(values: list[Any], cls: type) -> Column | None:
    simple = {
        int: (Kind.INT, pa.int64),
        str: (Kind.TEXT, pa.string),
        float: (Kind.FLOAT, pa.float64),
        bool: (Kind.BOOL, pa.bool_),
        datetime.date: (Kind.DATE, pa.date32),
    }
    if cls in simple:
        array = pa.array(values, simple[cls][1]())
        # A set or a dict finds a NaN only by its identity, which a column would lose.
        is_lossy = cls is float and pc.is_nan(array).true_count
        return (
            None if is_lossy or not isinstance(array, pa.Array) else Column(simple[cls][0], array)
        )
    if cls not in (datetime.datetime, decimal.Decimal):
        return None
    present = [value for value in values if value is not None]
    if cls is decimal.Decimal:
        return _decimals(values, present)
    if set(map(attrgetter("tzinfo", "fold"), present)) != {(None, 0)}:
        return None
    return Column(Kind.DATETIME, pa.array(values, pa.timestamp("us")))


def _decimals(values: list[Any], present: list[decimal.Decimal]) -> Column | None:
    exponent = present[0].as_tuple().exponent
    if not isinstance(exponent, int) or not 0 <= -exponent <= MOST_DIGITS:
        return None
    has_negative_zero = any(map(decimal.Decimal.is_signed, filterfalse(None, present)))
    if has_negative_zero or not all(map(present[0].same_quantum, present)):
        return None
    return from_arrow(pa.array(values, pa.decimal128(MOST_DIGITS, -exponent)))


def with_absent(values: list[Any], mark: Any) -> Value:
    """Like `from_values`, for a field of JSON objects. `mark` stands where one lacks it."""
    if type(mark) not in (classes := set(map(type, values))):
        return _from_classes(values, classes, True)
    filled = [None if value is mark else value for value in values]
    rest = _from_classes(filled, classes - {type(mark)}, True)
    if isinstance(rest, Column) and NoneType not in classes:
        present = Column(Kind.BOOL, rest.array.is_valid())
    else:
        present = Column(Kind.BOOL, pa.array([value is not mark for value in values], pa.bool_()))
    return Sometimes(present, rest, Absent)


def from_arrow(array: Any) -> Column | None:
    """Give None for other types, and if Python cannot hold one of the values."""
    kind, types = array.type, pa.types
    try:
        if types.is_dictionary(kind):
            return _from_dictionary(array)
        if types.is_integer(kind):
            return Column(Kind.INT, array.cast(pa.int64()))
        if kind in (pa.float32(), pa.float64()):
            return Column(Kind.FLOAT, array.cast(pa.float64()))
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            (texts := array.cast(pa.string())).validate(full=True)
            return Column(Kind.TEXT, texts)
        if types.is_boolean(kind):
            return Column(Kind.BOOL, array)
        if types.is_decimal(kind) and 0 <= kind.scale <= MOST_DIGITS:
            if kind.precision > MOST_DIGITS or not types.is_decimal128(kind):
                array = array.cast(pa.decimal128(MOST_DIGITS, kind.scale))
            return _Decimals(array)
        if types.is_date32(kind) or types.is_timestamp(kind):
            return _from_times(array)
    except pa.ArrowException:
        pass
    return None


def _from_dictionary(array: Any) -> Column | None:
    words = from_arrow(array.dictionary)
    if words and words.kind is Kind.TEXT and not words.array.null_count:
        indexes = array.indices.cast(pa.int32())
        return Column(Kind.TEXT, pa.DictionaryArray.from_arrays(indexes, words.array, safe=False))
    return words and words.with_array(words.array.take(array.indices))


class _Decimals(Column):
    """Arrow's decimals have 128 bits. They are cut to 64 when used, perhaps after a filter."""

    def __init__(self, wide: Any) -> None:
        super().__init__(Kind.DECIMAL, partial(_units, wide), wide.type.scale)
        self._wide = wide

    def selected(self, selection: Selection) -> Value:
        if not callable(self._array) or isinstance(selection.rows, range) or self._wide.null_count:
            return super().selected(selection)
        return Column(Kind.DECIMAL, partial(_some_units, self._wide, selection.rows), self.scale)


def _halves(wide: Any) -> Any:
    """Give the low and then the high 64 bits of each decimal."""
    return pa.Array.from_buffers(
        pa.int64(), 2 * len(wide), [None, wide.buffers()[1]], offset=2 * wide.offset
    )


def _some_units(wide: Any, rows: Any) -> Any:
    return pc.take(_halves(wide), pc.add(rows, rows), boundscheck=False)


def _units(wide: Any) -> Any:
    """Give the decimals without their point."""
    low = pc.take(_halves(wide), row_numbers(len(wide), 2), boundscheck=False)
    return pc.if_else(wide.is_valid(), low, pa.scalar(None, low.type)) if wide.null_count else low


def _from_times(array: Any) -> Column | None:
    kind = array.type
    is_date = pa.types.is_date32(kind)
    if not is_date and kind.tz not in (None, "UTC"):
        return None
    if not are_in_range(
        kind, *least_and_greatest(array.view(pa.int32() if is_date else pa.int64()))
    ):
        return None
    if is_date:
        return Column(Kind.DATE, array)
    return Column(Kind.UTC if kind.tz else Kind.DATETIME, array.cast(pa.timestamp("us", kind.tz)))


def are_in_range(kind: Any, least: int, greatest: int) -> bool:
    """Do all numbers between these stand for a date or a datetime of Python's, in any zone?"""
    if pa.types.is_date32(kind):
        return least in _DAYS and greatest in _DAYS
    per_day = _PER_DAY.get(kind.unit) if pa.types.is_timestamp(kind) else None
    days = _DAYS if not per_day or kind.tz in (None, "UTC") else _DAYS[1:-1]
    return per_day is not None and least // per_day in days and greatest // per_day in days


def as_column(value: Value, count: int, like: Column | None = None) -> Column | None:
    """With `like`, give only a column of the same type as that."""
    if isinstance(value, Same) and value.value is None:
        return like and like.with_array(pa.nulls(count, like.array.type))
    if isinstance(value, Same) and type(value.value) is str and len(value.value) > LONGEST_REPEATED:
        return None
    if isinstance(value, Same) and isinstance(one := from_values([value.value]), Column):
        value = one.with_array(pa.repeat(one.array[0], count))
    return value if isinstance(value, Column) and (like is None or value.is_like(like)) else None


Piece = tuple[Value, int]
"""A value, and the number of its records."""


def concatenated(pieces: Sequence[Piece]) -> Value:
    if len(pieces) == 1:
        return pieces[0][0]

    def join_lists(lists: list[list[Any]]) -> list[Any]:
        return list(chain.from_iterable(lists))

    counts = [count for _, count in pieces]
    return _Combining(counts, pa.concat_arrays, join_lists).of([value for value, _ in pieces])


def chosen(mask: Any, one: Value, other: Value) -> Value:
    """Give `one` for the records where the mask is true, and `other` for the rest."""

    def join_lists(lists: list[list[Any]]) -> list[Any]:
        return [a if is_one else b for is_one, a, b in zip(mask.to_pylist(), *lists, strict=True)]

    return _Combining([len(mask)] * 2, lambda two: pc.if_else(mask, *two), join_lists).of(
        [one, other]
    )


class _Combining:
    """Makes one value of several, part by part as far as they have the same form."""

    def __init__(
        self,
        counts: list[int],
        join_arrays: Callable[[list[Any]], Any],
        join_lists: Callable[[list[list[Any]]], list[Any]],
    ) -> None:
        self._counts, self._join_arrays, self._join_lists = counts, join_arrays, join_lists
        self._made: dict[tuple[int, ...], tuple[Sequence[Value], Value]] = {}

    def of(self, values: Sequence[Value]) -> Value:
        if (key := tuple(map(id, values))) not in self._made:
            self._made[key] = values, self._combined(values)
        return self._made[key][1]

    def _combined(self, values: Sequence[Value]) -> Value:
        first = values[0]
        if isinstance(first, Same) and all(_is_same(value, first.value) for value in values):
            return first
        if any(map(may_be_absent, values)):
            return self._sometimes(values, Absent)
        if built := self._built(values) or self._column(values):
            return built
        if any(isinstance(value, Sometimes) for value in values) or (
            any(isinstance(value, Built) for value in values)
            and any(_is_same(value, None) for value in values)
        ):
            return self._sometimes(values, None)
        lists = [value.to_list(n) for value, n in zip(values, self._counts, strict=True)]
        return Objects(self._join_lists(lists))

    def _built(self, values: Sequence[Value]) -> Value | None:
        built = [value for value in values if isinstance(value, Built)]
        if len(built) < len(values) or len({(one.form, len(one.parts)) for one in built}) > 1:
            return None
        columns = zip(*(one.parts for one in built), strict=True)
        return Built(built[0].form, list(map(self.of, columns)))

    def _column(self, values: Sequence[Value]) -> Value | None:
        pieces = list(zip(values, self._counts, strict=True))
        like = next(filter(None, (as_column(value, 0) for value in values)), None)
        columns = [as_column(value, count, like) for value, count in pieces] if like else [None]
        arrays = [column.array for column in columns if column]
        if not like or len(arrays) < len(columns):
            return None
        return like.with_array(self._join_arrays(arrays))

    def _sometimes(self, values: Sequence[Value], filler: Any) -> Value:
        masks: list[Value] = []
        inner: list[Value | None] = []
        for value in values:
            if isinstance(value, Sometimes) and value.filler is filler:
                masks.append(value.present)
                inner.append(value.value)
            else:
                masks.append(FALSE if _is_same(value, filler) else TRUE)
                inner.append(None if _is_same(value, filler) else value)
        example = next(filter(None, inner))
        present = self._column(masks)
        assert isinstance(present, Column)
        rest = self.of([value or _blank(example) for value in inner])
        return Sometimes(present.with_array(without_nulls(present.array)), rest, filler)


def _blank(example: Value) -> Value:
    """Give a value of the same form, for records that will never show it."""
    return (
        Built(example.form, list(map(_blank, example.parts)))
        if isinstance(example, Built)
        else NONE
    )


def _is_same(value: Value, thing: Any) -> bool:
    return isinstance(value, Same) and value.value is thing

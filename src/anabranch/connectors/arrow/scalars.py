"""Make an array of single values that are all of one sort, with None among them.

pyarrow is given a type only where it checks the values against it. Left to itself, it drops
nanoseconds and the zone of a time, and takes the first value's zone for all.
"""

import datetime
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from anabranch.base.extras import if_imported
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.arrow.nesting import is_text

Converter = Callable[[list[Any], Any], Any]
"""Takes values and the wanted type, or None. The array may still have to be cast to that type."""


def converter_of(cls: type) -> Converter | None:
    marks = (if_imported("pandas", name, None) for name in ("NaT", "NA"))
    if any(mark is not None and cls is type(mark) for mark in marks):
        return lambda values, kind: pa.nulls(len(values))
    if issubclass(cls, if_imported("pandas", "Timestamp")):
        return _pandas_timestamps
    if issubclass(cls, if_imported("pandas", "Timedelta")):
        return _pandas_timedeltas
    return next((convert for base, convert in _CONVERTERS if issubclass(cls, base)), None)


def _each(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else function(value) for value in values]


def _is(test: Callable[[Any], bool], kind: Any) -> bool:
    return kind is not None and test(kind)


def integers(values: list[Any], kind: Any) -> Any:
    if _is(pa.types.is_decimal, kind):
        return _decimals(_each(Decimal, values), kind)
    try:
        return pa.array(values, kind if _is(pa.types.is_integer, kind) else pa.int64())
    except OverflowError:
        hint = "" if kind else ". schema= can make the column uint64 or a decimal"
        raise ValueError(f"the number is out of range{hint}") from None


def floats(values: list[Any], kind: Any) -> Any:
    if _is(pa.types.is_decimal, kind):
        return _decimals(_each(lambda value: Decimal(repr(float(value))), values), kind)
    return pa.array(values, pa.float64())


def _decimals(values: list[Any], kind: Any) -> Any:
    if _is(is_text, kind):
        return pa.array(_each("{:f}".format, values), pa.string())
    if _is(pa.types.is_floating, kind):
        return pa.array(_each(_as_float, values), pa.float64())
    if not all(map(Decimal.is_finite, filter(None, values))):
        raise ValueError("a decimal must be finite")
    if _is(pa.types.is_integer, kind):
        return integers(_each(_as_integer, values), kind)
    # With a type, pyarrow lets a large exponent overflow.
    return pa.array(values)


def _as_integer(value: Decimal) -> int:
    if value.adjusted() > 20 or value != int(value):
        raise ValueError("it would change")
    return int(value)


def _as_float(value: Decimal) -> float:
    if value.is_finite() and Decimal(repr(float(value))) != value:
        raise ValueError("it has more digits than a float")
    return float(value)


def _datetimes(values: list[Any], kind: Any, unit: str = "us") -> Any:
    try:
        zones: Any = {value.tzinfo for value in values if value is not None}
    except TypeError:  # dateutil's zones have no hash
        zones = {id(value.tzinfo): value.tzinfo for value in values if value is not None}.values()
    names = {None if zone is None else pa.lib.tzinfo_to_string(zone) for zone in zones}
    if len(names) > 1 and _is(is_text, kind):
        return _one_by_one(_datetimes, values, kind)
    if len(names) > 1 and None in names:
        raise ValueError("datetimes with and without a time zone cannot be mixed")
    return pa.array(values, pa.timestamp(unit, "UTC" if len(names) > 1 else names.pop()))


def _pandas_timestamps(values: list[Any], kind: Any) -> Any:
    if not any(value.nanosecond for value in values if value is not None):
        return _datetimes(values, kind)
    if len(values) > 1 and kind is not None and not pa.types.is_timestamp(kind):
        return _one_by_one(_pandas_timestamps, values, kind)
    return _datetimes(values, kind, "ns")


def _pandas_timedeltas(values: list[Any], kind: Any) -> Any:
    if not any(value.nanoseconds for value in values if value is not None):
        return pa.array(values, pa.duration("us"))
    if len(values) > 1 and kind is not None and not pa.types.is_duration(kind):
        return _one_by_one(_pandas_timedeltas, values, kind)
    return pa.array(values, pa.duration("ns"))


def _one_by_one(convert: Converter, values: list[Any], kind: Any) -> Any:
    """As text or a number, a time must not take on the unit or the zone of its neighbours."""
    if pa.types.is_temporal(kind):
        raise ValueError("it has nanoseconds")
    arrays = (pa.nulls(1) if value is None else convert([value], kind) for value in values)
    return pa.concat_arrays([array.cast(kind) for array in arrays])


def _times(values: list[Any], kind: Any) -> Any:
    if any(value.tzinfo is not None for value in values if value is not None):
        raise ValueError("Arrow has no time of day with a zone")
    return pa.array(values, pa.time64("us"))


def _uuids(values: list[Any], kind: Any) -> Any:
    if _is(is_text, kind):
        return pa.array(_each(str, values), pa.string())
    storage = pa.array(_each(lambda value: value.bytes, values), pa.binary(16))
    return pa.ExtensionArray.from_storage(pa.uuid(), storage)


_CONVERTERS: list[tuple[Any, Converter]] = [
    (bool, lambda values, kind: pa.array(values, pa.bool_())),
    (int, integers),
    (float, floats),
    (str, lambda values, kind: pa.array(values, pa.string())),
    (bytes | bytearray | memoryview, lambda values, kind: pa.array(values, pa.binary())),
    (Decimal, _decimals),
    (datetime.datetime, _datetimes),
    (datetime.date, lambda values, kind: pa.array(values, pa.date32())),
    (datetime.time, _times),
    (datetime.timedelta, lambda values, kind: pa.array(values, pa.duration("us"))),
    (uuid.UUID, _uuids),
]
"""A class comes before its base class."""

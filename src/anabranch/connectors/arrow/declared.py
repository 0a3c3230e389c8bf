"""The Arrow types that a record class declares for its fields."""

import datetime
import enum
import functools
import uuid
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.connectors.arrow.library import pa, path_name
from anabranch.connectors.arrow.nesting import nested_types
from anabranch.connectors.classes import CLASS_KINDS, Declared, annotations_of, is_record_class


def usual_decimal() -> Any:
    """Spark's type for a decimal of which nothing more is known."""
    return pa.decimal128(38, 18)


@functools.lru_cache(256)
def declared_schema(cls: type, *, assume_zone: bool = False) -> Any:
    """What the class leaves open has the type null. So has a datetime that may or may not have a
    zone, unless `assume_zone`."""
    return pa.schema(_fields(cls, assume_zone, ()))


def check_schema(schema: Any) -> Any:
    """Give the `pyarrow.Schema` for a sink's `schema=`, which may be a record class."""
    if schema is None or isinstance(schema, pa.Schema):
        return schema or None
    if not is_record_class(schema):
        raise UsageError(f"schema must be a pyarrow.Schema, {CLASS_KINDS}, not {schema!r:.60}.")
    declared = declared_schema(schema, assume_zone=True)
    for path, kind in nested_types(pa.struct(declared)):
        if pa.types.is_null(kind):
            raise UsageError(
                f"The field {path_name(path)!r} of {schema.__name__} does not have one type that "
                "a column can hold.\nAnnotate it with one, or pass a pyarrow.Schema."
            )
    return declared


def _fields(cls: type, assume_zone: bool, outer: tuple[type, ...]) -> list[tuple[str, Any]]:
    inside = (*outer, cls)
    return [(name, _type(kind, assume_zone, inside)) for name, kind in annotations_of(cls).items()]


def _type(annotation: Any, assume_zone: bool, outer: tuple[type, ...]) -> Any:
    """`outer` are the classes around it. One that contains itself has no fixed type."""
    declared = Declared.of(annotation)
    cls = declared.cls
    if declared.is_a(enum.Enum):
        classes = {type(member.value) for member in cls}
        return _type(classes.pop() if len(classes) == 1 else Any, assume_zone, outer)
    if is_record_class(cls):
        fields = [] if cls in outer else _fields(cls, assume_zone, outer)
        return pa.struct(fields) if fields else pa.null()
    if (single := _single_value(declared, assume_zone)) is not None:
        return single
    if declared.is_a(Mapping) and len(declared.arguments) == 2:
        key, value = (_type(kind, assume_zone, outer) for kind in declared.arguments)
        return pa.null() if pa.null() in (key, value) else pa.map_(key, value)
    if declared.is_a(Sequence, Set):
        return pa.list_(_type(declared.item, assume_zone, outer))
    return pa.null()


def _single_value(declared: Declared, assume_zone: bool) -> Any:
    if (has_zone := declared.has_zone) is not None or declared.is_a(datetime.datetime):
        if has_zone is None and not assume_zone:
            return pa.null()
        return pa.timestamp("us", None if has_zone is False else "UTC")
    if declared.is_a(Decimal):
        digits, places = declared.note("max_digits"), declared.note("decimal_places")
        return usual_decimal() if places is None else pa.decimal128(digits or 38, places)
    by_class = {
        bool: pa.bool_(),
        int: pa.int64(),
        float: pa.float64(),
        str: pa.string(),
        bytes: pa.binary(),
        datetime.date: pa.date32(),
        datetime.time: pa.time64("us"),
        datetime.timedelta: pa.duration("us"),
        uuid.UUID: pa.uuid(),
    }
    return next((kind for base, kind in by_class.items() if declared.is_a(base)), None)

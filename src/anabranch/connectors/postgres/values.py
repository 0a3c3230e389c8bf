"""Check values against their columns, and give them in the form that is sent.

PostgreSQL casts a value to its column's type without a word: 1.5 becomes the integer 2, and a
timestamp loses its time in a date. What it would change is refused here.
"""

import datetime
import decimal
import numbers
import re
import uuid
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from anabranch.base.dataframes import is_missing
from anabranch.base.system.postgres import library
from anabranch.connectors.changes import ExactText
from anabranch.connectors.files.jsonl import to_json

UNFIT = (TypeError, ValueError, ArithmeticError, RecursionError)
"""What is raised for a value that its column cannot hold."""
_INTEGERS = {"int2": 2**15, "int4": 2**31, "int8": 2**63}
_FLOAT_BITS = {"float4": 24, "float8": 53}
_TEXTS = ("text", "varchar", "bpchar", "citext")
_NATURAL = {
    "bool": bool,
    "bytea": bytes,
    "date": datetime.date,
    "float4": float,
    "float8": float,
    "interval": datetime.timedelta,
    "numeric": decimal.Decimal,
    "timestamp": datetime.datetime,
    "timestamptz": datetime.datetime,
    "uuid": uuid.UUID,
}
"""For a type of column, the values that need no check."""
_PLAIN = {*_NATURAL.values(), int, str, type(None)}
_ESCAPED_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")
_OFFSET = "offset from UTC", re.compile(r":\d\d(\.\d+)? ?[+-][0:]*[1-9]")
_DROPPED = {
    "date": [("time of day", re.compile(r"\d[T ](?=\d\d?:)[0:.]*[1-9]"))],
    "time": [("date", re.compile(r"\d{4}-\d\d-\d\d")), _OFFSET],
    "timestamp": [_OFFSET],
}
"""For a type of column, the parts of a text that it would lose."""


class Column(NamedTuple):
    type: str = ""
    """For a domain, that of its base, and for an array, that of its elements."""
    is_json: bool = False
    is_array: bool = False
    length: int | None = None
    """The most characters, for varchar(n)."""


def sendable(values: Sequence[Any], column: Column | None) -> Sequence[Any]:
    """Give one column's values as they are sent. An unknown column may be of any type."""
    if column is None:
        try:
            return sendable(values, Column())
        except UNFIT:
            return sendable(values, Column("json", is_json=True))
    if column.is_json:
        return [None if value is None else _json_text(value, column.type) for value in values]
    kinds = _kinds(values)
    if _fit_as_they_are(values, kinds, column):
        return values
    if kinds == {float} and column.type == "numeric":
        return [None if value is None else repr(value) for value in values]
    return [_converted(value, column) for value in values]


def _kinds(values: Iterable[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _fit_as_they_are(values: Sequence[Any], kinds: set[type], column: Column) -> bool:
    """The quick way, for values that are all of one usual type."""
    if kinds == {str}:
        texts = list(filter(None, values))
        is_short = not column.length or max(map(len, texts), default=0) <= column.length
        lines = "\n".join(texts)
        return is_short and _is_storable(lines) and not _dropped_from_text(lines, column.type)
    if kinds == {int}:
        limit = _INTEGERS.get(column.type) or 2 ** _FLOAT_BITS.get(column.type, 63)
        return bool(max(map(abs, filter(None, values)), default=0) < limit)
    if kinds == {list} and column.is_array:
        items = list(chain.from_iterable(filter(None, values)))
        return list not in (inner := _kinds(items)) and _fit_as_they_are(items, inner, column)
    return kinds <= {_NATURAL.get(column.type)}


def _converted(value: Any, column: Column) -> Any:
    if is_missing(value):
        return None
    if isinstance(value, dict):
        return library().types.json.Jsonb(_json_text(value, "jsonb"), dumps=str)
    if isinstance(value, list):
        if column.type in _TEXTS and not column.is_array:
            raise ValueError("a list would be written as text")
        items = list(sendable(value, column))
        kinds = _kinds(items)
        return items if len(kinds) == 1 and kinds <= _PLAIN else _adaptable(items)
    if isinstance(value, tuple):
        return _adaptable(tuple(sendable(value, Column())))
    if change := _describe_change(value, column):
        raise ValueError(change)
    if isinstance(value, uuid.UUID) and column.type in _TEXTS:
        return str(value)  # the server would assign it, but not compare it
    if isinstance(value, float) and column.type == "numeric":
        return float.__repr__(value)  # the server's cast keeps only 15 digits
    if isinstance(value, datetime.datetime) and column.type == "date":
        return value.date()  # the server's cast would take the day in its own time zone
    return value if type(value) in _PLAIN else _adaptable(value)


def _describe_change(value: Any, column: Column) -> str | None:
    """Say how the column would change or refuse the value."""
    kind = column.type
    if isinstance(value, str):
        if not _is_storable(value):
            return "PostgreSQL cannot hold text with a NUL or a lone surrogate"
        if column.length and len(value) > column.length:
            return f"the text is too long for varchar({column.length})"
        if part := _dropped_from_text(value, kind):
            return f"its {part} would be dropped, since the column is a {kind}"
    elif isinstance(value, numbers.Real | decimal.Decimal):
        number: Any = value
        if limit := _INTEGERS.get(kind):
            if not -limit <= number < limit:
                return f"the number is out of range for {kind}"
            if number % 1:
                return "the number would be rounded to an integer"
        elif kind in _FLOAT_BITS and isinstance(value, numbers.Integral):
            significant_bits = len(f"{abs(int(value)):b}".rstrip("0"))
            if significant_bits > _FLOAT_BITS[kind]:
                return f"the integer would be rounded to fit {kind}"
    elif isinstance(value, datetime.datetime):
        if kind in ("time", "timetz") or (kind == "date" and value.time() != datetime.time()):
            return f"only the {kind} would be kept"
    elif isinstance(value, datetime.time) and kind == "time" and value.tzinfo is not None:
        return "the time zone would be dropped"
    elif isinstance(value, datetime.timedelta) and kind == "time" and value.days:
        return "the days would be dropped"
    elif isinstance(value, bytes | bytearray | memoryview) and kind in _TEXTS:
        return "bytes would be written as hexadecimal text"
    return None


def _dropped_from_text(text: str, kind: str) -> str | None:
    """The server parses a whole timestamp, and keeps only what the column has room for."""
    return next((part for part, found in _DROPPED.get(kind, ()) if found.search(text)), None)


def _json_text(value: Any, kind: str) -> str:
    text = str(value) if isinstance(value, ExactText) else to_json(value)
    if not _is_storable(text):
        raise ValueError("PostgreSQL cannot hold text with a lone surrogate")
    if kind == "jsonb" and "\\u0000" in text and _ESCAPED_NUL.search(text):
        raise ValueError("jsonb cannot hold text with a NUL")
    return text


def _is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or text.encode(errors="replace").decode() == text)


def _adaptable(value: Any) -> Any:
    psycopg = library()
    try:
        psycopg.adapt.Transformer().get_dumper(value, psycopg.adapt.PyFormat.AUTO).dump(value)
    except psycopg.Error as error:
        raise TypeError(str(error)) from None
    return value

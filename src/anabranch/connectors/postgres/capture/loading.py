"""Make Python's values of PostgreSQL's text. One that would change stays text, as `ExactText`."""

import datetime
import json
import re
import uuid
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from anabranch.base.system.postgres import library
from anabranch.connectors.changes import ExactText

Loader = Callable[[bytes], Any]
SETTINGS = (
    "DateStyle = ISO",
    "IntervalStyle = postgres",
    "TimeZone = UTC",
    "extra_float_digits = 3",
    "bytea_output = hex",
    "client_encoding = UTF8",
)
"""The forms of text that this module reads."""
_INTERVAL = re.compile(rb"(?:(-?\d+) days? ?)?(?:([+-]?)(\d+):(\d\d):(\d\d)(?:\.(\d+))?)?")


def _time_of_day(data: bytes) -> datetime.time:
    if data.startswith(b"24"):
        raise ValueError("Python has no end of the day")
    return datetime.time.fromisoformat(data.decode())


def _interval(data: bytes) -> datetime.timedelta:
    if not (found := _INTERVAL.fullmatch(data)):
        raise ValueError("a month has no fixed length")
    days, sign, hours, minutes, seconds, fraction = found.groups(b"0")
    micros = int(fraction.ljust(6, b"0"))
    time = datetime.timedelta(0, int(seconds), micros, minutes=int(minutes), hours=int(hours))
    return datetime.timedelta(int(days)) + (-time if sign == b"-" else time)


def _exact_float(text: str) -> float:
    if Decimal(repr(number := float(text))) != Decimal(text):
        raise ValueError("it has more digits than a float")
    return number


_decode_json = json.JSONDecoder(parse_float=_exact_float).decode


def _json(data: bytes) -> Any:
    if (value := _decode_json(data.decode())) is None:
        raise ValueError("JSON's null is not SQL's")
    return value


def _timestamp(data: bytes) -> datetime.datetime:
    return datetime.datetime.fromisoformat(data.decode())


_LOADERS: dict[str, Loader] = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), int),
    **dict.fromkeys(("float4", "float8"), float),
    **dict.fromkeys(("text", "varchar", "bpchar"), bytes.decode),
    **dict.fromkeys(("json", "jsonb"), _json),
    **dict.fromkeys(("time", "timetz"), _time_of_day),
    **dict.fromkeys(("timestamp", "timestamptz"), _timestamp),
    "bool": b"t".__eq__,
    "bytea": lambda data: bytes.fromhex(data[2:].decode()),
    "date": lambda data: datetime.date.fromisoformat(data.decode()),
    "interval": _interval,
    "numeric": lambda data: Decimal(data.decode()),
    "uuid": lambda data: uuid.UUID(data.decode()),
}
"""Each raises `ValueError` for a value that it would change. Any other type is given as text."""


def type_name(oid: int, modifier: int) -> str:
    """Give it as `TableName.columns` has it."""
    info = library().postgres.types.get(oid)
    is_array = info is not None and info.array_oid == oid
    if info is None or info.name not in _LOADERS or (is_array and "json" in info.name):
        return "text"
    digits = ""
    if info.name == "numeric" and modifier >= 0:
        digits = f"({(modifier - 4) >> 16},{(modifier - 4) & 0x7FF})"
    return f"{info.name}{digits}{'[]' * is_array}"


def loader_for(name: str) -> Loader:
    load = _LOADERS[name.removesuffix("[]").partition("(")[0]]
    if not name.endswith("[]"):
        return load
    psycopg = library()
    texts = psycopg.postgres.types["text"].array_oid
    split = psycopg.adapt.Transformer().get_loader(texts, psycopg.pq.Format.TEXT).load
    return partial(_array, split, load)


def _array(split: Loader, load: Loader, data: bytes) -> Any:
    if data.startswith(b"["):
        raise ValueError("a list has no lower bound")
    return _items(load, split(data))


def _items(load: Loader, item: Any) -> Any:
    if isinstance(item, list):
        return [_items(load, inner) for inner in item]
    return None if item is None else load(item.encode())


def loaded(load: Loader, data: bytes) -> Any:
    try:
        return load(data)
    except (ValueError, OverflowError, RecursionError):
        return ExactText(data.decode())

"""Make an instance of the user's class from each record. msgspec and pydantic do the checking."""

import datetime
import enum
import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence, Set
from decimal import Decimal
from itertools import takewhile
from types import GenericAlias
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.extras import LazyModule
from anabranch.connectors.changes import Change, TableName
from anabranch.connectors.classes import (
    Declared,
    annotations_of,
    check_record_class,
    is_record_class,
)
from anabranch.connectors.files.csv.cells import CellTypes

msgspec: Any = LazyModule("msgspec", "")
"""Only a program that uses `into=` should wait for it to load."""
Convert = Callable[[Any], Any]
_READ_AS_IN_CSV = (bool, int, float, Decimal, datetime.date, datetime.datetime, datetime.time)


class Into:
    """A function of one record. With `decimal`, the values are text, as in a CSV file."""

    def __init__(self, cls: type, decimal: str | None = None) -> None:
        self._cls, self._decimal = check_record_class("into", cls), decimal
        self.__name__ = cls.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._cls, self._decimal)

    def __call__(self, record: Any) -> Any:
        try:
            if type(record) is dict and not record.keys() >= self._names:
                _check_spelling(self._names, tuple(record))
            return self._convert(record if self._decimal is None else self._parsed(record))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ReadError(f"The record does not fit {self.__name__}: {_reason(error)}") from None

    def folder_values(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert the text of `name=value` folders. What does not fit is left to be reported."""
        converted = dict(fields)
        for name, text in fields.items():
            if text and name in self._text_readers:
                try:
                    converted[name] = self._text_readers[name](text)
                except ValueError:
                    continue
        return converted

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        """A pydantic class may read its fields under other names, so none are given for one."""
        has_validator = hasattr(self._cls, "__pydantic_validator__")
        return frozenset(() if has_validator else annotations_of(self._cls))

    @functools.cached_property
    def _convert(self) -> Convert:
        return _converter(self._cls, is_strict=self._decimal is None)

    @functools.cached_property
    def _text_readers(self) -> dict[str, Convert]:
        declared = {name: Declared.of(kind) for name, kind in annotations_of(self._cls).items()}
        kinds = {name: own.cls for name, own in declared.items() if own.cls in _READ_AS_IN_CSV}
        cells = CellTypes(kinds, self._decimal or ".")
        parsers = cells.converters
        return {
            name: functools.partial(_read_text, name, own, parsers.get(name), cells)
            for name, own in declared.items()
        }

    def _parsed(self, record: dict[str, Any]) -> dict[str, Any]:
        readers = self._text_readers
        return {
            name: readers[name](value) if type(value) is str and name in readers else value
            for name, value in record.items()
        }


class IntoMessage(Into):
    """For Kafka's messages: convert the value."""

    def __call__(self, message: Any) -> Any:
        value = message.value
        return message if value is None else message._replace(value=super().__call__(value))


class IntoChange(Into):
    """For changes: convert `after`, and `before` if it is a whole row."""

    def __call__(self, change: Change[Any]) -> Change[Any]:
        table, before, after = change.table, change.before, change.after
        assert isinstance(table, TableName)
        if after is not None and len(after) < len(table.columns):
            left_out = [name for name in annotations_of(self._cls) if name in table.columns]
            if left_out := [name for name in left_out if name not in after]:
                raise ReadError(
                    f"The record does not fit {self.__name__}: PostgreSQL has left out the large "
                    f"value of {left_out[0]!r}, which this update did not change.\nRun ALTER TABLE "
                    f"{table} REPLICA IDENTITY FULL for later updates. For this one, read without "
                    "into=, or pass on_error=."
                )
        if before is not None and len(before) == len(table.columns):
            before = super().__call__(before)
        after = None if after is None else super().__call__(after)
        return Change(change.op, table, change.key, before, after)


@functools.lru_cache(256)
def _check_spelling(declared: frozenset[str], found: tuple[Any, ...]) -> None:
    """Otherwise a field with a default would silently lose its values."""
    missing = {name.lower(): name for name in declared.difference(found)}
    for name in found:
        if isinstance(name, str) and name not in declared and name.lower() in missing:
            raise ValueError(f"it has {name!r}, which the class spells {missing[name.lower()]!r}")


def _read_text(
    name: str, declared: Declared, parse: Convert | None, cells: CellTypes, text: str
) -> Any:
    if declared.is_a(str) or declared.cls is Any:
        return None if declared.is_optional and not text else text
    if not (text := text.strip()):
        return None
    if declared.is_a(enum.Enum):
        return next((member.value for member in declared.cls if str(member.value) == text), text)
    try:
        return parse(text) if parse else text
    except (ValueError, ArithmeticError):
        kind = declared.cls.__name__
        reason = f"the field {name!r} holds {text!r:.100}, which is no {kind}"
        raise ValueError(f"{reason}.\n{cells.advice(name, text).removesuffix('.')}") from None


def _reason(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return f"{error}."
    faults = ((".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors())
    return "; ".join(f"{message} - at `$.{path}`" for path, message in faults) + "."


def _converter(cls: Any, *, is_strict: bool, outer: tuple[type, ...] = ()) -> Convert:
    if hasattr(cls, "__pydantic_validator__"):
        return functools.partial(_validated, cls.__pydantic_validator__.validate_python)
    inside = (*outer, cls)
    annotations = annotations_of(cls)
    found = {name: _preparer(kind, is_strict, inside) for name, kind in annotations.items()}
    preparers = {name: prepare for name, prepare in found.items() if prepare is not None}
    convert: Any = functools.partial(
        msgspec.convert, strict=is_strict, str_keys=True, dec_hook=_of_other_type
    )
    if getattr(getattr(cls, "__struct_config__", None), "array_like", False):
        convert = functools.partial(_array_like, cls, convert)
    elif issubclass(cls, tuple):
        convert = _named_tuple_converter(cls, annotations, convert)
    else:
        convert = functools.partial(convert, type=cls)
    return (lambda record: convert(_prepared(preparers, record))) if preparers else convert


def _validated(validate: Convert, record: Any) -> Any:
    """A map from Arrow is a list of pairs, which pydantic does not take for a dict."""
    try:
        return validate(record)
    except ValueError:
        if (plain := _with_dicts(record)) == record:
            raise
    return validate(plain)


def _with_dicts(value: Any) -> Any:
    from anabranch.connectors.arrow.records import MapItems

    if isinstance(value, dict | MapItems):
        return {key: _with_dicts(item) for key, item in dict(value).items()}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value


def _named_tuple_converter(cls: Any, annotations: dict[str, Any], convert: Any) -> Convert:
    """msgspec makes a NamedTuple only of a list, so a dict goes by way of a Struct."""
    defaults = cls._field_defaults
    fields = [
        (name, kind, defaults[name]) if name in defaults else (name, kind)
        for name, kind in annotations.items()
    ]
    struct = msgspec.defstruct(cls.__name__, fields)

    def named_tuple(record: Any) -> Any:
        if isinstance(record, list | tuple) and len(record) <= len(fields):
            record = dict(zip(annotations, record, strict=False))
        return cls(*msgspec.structs.astuple(convert(record, struct)))

    return named_tuple


def _array_like(cls: Any, convert: Any, record: Any) -> Any:
    """msgspec makes such a Struct only of a list, and sinks write its fields by name."""
    if isinstance(record, Mapping):
        tag = [cls.__struct_config__.tag] * (cls.__struct_config__.tag is not None)
        present = takewhile(record.__contains__, cls.__struct_encode_fields__)
        record = [*tag, *(record[name] for name in present)]
    return convert(record, cls)


def _of_other_type(annotation: Any, value: Any) -> Any:
    """For a type that msgspec does not know. It then checks that the value is an instance."""
    declared = Declared.of(annotation)
    if declared.cls in (Counter, OrderedDict):
        kind = GenericAlias(dict, declared.arguments or (Any, Any))
        return declared.cls(msgspec.convert(value, kind, str_keys=True, dec_hook=_of_other_type))
    return value


def _prepared(preparers: dict[str, Convert], record: Any) -> Any:
    if not isinstance(record, Mapping):
        return record
    record = dict(record)
    for name, prepare in preparers.items():
        if record.get(name) is not None:
            try:
                record[name] = prepare(record[name])
            except (ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"in the field {name!r}: {_reason(error)[:-1]}") from None
    return record


def _preparer(annotation: Any, is_strict: bool, outer: tuple[type, ...]) -> Convert | None:
    """Give a function for the nested values that msgspec would not take, if there may be any."""
    declared = Declared.of(annotation)
    if is_record_class(declared.cls):
        if declared.cls in outer:
            return None
        return _converter(declared.cls, is_strict=is_strict, outer=outer)
    if not declared.is_a(Mapping, Sequence, Set) or declared.is_a(str, bytes):
        return None
    each = _preparer(declared.item, is_strict, outer)
    if declared.is_a(Mapping):
        return functools.partial(_prepared_mapping, each)
    return None if each is None else functools.partial(_prepared_items, each)


def _prepared_mapping(each: Convert | None, value: Any) -> Any:
    from anabranch.connectors.arrow.records import MapItems

    value = dict(value) if isinstance(value, MapItems) else value
    if each is None or not isinstance(value, Mapping):
        return value
    return {key: None if item is None else each(item) for key, item in value.items()}


def _prepared_items(each: Convert, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [None if item is None else each(item) for item in value]

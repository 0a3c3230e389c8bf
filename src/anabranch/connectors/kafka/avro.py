"""Avro messages in Confluent's wire format: a zero byte, the schema's id, and the record."""

import datetime
import enum
import functools
import io
import json
import uuid
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra
from anabranch.connectors.classes import Declared, annotations_of, fields_of, is_record_class
from anabranch.connectors.kafka.registry import Registry, RegistryRefusal

HEADER = 5
_SINGLE_VALUES: dict[type, Any] = {
    bool: "boolean",
    int: "long",
    float: "double",
    str: "string",
    bytes: "bytes",
    datetime.datetime: {"type": "long", "logicalType": "timestamp-micros"},
    datetime.date: {"type": "int", "logicalType": "date"},
    datetime.time: {"type": "long", "logicalType": "time-micros"},
    uuid.UUID: {"type": "string", "logicalType": "uuid"},
}
"""A class comes before its base class."""


def library() -> Any:
    return import_extra("fastavro", "avro")


class AvroDecoder:
    """A function of bytes. Each message is read with the schema that it was written with."""

    def __init__(self, registry: Registry) -> None:
        library()
        self._registry = registry
        self._schemas: dict[int, Any] = {}
        self._unknown: tuple[int, str] | None = None
        """The last id that the registry did not have, so that a run of them asks only once."""

    def __reduce__(self) -> tuple[Any, ...]:
        return AvroDecoder, (self._registry,)

    def __call__(self, data: bytes) -> Any:
        if len(data) < HEADER or data[0]:
            raise ValueError("it does not begin with a zero byte and the id of a schema")
        id = int.from_bytes(data[1:HEADER])
        schema = self._schemas.get(id) or self._fetch(id)
        (file := io.BytesIO(data)).seek(HEADER)
        record = self._read(file, schema)
        if file.tell() < len(data):
            raise ValueError(f"it has more bytes than the schema {id} accounts for")
        return record

    @functools.cached_property
    def _read(self) -> Any:
        return library().schemaless_reader

    def _fetch(self, id: int) -> Any:
        if self._unknown is None or self._unknown[0] != id:
            try:
                named: dict[str, Any] = {}
                parsed = [library().parse_schema(x, named) for x in self._registry.schemas(id)]
                return self._schemas.setdefault(id, parsed[-1])
            except RegistryRefusal as refusal:
                self._unknown = id, str(refusal)
        raise ValueError(f"it names the schema {id}. {self._unknown[1]}")


class AvroEncoder:
    """Gives a record's bytes, and its schema as JSON. The id is filled in when they are sent."""

    def __init__(self, argument: str, schema: Any) -> None:
        library()
        self._argument = argument
        try:
            self.schema = None if schema is None else _as_json(schema)
            if self.schema is not None:
                _parsed(self.schema)
        except Exception as error:  # fastavro has several kinds
            raise UsageError(f"{argument}= is not a valid Avro schema: {error!r}") from None

    def encode(self, record: Any) -> tuple[bytes, str]:
        cls: type = type(record)
        if self.schema is None and not is_record_class(cls):
            raise TypeError(
                f"a {type(record).__name__} has no Avro schema, so pass {self._argument}="
            )
        text = self.schema or _class_schema(cls)
        schema, fastavro, value = _parsed(text), library(), _plain(record)
        try:
            fastavro.validate(value, schema)
        except fastavro.validation.ValidationError as error:
            faults = (f"{fault.field} cannot be {fault.datum!r:.60}" for fault in error.errors)
            raise ValueError("; ".join(dict.fromkeys(faults))) from None
        (file := io.BytesIO()).write(bytes(HEADER))
        fastavro.schemaless_writer(file, schema, value, strict_allow_default=True)
        if _may_change_values(text):
            file.seek(HEADER)
            _check_kept(value, fastavro.schemaless_reader(file, schema), "")
        return file.getvalue(), text


@functools.lru_cache(64)
def _may_change_values(schema: str) -> bool:
    return any(word in schema for word in ("logicalType", '"double"', '"float"'))


def _check_kept(given: Any, stored: Any, path: str) -> None:
    """fastavro cuts times short, takes a missing zone for this machine's, and rounds integers."""
    if isinstance(given, dict) and isinstance(stored, dict):
        for name in given.keys() & stored.keys():
            _check_kept(given[name], stored[name], f"{path}.{name}")
    elif isinstance(given, list) and isinstance(stored, list):
        for one, other in zip(given, stored, strict=True):
            _check_kept(one, other, path)
    else:
        is_time = isinstance(given, datetime.date | datetime.time)
        is_widened = isinstance(given, int) and isinstance(stored, float)
        if (is_time or is_widened) and given != stored:
            where = f"the field {path[1:]!r}" if path else "the value"
            raise ValueError(f"{where} would change from {given!r} to {stored!r}")


def with_id(data: bytes, id: int) -> bytes:
    return b"\0" + id.to_bytes(HEADER - 1) + data[HEADER:]


@functools.lru_cache(64)
def _parsed(text: str) -> Any:
    return library().parse_schema(json.loads(text))


def _as_json(schema: Any) -> str:
    if is_record_class(schema):
        return _class_schema(schema)
    is_json = isinstance(schema, str) and schema.lstrip().startswith(("{", "[", '"'))
    return json.dumps(json.loads(schema) if is_json else schema)


@functools.lru_cache(64)
def _class_schema(cls: type) -> str:
    return json.dumps(_avro_type(cls, cls.__name__, set()))


def _avro_type(annotation: Any, where: str, defined: set[type]) -> Any:
    declared = Declared.of(annotation)
    kind = _required_type(declared, where, defined)
    return ["null", kind] if declared.is_optional else kind


def _required_type(declared: Declared, where: str, defined: set[type]) -> Any:
    cls = declared.cls
    if declared.is_a(enum.Enum):
        return _avro_type(type(next(iter(cls)).value), where, defined)
    if is_record_class(cls):
        if cls in defined:
            return cls.__name__
        defined.add(cls)
        fields = []
        for name, annotation in annotations_of(cls).items():
            fields.append(
                {"name": name, "type": _avro_type(annotation, f"{where}.{name}", defined)}
            )
            if Declared.of(annotation).is_optional:  # so that the field can be added compatibly
                fields[-1]["default"] = None
        return {"type": "record", "name": cls.__name__, "fields": fields}
    if declared.is_a(Decimal):
        digits, places = declared.note("max_digits") or 38, declared.note("decimal_places")
        scale = 18 if places is None else places
        return {"type": "bytes", "logicalType": "decimal", "precision": digits, "scale": scale}
    if (has_zone := declared.has_zone) is not None:
        return {"type": "long", "logicalType": f"{'' if has_zone else 'local-'}timestamp-micros"}
    for base, kind in _SINGLE_VALUES.items():
        if declared.is_a(base):
            return kind
    if declared.is_a(Mapping) and declared.arguments[:1] == (str,):
        return {"type": "map", "values": _avro_type(declared.item, where, defined)}
    if declared.is_a(Sequence, Set):
        return {"type": "array", "items": _avro_type(declared.item, where, defined)}
    raise TypeError(f"{where} does not have one type that Avro can hold")


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, str | int | float):
        return value
    if (fields := value if isinstance(value, Mapping) else fields_of(value)) is not None:
        return {name: _plain(inner) for name, inner in fields.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple | Set) else value

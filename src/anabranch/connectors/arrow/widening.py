"""Find the types that hold the values of several tables.

Widening is associative, and apart from the order of fields it is commutative. That is why the
result does not depend on how records were cut into tables.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow.guessing import with_guesses, without_guesses
from anabranch.connectors.arrow.library import ITEMS, ColumnPath, Misfit, pa, pc
from anabranch.connectors.arrow.nesting import (
    is_listlike,
    is_text,
    leaves,
    nested_types,
    plain,
    with_item,
)

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_REASONS = {
    "float": "floats, and whole numbers beyond 2**53, which a float cannot hold",
    "signed": "signed numbers, and unsigned ones of 2**63 or more",
    "ns": "nanoseconds, and times that are too large to be counted in them",
}
_GUESS = "guess"
"""In place of a limit: the type there comes from an annotation, and not from a value."""

Limit = tuple[ColumnPath, str]
"""A place in the table, and a key of `_REASONS` for the types that its values do not fit."""


class ColumnTypes(NamedTuple):
    """The schema of some records, and the wider types that their values rule out."""

    schema: Any
    limits: frozenset[Limit] = frozenset()

    @classmethod
    def of(cls, table: Any) -> "ColumnTypes":
        limits = {
            (path, limit)
            for name, column in zip(table.column_names, table.columns, strict=True)
            for path, values in leaves(column, (name,))
            for limit in _limits(values)
        }
        return cls(table.schema, frozenset(limits))

    def guessing(self, declared: Any) -> "ColumnTypes":
        """Take the types of columns without values from this schema."""
        guessed: set[ColumnPath] = set()
        row = with_guesses(pa.struct(self.schema), pa.struct(declared), (), guessed)
        if not guessed:
            return self
        limits = self.limits | {(path, _GUESS) for path in guessed}
        return ColumnTypes(pa.schema(row, self.schema.metadata), limits)

    def certain(self) -> "ColumnTypes":
        """Undo `guessing`."""
        if not (guesses := {limit for limit in self.limits if limit[1] == _GUESS}):
            return self
        row = without_guesses(pa.struct(self.schema), (), {path for path, _ in guesses})
        return ColumnTypes(pa.schema(row, self.schema.metadata), self.limits - guesses)

    def as_data(self) -> tuple[bytes, list[Limit]]:
        """Arrow's own form of a schema stays readable by later versions, and a pickle may not."""
        return self.schema.serialize().to_pybytes(), sorted(self.limits)

    @classmethod
    def from_data(cls, data: tuple[bytes, list[Limit]]) -> "ColumnTypes":
        return cls(pa.ipc.read_schema(pa.py_buffer(data[0])), frozenset(data[1]))


def common_types(found: Iterable[ColumnTypes]) -> ColumnTypes:
    """Give the narrowest types that hold all of these. Raises `WriteError` if there are none."""
    try:
        return functools.reduce(widened, found, ColumnTypes(pa.schema([])))
    except Misfit as misfit:
        raise WriteError(f"{misfit}\nConvert the values in a map step, or pass schema=.") from None


def widened(first: ColumnTypes, second: ColumnTypes) -> ColumnTypes:
    certain = first.certain(), second.certain()
    if certain[0] is not first or certain[1] is not second:
        return widened(*certain).guessing(first.schema).guessing(second.schema)
    schema, limits = first.schema, first.limits | second.limits
    if not schema.names:
        schema = second.schema
    elif schema != second.schema:
        schema = pa.schema(_wider_fields(schema, second.schema, ()), schema.metadata)
    if limits and (schema is not first.schema or limits != first.limits):
        for path, kind in nested_types(pa.struct(schema)):
            if (path, limit := _limit_on(kind)) in limits:
                raise Misfit(path, f"would have both {_REASONS[limit]}")
    return ColumnTypes(schema, limits)


def _limits(values: Any) -> list[str]:
    kind = values.type
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        nanoseconds = _largest(values.view(pa.int64())) * _NANOSECONDS[kind.unit]
        return ["ns"] if nanoseconds >= 2**63 else []
    if pa.types.is_integer(kind) and (largest := _largest(values)) > 2**53:
        return ["float", "signed"] if kind == pa.uint64() and largest >= 2**63 else ["float"]
    return []


def _largest(numbers: Any) -> int:
    return max(abs(number or 0) for number in pc.min_max(numbers).as_py().values())


def _limit_on(kind: Any) -> str:
    if pa.types.is_floating(kind):
        return "float"
    return "signed" if pa.types.is_signed_integer(kind) else getattr(kind, "unit", "")


def _wider_fields(first: Any, second: Any, path: ColumnPath) -> list[Any]:
    others = {field.name: field for field in second}
    fields = [
        _wider_field(field, others.pop(field.name), (*path, field.name))
        if field.name in others
        else field.with_nullable(True)
        for field in first
    ]
    return fields + [field.with_nullable(True) for field in others.values()]


def _wider_field(first: Any, second: Any, path: ColumnPath) -> Any:
    kind = wider_type(first.type, second.type, path)
    return first.with_type(kind).with_nullable(first.nullable or second.nullable)


def wider_type(first: Any, second: Any, path: ColumnPath) -> Any:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    first, second = plain(first), plain(second)
    families = {_family(first), _family(second)}
    if families == {"list", "map"} and pa.list_(pa.null()) in (first, second):
        return first if pa.types.is_map(first) else second  # the lists are empty maps
    if families == {"struct"}:
        return pa.struct(_wider_fields(first, second, path))
    if families in ({"list"}, {"map"}):
        item = _wider_field(first.field(0), second.field(0), (*path, ITEMS))
        alike = families == {"map"} or with_item(first, item) == with_item(second, item)
        return with_item(first, item) if alike else pa.list_(item)
    if families == {"integer", "float"}:
        return pa.float64()
    if families in ({"decimal"}, {"decimal", "integer"}):
        return _wider_decimal(first, second, path)
    if families == {"instant"}:
        unit = min(first.unit, second.unit, key=_NANOSECONDS.__getitem__)
        return pa.timestamp(unit, first.tz if first.tz == second.tz else "UTC")
    if len(families) == 1:
        schemas = [pa.schema({"value": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    raise Misfit(path, f"would have values of both {first} and {second}")


def _family(kind: Any) -> str:
    """Types of one family differ only in width, unit, zone or nested fields."""
    types = pa.types
    if types.is_timestamp(kind):
        return "instant" if kind.tz else "naive datetime"
    tests = {
        "integer": types.is_integer,
        "float": types.is_floating,
        "decimal": types.is_decimal,
        "text": is_text,
        "bytes": lambda kind: kind in (pa.binary(), pa.large_binary()),
        "date": types.is_date,
        "time": types.is_time,
        "duration": types.is_duration,
        "struct": types.is_struct,
        "map": types.is_map,
        "list": is_listlike,
    }
    return next((family for family, test in tests.items() if test(kind)), str(kind))


def _wider_decimal(first: Any, second: Any, path: ColumnPath) -> Any:
    scale = max(getattr(kind, "scale", 0) for kind in (first, second))
    digits = scale + max(map(_whole_digits, (first, second)))
    if digits > 76:
        raise Misfit(path, f"would need decimals of {digits} digits, and the most is 76")
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)


def _whole_digits(kind: Any) -> int:
    if pa.types.is_decimal(kind):
        return int(kind.precision - kind.scale)
    return 20 if kind == pa.uint64() else 19

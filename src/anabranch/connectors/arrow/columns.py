"""Convert between Arrow's tables and records in columns, as if by way of Python's values."""

from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.columns.library import least_and_greatest
from anabranch.columns.making import from_arrow
from anabranch.columns.records import Columns
from anabranch.columns.values import Built, Column, Kind, Objects, Value, may_be_absent
from anabranch.connectors.arrow.arrays import array_of
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.arrow.nesting import nested_types
from anabranch.connectors.arrow.records import to_values
from anabranch.connectors.rows import names_of_items


def fields_of(batch: Any) -> dict[str, Value] | None:
    """Give the columns of a record batch, or None if `read_rows` would find a fault in it."""
    fields: dict[str, Value] = {}
    for name, array in zip(batch.column_names, batch.columns, strict=True):
        if (value := from_arrow(array) or _objects(array)) is None or name in fields:
            return None
        fields[name] = value
    return fields


def _objects(array: Any) -> Value | None:
    values, faults = to_values(array)
    return None if faults else Objects(values)


def column_arrays(
    records: Columns, names: Sequence[str] | None, kinds: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """Give what `field_arrays` would for these records, or None unless that is simple."""
    row = records.value
    if not isinstance(row, Built) or any(map(may_be_absent, row.parts)):
        return None
    own: Sequence[str] = row.form.names if row.form.cls is dict or not names else ()
    if issubclass(row.form.cls, tuple | list):
        own = names_of_items(row.form.cls, names) or ()
    if len(own) != len(row.parts) or not own or (kinds is not None and set(own) != set(kinds)):
        return None
    parts = dict(zip(own, row.parts, strict=True))
    return {
        name: _array(parts[name], len(records), kind, name)
        for name, kind in (kinds or dict.fromkeys(own)).items()
    }


def _array(value: Value, count: int, kind: Any, name: str) -> Any:
    if (
        isinstance(value, Column)
        and value.kind is not Kind.WORDS
        and value.array.null_count < count
    ):
        array = value.array
        if value.kind is Kind.DECIMAL:
            digits = len(str(max(map(abs, least_and_greatest(array)))))
            fits = kind and pa.types.is_decimal128(kind) and kind.precision >= digits
            array = value.as_decimals(kind.precision if fits else digits)
        if kind is None or kind == array.type:
            return array
    return array_of(value.to_list(count), kind, (name,))


def may_be_unreadable(kind: Any) -> bool:
    """Is it, or does it hold, a type with values that are out of Python's range?"""
    return any(pa.types.is_temporal(inner) for _, inner in nested_types(kind))

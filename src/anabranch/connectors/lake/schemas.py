"""The Arrow types of a table whose schema may grow. A column's type never changes.

The type null stands for a column or a nested field that has had no value yet. It is left out of the
table until it has one.
"""

from collections.abc import Callable, Iterable
from typing import Any

from anabranch.connectors.arrow.declared import usual_decimal
from anabranch.connectors.arrow.library import ITEMS, ColumnPath, Misfit, pa
from anabranch.connectors.arrow.nesting import is_listlike, is_text, plain

StoredType = Callable[[Any], Any]
"""`Destination.stored_type`."""
_GIVE_SCHEMA = "Write records of a class that declares it, or pass schema="


def usual_type(kind: Any) -> Any:
    """Give the type in which both formats hold such single values, or None if there is none."""
    types = pa.types
    if types.is_integer(kind):
        fits_32_bits = kind.bit_width < 32 or kind == pa.int32()
        return pa.int32() if fits_32_bits else pa.int64()
    if types.is_floating(kind):
        return kind if kind == pa.float64() else pa.float32()
    if types.is_decimal(kind):
        return pa.decimal128(min(kind.precision, 38), min(max(kind.scale, 0), 38))
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_date(kind):
        return pa.date32()
    if is_text(kind):
        return pa.string()
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return pa.binary()
    return kind if types.is_boolean(kind) or types.is_null(kind) else None


def with_single_types(kind: Any, change: StoredType, path: ColumnPath = ()) -> Any:
    """Change each type that is not nested, and give lists and maps their usual form."""

    def field(old: Any, name: str, inside: ColumnPath) -> Any:
        return pa.field(name, with_single_types(old.type, change, inside), old.nullable)

    if pa.types.is_struct(kind):
        return pa.struct(field(own, own.name, (*path, own.name)) for own in kind)
    if pa.types.is_map(kind):
        key = with_single_types(kind.key_type, change, (*path, ITEMS))
        return pa.map_(key, field(kind.item_field, "value", (*path, ITEMS)))
    if is_listlike(kind):
        return pa.list_(field(kind.field(0), "element", (*path, ITEMS)))
    if (changed := change(plain(kind))) is None:
        raise Misfit(path, f"would be of the type {kind}, which this table format lacks")
    return changed


def with_wide_decimals(stored_type: StoredType) -> StoredType:
    """For inferred types. Later decimals may have more digits than the first ones."""

    def change(kind: Any) -> Any:
        if pa.types.is_decimal(kind):
            kind = pa.decimal128(38, min(38, max(kind.scale, usual_decimal().scale)))
        return stored_type(kind)

    return change


def grown(known: Any, found: Any) -> Any:
    """Give the known type, with the nested fields that only the found one has."""
    if pa.types.is_null(known):
        return found
    if pa.types.is_struct(known) and pa.types.is_struct(found):
        others = {field.name: field for field in found}
        fields = [
            field.with_type(grown(field.type, others.pop(field.name).type))
            if field.name in others
            else field
            for field in known
        ]
        return pa.struct([*fields, *(field.with_nullable(True) for field in others.values())])
    if pa.types.is_list(known) and pa.types.is_list(found):
        return pa.list_(known.field(0).with_type(grown(known.value_type, found.value_type)))
    return known


def grown_schema(known: Any, found: Any) -> Any:
    """Raises `Misfit` if a table cannot have the result."""
    row = found if known is None else grown(pa.struct(known), pa.struct(found))
    return pa.schema(_typed_fields(row, ()))


def check_names(names: Iterable[str], path: ColumnPath = ()) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if not name:
            raise Misfit(path, "cannot have a field whose name is empty")
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise Misfit((*path, name), f"differs only in case from {other!r}")


def _typed_fields(fields: Any, path: ColumnPath) -> list[Any]:
    typed = [field for field in fields if not pa.types.is_null(field.type)]
    check_names((field.name for field in typed), path)
    return [field.with_type(_typed(field.type, (*path, field.name))) for field in typed]


def _typed(kind: Any, path: ColumnPath) -> Any:
    if pa.types.is_struct(kind):
        if not (fields := _typed_fields(kind, path)):
            raise Misfit(path, f"has had no value from which to tell its fields. {_GIVE_SCHEMA}")
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, kind.item_field.with_type(_typed(kind.item_type, path)))
    if pa.types.is_list(kind):
        return pa.list_(kind.field(0).with_type(_typed(kind.value_type, (*path, ITEMS))))
    if pa.types.is_null(kind):
        raise Misfit(path, f"has had no item from which to tell its type. {_GIVE_SCHEMA}")
    return kind

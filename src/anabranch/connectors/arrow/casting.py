"""Give an array another type, if that changes none of its values."""

import math
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow.library import (
    ITEMS,
    ColumnPath,
    Misfit,
    conversion_errors,
    pa,
    pc,
)
from anabranch.connectors.arrow.nesting import (
    as_list,
    is_listlike,
    is_text,
    list_array,
    plain,
    require_values,
    struct_array,
)


def conformed(table: Any, schema: Any) -> Any:
    """Give the table with this schema. A column or nested field that it lacks is null.

    Raises `WriteError` if a value would change or be left out.
    """
    if table.schema == schema:
        return table
    try:
        named = dict(zip(table.column_names, table.columns, strict=True))
        columns = _filled(_fields(named, schema, ()), schema, len(table))
        for field, column in zip(schema, columns, strict=True):
            require_values(field, column, 0, (field.name,))
    except Misfit as misfit:
        raise WriteError(str(misfit)) from None
    return pa.Table.from_arrays(columns, schema=schema)


def cast(array: Any, kind: Any, path: ColumnPath) -> Any:
    if array.type == kind:
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([cast(chunk, kind, path) for chunk in array.chunks], kind)
    try:
        return _cast(array, kind, path)
    except conversion_errors() as error:
        raise Misfit(path, f"cannot hold a value as {kind}: {error}") from None


def _cast(array: Any, kind: Any, path: ColumnPath) -> Any:
    source = array.type
    if pa.types.is_null(source) or array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if isinstance(source, pa.BaseExtensionType):
        return cast(array.storage, kind, path)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, cast(array, kind.storage_type, path))
    if pa.types.is_dictionary(source):
        return cast(array.dictionary_decode(), kind, path)
    if plain(kind) != kind:
        values = cast(array, plain(kind), path)
        if pa.types.is_run_end_encoded(kind):
            return pc.run_end_encode(values, run_end_type=kind.run_end_type)
        return (values.dictionary_encode() if pa.types.is_dictionary(kind) else values).cast(kind)
    if pa.types.is_struct(source) and pa.types.is_struct(kind):
        named = {field.name: child for field, child in zip(source, array.flatten(), strict=True)}
        children = _filled(_fields(named, kind, path), kind, len(array))
        return struct_array(list(kind), children, array.is_null(), path)
    if is_listlike(source) and is_listlike(kind):
        lists = as_list(array)
        items = cast(lists.flatten(), kind.field(0).type, (*path, ITEMS))
        sizes = lists.value_lengths().fill_null(0).to_pylist()
        return list_array(kind, sizes, items, array.is_null(), path)
    if pa.types.is_nested(source) or pa.types.is_nested(kind):
        raise ValueError(f"it is of the type {source}")
    return _cast_values(array, kind)


def _fields(arrays: dict[str, Any], fields: Any, path: ColumnPath) -> dict[str, Any]:
    kinds = {field.name: field.type for field in fields}
    for name, array in arrays.items():
        if name not in kinds and not pa.types.is_null(array.type):
            raise Misfit((*path, name), "is not in the schema")
    return {
        name: cast(arrays[name], kinds[name], (*path, name)) for name in arrays if name in kinds
    }


def _filled(arrays: dict[str, Any], fields: Any, length: int) -> list[Any]:
    return [arrays[f.name] if f.name in arrays else pa.nulls(length, f.type) for f in fields]


def _cast_values(array: Any, kind: Any) -> Any:
    """Arrow's own checks let through 2 as True, and a datetime as its date."""
    source, types = array.type, pa.types
    if is_text(source) and types.is_floating(kind):
        return _cast_values(_parsed_floats(array), kind)
    if is_text(source) or is_text(kind):
        return array.cast(kind)
    if types.is_temporal(source) and types.is_temporal(kind):
        zone, wanted = getattr(source, "tz", None), getattr(kind, "tz", None)
        if bool(zone) != bool(wanted):
            raise ValueError(f"it has {'a' if zone else 'no'} time zone")
    made = array.cast(kind)
    if types.is_floating(source) and types.is_floating(kind):
        # A narrow float type is a request to round, but not to overflow.
        before, after = (pc.is_inf(floats.cast(pa.float64())) for floats in (array, made))
        if not before.equals(after):
            raise ValueError("it is too large")
    elif not made.cast(source).equals(array):
        raise ValueError("it would change")
    return made


def _parsed_floats(texts: Any) -> Any:
    floats = texts.cast(pa.float64())
    for text in texts.filter(pc.greater_equal(pc.abs(floats), 2.0**53)).to_pylist():
        if math.isinf(float(text)) and "inf" not in text.lower():
            raise ValueError("it is too large")
        if text.lstrip("+-").isdigit() and int(text) != float(text):
            raise ValueError("it would change")
    return floats

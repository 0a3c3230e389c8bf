"""Which Arrow schemas a Parquet file can hold, and what becomes of them in it."""

import io
from collections.abc import Container
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow.library import pa, path_name, pq
from anabranch.connectors.arrow.nesting import is_listlike, nested_types, plain, with_item


def fieldless_path(schema: Any) -> str | None:
    """Name the first struct without fields, which Parquet has no form for. "" is the row itself."""
    kinds = nested_types(pa.struct(schema))
    empty = (path for path, kind in kinds if pa.types.is_struct(kind) and not kind.num_fields)
    return next(map(path_name, empty), None)


def without_columns(schema: Any, names: Container[str]) -> Any:
    return pa.schema([field for field in schema if field.name not in names], schema.metadata)


def writable(schema: Any) -> Any:
    """Avoid the nested types on which pyarrow fails for some values. They hold the same values."""
    return pa.schema(map(_with_writable_children, schema), schema.metadata)


def _with_writable_children(field: Any) -> Any:
    kind = field.type
    children = [_writable_child(kind, kind.field(index)) for index in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(children))
    return field.with_type(with_item(kind, children[0])) if is_listlike(kind) else field


def _writable_child(parent: Any, child: Any) -> Any:
    if child.type in (pa.string_view(), pa.binary_view()):
        return child.with_type(plain(child.type))
    if pa.types.is_struct(parent) and pa.types.is_fixed_size_list(child.type):
        child = child.with_nullable(True)  # or a null struct is written, and cannot be read
    return _with_writable_children(child)


def as_stored(schema: Any) -> Any:
    """Give the schema that is read back: seconds, for one, are stored as milliseconds.

    Raises `WriteError` if Parquet cannot hold rows of this schema.
    """
    if (path := fieldless_path(schema)) == "":
        raise WriteError("The records have no fields, so a table has no row for them.")
    if path:
        raise WriteError(
            f"The column {path!r} has only {{}} in it, and Parquet cannot hold a struct without "
            "fields.\nMake it None in a map step, or pass a schema= that gives its fields."
        )
    try:
        pq.ParquetWriter(file := io.BytesIO(), schema).close()
        return pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise WriteError(f"Parquet cannot hold the columns {schema.names}: {error}") from None

"""Which Arrow schemas a Parquet file can hold, and what becomes of them in it."""

import io
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow.library import pa, path_name, pq
from anabranch.connectors.arrow.nesting import nested_types


def fieldless_path(schema: Any) -> str | None:
    """Name the first struct without fields, which Parquet has no form for. "" is the row itself."""
    kinds = nested_types(pa.struct(schema))
    empty = (path for path, kind in kinds if pa.types.is_struct(kind) and not kind.num_fields)
    return next(map(path_name, empty), None)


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

"""Records to and from the tables of pyarrow, pandas, Polars and others that speak Arrow."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from anabranch.base.dataframes import dataframe_name, is_table
from anabranch.base.errors import UsageError
from anabranch.columns.records import Columns
from anabranch.columns.values import Built, Column, Kind, dict_of
from anabranch.connectors.arrow.casting import conformed
from anabranch.connectors.arrow.columns import fields_of
from anabranch.connectors.arrow.library import conversion_errors, pa
from anabranch.connectors.arrow.records import to_records
from anabranch.connectors.arrow.tables import TableBuilder, as_rows


def table_of_frame(frame: Any) -> Any:
    """Of pandas, a named index becomes columns, and NaN becomes None."""
    kind: type = type(frame)
    name = dataframe_name(kind)
    try:
        if name == "pandas.DataFrame":
            is_named = any(level is not None for level in frame.index.names)
            return pa.Table.from_pandas(
                frame.reset_index() if is_named else frame, preserve_index=False
            )
        return pa.table(frame.collect() if name == "polars.LazyFrame" else frame)
    except conversion_errors() as error:
        advice = 'Pass frame.to_dict("records") instead.' if name == "pandas.DataFrame" else ""
        raise UsageError(
            f"Arrow cannot hold this {type(frame).__name__}: {error}\n{advice}".strip()
        ) from error


def table_of_records(
    batches: Iterable[Sequence[Any]], columns: Sequence[str] | None = None, schema: Any = None
) -> Any:
    """Without names, the items of tuples become column_0 and so on. Any other value is "item"."""
    builder, tables = None, []
    for records in filter(None, batches):
        first = records[0]
        if builder is None:
            if type(first) is tuple and not (columns or schema):
                columns = [f"column_{number}" for number in range(len(first))]
            builder = TableBuilder(columns, schema)
        tables.append(builder.convert(_as_rows(records, columns or schema)))
    common = (builder or TableBuilder(columns, schema)).types.schema
    if not common.names:
        return pa.table({"": pa.nulls(sum(map(len, tables)))}).select([])
    return pa.concat_tables(
        [conformed(table, common) for table in tables] or [common.empty_table()]
    )


def _as_rows(records: Sequence[Any], columns: Any) -> Sequence[Any]:
    value = records.value if isinstance(records, Columns) else None
    if isinstance(value, Built) and value.form.cls is not list:
        return records
    if isinstance(value, Column) and value.kind is not Kind.WORDS:
        return Columns(dict_of({"item": value}), len(records))
    return as_rows(records, columns)


def call_in_format(function: Any, name: str, records: Sequence[Any]) -> Sequence[Any]:
    """For `map_batches(function, format=name)`."""
    table = table_of_records([records])
    if name == "numpy":
        arrays = (column.combine_chunks() for column in table.columns)
        copies = (array.to_numpy(zero_copy_only=False, writable=True) for array in arrays)
        result = function(dict(zip(table.column_names, copies, strict=True)))
    elif name == "pandas":
        result = function(table.to_pandas())
    else:
        result = function(
            importlib.import_module("polars").from_arrow(table) if name == "polars" else table
        )
    if type(result) is list:
        return result
    if not (isinstance(result, dict) or is_table(result) or hasattr(result, "__arrow_c_stream__")):
        raise UsageError(
            f"With format=, the function of map_batches must return a table, a DataFrame, a dict "
            f"of arrays or a list of records, not {result!r:.60}."
        )
    return _records_of(table_of_frame(result))


def _records_of(table: Any) -> Sequence[Any]:
    batches = table.combine_chunks().to_batches()
    fields = fields_of(batches[0]) if len(batches) == 1 else None
    return Columns(dict_of(fields), len(table)) if fields else to_records(table)

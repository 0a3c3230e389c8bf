"""Make Arrow tables of records, refusing whatever would drop a field or change a value."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.base.extras import import_extra
from anabranch.connectors.rows import named_row, unexpected_field


def _arrow() -> Any:
    return import_extra("pyarrow", "parquet")


def table_of(records: Sequence[Any], names: Sequence[str] | None = None, schema: Any = None) -> Any:
    arrow = _arrow()
    rows = [record if type(record) is dict else named_row(record, names) for record in records]
    columns = {}
    for name in dict.fromkeys(chain(names or (), *rows)):
        if names and name not in names:
            raise unexpected_field(name, "schema" if schema else "columns")
        with blaming(name):
            columns[str(name)] = arrow.array(_unmixed([row.get(name) for row in rows]))
    if not columns:
        raise WriteError("The records have no fields, so a table has no row for them.")
    # Inferring and then casting refuses 1.5 as an integer; a typed array would truncate it.
    return conformed(arrow.table(columns), schema) if schema else arrow.table(columns)


def table_of_any(records: Iterable[Any], names: Sequence[str] | None, schema: Any = None) -> Any:
    """Like `table_of`, with a record that is neither a row nor a tuple as the one field "item"."""
    return table_of([r if _is_row(r, names) else {"item": r} for r in records], names, schema)


def _is_row(record: Any, names: Sequence[str] | None) -> bool:
    listed = isinstance(record, list) and bool(names)
    return listed or isinstance(record, Mapping | tuple) or dataclasses.is_dataclass(record)


def _unmixed(values: list[Any]) -> list[Any]:
    """Refuse the mixtures that Arrow would make into one type by changing values."""
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, datetime.date) for kind in kinds):
        zones = (getattr(value, "tzinfo", "date") for value in values if value is not None)
        if len({zone if zone in (None, "date") else "aware" for zone in zones}) > 1:
            raise _arrow().ArrowTypeError(
                "dates, naive datetimes and aware datetimes cannot be mixed"
            )
    if bool in kinds and kinds & {int, float}:
        raise _arrow().ArrowTypeError("booleans and numbers cannot be mixed")
    if kinds & {list, tuple}:
        _unmixed([item for value in values if type(value) in (list, tuple) for item in value])
    if dict in kinds:
        nested = [value for value in values if type(value) is dict]
        for name in set(chain(*nested)):
            _unmixed([value.get(name) for value in nested])
    return values


def unified(schemas: list[Any]) -> Any:
    """A worker may give, in place of its schema, the error that kept it from making one."""
    for schema in schemas:
        if isinstance(schema, WriteError):
            raise schema
    with blaming(None):
        return _arrow().unify_schemas(schemas, promote_options="permissive")


def conformed(table: Any, schema: Any) -> Any:
    arrow = _arrow()
    columns = []
    for field in schema:
        with blaming(field.name):
            if field.name not in table.column_names:
                columns.append(arrow.nulls(len(table), field.type))
                continue
            column = table[field.name]
            if lost := _nested_names(column.type) - _nested_names(field.type):
                raise unexpected_field(f"{field.name}.{min(lost)}", "schema")
            columns.append(column.cast(field.type))
    return arrow.Table.from_arrays(columns, schema=schema)


def _nested_names(kind: Any) -> set[str]:
    """The paths of the struct fields within a type, which a cast would drop without a word."""
    children = [kind.field(index) for index in range(kind.num_fields)]
    if not _arrow().types.is_struct(kind):
        return set().union(*(_nested_names(child.type) for child in children))
    inner = (f"{child.name}.{name}" for child in children for name in _nested_names(child.type))
    return {*inner, *(child.name for child in children)}


@contextlib.contextmanager
def blaming(field: object) -> Iterator[None]:
    try:
        yield
    except (_arrow().ArrowException, OverflowError) as error:
        name = "a field" if field is None else f"the field {field!r}"
        raise WriteError(
            f"The values of {name} do not fit one column type: {error}\n"
            "Convert them in a map step, or pass schema=."
        ) from error

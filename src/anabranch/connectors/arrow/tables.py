"""Make tables of records, and name the record that does not fit."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, WriteError
from anabranch.base.text import shown_record
from anabranch.columns.records import Columns
from anabranch.connectors.arrow.arrays import field_arrays
from anabranch.connectors.arrow.casting import cast
from anabranch.connectors.arrow.columns import column_arrays
from anabranch.connectors.arrow.declared import declared_schema
from anabranch.connectors.arrow.library import Misfit, pa
from anabranch.connectors.arrow.nesting import require_values
from anabranch.connectors.arrow.widening import ColumnTypes, widened
from anabranch.connectors.classes import is_record_class
from anabranch.connectors.rows import named_row, unexpected_field


class TableBuilder:
    """Converts batches of rows to tables, and keeps in `types` what holds all of them.

    `columns` names the values of plain tuples, and allows no other field. With `schema`, every
    table has it. `after` gives the types of earlier records, which the new ones must go with.
    """

    def __init__(
        self,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        *,
        after: ColumnTypes | None = None,
    ) -> None:
        self._schema = schema
        self._columns = columns or (None if schema is None else schema.names)
        if schema is None:
            self._kinds = dict.fromkeys(map(str, columns)) if columns else None
            schema = pa.schema([(name, pa.null()) for name in self._kinds or ()])
        else:
            self._kinds = dict(zip(schema.names, schema.types, strict=True))
        self.types = after or ColumnTypes(schema)

    def convert(self, records: Sequence[Any]) -> Any:
        """Give the records as a table. After an error, `types` is unchanged.

        Raises `BadRecordError` for a record that is refused whatever the others are, and
        `WriteError` for one that only conflicts with earlier records.
        """
        try:
            table = self._table(records)
            self.types = self._widened(self.types, table)
        except Misfit as misfit:
            raise self._blame(records, misfit) from None
        if (declared := self._declared(records)) is not None:
            self.types = self.types.guessing(declared)
        return table

    def _table(self, records: Sequence[Any]) -> Any:
        try:
            arrays = self._arrays(records)
            if not arrays:
                return pa.table({"": pa.nulls(len(records))}).select([])
            for field in self._declared(records) or ():
                if field.type == pa.float64() and field.name in arrays:
                    arrays[field.name] = _as_floats(arrays[field.name])
            for field in self._schema or ():
                require_values(field, arrays[field.name], 0, (field.name,))
            return pa.table(arrays, schema=self._schema)
        except RecursionError:
            raise Misfit((), "cannot hold a value that is nested so deeply") from None
        except UnicodeError as error:
            raise Misfit((), f"cannot have a field of this name: {error}") from None

    def _declared(self, records: Sequence[Any]) -> Any:
        """Give the schema of the records' class, if they have one and no schema was given."""
        if self._schema is not None or not len(records):
            return None
        cls: type = type(next(iter(records[:1])))
        return declared_schema(cls) if is_record_class(cls) else None

    def _arrays(self, records: Sequence[Any]) -> dict[str, Any]:
        names = self._columns
        if isinstance(records, Columns) and (arrays := column_arrays(records, names, self._kinds)):
            return arrays
        rows = [record if type(record) is dict else named_row(record, names) for record in records]
        return field_arrays(rows, self._kinds, ())

    def _widened(self, types: ColumnTypes, table: Any) -> ColumnTypes:
        return types if self._schema is not None else widened(types, ColumnTypes.of(table))

    def _blame(self, records: Sequence[Any], misfit: Misfit) -> WriteError:
        """Find the first record that does not fit, by halving."""
        types = self.types
        while len(records) > 1:
            half = records[: len(records) // 2]
            try:
                types, records = self._widened(types, self._table(half)), records[len(half) :]
            except Misfit:
                records = half
        try:
            table = self._table(records)
        except Misfit as own:
            return self._refusal(records[0], own)
        try:
            self._widened(types, table)
        except Misfit as conflict:
            misfit = conflict
        return WriteError(
            f"{misfit}\nThe record: {shown_record(records[0])}\n"
            "Convert the values in a map step, or pass schema= to say which type is right."
        )

    def _refusal(self, record: Any, misfit: Misfit) -> BadRecordError:
        if self._kinds is not None:
            for name in named_row(record, self._columns):
                if str(name) not in self._kinds:
                    error = unexpected_field(name, "columns" if self._schema is None else "schema")
                    return BadRecordError(f"{error}\nThe record: {shown_record(record)}")
        return BadRecordError(
            f"{misfit}\nThe record: {shown_record(record)}\n"
            "Convert the value in a map step, or change its type with schema=."
        )


def _as_floats(array: Any) -> Any:
    """A field that is declared as a float may hold whole numbers."""
    with contextlib.suppress(Misfit):
        return cast(array, pa.float64(), ()) if array.type == pa.int64() else array
    return array


def as_rows(records: Iterable[Any], columns: Sequence[str] | None) -> list[Any]:
    """Make each record that is neither a row nor a tuple the one field "item" of a row."""
    return [record if _is_row(record, columns) else {"item": record} for record in records]


def _is_row(record: Any, columns: Sequence[str] | None) -> bool:
    listed = isinstance(record, list) and bool(columns)
    return listed or isinstance(record, Mapping | tuple) or is_record_class(type(record))

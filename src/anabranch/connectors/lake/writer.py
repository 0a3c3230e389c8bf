"""The steps of writing a table that batch and live jobs share: fit records, grow the schema, and
commit. Other writers may commit meanwhile, so each step is tried again after a conflict."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from anabranch.base.errors import UsageError, WriteError
from anabranch.connectors.arrow import conformed
from anabranch.connectors.arrow.declared import check_schema
from anabranch.connectors.arrow.library import Misfit, pa
from anabranch.connectors.files.partitioning import check_partition_by
from anabranch.connectors.lake.change_rows import ACTION, FIELDS, with_actions
from anabranch.connectors.lake.destination import (
    BatchMark,
    Destination,
    TableLayout,
    Writing,
    despite_conflicts,
)
from anabranch.connectors.lake.fitting import Fitter
from anabranch.connectors.lake.schemas import grown_schema, with_single_types
from anabranch.connectors.lake.storage import naming_errors
from anabranch.connectors.rows import check_columns
from anabranch.connectors.staging import tables
from anabranch.connectors.staging.rolling import Rolling


class TableWriter:
    def __init__(
        self,
        table: Destination,
        rolling: Rolling,
        *,
        key: str | Sequence[str] | None,
        partition_by: str | Sequence[str] | None,
        columns: Sequence[str] | None,
        schema: Any,
    ) -> None:
        self.table, self.rolling = table, rolling
        self.key = check_columns([key] if isinstance(key, str) else key)
        self._partition_by = None if partition_by is None else check_partition_by(partition_by)
        self._schema = check_schema(schema)
        if self._schema is not None:
            try:
                row = with_single_types(pa.struct(self._schema), table.stored_type)
                self._schema = grown_schema(None, row)
            except Misfit as misfit:
                raise UsageError(f"schema= cannot be used for {table.name}. {misfit}") from None
        names = check_columns(columns) or (self._schema.names if self._schema else None)
        for name in (*(self.key or ()), *(self._partition_by or ())):
            if names and name not in names:
                raise UsageError(f"key= or partition_by= names {name!r}, which is not in {names}.")
        self.fitter = Fitter(table, self.key, names, self._schema)

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return naming_errors(WriteError, f"{self.table.name} cannot be written", self.table.secrets)

    def planned(self, found: TableLayout | None) -> TableLayout:
        """Add the sink's options to the table's layout. The schema is None while it is unknown."""
        if found is None:
            return TableLayout(self._schema, self._partition_by or [])
        if self._partition_by not in (None, found.partition_by):
            raise UsageError(
                f"{self.table.name} is partitioned by {found.partition_by or 'nothing'}, not by "
                f"{self._partition_by}.\nLeave partition_by= out, or write to a new table."
            )
        if self._schema is None:
            return found
        try:
            return found._replace(schema=grown_schema(found.schema, self._schema))
        except Misfit as misfit:
            raise UsageError(f"schema= does not go with {self.table.name}. {misfit}") from None

    def create_or_grow(self, schema: Any) -> TableLayout | None:
        """Create the table, or add the columns of these rows. Give None if there is no table, and
        no column to make one of. Raises `Misfit` if a table cannot have the columns."""
        return despite_conflicts(
            self.table.name, partial(self._create_or_grow, rows_schema(schema))
        )

    def _create_or_grow(self, schema: Any) -> TableLayout | None:
        planned = self.planned(found := self.table.layout())
        wanted = grown_schema(planned.schema, schema)
        if found is not None:
            if wanted == grown_schema(found.schema, pa.schema([])):
                return found
            self.table.grow(wanted)
        elif wanted.names:
            for name in set(planned.partition_by) - set(wanted.names):
                raise Misfit((name,), "has had no value from which to tell its type. Pass schema=")
            if len(wanted.names) == len(planned.partition_by):
                raise Misfit((), "needs a column besides those that it is partitioned by")
            self.table.create(TableLayout(wanted, planned.partition_by))
        return self.table.layout()

    def staged_schema(self, schema: Any) -> Any:
        return schema if self.key is None else with_actions(schema)

    def commit(
        self, staged: Callable[[], Iterator[bytes]], mark: BatchMark | None, *, replaces: bool
    ) -> int:
        """Give the bytes written, or 0 if that is not known."""

        def read(schema: Any) -> Iterator[Any]:
            whole = self.staged_schema(schema)
            return (conformed(tables.from_bytes(data), whole) for data in staged())

        writing = Writing(read, self.rolling.size, mark, replaces)
        if self.key is None:
            return despite_conflicts(self.table.name, partial(self.table.write, writing))
        despite_conflicts(self.table.name, partial(self.table.upsert, writing, self.key))
        return 0


def rows_schema(schema: Any) -> Any:
    return pa.schema([field for field in schema or () if field.name not in (ACTION, FIELDS)])

"""Write Parquet in a workflow: a file for each batch, in a folder whose schema may grow.

A writer's memo has the types of the records that it has taken, so a record that does not go with
them is refused in its own turn. Only a conflict with another writer can be found later than that.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, WriteError
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow import ColumnTypes, TableBuilder, common_types
from anabranch.connectors.blaming import writing_committed_records
from anabranch.connectors.files.appending import FilePerBatch
from anabranch.connectors.files.parquet.folder import ParquetFolder
from anabranch.connectors.files.parquet.schemas import as_stored
from anabranch.connectors.files.parts import FileOutput


class ParquetAppender(FilePerBatch):
    def __init__(
        self,
        sink: FileOutput[Any],
        target: Location,
        columns: Sequence[str] | None,
        schema: Any,
        schema_in_files: Any,
    ) -> None:
        super().__init__(sink, target)
        self._columns, self._schema, self._schema_in_files = columns, schema, schema_in_files
        self._folder = ParquetFolder(target)

    def start(self, first: bool) -> None:
        with self._sink.naming_errors():
            if first:
                self._folder.clear_if_unused()  # a first deployment that failed leaves it so
            super().start(first)
            if first:
                self._folder.begin(
                    self._schema_in_files, is_partitioned=bool(self._sink.partition_names)
                )

    def check(self, records: Sequence[Any], memo: Any) -> Any:
        if self._schema is not None:
            self._table(records)
            return memo
        known = None if memo is None else ColumnTypes.from_data(memo)
        with contextlib.suppress(WriteError):
            types = self._with_records(known, records)
            if known is not None and types.schema == known.schema:
                return memo if types.limits == known.limits else types.as_data()
        return self._admit(self._with_folder(known), records).as_data()

    def _with_records(self, known: ColumnTypes | None, records: Sequence[Any]) -> ColumnTypes:
        builder = TableBuilder(self._columns, after=known)
        builder.convert(records)
        return builder.types

    def _with_folder(self, known: ColumnTypes | None) -> ColumnTypes | None:
        """Add what other writers have written. In a conflict the folder is right."""
        with contextlib.suppress(OSError):  # `append` will say so
            if (written := self._folder.types()) is not None:
                with contextlib.suppress(WriteError):
                    return common_types(filter(None, [written, known]))
                return written
        return known

    def _admit(self, known: ColumnTypes | None, records: Sequence[Any]) -> ColumnTypes:
        """Judge each record that widens the schema by itself, since a batch may end after it."""
        try:
            types = self._with_records(known, records)
        except WriteError as error:
            raise BadRecordError(str(error)) from None
        if known is not None and types.schema == known.schema:
            return types
        if len(records) > 1:
            middle = len(records) // 2
            return self._admit(self._admit(known, records[:middle]), records[middle:])
        try:
            as_stored(types.schema)
        except WriteError as error:
            raise BadRecordError(f"{error}\nThe record: {records[0]!r:.300}") from None
        return types

    def _table(self, records: Sequence[Any], builder: TableBuilder | None = None) -> Any:
        try:
            return (builder or TableBuilder(self._columns, self._schema)).convert(records)
        except WriteError as error:
            raise BadRecordError(str(error)) from None

    def write_file(self, file: Location, writer: int, records: list[Any]) -> None:
        builder = TableBuilder(self._columns, self._schema)
        with writing_committed_records():
            table = self._table(records, builder)
            with self.naming_conflicts(records):
                self._folder.add(file, table, builder.types, writer)

    @contextlib.contextmanager
    def naming_conflicts(self, records: list[Any]) -> Iterator[None]:
        """Say which of the records the folder has refused, or that `schema=` is at fault."""
        try:
            yield
        except BadRecordError as error:
            if self._schema is not None:
                raise WriteError(
                    f"schema= does not go with the files in {self._sink}. {error}"
                ) from None
            # This names the record.
            self._table(records, TableBuilder(self._columns, after=self._folder.types()))
            raise

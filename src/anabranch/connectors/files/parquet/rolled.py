"""Write Parquet by partition, and in files of a limited size. Records are staged as Arrow."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any

from anabranch.base.errors import BadRecordError, WriteError
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location
from anabranch.columns.records import Columns
from anabranch.connectors.arrow import ColumnTypes, TableBuilder, common_types, conformed
from anabranch.connectors.arrow.library import conversion_errors, pa, pq
from anabranch.connectors.files.parquet.appender import ParquetAppender
from anabranch.connectors.files.parquet.folder import ParquetFolder, SchemaChangedError
from anabranch.connectors.files.parquet.schemas import as_stored, without_columns
from anabranch.connectors.files.partitioning import Partitioning, folder_name
from anabranch.connectors.files.parts import FileOutput
from anabranch.connectors.files.rolled import NextFile, RolledFormat, files_of
from anabranch.connectors.files.rolled_appender import RolledAppender
from anabranch.connectors.staging import tables
from anabranch.connectors.staging.appender import StagedBatches
from anabranch.connectors.staging.attempts import Staged
from anabranch.connectors.staging.rolling import Rolling

ROW_GROUP = 16 * MB


def row_groups(parts: Iterable[Any], file_size: int) -> Iterator[Any]:
    """A file ends with a row group, so these are small enough not to overshoot by much."""
    return tables.in_sizes(parts, max(1, min(ROW_GROUP, file_size // 2)))


def write_file(schema: Any, file_size: int, groups: Iterator[Any], file: IO[bytes]) -> Any:
    """Take row groups until the file is full. Give its metadata."""
    collected: list[Any] = []
    with pq.ParquetWriter(file, schema, metadata_collector=collected) as writer:
        for group in groups:
            writer.write_table(group)
            if file.tell() >= file_size:
                break
    return collected[0]


class RolledParquet(RolledFormat):
    """A summary is `ColumnTypes.as_data`, of the columns that go into the files."""

    def __init__(
        self,
        columns: Sequence[str] | None,
        schema: Any,
        partitioning: Partitioning | None,
        rolling: Rolling,
    ) -> None:
        super().__init__(partitioning, rolling)
        self._columns, self._schema = columns, schema
        self._in_folders = partitioning.fields if partitioning else []

    def stage_records(self, records: Sequence[Any], summary: Any) -> Staged:
        if isinstance(records, Columns) and self._in_folders:
            with contextlib.suppress(*conversion_errors()):  # then rows will name the record
                table, types = self._convert(records, summary)
                values = [table.column(name) for name in self._in_folders]
                texts = [partial(folder_name, name) for name in self._in_folders]
                if not any(column.null_count for column in values):  # the field may be missing
                    return self._staged(table, types, tables.labels_of(values, texts))
        return super().stage_records(records, summary)

    def stage(self, records: Sequence[Any], folders: list[str] | None, summary: Any) -> Staged:
        labels = None if folders is None else pa.array(folders, pa.string())
        return self._staged(*self._convert(records, summary), labels)

    def _convert(self, records: Sequence[Any], summary: Any) -> tuple[Any, ColumnTypes]:
        earlier = ColumnTypes.from_data(summary) if summary and self._schema is None else None
        builder = TableBuilder(self._columns, self._schema, after=earlier)
        return builder.convert(records), builder.types

    def _staged(self, table: Any, types: ColumnTypes, labels: Any) -> Staged:
        table = table.drop_columns([n for n in self._in_folders if n in table.column_names])
        if not table.num_columns:
            raise BadRecordError("A record has no fields besides those of partition_by.")
        limits = frozenset(limit for limit in types.limits if limit[0][0] not in self._in_folders)
        summary = ColumnTypes(without_columns(types.schema, self._in_folders), limits).as_data()
        labelled = table if labels is None else table.append_column("", labels)
        return Staged(tables.as_bytes(labelled), tables.sizes_of(table, labels), summary)

    def shape(self, summaries: list[Any]) -> Any:
        as_stored(schema := common_types(map(ColumnTypes.from_data, summaries)).schema)
        return schema

    def files(self, staged: Iterable[bytes], shape: Any) -> Iterator[NextFile]:
        parts = map(tables.from_bytes, staged)
        if self.partitioning:
            partitions = tables.by_partition(_conformed_with_label(part, shape) for part in parts)
        else:
            partitions = iter([("", (conformed(part, shape) for part in parts))])
        size = self.rolling.size
        groups = ((folder, row_groups(own, size)) for folder, own in partitions)
        return files_of(groups, partial(write_file, shape, size))


def _conformed_with_label(table: Any, schema: Any) -> Any:
    last = table.num_columns - 1
    return conformed(table.remove_column(last), schema).append_column("", table.column(last))


class RolledParquetAppender(RolledAppender):
    """The folder's schema widens when a batch is staged, while a record can still be refused."""

    def __init__(
        self, sink: FileOutput[Any], plain: ParquetAppender, format: RolledParquet
    ) -> None:
        super().__init__(sink, plain, format)
        self._parquet, self._folder = plain, ParquetFolder(self._target)

    def check(self, records: Sequence[Any], memo: Any) -> Any:
        return self._parquet.check(records, memo)

    def stage(self, writer: int, prepared: list[Any], summary: Any) -> Staged:
        try:
            staged = super().stage(writer, prepared, summary)
        except WriteError as error:
            raise BadRecordError(str(error)) from None
        if staged.summary != summary:
            with self._parquet.naming_conflicts(
                [record for pairs in prepared for _, record in pairs]
            ):
                self._folder.admit(ColumnTypes.from_data(staged.summary), writer)
        return staged

    def write_files(self, batches: StagedBatches, read: Callable[[], Iterator[bytes]]) -> int:
        while True:
            schema = self._folder.admit(ColumnTypes.from_data(batches.summary), batches.writer)
            with contextlib.suppress(SchemaChangedError), self._folder.noticing_changes():
                return self.write_in_shape(batches, read(), schema)

    def move_in(self, draft: Location, file: Location, shape: Any) -> None:
        self._folder.move_in(draft, file, shape)

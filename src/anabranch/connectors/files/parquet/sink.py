"""Write Parquet in a batch job. Each task finds types of its own, and the commit widens them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import IO, Any, NamedTuple

from anabranch.base.errors import UsageError, WriteError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import Location, PathLike
from anabranch.connectors.arrow import (
    ColumnTypes,
    TableBuilder,
    common_types,
    conformed,
    to_records,
)
from anabranch.connectors.arrow.declared import check_schema
from anabranch.connectors.arrow.library import pa, pq
from anabranch.connectors.files.appending import check_folder_of_batches
from anabranch.connectors.files.compression import suffix_compression
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parquet.appender import ParquetAppender
from anabranch.connectors.files.parquet.rolled import (
    ROW_GROUP,
    RolledParquet,
    RolledParquetAppender,
)
from anabranch.connectors.files.parquet.schemas import (
    as_stored,
    fieldless_path,
    without_columns,
    writable,
)
from anabranch.connectors.files.partitioning import PartitionBy
from anabranch.connectors.files.parts import SCHEMA_FILE, Part, PartWriter
from anabranch.connectors.rows import check_columns
from anabranch.connectors.sink import Appender, Divert
from anabranch.connectors.source import BATCH
from anabranch.connectors.staging.rolling import Rolling

_SAMPLE = 16_384


class PartSegment(NamedTuple):
    """A part is one file, followed by another each time the schema has to grow.

    It is Parquet, or Arrow's own format while a struct has no fields yet.
    """

    length: int
    types: ColumnTypes


class ParquetSink(FileSink[object]):
    """Writes dicts or instances of a record class. Types are inferred, unless `schema` gives them.

    A field that appears late is null in earlier rows. `columns` names the values of plain tuples.
    """

    suffix = ".parquet"
    takes_columns = True

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        partition_by: PartitionBy | None = None,
        roll_size: int | str | None = None,
        roll_seconds: float | timedelta | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        import_extra("pyarrow.parquet", "parquet")
        schema = check_schema(schema)
        self.schema = writable(schema) if schema else None
        self.columns = check_columns(columns) or check_columns(schema.names if schema else None)
        self.record_columns = self.columns
        super().__init__(
            path,
            partition_by=partition_by,
            roll_size=roll_size,
            roll_seconds=roll_seconds,
            overwrite=overwrite,
            storage_options=storage_options,
            on_error=on_error,
        )
        if suffix_compression(self._target):
            raise UsageError(f"{self}: Parquet is compressed inside. End the name in .parquet.")
        if self.schema:
            as_stored(self.schema)

    def rolled_format(self, rolling: Rolling) -> RolledParquet:
        return RolledParquet(self.columns, self.schema, self.partitioning, rolling)

    def appender(self) -> Appender[object]:
        in_folders = self.partitioning.fields if self.partitioning else []
        in_files = self.schema and without_columns(self.schema, in_folders)
        folder = check_folder_of_batches(self)
        plain = ParquetAppender(self, folder, self.columns, self.schema, in_files)
        if self.rolling is None:
            return plain
        return RolledParquetAppender(self, plain, self.rolled_format(self.rolling))

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _ParquetWriter(file, TableBuilder(self.columns, self.schema))

    def commit_parts(self, ticket: Location, receipts: list[Part]) -> None:
        receipts = [part for part in receipts if part.shape]  # all may have been diverted
        try:
            common_types(part.shape[-1].types for part in receipts)
        except WriteError:
            self._name_conflicting_record(receipts)
            raise
        super().commit_parts(ticket, receipts)

    def _name_conflicting_record(self, parts: list[Part]) -> None:
        types = None
        for part in parts:
            try:
                types = common_types(filter(None, [types, part.shape[-1].types]))
            except WriteError:
                builder = TableBuilder(after=types)
                for table in _tables_in(part):
                    for batch in table.to_batches(BATCH):
                        builder.convert(to_records(batch))
                return

    def common_shape(self, shapes: list[list[PartSegment]]) -> Any:
        found = [segments[-1].types for segments in shapes]
        if self.schema or not found:
            return TableBuilder(self.columns, self.schema).types.schema
        as_stored(schema := common_types(found).schema)
        return schema

    def empty_part_name(self, shape: Any) -> str:
        """Other tools take the first file's columns for those of a whole table of folders."""
        return super().empty_part_name(shape) if shape.names else SCHEMA_FILE

    def is_ready(self, part: Part, shape: Any) -> bool:
        return [segment.types.schema for segment in part.shape] == [shape]

    def join(self, parts: Iterable[Part], shape: Any, file: IO[bytes]) -> None:
        if not shape.names and not self.writes_folder(self.resolved_target()):
            logging.getLogger("anabranch").warning(
                "%s has no records, so it has no columns either. Other tools misread a table "
                "with such a file in it: pass schema=, or name a folder.",
                self,
            )
        with pq.ParquetWriter(file, shape) as writer:
            for part in parts:
                for table in _tables_in(part):
                    writer.write_table(conformed(table, shape))


def _tables_in(part: Part) -> Iterator[Any]:
    with part.location.open() as source:
        for length, types in part.shape:
            data = pa.BufferReader(source.read(length))
            if fieldless_path(types.schema) is not None:
                yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(data))
                continue
            segment = pq.ParquetFile(data)
            yield from map(segment.read_row_group, range(segment.num_row_groups))


def _repeating(table: Any) -> list[str] | bool:
    """Name the columns that a dictionary could make smaller. Trying one for the others is slow."""
    if len(table) < _SAMPLE or any(kind.num_fields for kind in table.schema.types):
        return True
    usual = pa.int64(), pa.float64(), pa.string(), pa.timestamp("us")
    return [
        name
        for name, values in zip(table.column_names, table[:_SAMPLE].columns, strict=True)
        if values.type not in usual or len(values.unique()) < 0.9 * _SAMPLE
    ]


class _ParquetWriter(PartWriter):
    def __init__(self, file: IO[bytes], builder: TableBuilder) -> None:
        super().__init__(file)
        self._builder = builder
        self._pending: list[Any] = []
        self._pending_bytes = 0
        self._writer: Any = None
        self._types = builder.types
        """Those of the open segment."""
        self._segments: list[PartSegment] = []

    def write(self, records: Sequence[Any]) -> None:
        self._pending.append(self._builder.convert(records))
        self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes > ROW_GROUP:
            self._write_row_group()

    def finish(self) -> list[PartSegment]:
        self._write_row_group()
        self._end_segment()
        return self._segments

    def abandon(self) -> None:
        try:
            if self._writer:
                self._writer.close()  # or it would do so later, and complain of the closed file
        finally:
            super().abandon()

    def _write_row_group(self) -> None:
        if not self._pending:
            return
        schema = self._builder.types.schema
        tables = [conformed(table, schema) for table in self._pending]
        batches = [batch for table in tables for batch in table.to_batches()]
        group = pa.Table.from_batches(batches, schema)
        if self._writer is None or schema != self._types.schema:
            self._end_segment()
            if fieldless_path(schema) is None:
                as_stored(schema)
                self._writer = pq.ParquetWriter(self.file, schema, use_dictionary=_repeating(group))
            else:
                self._writer = pa.ipc.new_stream(self.file, schema)
        self._types = self._builder.types
        self._writer.write_table(group)
        self._pending, self._pending_bytes = [], 0

    def _end_segment(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
            length = self.file.tell() - sum(segment.length for segment in self._segments)
            self._segments.append(PartSegment(length, self._types))

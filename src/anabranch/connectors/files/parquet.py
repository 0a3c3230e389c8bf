"""Parquet, through pyarrow. A partition is a run of row groups."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location, PathLike
from anabranch.connectors.files.arrow import blaming, conformed, table_of, unified
from anabranch.connectors.files.compression import suffix_compression
from anabranch.connectors.files.finding import File, FileSource, Paths
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parts import Part, PartWriter
from anabranch.connectors.rows import check_columns
from anabranch.connectors.sink import Divert
from anabranch.connectors.source import BATCH, Place, SourceBatch

_ROW_GROUP = 16 * MB
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def _arrow() -> tuple[Any, Any]:
    return import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")


class RowGroups(NamedTuple):
    file: File
    groups: list[int]
    rows_before: int
    size: int

    @property
    def location(self) -> Location:
        return self.file.location


class ParquetSource(FileSource[dict[str, Any]]):
    """The rows of Parquet files, as dicts. A subfolder `name=value` adds that field, as text."""

    reader = "read_parquet"

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        block_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, block_size, storage_options)
        self._columns = check_columns(columns)
        _arrow()

    def partitions(self) -> list[RowGroups]:
        files = self.files()
        block = self.block_size(files)
        return [run for file in files for run in self._runs(file, block)]

    def size(self, partition: RowGroups) -> int:
        return partition.size

    def batches(self, partition: RowGroups) -> Iterator[SourceBatch]:
        name, row = str(partition.file.location), partition.rows_before
        added = _folder_fields(partition.file)
        if self._columns:
            added = {key: value for key, value in added.items() if key in self._columns}
        with _opened(partition.file) as reader:
            columns = self._columns and [c for c in self._columns if c in reader.schema_arrow.names]
            for batch in reader.iter_batches(BATCH, partition.groups, columns, use_threads=False):
                records = batch.to_pylist()
                if added:
                    records = [{**added, **record} for record in records]
                yield SourceBatch(records, partial(_place, name, row))
                row += len(records)

    def _runs(self, file: File, block: int) -> Iterator[RowGroups]:
        with _opened(file) as reader:
            metadata, names = reader.metadata, [*reader.schema_arrow.names, *_folder_fields(file)]
        if unknown := [name for name in self._columns or () if name not in names]:
            raise ReadError(
                f"There is no column {unknown[0]!r}. The columns are {names}.",
                file=str(file.location),
            )
        groups, before, rows, size = [], 0, 0, 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            groups.append(index)
            rows, size = rows + group.num_rows, size + group.total_byte_size
            if size >= block or index == metadata.num_row_groups - 1:
                yield RowGroups(file, groups, before, size)
                groups, before, size = [], rows, 0


def _place(file: str, before: int, index: int) -> Place:
    return Place(file, before + index + 1, "row")


def _folder_fields(file: File) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in file.folders if "=" in folder)
    return {unquote(name): None if text == _HIVE_NULL else unquote(text) for name, text in pairs}


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    arrow, parquet = _arrow()
    try:
        with file.location.open() as opened:
            yield parquet.ParquetFile(opened)
    except (arrow.ArrowException, OSError) as error:
        raise ReadError(
            f"It is not a Parquet file, or is cut off or damaged ({error}).",
            file=str(file.location),
        ) from error


class ParquetSink(FileSink[object]):
    """Writes dicts, dataclasses or named tuples. Types are inferred, unless `schema` gives them.

    A field that appears late is null in earlier rows. `columns` names the values of plain tuples.
    """

    suffix = ".parquet"
    appendable = False

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        super().__init__(
            path, overwrite=overwrite, storage_options=storage_options, on_error=on_error
        )
        if suffix_compression(self._target):
            raise UsageError(f"{self}: Parquet is compressed inside. End the name in .parquet.")
        if schema is not None and not isinstance(schema, _arrow()[0].Schema):
            raise UsageError(f"schema must be a pyarrow.Schema, not {schema!r:.60}.")
        self.schema = schema
        self.columns = check_columns(columns) or (schema.names if schema else None)
        _arrow()

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _ParquetWriter(file, self)

    def common_shape(self, shapes: list[list[tuple[int, Any]]]) -> Any:
        schemas = [schema for segments in shapes for _, schema in segments]
        arrow, _ = _arrow()
        empty = arrow.schema([(name, arrow.null()) for name in self.columns or ()])
        return self.schema or unified([empty, *schemas])

    def is_ready(self, part: Part, shape: Any) -> bool:
        return [schema for _, schema in part.shape] == [shape]

    def join(self, parts: list[Part], shape: Any, file: IO[bytes]) -> None:
        arrow, parquet = _arrow()
        with parquet.ParquetWriter(file, shape) as writer:
            for part in parts:
                with part.location.open() as source:
                    for length, _ in part.shape:
                        segment = parquet.ParquetFile(arrow.BufferReader(source.read(length)))
                        for index in range(segment.num_row_groups):
                            writer.write_table(conformed(segment.read_row_group(index), shape))


class _ParquetWriter(PartWriter):
    """A part is one Parquet file, followed by another each time the schema has to grow."""

    def __init__(self, file: IO[bytes], sink: ParquetSink) -> None:
        super().__init__(file)
        self._sink = sink
        self._pending: list[Any] = []
        self._pending_bytes = 0
        self._writer: Any = None
        self._schema: Any = None
        self._segments: list[tuple[int, Any]] = []

    def write(self, records: Sequence[Any]) -> None:
        self._pending.append(table_of(records, self._sink.columns, self._sink.schema))
        self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes > _ROW_GROUP:
            self._write_row_group()

    def finish(self) -> list[tuple[int, Any]]:
        self._write_row_group()
        self._end_segment()
        return self._segments

    def _write_row_group(self) -> None:
        if not self._pending:
            return
        arrow, parquet = _arrow()
        earlier = [self._schema] if self._schema else []
        schema = unified([*earlier, *(table.schema for table in self._pending)])
        with blaming(None):
            if schema != self._schema:
                self._end_segment()
                self._writer, self._schema = parquet.ParquetWriter(self.file, schema), schema
            tables = [conformed(table, schema) for table in self._pending]
            self._writer.write_table(arrow.concat_tables(tables))
        self._pending, self._pending_bytes = [], 0

    def _end_segment(self) -> None:
        if self._writer:
            self._writer.close()
            length = self.file.tell() - sum(length for length, _ in self._segments)
            self._segments.append((length, self._schema))

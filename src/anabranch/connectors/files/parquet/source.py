"""Read Parquet files. A partition is a run of row groups."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow import read_rows
from anabranch.connectors.arrow.records import Rows, batches_of_rows
from anabranch.connectors.files.finding import File, FileSource, Paths, matching_files
from anabranch.connectors.files.folder_fields import folder_fields
from anabranch.connectors.files.parquet import int96
from anabranch.connectors.files.parquet.columns import ParquetReader
from anabranch.connectors.files.parquet.row_groups import RowGroups, opened, place_of_row
from anabranch.connectors.files.parts import SCHEMA_FILE
from anabranch.connectors.files.tables import refuse_tables
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import BATCH, SourceBatch, Track


class ParquetSource(FileSource[dict[str, Any]]):
    """The rows of Parquet files, as dicts. A subfolder `name=value` adds that field, as text."""

    reader = "read_parquet"
    _seen_names: dict[str, None] | None = None
    """Where the copies that `tracks` makes, one for each path, note their files' columns."""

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
        import_extra("pyarrow.parquet", "parquet")

    def files_at(self, location: Location) -> list[File]:
        files = matching_files(location)
        if not location.is_on_the_web and "::" not in location.path:
            refuse_tables(location, files)
        return files if files or _is_empty_output(location) else super().files_at(location)

    def partitions(self) -> list[RowGroups]:
        files = self.files()
        block, runs = self.block_size(files), list[RowGroups]()
        names = {} if self._seen_names is None else self._seen_names
        for file in files:
            with opened(file) as reader:
                names |= dict.fromkeys([*reader.schema_arrow.names, *folder_fields(file.folders)])
                runs += _runs(file, reader.metadata, block)
        if self._seen_names is None:
            self._check_columns(names)
        return runs

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        whole = copy.copy(self)
        names = whole._seen_names = {}  # noqa: SLF001
        tracks = FileSource.tracks(whole, readers)
        self._check_columns(names)
        return tracks

    def _check_columns(self, names: dict[str, None]) -> None:
        unknown = [name for name in self._columns or () if name not in names]
        if unknown and names:
            raise ReadError(
                f"There is no column {unknown[0]!r} in any file. The columns are {list(names)}.",
                file=str(self._locations[0]),
            )

    def size(self, partition: RowGroups) -> int:
        return partition.size

    def column_reader(self) -> ParquetReader | None:
        is_plain = type(self) is ParquetSource and self.folder_values is None
        return ParquetReader(self.batches, self._columns) if is_plain else None

    def batches(self, partition: RowGroups) -> Iterator[SourceBatch | ReadError]:
        file, before = partition.file, partition.rows_before
        name, added = str(file.location), folder_fields(file.folders)
        added = self.folder_values(added) if self.folder_values else added
        with opened(file) as reader:
            own, columns = reader.schema_arrow.names, None
            if self._columns:
                columns = [column for column in self._columns if column in own]
                added = {key: value for key, value in added.items() if key in self._columns}
            absent = {column for column in self._columns or () if column not in [*own, *added]}
            blank = dict.fromkeys(self._columns or ()) if absent else {}
            for records, unreadable in _read(reader, partition, columns):
                if added or blank:
                    records = [{**blank, **added, **record} for record in records]
                yield from batches_of_rows(
                    (records, unreadable), partial(place_of_row, name, before)
                )
                before += len(records)


def _is_empty_output(location: Location) -> bool:
    """A sink's folder without records has no file that a reader matches, and is no mistake."""
    folder = location.parent if "*" in location.name else location
    try:
        return not matching_files(folder) and bool(matching_files(folder / "**" / SCHEMA_FILE))
    except ReadError:
        return False


def _runs(file: File, metadata: Any, block: int) -> Iterator[RowGroups]:
    groups, before, rows, size = [], 0, 0, 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        groups.append(index)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if size >= block or index == metadata.num_row_groups - 1:
            yield RowGroups(file, groups, before, size)
            groups, before, size = [], rows, 0


def _read(reader: Any, partition: RowGroups, columns: list[str] | None) -> Iterator[Rows]:
    def batches_of(reader: Any, columns: list[str] | None) -> Iterator[Any]:
        for batch in reader.iter_batches(BATCH, partition.groups, columns, use_threads=False):
            # To pyarrow, the name "a.b" also means the field b of the column a.
            yield batch.select(columns) if columns and len(columns) < batch.num_columns else batch

    names = [name for name in reader.schema_arrow.names if columns is None or name in columns]
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise ReadError(
            f"Two columns are named {min(repeated)!r}, and a dict can hold one.\n"
            "Leave them out with columns=, or rename them.",
            file=str(partition.location),
        )
    if not (names and int96.has_int96(reader)):
        yield from map(read_rows, batches_of(reader, columns))
        return
    with opened(partition.file, coerce_int96_timestamp_unit="us") as second:
        pairs = zip(reader.schema_arrow, second.schema_arrow, strict=True)
        twice = [fine.name for fine, coarse in pairs if fine != coarse and fine.name in names]
        yield from map(int96.exact_rows, batches_of(reader, columns), batches_of(second, twice))

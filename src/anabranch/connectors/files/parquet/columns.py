"""Read Parquet into columns: only the fields in use, of the row groups that may match."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import accumulate, groupby
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB
from anabranch.columns.functions.skipping import Between, Exactly, drop_all
from anabranch.columns.making import are_in_range
from anabranch.columns.records import ROWS
from anabranch.columns.values import NONE, Same, Value
from anabranch.connectors.arrow.columns import fields_of, may_be_unreadable
from anabranch.connectors.arrow.library import conversion_errors, pa
from anabranch.connectors.arrow.nesting import is_text
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.files.finding import File
from anabranch.connectors.files.folder_fields import folder_fields
from anabranch.connectors.files.parquet.row_groups import RowGroups, opened, place_of_row
from anabranch.connectors.source import SourceBatch, sliced

Batches = Iterator[SourceBatch | ReadError]
_BATCH_BYTES = 8 * MB


class ParquetReader(ColumnReader):
    checks_unused_fields = False

    def __init__(
        self, read_rows: Callable[[RowGroups], Batches], columns: list[str] | None
    ) -> None:
        self._read_rows, self._columns = read_rows, columns
        self._latest: Footer | None = None
        """A task reads adjacent partitions, and a footer takes a while to parse."""

    def batches(self, partition: RowGroups, wanted: Wanted) -> Batches:
        if self._latest is None or self._latest.file != partition.file:
            with opened(partition.file) as reader:
                in_folders = folder_fields(partition.file.folders)
                self._latest = Footer(reader, partition.file, self._columns, in_folders)
        file = self._latest
        if not file.is_simple:
            yield from self._read_rows(partition)
            return
        sizes = (file.metadata.row_group(group).num_rows for group in partition.groups)
        starts = dict(zip(partition.groups, accumulate(sizes, initial=0), strict=False))
        for is_skipped, run in groupby(partition.groups, partial(file.can_skip, wanted)):
            if not is_skipped:
                groups = list(run)
                yield from self._read(file, partition, groups, starts[groups[0]], wanted)

    def _read(
        self, file: "Footer", partition: RowGroups, groups: list[int], start: int, wanted: Wanted
    ) -> Batches:
        """`start` is the number of the partition's rows before these groups."""
        done, name = 0, str(partition.location)
        for batch in file.read(groups, wanted):
            before = partition.rows_before + start
            if (fields := fields_of(batch)) is None:
                rest = self._read_rows(partition._replace(groups=groups, rows_before=before))
                yield from _without_first(done, rest)
                return
            rows = range(start + done, start + done + len(batch))
            yield wanted.batch(
                file.added | fields, rows, partial(place_of_row, name, before + done)
            )
            done += len(batch)


def _without_first(count: int, batches: Batches) -> Batches:
    for batch in batches:
        if isinstance(batch, ReadError):
            yield batch
        else:
            yield sliced(batch, count, len(batch.records))
            count = max(0, count - len(batch.records))


class Footer:
    """What a file's footer and its folders say."""

    def __init__(
        self, reader: Any, file: File, columns: list[str] | None, in_folders: dict[str, Any]
    ) -> None:
        self.file, self.metadata, schema = file, reader.metadata, reader.schema_arrow
        self._kinds = dict(zip(schema.names, schema.types, strict=True))
        leaves = [self.metadata.schema.column(n) for n in range(self.metadata.num_columns)]
        self._chunk_of = {leaf.name: n for n, leaf in enumerate(leaves) if leaf.path == leaf.name}
        has_dots = any("." in name for name in schema.names) and len(self._chunk_of) < len(leaves)
        has_int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
        self.is_simple = len(self._kinds) == len(schema.names) and not has_int96 and not has_dots
        self._own = [name for name in columns or schema.names if name in self._kinds]
        self._constants = {n: text for n, text in in_folders.items() if not columns or n in columns}
        if any(name not in self._kinds and name not in in_folders for name in columns or ()):
            self._constants = dict.fromkeys(columns or ()) | self._constants
        self._times = [name for name in self._own if may_be_unreadable(self._kinds[name])]

    @cached_property
    def added(self) -> dict[str, Value]:
        """The fields that come first in each record. The file's own replace them."""
        return {
            name: NONE if text is None else Same(text) for name, text in self._constants.items()
        }

    def read(self, groups: list[int], wanted: Wanted) -> Iterator[Any]:
        unsure = {name for group in groups for name in self._maybe_unreadable(group)}
        names = [name for name in self._own if wanted.has(name) or name in unsure]
        first = self.metadata.row_group(groups[0])
        chunks = {
            name: first.column(self._chunk_of[name]) for name in names if name in self._chunk_of
        }
        texts = (name for name in chunks if is_text(self._kinds[name]))
        repeating = [name for name in texts if _is_all_in_dictionary(chunks[name])]
        size = sum(chunk.total_uncompressed_size for chunk in chunks.values())
        size = size if len(chunks) == len(names) else first.total_byte_size
        rows = max(1, min(2 * ROWS, _BATCH_BYTES * first.num_rows // (size + 1)))
        options = {"read_dictionary": repeating, "pre_buffer": not self.file.location.is_local}
        with opened(self.file, metadata=self.metadata, **options) as reader:
            for batch in reader.iter_batches(rows, groups, names, use_threads=False):
                words = (batch[name].dictionary for name in repeating)
                width = sum(some.nbytes // (len(some) or 1) for some in words)
                most = max(1, 4 * _BATCH_BYTES // (width + 1))
                yield from (batch[start : start + most] for start in range(0, len(batch), most))

    def can_skip(self, wanted: Wanted, group: int) -> bool:
        if not self.metadata.row_group(group).num_rows:
            return True
        is_dropped = drop_all(wanted.filters, cache(partial(self._facts, group)))
        return is_dropped and not self._maybe_unreadable(group)

    def _statistics(self, group: int, name: str) -> Any:
        index = self._chunk_of.get(name)
        found = None if index is None else self.metadata.row_group(group).column(index).statistics
        return found if found is not None and found.has_min_max else None

    def _maybe_unreadable(self, group: int) -> list[str]:
        """Such a column is read even if it is not used, since a value out of range is an error."""
        return [
            name
            for name in self._times
            if (found := self._statistics(group, name)) is None
            or not _fit_python(self._kinds[name], found)
        ]

    def _facts(self, group: int, name: str) -> Between | Exactly | None:
        if name not in self._own:
            return Exactly(self._constants[name]) if name in self._constants else None
        kind, found, types = self._kinds[name], self._statistics(group, name), pa.types
        is_number = (
            types.is_integer(kind) or types.is_decimal(kind) or kind in (pa.float32(), pa.float64())
        )
        is_time = types.is_date32(kind) or (types.is_timestamp(kind) and kind.tz in (None, "UTC"))
        if found is None or not (
            is_number or is_text(kind) or (is_time and _fit_python(kind, found))
        ):
            return None
        has_none = not found.has_null_count or found.null_count > 0
        try:
            return Between(found.min, found.max, has_none, types.is_floating(kind))
        except conversion_errors():
            return None


def _is_all_in_dictionary(chunk: Any) -> bool:
    """Writers give up on a dictionary at about 1 MB, and write the remaining values in full."""
    return bool(
        chunk.has_dictionary_page and chunk.total_uncompressed_size < MB + 2 * chunk.num_values
    )


def _fit_python(kind: Any, statistics: Any) -> bool:
    """Can Python hold every time between the least and the greatest of a column?

    Any count of nanoseconds fits, except the one that pandas takes for NaT.
    """
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return bool(statistics.min_raw > -(2**63))
    is_as_stored = pa.types.is_date32(kind) or getattr(kind, "unit", "s") != "s"
    return is_as_stored and are_in_range(kind, statistics.min_raw, statistics.max_raw)

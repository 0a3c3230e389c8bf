"""A table as a source: the files of one version, oldest first, as rows or as columns."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB
from anabranch.base.system.processes import cores
from anabranch.columns.functions.skipping import drop_all
from anabranch.connectors.arrow import conformed
from anabranch.connectors.arrow.columns import fields_of
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.arrow.records import batches_of_rows, read_rows
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.following import Follower, Positions, Share
from anabranch.connectors.lake.following import TableFollower
from anabranch.connectors.lake.history import DataFile, History, Request
from anabranch.connectors.lake.storage import naming_errors
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import BATCH, PARTITIONS, BatchSource, Place, SourceBatch

Batches = Iterator[SourceBatch | ReadError]
_SMALLEST_SHARE, _LARGEST_SHARE = 4 * MB, 32 * MB


class FileShare(NamedTuple):
    file: DataFile
    number: int
    shares: int


class TableSource(BatchSource[dict[str, Any]]):
    polled = True
    secrets: Sequence[str] = ()
    is_pinned = False
    """Whether the reader has asked for one version."""

    def __init__(self, columns: Sequence[str] | None, follow: bool, skip_changes: bool) -> None:
        self.columns, self.endless = check_columns(columns), bool(follow)
        self.skip_changes = skip_changes

    @abstractmethod
    def open(self) -> History: ...

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return naming_errors(ReadError, f"{self} cannot be read", self.secrets)

    def checked_history(self) -> History:
        history = self.open()
        for name in self.columns or ():
            if name not in history.schema.names:
                raise ReadError(
                    f"{self} has no column {name!r}. Its columns are {history.schema.names}."
                )
        return history

    def partitions(self) -> list[FileShare]:
        return self._schema_and_shares()[1]

    def whole_table(self) -> Any:
        """Read it in this process, with a thread for each core."""
        schema, shares = self._schema_and_shares()
        schema = pa.schema(map(schema.field, self.columns or schema.names))

        def read(share: FileShare) -> list[Any]:
            parts = (pa.Table.from_batches([batch]) for *_, batch in self.arrow_batches(share))
            return [conformed(part, schema) for part in parts]

        with ThreadPoolExecutor(cores()) as pool:
            parts = list(chain.from_iterable(pool.map(read, shares)))
        return pa.concat_tables(parts or [schema.empty_table()])

    def _schema_and_shares(self) -> tuple[Any, list[FileShare]]:
        with self.naming_errors():
            history = self.checked_history()
            files = [] if history.version is None else history.files_at(history.version)
        even = sum(file.size for file in files) // PARTITIONS
        size = min(max(even, _SMALLEST_SHARE), _LARGEST_SHARE)
        counts = (max(1, -(-file.size // size)) if file.can_be_shared else 1 for file in files)
        return history.schema, [
            FileShare(file, number, count)
            for file, count in zip(files, counts, strict=True)
            for number in range(count)
        ]

    def size(self, partition: FileShare) -> int:
        return partition.file.size // partition.shares

    def batches(self, partition: FileShare) -> Batches:
        return self._rows_of(partition, 0)

    def rows_from(self, file: DataFile, row: int) -> Batches:
        return self._rows_of(FileShare(file, 0, 1), row)

    def _rows_of(self, share: FileShare, skipped: int) -> Batches:
        for _, first, batch in self.arrow_batches(share):
            for start in range(max(0, skipped - first), len(batch), BATCH):
                yield from self.as_rows(share.file, first + start, batch.slice(start, BATCH))

    def arrow_batches(
        self, share: FileShare, wanted: Wanted | None = None
    ) -> Iterator[tuple[int, int, Any]]:
        """With `wanted`, they are for the kernels."""
        file, for_kernels, wanted = share.file, wanted is not None, wanted or Wanted(None, (), 0)
        known = [name for name in self.columns or file.schema.names if name in file.schema.names]
        names = list(filter(wanted.has, known))
        request = Request(
            known, wanted._replace(fields=names), share.number, share.shares, for_kernels
        )
        with self.naming_errors():
            try:
                for start, first, batch in file.read(request):
                    yield start, first, batch.select(names)
            except FileNotFoundError:
                raise ReadError(
                    f"{self} cannot be read: its file {file.name} is gone.\nThe files of old "
                    "versions are removed by VACUUM, or when snapshots expire. Read a newer "
                    "version. In a live job, give the source a new name to start from the newest."
                ) from None

    def as_rows(self, file: DataFile, first: int, batch: Any) -> Batches:
        records, unreadable = read_rows(batch)
        if self.columns and batch.num_columns < len(self.columns):  # they came in a later version
            records = [dict.fromkeys(self.columns) | record for record in records]
        return batches_of_rows((records, unreadable), partial(_place, file.name, first))

    def column_reader(self) -> ColumnReader:
        return _TableColumns(self)

    def follower(self, share: Share, positions: Positions) -> Follower:
        with self.naming_errors():
            return TableFollower(self, positions)


def _place(file: str, first: int, index: int) -> Place:
    return Place(file, first + index + 1, "row")


class _TableColumns(ColumnReader):
    checks_unused_fields = False

    def __init__(self, source: TableSource) -> None:
        self._source = source

    def whole_table(self) -> Any:
        return self._source.whole_table()

    def batches(self, partition: FileShare, wanted: Wanted) -> Batches:
        file, columns = partition.file, self._source.columns
        facts = {name: fact for name, fact in file.facts.items() if not columns or name in columns}
        if drop_all(wanted.filters, facts.get):
            return
        for start, first, batch in self._source.arrow_batches(partition, wanted):
            if (fields := fields_of(batch)) is None:
                yield from self._source.as_rows(file, first, batch)
            else:
                rows = range(first - start, first - start + len(batch))
                yield wanted.batch(fields, rows, partial(_place, file.name, first))

"""Read one version of a table, and in a live job go on with the rows of each later commit."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from operator import attrgetter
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
from anabranch.connectors.following import Follower, PollResult, Positions, Share, TrackRecords
from anabranch.connectors.lake.history import DataFile, History, Request, Version
from anabranch.connectors.lake.storage import naming_errors
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import BATCH, PARTITIONS, BatchSource, Place, SourceBatch

Batches = Iterator[SourceBatch | ReadError]
_SMALLEST_SHARE, _LARGEST_SHARE = 4 * MB, 32 * MB
_TRACK = "table"
_LOOK_EVERY = 0.5
_MOST_COMMITS = 100
"""One poll passes over this many commits that add no rows."""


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
        for _, first, batch in self.arrow_batches(partition):
            for start in range(0, len(batch), BATCH):
                yield from self.as_rows(partition.file, first + start, batch.slice(start, BATCH))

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
            return _TableFollower(self, positions.get(_TRACK))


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


class TablePosition(NamedTuple):
    identity: str
    version: Version
    is_first: bool
    """Whether it reads all the files of that version, and not only those that it added."""
    file: int | None
    """Counts them in the order of their names. None once they have all been read."""
    row: int = 0


class _TableFollower(Follower):
    def __init__(self, source: TableSource, position: TablePosition | None) -> None:
        self._source, self._history = source, source.checked_history()
        identity, version = self._history.identity, self._history.version
        self._stored = position
        self._at = position or TablePosition(
            identity, version, True, None if version is None else 0
        )
        if self._at.identity != identity:
            raise ReadError(
                f"{source} is not the table that this job has been reading: it was made anew, or "
                "the name has changed.\nTo read it from its start, give the source a new name."
            )
        self._batches: Iterator[tuple[TablePosition, SourceBatch | ReadError]] | None = None
        self._look_at, self._most_rows = 0.0, BATCH
        self._gaps: list[str] = []

    def poll(self, count: int, seconds: float) -> PollResult:
        batches: list[SourceBatch | ReadError] = []
        with self._source.naming_errors():
            is_behind = self._at.file is not None or self._next_commit(seconds)
            if self._at.file is not None:
                batches = self._read(count)
        ended = not is_behind and not self._source.endless
        pieces = [TrackRecords(_TRACK, self._at, batches)] * (self._at != self._stored)
        self._stored, gaps, self._gaps = self._at, self._gaps, []
        return PollResult(pieces, [_TRACK] * is_behind, ended, gaps=gaps)

    def _read(self, count: int) -> list[SourceBatch | ReadError]:
        self._batches = self._batches or self._each_batch(self._at)
        self._most_rows, batches = min(count, BATCH), []
        while count > 0:
            if (following := next(self._batches, None)) is None:
                self._at, self._batches = self._at._replace(file=None, row=0), None
                break
            self._at, batch = following
            batches.append(batch)
            count -= 1 if isinstance(batch, ReadError) else len(batch.records)
        return batches

    def _each_batch(
        self, at: TablePosition
    ) -> Iterator[tuple[TablePosition, SourceBatch | ReadError]]:
        """Give each batch with the position after it."""
        assert at.version is not None and at.file is not None
        history, source = self._history, self._source
        files = history.files_at(at.version) if at.is_first else history.commit(at.version).added
        for index, file in list(enumerate(sorted(files, key=attrgetter("name"))))[at.file :]:
            row = at.row if index == at.file else 0
            for _, first, table in source.arrow_batches(FileShare(file, 0, 1)):
                while row < first + len(table):
                    some = table.slice(row - first, self._most_rows)
                    for batch in source.as_rows(file, row, some):
                        row += 1 if isinstance(batch, ReadError) else len(batch.records)
                        yield at._replace(file=index, row=row), batch

    def _next_commit(self, seconds: float) -> bool:
        """Move to the next commit that adds rows. Say whether there may be more to read."""
        if self._source.is_pinned and not self._source.endless:
            return False
        if seconds and (wait := self._look_at - time.monotonic()) > 0:
            time.sleep(min(wait, seconds))
            if wait > seconds:
                return False
        for _ in range(_MOST_COMMITS):
            if (version := self._history.version_after(self._at.version)) is None:
                self._look_at = time.monotonic() + _LOOK_EVERY * bool(self._source.endless)
                return False
            if self._at.version is None:
                self._at = TablePosition(self._at.identity, version, True, 0)
                break
            commit = self._history.commit(version)
            if commit.removes_rows:
                self._pass_over(commit.name)
            has_rows = commit.added and not commit.removes_rows
            self._at = TablePosition(self._at.identity, version, False, 0 if has_rows else None)
            if has_rows:
                break
        return True

    def _pass_over(self, commit: str) -> None:
        what = f"In {self._source}, {commit} has changed or deleted rows"
        if not self._source.skip_changes:
            raise ReadError(
                f"{what}, and a stream of rows cannot say that.\nPass skip_changes=True to leave "
                "out such commits, along with any rows that they add. Or give the source a new "
                "name, to read the table again as it is now."
            )
        self._gaps.append(f"{what}. That whole commit is left out.")

"""Read a table or a query. Workers read ranges of it in parallel, all in one snapshot."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.chunks import cut_evenly
from anabranch.base.errors import ReadError, UsageError
from anabranch.base.system.postgres import PostgresServer, TableArgument, quoted, table_parts
from anabranch.connectors.following import Follower, Positions, Share
from anabranch.connectors.postgres.polling import ColumnFollower
from anabranch.connectors.postgres.snapshots import Snapshot, export_snapshot, reading
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import BATCH, PARTITIONS, BatchSource, SourceBatch, Track

_PAGE, _LEAST_PAGES, _LEAST_ROWS = 8192, 256, 20_000


class Range(NamedTuple):
    snapshot: Snapshot
    condition: str = "true"
    values: tuple[Any, ...] = ()
    size: int = 0


class _Ranges(list[Range]):
    """The snapshot lasts for as long as a job holds this list."""


class PostgresSource(BatchSource[dict[str, Any]]):
    """Rows, as dicts. See `ab.read_postgres` for the options."""

    def __init__(
        self,
        url: str,
        table: TableArgument | None = None,
        *,
        query: str | None = None,
        params: Sequence[Any] = (),
        columns: Sequence[str] | None = None,
        by: str | None = None,
        partitions: int | None = None,
        follow: bool = False,
        every: float = 0.25,
    ) -> None:
        self.server = PostgresServer(url)
        if (table is None) == (query is None):
            raise UsageError("read_postgres takes a table, or query=.")
        if follow and by is None:
            raise UsageError('follow=True polls by a column that grows. Name it: by="id".')
        if partitions is not None:
            require_count("partitions", partitions, 1)
        if isinstance(params, str) or not isinstance(params, Sequence):
            raise UsageError("params is a list with a value for each %s in the query.")
        self._table = None if table is None else table_parts(table)
        if query is not None:
            query = query.strip().rstrip(";")
            query = query if params else query.replace("%", "%%")
        self.relation = f"{quoted(*self._table) if self._table else f'({query}{chr(10)})'} AS _row"
        names = check_columns(columns)
        self.columns = ", ".join(quoted("_row", name) for name in names) if names else "_row.*"
        self.params, self.by = tuple(params), by and quoted("_row", by)
        self.endless, self.polled = bool(follow), by is not None
        self.shape = f"{self} by {by}"
        self.every, self._count = require_seconds("every", every), partitions

    def __str__(self) -> str:
        return f"read_postgres({'.'.join(self._table) if self._table else 'query'})"

    @property
    def table(self) -> str | None:
        """Its name as SQL, to be passed as a value."""
        return quoted(*self._table) % () if self._table else None

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self.server.naming_errors(ReadError, f"{self} cannot be read")

    def names(self, cursor: Any) -> list[str]:
        names = [column.name for column in cursor.description]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ReadError(f"{self} has two columns {twice[0]!r}.\nRename one with AS.")
        return names

    def partitions(self) -> list[Range]:
        ranges = _Ranges()
        with self.naming_errors(), contextlib.ExitStack() as on_error:
            connection = self.server.connect(autocommit=True, prepare_threshold=None)
            on_error.callback(connection.close)
            probe = f"SELECT {self.columns} FROM {self.relation} LIMIT 0"
            with export_snapshot(self.server, connection, probe, self.params) as snapshot:
                cut = self._by_column if self.by else self._by_page
                ranges += cut(connection, snapshot) or [Range(snapshot)]
            on_error.callback(snapshot.close_readers)
            weakref.finalize(ranges, on_error.pop_all().close)
        return ranges

    def size(self, partition: Range) -> int:
        return partition.size

    def batches(self, partition: Range) -> Iterator[SourceBatch]:
        query = f"SELECT {self.columns} FROM {self.relation} WHERE {partition.condition}"
        query += f" ORDER BY {self.by}" if self.by else ""
        with (
            self.naming_errors(),
            reading(self.server, partition.snapshot) as connection,
            connection.cursor("rows") as cursor,
        ):
            names = self.names(cursor.execute(query, self.params + partition.values))
            if changed := partition.snapshot.changed_tables(connection):
                raise ReadError(
                    f"{self} cannot be read: {changed[0]} was rewritten or replaced during the "
                    "read, as by TRUNCATE, VACUUM FULL, CLUSTER or ALTER TABLE.\nRun the job again."
                )
            while rows := cursor.fetchmany(4 * BATCH):
                yield SourceBatch([dict(zip(names, row, strict=True)) for row in rows])

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        raise UsageError(f'A workflow keeps its place in {self} by a column. Name it: by="id".')

    def follower(self, share: Share, positions: Positions) -> Follower:
        if self.by is None:
            raise UsageError(f"This job has read {self} by a column, so it still needs by=.")
        return ColumnFollower(self, positions)

    def _by_page(self, connection: Any, snapshot: Snapshot) -> list[Range]:
        """Only a plain table has pages, and only PostgreSQL 14 and later scans a range of them."""
        if self._table is None or connection.info.server_version < 140000:
            return []
        pages, plain = connection.execute(
            "SELECT pg_relation_size(oid) / current_setting('block_size')::int, relkind IN "
            "('r', 'm') FROM pg_class WHERE oid = %s::regclass",
            [self.table],
        ).fetchone()
        count = self._count or min(PARTITIONS, pages // _LEAST_PAGES)
        runs = cut_evenly(pages, max(1, min(count, pages))) if plain else []
        bounds = [None, *(f"({run.start},0)" for run in runs[1:]), None] if runs else []
        return _between("_row.ctid", bounds, snapshot, pages * _PAGE // max(1, len(runs)))

    def _by_column(self, connection: Any, snapshot: Snapshot) -> list[Range]:
        (rows,) = connection.execute(
            f"SELECT count(*) FROM {self.relation}", self.params
        ).fetchone()
        if (count := self._count or min(PARTITIONS, rows // _LEAST_ROWS)) < 2:
            return []
        (cuts,) = connection.execute(
            f"SELECT (percentile_disc(%s::float8[]) WITHIN GROUP (ORDER BY {self.by}))::text[] "
            f"FROM {self.relation}",
            ([n / count for n in range(1, count)], *self.params),
        ).fetchone()
        bounds = [None, *dict.fromkeys(cuts or ()), None]
        ranges = _between(str(self.by), bounds, snapshot, rows * 100 // count)
        return [*ranges, Range(snapshot, f"{self.by} IS NULL")]


def _between(column: str, bounds: list[Any], snapshot: Snapshot, size: int) -> list[Range]:
    ranges = []
    for pair in pairwise(bounds):
        tests = {
            f"{column} {op} %s": x for op, x in zip((">=", "<"), pair, strict=True) if x is not None
        }
        condition = " AND ".join(tests) or f"{column} IS NOT NULL"
        ranges.append(Range(snapshot, condition, tuple(tests.values()), size))
    return ranges

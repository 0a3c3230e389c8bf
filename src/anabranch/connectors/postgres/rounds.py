"""Read a polled table from a position onwards.

More rows may come with the value that was read last. So a round first looks at the rows of that
value, which it tells apart by a digest of their primary key, or without one, of their columns.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from anabranch.base.errors import ReadError
from anabranch.base.system.postgres import PostgresServer, quoted
from anabranch.connectors.postgres.snapshots import EXACT_OUTPUT

_REMEMBERED = 1000
_PRIMARY_KEY = """
    SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
    WHERE indrelid = %s::regclass AND indisprimary ORDER BY attnum"""
_TIMESTAMPTZ = 1184
_START_AGAIN = "start the job under a new name, which reads every row again."


class ColumnPosition(NamedTuple):
    """Rows of one value are read in the order of their digests."""

    value: str | None = None
    floor: str = ""
    """Rows of that value with a smaller digest count as read."""
    digests: tuple[str, ...] = ()
    """The others that were read, so that a row which comes later with the same value is found."""
    columns: tuple[str, ...] | None = None
    """What the digests are made of. In format 1 it was the whole row, as the server prints it."""
    rows: int | None = None
    """How many rows of that value count as read. Format 1 did not say."""
    has_ties: bool = False
    """Whether two rows have ever had the same value."""


class PolledTable(Protocol):
    """What polling needs of a `PostgresSource`. The strings are quoted SQL."""

    server: PostgresServer
    relation: str
    columns: str
    by: str | None
    params: tuple[Any, ...]
    every: float
    endless: bool | None

    @property
    def table(self) -> str | None: ...
    def names(self, cursor: Any) -> list[str]: ...
    def naming_errors(self) -> AbstractContextManager[None]: ...


class Round:
    """Reads from a position up to the value `horizon`, within one transaction."""

    def __init__(
        self, source: PolledTable, connection: Any, position: ColumnPosition, horizon: str | None
    ) -> None:
        self._source, self._connection, self._horizon = source, connection, horizon
        self.position, self.is_done = position, False
        self._cursor: Any = None
        described = connection.execute(f"SELECT * FROM {source.relation} LIMIT 0", source.params)
        self._types = {column.name: column.type_code for column in described.description}
        key = connection.execute(_PRIMARY_KEY, [source.table]).fetchall() if source.table else []
        self._key = tuple(name for (name,) in key)
        self._columns = self._key or tuple(self._types)
        self._seen: Counter[str] = Counter()
        self._rank = 0
        self._queries = self._run_queries()
        self._names: list[str] | None = None

    def read(self, count: int) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        while names := self._names or next(self._queries, None):
            self._names, rows = names, self._cursor.fetchmany(count)
            records += self._take(names, rows)
            if len(rows) == count:
                return records
            self._names = None
            self.close()
        self.is_done = True
        return records

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()

    def _run_queries(self) -> Iterator[list[str]]:
        """Point the cursor at each set of rows in turn, and give the names of its columns."""
        by, value = self._source.by, self.position.value
        if value is not None:
            yield from self._read_ties()
        self._connection.execute(EXACT_OUTPUT)
        self._seen.clear()
        rank, digest = f"dense_rank() OVER (ORDER BY {by})", self._digest(self._columns)
        if value is None:
            yield self._select(rank, digest, f"{by} <= %s", self._horizon)
        else:
            yield self._select(rank, digest, f"{by} <= %s AND {by} > %s", self._horizon, value)

    def _read_ties(self) -> Iterator[list[str]]:
        """Look for more rows with the value that was read last."""
        source, old, tied = self._source, self.position, f"{self._source.by} = %s"
        if old.columns is not None:
            self._connection.execute(EXACT_OUTPUT)
        is_comparable = old.columns is None or set(old.columns) <= set(self._types)
        digest = self._digest(old.columns if is_comparable else self._columns)
        total, known = self._connection.execute(
            f"WITH _ties AS (SELECT {digest} AS _digest FROM {source.relation} WHERE {tied}) "
            "SELECT count(*), count(*) FILTER (WHERE _digest = ANY(%s::text[])) FROM _ties",
            (*source.params, old.value, list(old.digests)),
        ).fetchone()
        count = len(old.digests) if old.rows is None and not old.floor else old.rows
        is_unchanged = known == len(old.digests)
        if total == count and (is_unchanged or (not known and self._may_be_edited(total))):
            if not is_unchanged or old.columns != self._columns:
                self._remember_anew(total)
            return
        if not is_comparable and total:
            raise ReadError(
                f"{source} cannot tell which rows with the value {old.value} it has read, since "
                f"one of the columns {old.columns} is gone.\nPut the column back, or {_START_AGAIN}"
            )
        self._seen.update(old.digests)
        yield self._select("0", digest, f"{tied} AND {digest} >= %s", old.value, old.floor)
        if self.position.floor and self.position.rows is not None and total > self.position.rows:
            raise ReadError(
                f"{source} cannot tell which rows with the value {old.value} are new, since more "
                f"than {_REMEMBERED:,} share it.\nPoll by a column whose values differ, such as "
                f"an id, and {_START_AGAIN}"
            )
        self.position = self.position._replace(rows=total)

    def _may_be_edited(self, count: int) -> bool:
        """There are as many rows as were read, and none looks the same. Without a key, they are
        taken for the same rows, edited. But where ties occur, one row may well replace another."""
        by_key = self.position.columns == self._key
        return not by_key and (count > 1 or not self.position.has_ties)

    def _remember_anew(self, total: int) -> None:
        """Count every row of the last value as read."""
        source, value = self._source, self.position.value
        self._connection.execute(EXACT_OUTPUT)
        found = self._connection.execute(
            f"SELECT {self._digest(self._columns)} FROM {source.relation} WHERE {source.by} = %s "
            "ORDER BY 1",
            (*source.params, value),
        )
        floor, digests = _greatest([digest for (digest,) in found], "")
        has_ties = self.position.has_ties or total > 1
        self.position = ColumnPosition(value, floor, digests, self._columns, total, has_ties)

    def _select(self, rank: str, digest: str, condition: str, *values: Any) -> list[str]:
        """A row's `rank` numbers its value, where 0 is the value at the round's start. The value's
        text would not do, since equal values such as 1.0 and 1.00 may print differently."""
        source = self._source
        self._cursor = self._connection.cursor("rows")
        self._cursor.execute(
            f"SELECT {source.columns}, {rank} AS _ab_rank, ({source.by})::text AS _ab_value, "
            f"{digest} AS _ab_digest FROM {source.relation} WHERE {condition} "
            f"ORDER BY {source.by}, _ab_digest",
            (*source.params, *values),
        )
        return source.names(self._cursor)[:-3]

    def _digest(self, columns: tuple[str, ...] | None) -> str:
        fields = [
            quoted("_row", name) + " AT TIME ZONE 'UTC'" * (self._types[name] == _TIMESTAMPTZ)
            for name in columns or ()
        ]
        return f'left(md5(ROW({", ".join(fields) or "_row.*"})::text), 16) COLLATE "C"'

    def _take(self, names: list[str], rows: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
        """Give the rows that are new, and move the position past them."""
        if self._seen:
            rows = [row for row in rows if not self._was_read(row[-1])]
        if not rows:
            return []
        position, (rank, value, _) = self.position, rows[-1][-3:]
        has_ties = position.has_ties or rank - self._rank < len(rows)
        if rank != self._rank:
            position, self._rank = ColumnPosition(value, "", (), self._columns, 0), rank
        last = [row[-1] for row in rows[bisect_left(rows, rank, key=itemgetter(-3)) :]]
        floor, digests = _greatest(sorted([*position.digests, *last]), position.floor)
        count = None if position.rows is None else position.rows + len(last)
        self.position = position._replace(
            floor=floor, digests=digests, rows=count, has_ties=has_ties
        )
        return [dict(zip(names, row, strict=False)) for row in rows]

    def _was_read(self, digest: str) -> bool:
        """Rows may be identical, so each digest that is remembered stands for one row."""
        if was_read := self._seen[digest] > 0:
            self._seen[digest] -= 1
        return was_read


def _greatest(digests: list[str], floor: str) -> tuple[str, tuple[str, ...]]:
    """Give the new floor, and those of the sorted digests that are remembered."""
    floor = digests[-_REMEMBERED] if len(digests) > _REMEMBERED else floor
    return floor, tuple(digests[bisect_left(digests, floor) :])

"""Follow a table by a column that grows.

Transactions commit out of order: id 6 may be visible while id 5 is still being written. So each
round notes the greatest value and who is then writing to the table, and reads up to that value
only once those writers are done.
"""

import time
from bisect import bisect_left
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from anabranch.base.system.postgres import PostgresServer
from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.source import SourceBatch

_TRACK = "rows"
_REMEMBERED = 1000
_LONG_WAIT = 5.0
_WRITERS_POLL = 0.02
_WRITERS = """
    SELECT virtualtransaction, pid FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND granted AND (database, relation) IN (
        SELECT database, relation FROM pg_locks WHERE pid = pg_backend_pid())"""


class ColumnPosition(NamedTuple):
    """Rows of one value are read in the order of their digests."""

    value: str | None = None
    floor: str = ""
    """Rows of that value with a smaller digest count as read."""
    digests: tuple[str, ...] = ()
    """The others that were read, so that a row which comes later with the same value is found."""


class PolledTable(Protocol):
    """What `ColumnFollower` needs of a `PostgresSource`. The strings are quoted SQL."""

    server: PostgresServer
    relation: str
    columns: str
    by: str | None
    params: tuple[Any, ...]
    every: float
    endless: bool | None

    def names(self, cursor: Any) -> list[str]: ...
    def naming_errors(self) -> AbstractContextManager[None]: ...


class ColumnFollower(Follower):
    def __init__(self, source: PolledTable, positions: Positions) -> None:
        self._source, self._position = source, positions.get(_TRACK, ColumnPosition())
        self._announce = [] if positions else [TrackRecords(_TRACK, self._position)]
        with source.naming_errors():
            self._connection = source.server.connect()
        self._cursor: Any = None
        self._seen: Counter[str] = Counter()
        self._horizon: str | None = None
        self._writers: dict[str, int] | None = None
        self._due = self._noted_at = 0.0

    def poll(self, count: int, seconds: float) -> PollResult:
        pieces, self._announce = self._announce, []
        with self._source.naming_errors():
            if self._cursor is None:
                time.sleep(max(0.0, min(seconds, self._due - time.monotonic())))
                if seconds and time.monotonic() < self._due:
                    return PollResult(pieces)
                if not self._begin_round():
                    slow = time.monotonic() > self._noted_at + _LONG_WAIT
                    who = ", ".join(map(str, (self._writers or {}).values()))
                    why = f"{self._source} waits for the open transaction of process {who}"
                    return PollResult(pieces, [_TRACK], trouble=why if slow else None)
            rows = self._cursor.fetchmany(count)
            if records := self._take(rows):
                pieces.append(TrackRecords(_TRACK, self._position, [SourceBatch(records)]))
            if len(rows) == count:
                return PollResult(pieces, [_TRACK])
            self._cursor.close()
            self._connection.rollback()
        self._cursor, self._due = None, time.monotonic() + self._source.every
        return PollResult(pieces, ended=not self._source.endless)

    def close(self) -> None:
        self._connection.close()
        if self._cursor is not None:
            self._cursor.close()

    def _begin_round(self) -> bool:
        source, connection, position = self._source, self._connection, self._position
        by, relation = source.by, source.relation
        greatest = connection.execute(
            f"SELECT ({by})::text AS _text FROM {relation} WHERE {by} IS NOT NULL "
            f"ORDER BY {by} DESC LIMIT 1",
            source.params,
        ).fetchone()
        writing = dict(connection.execute(_WRITERS).fetchall())
        if self._writers is None:
            self._horizon, self._writers = greatest and greatest[0], writing
            self._noted_at = time.monotonic()
        self._writers = {name: pid for name, pid in self._writers.items() if name in writing}
        connection.rollback()
        if self._writers:
            time.sleep(_WRITERS_POLL)
            return False
        digest = 'left(md5(ROW(_row.*)::text), 16) COLLATE "C"'
        after = f"AND {by} >= %s AND ({by} > %s OR {digest} >= %s)" * (position.value is not None)
        values = (position.value, position.value, position.floor) if after else ()
        self._cursor = connection.cursor("rows")
        self._cursor.execute(
            f"SELECT {source.columns}, ({by})::text AS _value, {digest} AS _digest FROM {relation} "
            f"WHERE {by} <= %s {after} ORDER BY {by}, _digest",
            (*source.params, self._horizon, *values),
        )
        self._writers, self._seen = None, Counter(position.digests)
        return True

    def _take(self, rows: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
        names, records = self._source.names(self._cursor)[:-2], []
        value, floor, digests = (
            self._position.value,
            self._position.floor,
            list(self._position.digests),
        )
        for row in rows:
            if self._seen[row[-1]]:
                self._seen[row[-1]] -= 1
                continue
            if row[-2] != value:
                value, floor, digests = row[-2], "", []
            digests.append(row[-1])
            records.append(dict(zip(names, row, strict=False)))
        digests.sort()
        floor = digests[-_REMEMBERED] if len(digests) > _REMEMBERED else floor
        self._position = ColumnPosition(value, floor, tuple(digests[bisect_left(digests, floor) :]))
        return records

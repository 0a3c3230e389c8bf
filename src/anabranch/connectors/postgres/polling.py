"""Follow a table by a column that grows.

Transactions commit out of order: id 6 may be visible while id 5 is still being written. So each
round notes the greatest value and who is then writing to the table, and reads up to that value
only once those writers are done.
"""

import time

from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.postgres.rounds import ColumnPosition, PolledTable, Round
from anabranch.connectors.postgres.session import Session
from anabranch.connectors.postgres.snapshots import EXACT_OUTPUT, LOCKED_TABLES
from anabranch.connectors.source import SourceBatch

_TRACK = "rows"
_LONG_WAIT = 5.0
_WRITERS_POLL = 0.02
_WRITERS = f"""
    SELECT virtualtransaction, pid FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND granted AND relation IN ({LOCKED_TABLES})
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class ColumnFollower(Follower):
    def __init__(self, source: PolledTable, positions: Positions) -> None:
        self._source, self._position = source, positions.get(_TRACK, ColumnPosition())
        self._announce = [] if positions else [TrackRecords(_TRACK, self._position)]
        with source.naming_errors():
            self._session = Session(source.server)
        self._round: Round | None = None
        self._horizon: str | None = None
        self._writers: dict[str, int | None] | None = None
        self._due = self._noted_at = 0.0

    def poll(self, count: int, seconds: float) -> PollResult:
        pieces, self._announce = self._announce, []
        with self._source.naming_errors():
            if self._round is None:
                time.sleep(max(0.0, min(seconds, self._due - time.monotonic())))
                if seconds and time.monotonic() < self._due:
                    return PollResult(pieces)
                if not self._writers_are_done():
                    return PollResult(pieces, [_TRACK], trouble=self._why_waiting())
                self._session.begin("REPEATABLE READ")
                connection = self._session.connection
                self._round = Round(self._source, connection, self._position, self._horizon)
            records = self._round.read(count)
            if self._round.position != self._position:
                self._position = self._round.position
                pieces.append(TrackRecords(_TRACK, self._position, [SourceBatch(records)]))
            if not self._round.is_done:
                return PollResult(pieces, [_TRACK])
            self._session.connection.rollback()
        self._round, self._due = None, time.monotonic() + self._source.every
        return PollResult(pieces, ended=not self._source.endless)

    def close(self) -> None:
        self._session.close()
        if self._round is not None:
            self._round.close()

    def _writers_are_done(self) -> bool:
        source, by = self._source, self._source.by
        self._session.begin("READ COMMITTED", EXACT_OUTPUT)
        connection = self._session.connection
        greatest = connection.execute(
            f"SELECT ({by})::text AS _text FROM {source.relation} WHERE {by} IS NOT NULL "
            f"ORDER BY {by} DESC LIMIT 1",
            source.params,
        ).fetchone()
        writing = dict(connection.execute(_WRITERS).fetchall())
        connection.rollback()
        if not self._writers:
            self._horizon, self._writers = greatest and greatest[0], writing
            self._noted_at = time.monotonic()
        self._writers = {name: writing[name] for name in self._writers if name in writing}
        if self._writers:
            time.sleep(_WRITERS_POLL)
        return not self._writers

    def _why_waiting(self) -> str | None:
        if time.monotonic() < self._noted_at + _LONG_WAIT:
            return None
        who = [
            f"the open transaction of process {pid}" if pid else "a prepared transaction"
            for pid in (self._writers or {}).values()
        ]
        return f"{self._source} waits for {' and '.join(who)}"

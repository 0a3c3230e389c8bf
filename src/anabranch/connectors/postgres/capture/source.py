"""The changes of PostgreSQL tables, as a source."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch.base.errors import ReadError, UnavailableError, UsageError
from anabranch.base.system.postgres import PostgresServer, TableArgument, quoted, table_parts
from anabranch.connectors.changes import Change
from anabranch.connectors.following import Follower, Positions, Share
from anabranch.connectors.postgres.capture import catalog
from anabranch.connectors.postgres.capture.copying import CopySnapshot
from anabranch.connectors.postgres.capture.decoding import decoded
from anabranch.connectors.postgres.capture.follower import TRACK, Captured, ChangeFollower
from anabranch.connectors.postgres.capture.slot import Slot, check_server, slot_name
from anabranch.connectors.source import BATCH, BatchSource, SourceBatch

_LAG_SECONDS = 1.0
"""A job's status asks the server this often at most."""


class ChangeSource(BatchSource[Change[dict[str, Any]]]):
    """Rows and their changes. See `ab.read_postgres_changes` for the options."""

    polled = True
    shape = "PostgreSQL's changes"

    def __init__(
        self,
        url: str,
        tables: str | Sequence[TableArgument],
        *,
        follow: bool | None = None,
        publication: str | None = None,
    ) -> None:
        self._server = PostgresServer(url)
        given = [tables] if isinstance(tables, str) else tables
        if not isinstance(given, Sequence) or not given:
            raise UsageError(f'tables must be a list such as ["orders"], not {tables!r:.60}.')
        self._names = {".".join(parts): parts for parts in map(table_parts, given)}
        if publication is not None:
            quoted(publication)
        self._publication, self.endless = publication, follow
        self._lag: tuple[float, int | None] | None = None

    def __str__(self) -> str:
        return f"read_postgres_changes({', '.join(self._names)})"

    def partitions(self) -> list[None]:
        """A batch job gets the rows that exist, and needs no slot."""
        return [None]

    def batches(self, partition: None) -> Iterator[SourceBatch]:
        with (
            self._naming_errors(),
            contextlib.closing(CopySnapshot(self._server, self._names, at_wal=False)) as snapshot,
        ):
            for table in snapshot.tables.values():
                relation, copy = snapshot.copy(table, None)
                while not copy.has_ended:
                    yield SourceBatch(decoded([(relation, x) for x in copy.receive(BATCH, 1.0)]))

    def parse_text(self, batch: SourceBatch) -> Iterable[SourceBatch]:
        return [SourceBatch(decoded(batch.records))]

    def first_positions(self, shares: Sequence[Share]) -> list[Positions]:
        """Refuse a wrong server or table at once. If the server is down, the job waits for it."""
        with contextlib.suppress(UnavailableError), self._connection() as connection:
            check_server(self._server, connection)
            tables = catalog.find_tables(connection, self._names)
            for table in tables:
                catalog.check_identity(connection, table)
            Slot(connection, shares[0].token, self._publication).published(tables)
        return [{} for _ in shares]

    def follower(self, share: Share, positions: Positions) -> Follower:
        is_endless = self.endless is not False
        captured = Captured(str(self), self._server, self._names, self._publication, is_endless)
        return ChangeFollower(captured, share.token, positions.get(TRACK))

    def kept_on_server(self, token: str) -> str:
        return f"the replication slot {slot_name(token)} in {self._server.address}"

    def server_lag(self, token: str) -> int | None:
        if self._lag is None or time.monotonic() > self._lag[0] + _LAG_SECONDS:
            lag = None
            with contextlib.suppress(UnavailableError, ReadError), self._connection() as connection:
                lag = Slot(connection, token, self._publication).lag()
            self._lag = time.monotonic(), lag
        return self._lag[1]

    def leave_server(self, token: str) -> None:
        with self._connection() as connection:
            Slot(connection, token, self._publication).drop()

    def _naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._server.naming_errors(ReadError, f"{self} cannot be read")

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        with self._naming_errors():
            connection = self._server.connect(autocommit=True, prepare_threshold=None)
            with contextlib.closing(connection):
                yield connection

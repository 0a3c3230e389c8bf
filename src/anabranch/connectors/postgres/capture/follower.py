"""Give the rows that exist as inserts, and then every change, with no gap and no overlap.

What has been given always equals the tables at one place in the WAL, as far as they are copied. A
copy that was interrupted has lost its snapshot. So the follower takes a new one, first gives the
changes up to that for the rows that it has copied, and then copies the rest from it.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anabranch.base.errors import ReadError, UnavailableError
from anabranch.base.sizes import MB
from anabranch.base.system.postgres import PostgresServer, library, timeouts
from anabranch.connectors.following import Follower, PollResult, TrackRecords
from anabranch.connectors.postgres.capture import catalog
from anabranch.connectors.postgres.capture.catalog import Table
from anabranch.connectors.postgres.capture.copying import CopySnapshot, TextKey
from anabranch.connectors.postgres.capture.decoding import (
    Announced,
    Encoded,
    Relation,
    decoder_for,
    table_of,
)
from anabranch.connectors.postgres.capture.slot import Slot, check_server
from anabranch.connectors.postgres.capture.stream import CopyOut, ReplicationStream
from anabranch.connectors.postgres.capture.wal import WalPlace, WalReader
from anabranch.connectors.postgres.capture.watch import ConnectionWatch
from anabranch.connectors.source import EncodedBatch

TRACK = "changes"
_CHECK_EVERY = 5.0
_IDLE_SECONDS, _IDLE_BYTES = 10.0, 16 * MB
"""While other tables fill the WAL, the position is stored this often, or after this much."""


class TableProgress(NamedTuple):
    oid: int
    columns: tuple[tuple[str, str], ...]
    numbers: tuple[tuple[str, int], ...]
    """The name and the number of every column that it has had."""
    key: tuple[str, ...]
    is_copied: bool = False
    last: TextKey | None = None
    """The last key that was copied. Without one, the copy must begin again, after a truncate."""


class CapturePosition(NamedTuple):
    place: WalPlace
    tables: dict[str, TableProgress]
    """Those of which something has been given."""


class Captured(NamedTuple):
    """What a follower needs of its source."""

    shown: str
    server: PostgresServer
    names: Mapping[str, Sequence[str]]
    publication: str | None
    is_endless: bool


class ChangeFollower(Follower):
    def __init__(self, source: Captured, token: str, position: CapturePosition | None) -> None:
        self._source, self._given = source, position
        self._place = position.place if position else None
        self._progress = dict(position.tables) if position else {}
        self._wal: WalReader | None = None
        self._snapshot: CopySnapshot | None = None
        self._copy: tuple[Table, Relation, CopyOut] | None = None
        self._gaps: list[str] = []
        self._warnings: list[str] = []
        self._given_at = self._checked_at = time.monotonic()
        with self._naming_errors(), contextlib.ExitStack() as on_error:
            self._control = source.server.connect(autocommit=True, prepare_threshold=None)
            on_error.callback(self._control.close)
            self._control.execute("; ".join(f"SET {n} = 0" for n in timeouts(self._control)))
            check_server(source.server, self._control)
            self._slot = Slot(self._control, token, source.publication)
            self._compare_with_server()
            self._wal_end = self._slot.end_of_wal()
            """Until it has read this far, it is behind."""
            self._watch = ConnectionWatch(self._control, self._stop_reading)
            on_error.pop_all()

    def poll(self, count: int, seconds: float) -> PollResult:
        with self._naming_errors(), self._watch.paused():
            records = self._next_records(count, seconds)
            has_more = self._wal is not None and self._wal.has_more
        assert self._place is not None
        has_caught_up = not self._pending() and self._place.lsn >= self._wal_end
        has_ended = has_caught_up and not self._source.is_endless
        position = CapturePosition(self._place, dict(self._progress))
        pieces = []
        if records or has_ended or self._is_worth_storing(position):
            pieces = [TrackRecords(TRACK, position, [EncodedBatch(records)] * bool(records))]
            self._given, self._given_at = position, time.monotonic()
        is_behind = not has_caught_up or has_more
        gaps, warnings, self._gaps, self._warnings = self._gaps, self._warnings, [], []
        return PollResult(pieces, [TRACK] * is_behind, has_ended, None, gaps, warnings)

    def committed(self) -> None:
        with contextlib.suppress(library().Error), self._watch.paused():  # the next poll raises it
            if self._wal is not None and self._given is not None:
                self._wal.stream.confirm(self._given.place.lsn)

    def close(self) -> None:
        self._watch.stop()
        self._stop_reading()
        if self._snapshot is not None:
            self._snapshot.close()
        self._control.close()

    def _naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._source.server.naming_errors(ReadError, f"{self._source.shown} cannot be read")

    def _is_worth_storing(self, position: CapturePosition) -> bool:
        if self._given is None or position.tables != self._given.tables:
            return True
        waited, moved = (
            time.monotonic() - self._given_at,
            position.place.lsn - self._given.place.lsn,
        )
        return moved > 0 and waited >= (1.0 if moved >= _IDLE_BYTES else _IDLE_SECONDS)

    # The tables

    def _compare_with_server(self) -> None:
        tables = catalog.find_tables(self._control, self._source.names)
        self._tables, self._is_published = {table.name: table for table in tables}, False
        if self._place is not None:
            self._slot.check(self._place.lsn)
        published = self._slot.published(tables)
        for name, progress in self._progress.items():
            if (table := self._tables.get(name)) is None:
                self._begin_again(name, None)
            elif table.oid != progress.oid or table.oid not in published:
                self._begin_again(name, "was replaced, or was taken out of the publication")
            elif not progress.is_copied and progress.key != table.key_names:
                self._begin_again(name, "got another key while it was being copied")

    def _check_tables(self, tables: Iterable[Table]) -> None:
        """No message says that a table was dropped and made anew."""
        self._checked_at, tables = time.monotonic(), list(tables)
        published = self._slot.published(tables)
        for table in tables:
            known = self._tables[table.name]
            has_changed = table.oid != known.oid or table.key != known.key
            if has_changed or table.oid not in published:
                raise UnavailableError(f"The table {table.name} was replaced or altered.")

    def _begin_again(self, name: str, why: str | None) -> None:
        progress = self._progress[name]
        if why and (progress.is_copied or progress.last):
            self._warnings.append(f"The table {name} {why}. It is copied again, after a truncate.")
        self._progress[name] = progress._replace(is_copied=False, last=None)

    def _pending(self) -> list[str]:
        """Give the tables that are yet to be copied. One that has been begun comes first."""
        names = [
            n for n in self._tables if n not in self._progress or not self._progress[n].is_copied
        ]
        return sorted(names, key=lambda name: not self._is_followed(name))

    def _is_followed(self, name: str) -> bool:
        progress = self._progress.get(name)
        return progress is not None and (progress.is_copied or progress.last is not None)

    def _note_columns(self, table: Table, columns: tuple[tuple[str, str], ...]) -> None:
        progress = self._progress[table.name]
        numbers = catalog.column_numbers(self._control, table)
        replaced = [
            name for name, number in progress.numbers if numbers.get(name, number) != number
        ]
        old, new = dict(progress.columns), dict(columns)
        self._gaps += catalog.unseen_changes(self._control, table, old, new, replaced)
        numbers = dict(progress.numbers) | numbers
        self._progress[table.name] = progress._replace(columns=columns, numbers=(*numbers.items(),))

    def _next_records(self, count: int, seconds: float) -> list[Encoded]:
        if self._given is not None and self._given.tables != self._progress:
            return []  # what must be copied again is stored before the publication changes
        if not self._is_published:
            self._slot.publish(list(self._tables.values()), is_new=self._place is None)
            self._is_published = True
        if self._place is None:
            self._place = WalPlace(self._slot.create())
            return []
        if time.monotonic() >= self._checked_at + _CHECK_EVERY:
            self._check_tables(catalog.find_tables(self._control, self._source.names))
        if not self._pending():
            return self._read_wal(
                count, seconds, math.inf if self._source.is_endless else self._wal_end
            )
        if self._snapshot is None:
            self._snapshot = CopySnapshot(self._source.server, self._source.names, at_wal=True)
            self._check_tables(self._snapshot.tables.values())
        if not any(map(self._is_followed, self._tables)):
            self._place = WalPlace(max(self._place.lsn, self._snapshot.lsn))
        if self._place.lsn < self._snapshot.lsn:
            changes = self._read_wal(count, seconds, self._snapshot.lsn)
            return self._of_copied_rows(changes, self._snapshot)
        self._stop_reading()
        return self._copy_rows(count, seconds, self._snapshot)

    # Changes

    def _read_wal(self, count: int, seconds: float, end: float) -> list[Encoded]:
        assert self._place is not None
        if self._wal is None:
            stream = ReplicationStream(self._source.server, self._slot, self._place.lsn)
            self._wal = WalReader(stream, self._place, end, self._relate)
        if not self._wal.has_more and (end < math.inf or self._place.lsn < self._wal_end):
            self._wal.stream.report(ask=True)
        changes = self._wal.read(count, seconds)
        self._place = self._wal.place
        return changes

    def _stop_reading(self) -> None:
        if self._wal is not None:
            self._wal.stream.close()
            self._wal = None

    def _relate(self, message: Announced) -> Relation | None:
        table = next((table for table in self._tables.values() if table.oid == message.oid), None)
        if table is None or not self._is_followed(table.name):
            return None
        self._note_columns(table, columns := catalog.typed(self._control, message.columns))
        key = table.key_names
        if message.key is not None and set(message.key) != set(key):
            key = message.key
        key = key if set(key) <= dict(columns).keys() else ()
        return Relation(table.name, columns, key, table.unique)

    def _of_copied_rows(self, changes: list[Encoded], snapshot: CopySnapshot) -> list[Encoded]:
        """Of the table that is partly copied, the new snapshot will give the other rows."""
        name = self._pending()[0]
        if self._is_followed(name) and (last := self._progress[name].last) is not None:
            if (kept := snapshot.of_copied_rows(changes, self._tables[name], last)) is None:
                self._begin_again(name, "had a row's key changed while it was being copied")
            changes = changes if kept is None else kept
        return [change for change in changes if self._is_followed(table_of(change))]

    # The rows that exist

    def _copy_rows(self, count: int, seconds: float, snapshot: CopySnapshot) -> list[Encoded]:
        records = [] if self._copy else self._begin_copy(self._pending()[0], snapshot)
        assert self._copy is not None
        table, relation, copy = self._copy
        lines = copy.receive(count, seconds or _CHECK_EVERY)
        last = decoder_for(relation, True).change(lines[-1]).key if lines else None
        progress = self._progress[table.name]
        self._progress[table.name] = progress._replace(
            is_copied=copy.has_ended, last=None if copy.has_ended else last or progress.last
        )
        if copy.has_ended:
            self._copy = None
        if not self._pending():
            snapshot.close()
            self._snapshot = None
        return records + [(relation, line) for line in lines]

    def _begin_copy(self, name: str, snapshot: CopySnapshot) -> list[Encoded]:
        table, progress = snapshot.tables[name], self._progress.get(name)
        relation, copy = snapshot.copy(table, progress.last if progress else None)
        self._copy = table, relation, copy
        if self._is_followed(name):
            self._note_columns(table, relation.columns)
            return []
        numbers = tuple(catalog.column_numbers(self._control, table).items())
        self._progress[name] = TableProgress(table.oid, relation.columns, numbers, relation.key)
        return [(None, decoder_for(relation).make("truncate", None, None))] if progress else []

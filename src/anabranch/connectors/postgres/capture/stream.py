"""Receive what COPY sends, and speak the replication protocol, which is a COPY in both directions.

psycopg has no interface for the second, so both go through its wrapper of libpq.
"""

import selectors
import struct
import time
from typing import Any

from anabranch.base.errors import UnavailableError
from anabranch.base.sizes import MB
from anabranch.base.system.postgres import PostgresServer, library, quoted, timeouts
from anabranch.connectors.postgres.capture.loading import SETTINGS
from anabranch.connectors.postgres.capture.slot import Slot, replication_connection

MOST_BYTES = 4 * MB
"""About this much is passed on at once."""
_REPORT_EVERY = 5.0
_YEAR_2000 = 946_684_800


class CopyOut:
    def __init__(self, connection: Any, command: str) -> None:
        self._link, self.has_ended = connection.pgconn, False
        self._link.send_query(command.encode())
        self.flush()
        self._check_result()

    def receive(self, count: int, seconds: float) -> list[bytes]:
        """Give up to `count` messages, waiting up to `seconds` for the first."""
        link, messages, size = self._link, list[bytes](), 0
        take, has_waited = link.get_copy_data, False
        while len(messages) < count and size < MOST_BYTES and not self.has_ended:
            length, data = take(1)
            if length > 0:
                messages.append(bytes(data))
                size, has_waited = size + length, False
            elif length < 0:
                self.has_ended = True
                self._check_result()
                self._check_result()
            elif has_waited and not self._is_ready(
                selectors.EVENT_READ, 0 if messages else seconds
            ):
                break
            else:
                link.consume_input()
                has_waited = True
        return messages

    def send(self, data: bytes) -> None:
        while not self._link.put_copy_data(data):
            self._is_ready(selectors.EVENT_WRITE, None)
        self.flush()

    def flush(self) -> None:
        while self._link.flush():
            self._is_ready(selectors.EVENT_WRITE, None)

    def _check_result(self) -> None:
        while self._link.is_busy():
            self._is_ready(selectors.EVENT_READ, None)
            self._link.consume_input()
        psycopg, result = library(), self._link.get_result()
        if result is not None and result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)

    def _is_ready(self, event: int, seconds: float | None) -> bool:
        with selectors.PollSelector() as selector:
            selector.register(self._link.socket, event)
            return bool(selector.select(seconds))


class ReplicationStream:
    """Transactions come whole, in the order of their commits, from the one after `lsn`."""

    def __init__(self, server: PostgresServer, slot: Slot, lsn: int) -> None:
        self._connection = replication_connection(server)
        try:
            lifted = [f"{name} = 0" for name in timeouts(self._connection)]
            self._connection.execute("; ".join(f"SET {s}" for s in (*SETTINGS, *lifted)))
            names = quoted(slot.publication).replace("%%", "%").replace("'", "''")
            self._copy = CopyOut(
                self._connection,
                f"START_REPLICATION SLOT {slot.name} LOGICAL {lsn >> 32:X}/{lsn & 0xFFFFFFFF:X} "
                f"(proto_version '1', publication_names '{names}')",
            )
        except BaseException:
            self.close()
            raise
        self.received, self._confirmed = lsn, 0
        self._report_at = time.monotonic() + _REPORT_EVERY

    def receive(self, count: int, seconds: float) -> list[bytes]:
        if time.monotonic() >= self._report_at:
            self.report()
        messages = self._copy.receive(count, seconds)
        if self._copy.has_ended and not messages:
            raise UnavailableError("PostgreSQL does not answer: it has shut down.")
        return messages

    def confirm(self, lsn: int) -> None:
        """Let the slot advance, and the server free the WAL before this place."""
        if lsn > self._confirmed and not self._copy.has_ended:
            self._confirmed = lsn
            self._send(lsn, False)

    def report(self, *, ask: bool = False) -> None:
        """Say what has been received. With `ask`, the server says how far it has read.

        It names nothing as flushed, or a server that shuts down would wait for the store.
        """
        if not self._copy.has_ended:
            self._send(0, ask)

    def close(self) -> None:
        self._connection.close()

    def _send(self, flushed: int, ask: bool) -> None:
        now, received = int((time.time() - _YEAR_2000) * 1e6), max(self.received, flushed)
        self._copy.send(struct.pack(">cQQQq?", b"r", received, flushed, 0, now, ask))
        self._report_at = time.monotonic() + _REPORT_EVERY

"""Read changes from the replication stream, and keep count of how far they go."""

import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from anabranch.connectors.postgres.capture.decoding import (
    DELETE,
    HEADER,
    INSERT,
    UPDATE,
    Announced,
    Encoded,
    Relation,
    announced,
    decoder_for,
)
from anabranch.connectors.postgres.capture.stream import MOST_BYTES, ReplicationStream

_KEEPALIVE, _BEGIN, _COMMIT, _RELATION, _TRUNCATE = b"kBCRT"
_ROW_CHANGES = (INSERT, UPDATE, DELETE)
_OID = slice(HEADER + 1, HEADER + 5)


class WalPlace(NamedTuple):
    lsn: int
    """Every transaction whose commit begins before this has been given whole."""
    commit: int = 0
    """Where the commit of the next one begins, if a part of it has been given."""
    messages: int = 0
    """How many are in that part. The server sends a transaction again from its start."""


class WalReader:
    """`relate` gives None for a table whose changes are not wanted."""

    def __init__(
        self,
        stream: ReplicationStream,
        place: WalPlace,
        end: float,
        relate: Callable[[Announced], Relation | None],
    ) -> None:
        self.stream, self._end, self._relate = stream, end, relate
        self._lsn, self._commit, self._given = place
        self._seen: int | None = None
        """The messages of the open transaction so far. None between transactions."""
        self._relations: dict[bytes, Relation | None] = {}
        self.has_more = False

    @property
    def place(self) -> WalPlace:
        return WalPlace(self._lsn, self._commit, max(self._given, self._seen or 0))

    def read(self, count: int, seconds: float) -> list[Encoded]:
        """Give at most about `count` changes, waiting up to `seconds` for the first."""
        changes, size, until = list[Encoded](), 0, time.monotonic() + seconds
        while len(changes) < count and self._lsn < self._end:
            wait = 0.0 if changes else max(0.0, until - time.monotonic())
            messages = self.stream.receive(max(16, count - len(changes)), wait)
            self._take(messages, changes)
            size += sum(map(len, messages))
            self.has_more = bool(messages)
            if not messages or size >= MOST_BYTES or (not changes and not wait):
                break
        return changes

    def _take(self, messages: list[bytes], changes: list[Encoded]) -> None:
        relations, seen, given = self._relations, self._seen or 0, self._given
        is_open = self._seen is not None
        for message in messages:
            if message[0] == _KEEPALIVE:
                self._keep_alive(message, is_open)
            elif (kind := message[HEADER]) in _ROW_CHANGES:
                seen += 1
                if seen > given and (relation := relations[message[_OID]]):
                    changes.append((relation, message))
            elif kind == _BEGIN:
                (commit,) = struct.unpack_from(">Q", message, HEADER + 1)
                if commit >= self._end:
                    self._lsn = max(self._lsn, int(self._end))
                    break
                given = given if commit == self._commit else 0
                self._commit, seen, is_open = commit, 0, True
            elif kind == _COMMIT:
                self._lsn = max(self._lsn, *struct.unpack_from(">Q", message, HEADER + 10))
                self._commit, given, is_open = 0, 0, False
            elif kind == _RELATION:
                relations[message[_OID]] = self._relate(announced(message))
            elif kind == _TRUNCATE and (seen := seen + 1) > given:
                changes += self._truncates(message)
        self._seen, self._given = seen if is_open else None, given
        self.stream.received = max(self.stream.received, self._lsn)

    def _keep_alive(self, message: bytes, is_open: bool) -> None:
        """It says how far the server has read, which is past the changes of other tables."""
        read_to, _, wants_answer = struct.unpack_from(">Qq?", message, 1)
        self.stream.received = max(self.stream.received, read_to)
        if not is_open:
            self._lsn = max(self._lsn, int(min(read_to, self._end)))
        if wants_answer:
            self.stream.report()

    def _truncates(self, message: bytes) -> list[Encoded]:
        oids = (message[at : at + 4] for at in range(HEADER + 6, len(message), 4))
        wanted = filter(None, map(self._relations.__getitem__, oids))
        return [(None, decoder_for(relation).make("truncate", None, None)) for relation in wanted]

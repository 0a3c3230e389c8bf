"""Turn pgoutput's messages, and the lines of COPY, into changes.

A follower passes them on as they came, each with its table's `Relation`, because bytes are cheap to
store. They are decoded in the reader's turn.
"""

import functools
import re
import struct
from typing import Any, NamedTuple

from anabranch.connectors.changes import Change, Op, TableName
from anabranch.connectors.postgres.capture.loading import Loader, loaded, loader_for

HEADER = 25
"""The bytes that the replication protocol puts before each of pgoutput's messages."""
INSERT, UPDATE, DELETE = b"IUD"
_NEW, _OLD_KEY, _TEXT, _NULL = b"NKtn"
_FIRST_TUPLE = HEADER + 5
_unpack_length = struct.Struct(">i").unpack_from
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}

Row = dict[str, Any]


class Relation(NamedTuple):
    """A table as it was when a row was sent."""

    name: str
    columns: tuple[tuple[str, str], ...]
    """Names and types."""
    key: tuple[str, ...]
    unique: tuple[tuple[str, ...], ...]
    is_copied: bool = False
    """Whether its rows are lines of COPY, and not messages."""


class Announced(NamedTuple):
    """pgoutput's Relation message."""

    oid: int
    columns: list[tuple[str, int, int]]
    """Each one's name, and its type's oid and modifier."""
    key: tuple[str, ...] | None
    """None under REPLICA IDENTITY FULL."""


def announced(message: bytes) -> Announced:
    (oid,) = struct.unpack_from(">I", message, HEADER + 1)
    _, _, rest = message[HEADER + 5 :].split(b"\0", 2)
    identity, count = struct.unpack_from(">cH", rest)
    columns, key, at = [], [], 3
    for _ in range(count):
        end = rest.index(b"\0", at + 1)
        name = rest[at + 1 : end].decode()
        type_oid, modifier = struct.unpack_from(">Ii", rest, end + 1)
        columns.append((name, type_oid, modifier))
        key += [name] * (rest[at] & 1)
        at = end + 9
    return Announced(oid, columns, None if identity == b"f" else tuple(key))


class Decoder:
    """With `as_text`, the values stay as PostgreSQL's text."""

    def __init__(self, relation: Relation, as_text: bool = False) -> None:
        self.table = TableName(relation.name)
        self.table.columns, self.table.key = dict(relation.columns), relation.key
        self.table.unique, self._key = relation.unique, relation.key
        self._loaders: list[tuple[str, Loader]] = [
            (name, bytes.decode if as_text else loader_for(kind)) for name, kind in relation.columns
        ]
        self.change = self._from_line if relation.is_copied else self._from_message

    def make(self, op: Op, before: Row | None, after: Row | None) -> Change[Row]:
        row = after or before
        key = tuple(map(row.get, self._key)) if row and self._key else None
        return Change(op, self.table, key, before, after)

    def _from_line(self, line: bytes) -> Change[Row]:
        cells: list[Any] = line[:-1].split(b"\t")
        if b"\\" in line:
            cells = list(map(_unescaped, cells))
        row = {
            name: None if cell is None else loaded(load, cell)
            for (name, load), cell in zip(self._loaders, cells, strict=True)
        }
        return self.make("insert", None, row)

    def _from_message(self, message: bytes) -> Change[Row]:
        kind, before, at = message[HEADER], None, _FIRST_TUPLE
        if kind == INSERT:
            return self.make("insert", None, self._row(message, at, None)[0])
        if message[at] != _NEW:
            is_only_key = message[at] == _OLD_KEY
            before, at = self._row(message, at, None)
            before = {name: before[name] for name in self._key} if is_only_key else before
        if kind == DELETE:
            return self.make("delete", before, None)
        return self.make("update", before, self._row(message, at, before)[0])

    def _row(self, message: bytes, at: int, before: Row | None) -> tuple[Row, int]:
        """A large value that has not changed is not sent. It is taken from `before`, if there."""
        row: Row = {}
        at += 3
        for name, load in self._loaders:
            if (form := message[at]) == _TEXT:
                start = at + 5
                at = start + _unpack_length(message, at + 1)[0]
                try:
                    row[name] = load(message[start:at])
                except (ValueError, OverflowError, RecursionError):
                    row[name] = loaded(load, message[start:at])
                continue
            at += 1
            if form == _NULL:
                row[name] = None
            elif before and name in before:
                row[name] = before[name]
        return row, at


decoder_for = functools.lru_cache(256)(Decoder)


def _unescaped(cell: bytes) -> bytes | None:
    if cell == b"\\N":
        return None
    return _ESCAPE.sub(lambda found: _ESCAPED.get(found[1], found[1]), cell)


Encoded = tuple[Relation, bytes] | tuple[None, Change[Row]]
"""One change, as a follower gives it."""


def table_of(record: Encoded) -> str:
    return record[1].table if record[0] is None else record[0].name


def decoded(records: list[Any]) -> list[Change[Row]]:
    changes, last, decode = [], None, _as_it_is
    for relation, data in records:
        if relation is not last:
            last, decode = relation, decoder_for(relation).change if relation else _as_it_is
        changes.append(decode(data))
    return changes


def _as_it_is(change: Any, /) -> Any:
    return change

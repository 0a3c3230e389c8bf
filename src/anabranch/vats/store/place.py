"""Where a store is: a folder, or a schema in PostgreSQL."""

import contextlib
import os
import re
from typing import Any, Protocol

from anabranch.base.errors import UsageError
from anabranch.vats.store.database import Cursor, Database, Fill
from anabranch.vats.store.folders import Folder
from anabranch.vats.store.schema import table_names

Word = dict[str, Any]
_ROWS_AT_ONCE_BYTES = 1 << 22


class Ownership(Protocol):
    """Being the owner. It is lost with the process, however that ends."""

    def leave_word(self, hosts: list[Any]) -> None: ...
    def release(self) -> None: ...


class Place(Protocol):
    """It pickles, password and all, for the hosts."""

    home: str
    """Its one spelling, with no password."""
    is_shared: bool
    """Can other machines reach it?"""
    grace: float
    """For how many seconds trouble is taken as passing, and nobody's wait fails of it."""

    def own(self) -> Ownership: ...

    def create(self, fill: Fill | None = None) -> None:
        """Make the store, whole or not at all, unless it is there. To `fill` it, it must not be."""

    def open(self, user: str = "", patience: float = 0.0) -> Database:
        """`user` is for `evict`. A read waits for `patience` seconds for a server to come back."""

    def word(self) -> Word | None:
        """Give what the owner last said of itself, or None if there is no owner."""


def place_of(store: "str | os.PathLike[str]") -> Place:
    path = os.fspath(store) if isinstance(store, str | os.PathLike) else None
    if not path or not isinstance(path, str) or "\0" in path:
        raise UsageError(f'A store is a folder, such as "state/", or a URL, not {store!r}.')
    if path.strip().startswith(("postgresql://", "postgres://")):
        from anabranch.vats.store.postgres_schema import Schema

        return Schema(path.strip())
    if re.search(r"(^|\s)(host|dbname|user|password)\s*=|^postgres(ql)?:", path):
        raise UsageError('Give PostgreSQL as a str, such as "postgresql://user@host/database".')
    if scheme := re.match(r"\s*([\w+]+):/", path):
        raise UsageError(f"A store is a folder or a postgresql:// URL, not a {scheme[1]}:// URL.")
    return Folder(path)


def backup(store: "str | os.PathLike[str]", destination: "str | os.PathLike[str]") -> None:
    """Copy one moment of a store, running or not, to a folder or a schema that is new or empty."""
    target = place_of(destination)
    with contextlib.closing(place_of(store).open()) as source:
        source.check()
        with source.snapshot():
            target.create(lambda sql: _copy(source, sql))


def _copy(source: Database, sql: Cursor) -> None:
    sql.execute("DELETE FROM cluster")
    for table in table_names():
        rows, size = [], 0
        for row in source.scan(f"SELECT * FROM {table}"):
            rows.append(row)
            size += 100 + sum(len(value) for value in row if isinstance(value, bytes))
            if size > _ROWS_AT_ONCE_BYTES:
                _insert(sql, table, rows)
                rows, size = [], 0
        _insert(sql, table, rows)


def _insert(sql: Cursor, table: str, rows: list[Any]) -> None:
    if rows:
        sql.executemany(f"INSERT INTO {table} VALUES (?{', ?' * (len(rows[0]) - 1)})", rows)

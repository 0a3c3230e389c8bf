"""Copy a store, from either kind of place to either."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from anabranch.vats.store.database import Cursor, Database
from anabranch.vats.store.place import StorePlace, place_of
from anabranch.vats.store.schema import FORMAT, table_names
from anabranch.vats.store.upgrading import upgrade

_ROWS_AT_ONCE_BYTES = 1 << 22


def backup(store: "str | os.PathLike[str]", destination: "str | os.PathLike[str]") -> None:
    """Copy one moment of a store, running or not, to a folder or a schema that is new or empty.

    The copy has the same format, so the release that wrote the store can open it too.
    """
    copy_store(place_of(store), place_of(destination))


def copy_store(place: StorePlace, target: StorePlace) -> None:
    with contextlib.closing(place.open()) as source:
        source.check()
        with source.snapshot():
            target.create(lambda sql: _copy(source, sql), source.format)


def _copy(source: Database, sql: Cursor) -> None:
    sql.execute("DELETE FROM cluster")
    for table in table_names(source.format):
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


@contextlib.contextmanager
def in_todays_format(place: StorePlace) -> Iterator[StorePlace]:
    """For reading: give the store, or if it has an older format, an upgraded temporary copy."""
    with contextlib.closing(place.open()) as database:
        is_old = database.format < FORMAT
    if not is_old:
        yield place
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_store(place, copy := place_of(folder))
        with contextlib.closing(copy.open()) as database:
            upgrade(database, place.home)
        yield copy

"""Share one snapshot among the readers of a table.

A snapshot does not cover TRUNCATE or a rewrite of the table. Only a lock keeps those out, but if
the snapshot's holder had one, a new reader would queue behind a rewrite that waits for the holder,
for ever. So each reader keeps its own lock from one range to the next, and checks that the table's
file is still the one that the snapshot knows.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.base.system.postgres import PostgresServer, library

EXACT_OUTPUT = (
    "SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; "
    "SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex"
)
"""Values arrive as text. These are the forms that lose nothing, and that psycopg reads."""
LOCKED_TABLES = """
    SELECT relation FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation
    WHERE pid = pg_backend_pid() AND relation >= 16384
        AND coalesce(relkind, 'r') NOT IN ('i', 'I', 'S', 't')"""
"""The tables and views that this transaction has used, apart from the system's."""
_MODE = "REPEATABLE READ, READ ONLY"
_LINGER = 1.0
"""For how many seconds a reader keeps its connection, and so its lock, for another range."""


class Snapshot(NamedTuple):
    name: str
    id: bytes
    """Random, since two servers may give their snapshots the same name."""
    tables: tuple[tuple[int, str, int | None, int | None], ...]
    """Each one's oid, name and file, and the partitioned table that it is part of."""

    def changed_tables(self, connection: Any) -> list[str]:
        """Name the tables that are no longer as they were. Ask while holding their locks."""
        now = set(_describe(connection, [table[0] for table in self.tables]))
        return [table[1] for table in self.tables if table not in now]

    def close_readers(self) -> None:
        while connection := _take_idle(self.id):
            connection.close()


@contextlib.contextmanager
def export_snapshot(
    server: PostgresServer, connection: Any, query: str, params: tuple[Any, ...]
) -> Iterator[Snapshot]:
    """The snapshot lasts until the connection closes. The query's locks last for the block."""
    while True:
        server.begin(connection, _MODE, EXACT_OUTPUT)
        (name,) = connection.execute("SELECT pg_export_snapshot()").fetchone()
        with connection.transaction(force_rollback=True):
            connection.execute(query, params)
            oids = [oid for (oid,) in connection.execute(LOCKED_TABLES)]
            tables = _describe(connection, oids)
            files = "SELECT oid, nullif(relfilenode, 0) FROM pg_class WHERE oid = ANY(%s::oid[])"
            in_snapshot = dict(connection.execute(files, [oids]).fetchall())
            if all(in_snapshot.get(oid) == file for oid, _, file, _ in tables):
                yield Snapshot(name, os.urandom(8), tables)
                return
        connection.rollback()  # a rewrite came between the snapshot and the lock


def _describe(connection: Any, oids: list[int]) -> tuple[Any, ...]:
    """These functions see the present, whatever the snapshot."""
    root = "pg_partition_root(id)::oid" if connection.info.server_version >= 120000 else "NULL"
    rows = connection.execute(
        f"SELECT id, id::regclass::text, pg_relation_filenode(id), {root} "
        "FROM unnest(%s::oid[]) AS id",
        [oids],
    )
    return tuple(rows)


@contextlib.contextmanager
def reading(server: PostgresServer, snapshot: Snapshot) -> Iterator[Any]:
    """Lend a connection that is in the snapshot."""
    with contextlib.ExitStack() as on_error:
        idle = _take_idle(snapshot.id)
        connection = idle or server.connect(autocommit=True, prepare_threshold=None)
        on_error.callback(connection.close)
        if not idle:
            server.begin(
                connection,
                _MODE,
                f"SET TRANSACTION SNAPSHOT {library().sql.quote(snapshot.name)}",
                "SET LOCAL synchronize_seqscans = off",  # or a second read starts elsewhere
                EXACT_OUTPUT,
            )
        yield connection
        on_error.pop_all()

    def close_if_idle() -> None:
        if _claim(timer):
            connection.close()

    timer = threading.Timer(_LINGER, close_if_idle)
    timer.daemon = True
    _idle[timer] = (os.getpid(), snapshot.id, connection)
    timer.start()


_idle: dict[threading.Timer, tuple[int, bytes, Any]] = {}
"""Connections between ranges, by the timer that closes each."""


def _take_idle(snapshot: bytes) -> Any:
    for timer, (process, its_snapshot, connection) in _idle.copy().items():
        if (process, its_snapshot) == (os.getpid(), snapshot) and _claim(timer):
            timer.cancel()
            return connection
    return None


def _claim(timer: threading.Timer) -> bool:
    """Of the threads that want a connection, only one gets it."""
    return _idle.pop(timer, None) is not None

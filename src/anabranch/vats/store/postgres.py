"""A connection to a store in PostgreSQL. It is made again whenever it is lost."""

import contextlib
import functools
import itertools
import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import psycopg
from psycopg import pq

from anabranch.base import retrying
from anabranch.base.errors import StoreError
from anabranch.vats.store.database import Cursor, Fill
from anabranch.vats.store.postgres_tables import added_in
from anabranch.vats.store.schema import require_readable

_SILENCE = 5
_END_SESSIONS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE starts_with(application_name, %s) AND datname = current_database()
    AND usename = current_user AND pid <> pg_backend_pid()"""


class Connector(Protocol):
    """What a connection needs from its schema."""

    home: str

    def connect(self, name: str) -> Any: ...

    def session_name(self, user: str) -> str: ...

    def explaining(self) -> contextlib.AbstractContextManager[None]: ...


class Postgres:
    """Implements `Database`."""

    format: int

    def __init__(self, schema: Connector, name: str, patience: float) -> None:
        self._schema, self._name, self._patience = schema, name, patience
        self._connection: Any = None
        self._prepared: dict[str, bytes] = {}
        self._within = self._was_connected = False
        try:
            self._check_format()
        except BaseException:
            self.close()
            raise

    def raise_format(self, sql: Cursor, format: int) -> None:
        for statement in added_in(format):
            sql.execute(statement)
        sql.execute("UPDATE anabranch_format SET version = ?", (format,))

    def allow_shrinking(self) -> None:
        """The server's autovacuum frees the room of deleted rows."""

    def shrink(self, least: int) -> bool:
        return False

    def query(self, sql: str, *values: Any) -> list[Any]:
        def run() -> Any:
            return self._open().execute(_styled(sql), values, binary=True).fetchall()

        return list(self._retrying(run))

    def scan(self, sql: str, *values: Any) -> Iterator[Any]:
        with self._explaining(), self._open().cursor("scan", binary=True) as cursor:
            cursor.itersize = 32
            yield from cursor.execute(_styled(sql), values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Cursor]:
        with self._block("BEGIN"):
            yield Styled(self._connection.cursor())

    def snapshot(self) -> contextlib.AbstractContextManager[None]:
        return self._block("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def write(self, guard: str, values: Sequence[Any], fill: Fill) -> bool:
        """One round trip: the statements go as a pipeline, which is one transaction, and a guard
        that changes no row fails it."""
        script = _Script()
        script.execute(f"WITH own AS ({guard} RETURNING 1) SELECT 1 / COUNT(*) FROM own", values)
        fill(script)
        with self._explaining():
            try:
                self._pipe(script)
            except psycopg.errors.DivisionByZero:
                return False
            except BaseException:
                self.close()
                raise
        return True

    def evict(self, user: str) -> None:
        self.query(_END_SESSIONS.replace("%s", "?"), self._schema.session_name(user))

    def check(self) -> None:
        """The server looks after its own pages."""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _open(self) -> Any:
        if self._connection is None or (self._connection.closed and not self._within):
            self._connection, self._prepared = self._schema.connect(self._name), {}
            if not self._patience:  # a host has a supervisor instead
                wait = self._connection.wait
                self._connection.wait = lambda steps, **more: wait(self._limited(steps), **more)
            if self._was_connected:  # the server may still hold the lost session open
                self._connection.execute(_END_SESSIONS, [self._name])
            self._was_connected = True
        return self._connection

    def _limited(self, steps: Any) -> Any:
        """psycopg has no time limit for a server that is frozen, but says when nothing came."""
        try:
            wanted, heard_at = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif not self._within and time.monotonic() > heard_at + _SILENCE:
                    self._connection.close()
                    raise psycopg.OperationalError(f"it was silent for {_SILENCE} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def _retrying(self, run: Callable[[], Any]) -> Any:
        """A connection may have died long ago, so a read always gets a second try."""
        deadline = time.monotonic() + self._patience
        for attempt in itertools.count():
            try:
                with self._explaining():
                    return run()
            except StoreError:
                lost = self._connection is None or self._connection.closed
                if self._within or not lost or (attempt and time.monotonic() > deadline):
                    raise
                time.sleep(retrying.STORE.pause(attempt) if attempt else 0)
        raise AssertionError

    @contextlib.contextmanager
    def _block(self, begin: str) -> Iterator[None]:
        self._retrying(lambda: self._open().execute(begin))
        self._within = True
        try:
            with self._explaining():
                yield
                self._connection.commit()
        except BaseException:
            with contextlib.suppress(psycopg.Error):
                self._connection.rollback()
            raise
        finally:
            self._within = False

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return self._schema.explaining()

    def _pipe(self, script: list[tuple[str, Sequence[Any]]]) -> None:
        """Through libpq itself, since psycopg's own pipeline costs more than the commit."""
        link = self._open().pgconn
        for sql in dict.fromkeys(sql for sql, _ in script if sql not in self._prepared):
            name = b"anabranch%d" % len(self._prepared)
            _require_success(link.prepare(name, _numbered(sql)))
            self._prepared[sql] = name
        link.enter_pipeline_mode()
        for sql, values in script:
            binary = [type(value) is bytes for value in values]
            encoded = [v if v is None or type(v) is bytes else str(v).encode() for v in values]
            link.send_query_prepared(self._prepared[sql], encoded, binary)
        link.pipeline_sync()
        results, poller = list[Any](), select.poll()
        while not results or results[-1].status != pq.ExecStatus.PIPELINE_SYNC:
            if (unsent := link.flush()) or link.is_busy():
                poller.register(link.socket, select.POLLIN | (select.POLLOUT if unsent else 0))
                poller.poll()
                link.consume_input()
            elif result := link.get_result():
                results.append(result)
            elif link.status != pq.ConnStatus.OK:
                raise psycopg.OperationalError("the connection was lost")
        link.exit_pipeline_mode()
        for result in results:
            _require_success(result)

    def _check_format(self) -> None:
        home = self._schema.home
        if self.query("SELECT to_regclass('anabranch_format')::text") == [(None,)]:
            raise StoreError(f"There is no store in {home}.")
        [(self.format,)] = self.query("SELECT version FROM anabranch_format")
        require_readable(self.format, home)


class Styled:
    """Implements `Cursor` over one of psycopg's."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> None:
        self._cursor.execute(_styled(sql), values)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self._cursor.executemany(_styled(sql), rows)


class _Script(list[tuple[str, Sequence[Any]]]):
    def execute(self, sql: str, values: Sequence[Any] = (), /) -> None:
        self.append((sql, values))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.extend((sql, values) for values in rows)


def _require_success(result: Any) -> None:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise psycopg.errors.error_from_result(result)


@functools.cache
def _styled(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")


def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${n}{part}" for n, part in enumerate(rest, 1))).encode()

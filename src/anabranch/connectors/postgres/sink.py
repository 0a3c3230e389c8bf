"""Append or upsert rows. A live job notes each batch's number in the same transaction."""

import contextlib
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from anabranch.base.errors import UnavailableError, WriteError
from anabranch.base.system.postgres import PostgresServer, TableName, library, quoted, table_parts
from anabranch.connectors.files.jsonl import to_json
from anabranch.connectors.numbered import NumberedAppender, comes_next
from anabranch.connectors.rows import check_columns, named_row, unexpected_field
from anabranch.connectors.sink import Appender, Divert, check_divert
from anabranch.connectors.transaction import TransactionalSink

LEDGER = "anabranch_batches"
SqlRow = tuple[tuple[str, ...], tuple[Any, ...]]


class PostgresSink(TransactionalSink[Any]):
    """Writes dicts, dataclasses or named tuples, or tuples with `columns`, to a table that exists.

    With `key`, the columns of a unique index, a row updates the one that has its key.
    """

    def __init__(
        self,
        url: str,
        table: TableName,
        *,
        key: str | Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self.server, self.table = PostgresServer(url), table_parts(table)
        self.key = check_columns([key] if isinstance(key, str) else key)
        self._columns = check_columns(columns)

    def __str__(self) -> str:
        return f"postgres({'.'.join(self.table)})"

    def begin(self) -> "_SinkConnection":
        return _SinkConnection(self, "")

    def appender(self) -> Appender[Any]:
        return _PostgresAppender(self)

    def rows(self, records: Sequence[Any]) -> list[SqlRow]:
        rows: list[SqlRow] = []
        known: dict[tuple[str, ...], tuple[str, ...]] = {}
        for record in records:
            fields = named_row(record, self._columns)
            if (names := tuple(fields)) not in known:
                known[names] = self._checked(names, record)
            for value in (values := tuple(fields.values())):
                if isinstance(value, str) and not _is_storable(value):
                    raise WriteError(
                        f"The record {record!r:.200} has text with a NUL or a lone surrogate, "
                        "which PostgreSQL cannot hold.\nReplace it in a map step."
                    )
            rows.append((known[names], values))
        return rows

    def _checked(self, names: tuple[str, ...], record: object) -> tuple[str, ...]:
        for name in names:
            quoted(name)
            if self._columns and name not in self._columns:
                raise unexpected_field(name, "columns")
        if not names or not set(self.key or ()) <= set(names):
            lacks = f"its key, {self.key}" if names else "any field"
            raise WriteError(f"The record {record!r:.200} cannot go to {self} without {lacks}.")
        return names


def _is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or text.encode(errors="replace").decode() == text)


class _PostgresAppender(NumberedAppender):
    def __init__(self, sink: PostgresSink) -> None:
        super().__init__(sink)
        self._sink = sink

    def start(self, first: bool) -> None:
        """Say now if the table is missing. If the server is down, the job will wait for it."""
        with contextlib.suppress(UnavailableError):
            self.connect("check").close()

    def rows(self, records: Sequence[Any]) -> list[SqlRow]:
        return self._sink.rows(records)

    def connect(self, name: str) -> "_SinkConnection":
        return _SinkConnection(self._sink, name)

    def how_to_accept_loss(self, name: str, number: int) -> str:
        return (
            "run this in the table's schema, and start the job again:\n"
            f"UPDATE {LEDGER} SET batch = {number - 1} WHERE writer = '{name}'"
        )


class _SinkConnection:
    """A batch job's transaction, or with a name, a live writer's ledger."""

    def __init__(self, sink: PostgresSink, name: str) -> None:
        self._sink, self._name = sink, name
        with self._naming_errors(), contextlib.ExitStack() as on_error:
            self._connection = sink.server.connect()
            on_error.callback(self.close)
            self._look_at_table()
            on_error.pop_all()

    def write(self, records: Sequence[Any]) -> None:
        with self._naming_errors():
            self._insert(self._sink.rows(records))

    def commit(self) -> None:
        with self._naming_errors():
            self._connection.commit()

    def close(self) -> None:
        self._connection.close()

    def append(self, number: int, digest: str, rows: list[SqlRow]) -> tuple[int, str]:
        """The ledger's row is locked first, so a replaced writer waits, and then skips."""
        execute, taken = self._connection.execute, (number, digest)
        with self._naming_errors():
            last = execute(
                f"INSERT INTO {self._ledger} AS old VALUES (%s, -1, '') ON CONFLICT (writer) DO "
                "UPDATE SET batch = old.batch RETURNING batch, digest",
                [self._name],
            ).fetchone()
            if comes_next(number, last[0]):
                note = f"UPDATE {self._ledger} SET batch = %s, digest = %s WHERE writer = %s"
                execute(note, (*taken, self._name))
                self._insert(rows)
            else:
                taken = last
            self._connection.commit()
        return taken

    def _naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._sink.server.naming_errors(WriteError, f"{self._sink} cannot be written")

    def _look_at_table(self) -> None:
        execute = self._connection.execute
        columns = execute(
            "SELECT nspname, attname, atttypid IN ('json'::regtype, 'jsonb'::regtype) "
            "FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
            "JOIN pg_attribute ON attrelid = pg_class.oid WHERE pg_class.oid = to_regclass(%s)",
            [quoted(*self._sink.table) % ()],
        ).fetchall()
        if not columns:
            raise WriteError(
                f"There is no table {quoted(*self._sink.table) % ()}.\nCreate it first. Names are "
                "taken as they are spelled, capitals included."
            )
        self._json = {name for _, name, is_json in columns if is_json}
        self._ledger = quoted(columns[0][0], LEDGER)
        if execute("SHOW synchronous_commit").fetchone()[0] == "off":
            execute("SET synchronous_commit = on")
        if self._name and not execute("SELECT to_regclass(%s)", [self._ledger % ()]).fetchone()[0]:
            execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [LEDGER])
            definition = "(writer text PRIMARY KEY, batch bigint NOT NULL, digest text NOT NULL)"
            execute(f"CREATE TABLE IF NOT EXISTS {self._ledger} {definition}", ())
        self._connection.commit()

    def _insert(self, rows: list[SqlRow]) -> None:
        sink, cursor = self._sink, self._connection.cursor()
        cursor.adapters.register_dumper(dict, library().types.json.JsonbDumper)
        for names, run in groupby(rows, itemgetter(0)):
            values: Any = map(itemgetter(1), run)
            if not self._json.isdisjoint(names):
                values = [tuple(map(self._adapted, names, row)) for row in values]
            statement = (
                f"INSERT INTO {quoted(*sink.table)} ({', '.join(map(quoted, names))}) "
                f"OVERRIDING SYSTEM VALUE VALUES ({', '.join(['%s'] * len(names))})"
            )
            if sink.key is not None:
                others = [quoted(name) for name in names if name not in sink.key]
                action = "UPDATE SET " + ", ".join(f"{n} = excluded.{n}" for n in others)
                key = ", ".join(map(quoted, sink.key))
                statement += f" ON CONFLICT ({key}) DO {action if others else 'NOTHING'}"
            cursor.executemany(statement, values)

    def _adapted(self, name: str, value: Any) -> Any:
        return to_json(value) if name in self._json and value is not None else value

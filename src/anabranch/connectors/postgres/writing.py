"""Send rows to a table: in a batch job's one transaction, or in a live writer's numbered ones."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

from anabranch.base.errors import BadRecordError, WriteError
from anabranch.base.system.postgres import (
    PostgresServer,
    durable_commits,
    is_transient,
    library,
    quoted,
)
from anabranch.base.text import shown_record
from anabranch.connectors.numbered import comes_next
from anabranch.connectors.postgres.session import Session
from anabranch.connectors.postgres.statements import statement_for
from anabranch.connectors.postgres.values import UNFIT, Column, sendable
from anabranch.connectors.sink import Divert, shared_by_sinks

LEDGER = "anabranch_batches"
SqlRow = tuple[Any, ...]
"""The names of its fields, and their values. A third item names those that are JSON text by now.

A fourth is the action of `statements.py`, if it is not an insert.
"""
_COLUMNS = """
    SELECT nspname, attname, element.typname, atttypid IN ('json'::regtype, 'jsonb'::regtype),
        base.typcategory = 'A', CASE WHEN element.typname = 'varchar'
            THEN nullif(greatest(atttypmod, own.typtypmod), -1) - 4 END
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    JOIN pg_attribute ON attrelid = pg_class.oid JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    JOIN pg_type element
        ON element.oid = CASE base.typcategory WHEN 'A' THEN base.typelem ELSE base.oid END
    WHERE pg_class.oid = to_regclass(%s)"""
_LOOK_EVERY = 1.0
"""Seconds after which a writer asks for the columns again, in case the table was altered."""
_BAD_DATA = ("22", "23", "27", "44", "54000", "P0")
"""Bad values, constraints, a view's check, values too large for an index, and triggers' errors."""
_BAD_FIELDS = ("42703", "42804", "42846", "428C9")
"""A field with no column, of a wrong type, or generated. In a trigger, its code is at fault."""
_REFUSING_FUNCTIONS = ("exec_stmt_raise", "ExecWithCheckOptions")
"""Where the server runs RAISE, with any code, and the policies of row-level security."""


class Target(Protocol):
    """What a connection needs of a `PostgresSink`."""

    server: PostgresServer
    table: Sequence[str]
    key: list[str] | None
    on_error: Divert | None

    def rows(self, records: Sequence[Any]) -> list[SqlRow]: ...


def sendable_runs(
    sink: object, rows: list[SqlRow], table: Mapping[str, Column]
) -> Iterator[tuple[list[SqlRow], list[Sequence[Any]]]]:
    """Give each run of rows that differ only in their values, with a list of values by field."""
    for (names, *encoded), same in groupby(rows, lambda row: (row[0], *row[2:])):
        values = list(map(itemgetter(1), run := list(same)))
        columns: list[Sequence[Any]] = list(zip(*values, strict=True))
        for index, name in enumerate(names):
            if not (encoded and name in encoded[0]):
                try:
                    columns[index] = sendable(columns[index], table.get(name))
                except UNFIT:
                    _refuse_first(sink, names, values, index, table.get(name))
                    raise
        yield run, columns


def _refuse_first(
    sink: object, names: tuple[str, ...], rows: list[Any], index: int, column: Column | None
) -> None:
    """A row that changes its key has that name twice, so the field is given by its index."""
    name = names[index]
    for values in rows:
        try:
            sendable([values[index]], column)
        except UNFIT as error:
            record = dict(zip(names, values, strict=True)) | {name: values[index]}
            raise BadRecordError(
                f"The field {name!r} of the record {shown_record(record)} cannot be written to "
                f"{sink}: {error}.\n"
                "Convert it in a map step, or give the sink on_error=ab.divert(...)."
            ) from None


def _is_rows_fault(error: Any) -> bool:
    state, context = error.sqlstate, error.diag.context or ""
    if is_transient(error):
        return False
    if state is None:
        return isinstance(error, library().DataError | library().ProgrammingError)
    return bool(
        state.startswith(_BAD_DATA)
        or (state in _BAD_FIELDS and not context)
        or error.diag.source_function in _REFUSING_FUNCTIONS
        or re.search(r"portal.* \$\d+", context)  # a value that its type cannot parse
    )


class KnownColumns(dict[str, Column]):
    """A table's columns, as they were last seen."""

    seen_at = 0.0

    @property
    def are_recent(self) -> bool:
        return abs(time.time() - self.seen_at) < _LOOK_EVERY


class _TableWriter:
    _schema = ""

    def __init__(self, sink: Target, columns: KnownColumns) -> None:
        """`columns` is kept up to date with the table's."""
        self._sink, self._columns = sink, columns
        with self._naming_errors(), contextlib.ExitStack() as on_error:
            self._session = Session(sink.server, prepare=True)
            on_error.callback(self.close)
            self._begin()
            self._prepare_table()
            self._session.connection.commit()
            on_error.pop_all()

    def close(self) -> None:
        self._session.close()

    def _prepare_table(self) -> None:
        """Runs once, in a transaction of its own."""

    def _execute(self, statement: str, *values: Any) -> Any:
        return self._session.connection.execute(statement, values)

    def _naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._sink.server.naming_errors(WriteError, f"{self._sink} cannot be written")

    @contextlib.contextmanager
    def _blaming_rows(self, advice: str) -> Iterator[None]:
        what = f"{self._sink} refuses a row"
        try:
            yield
        except library().Error as error:
            if not _is_rows_fault(error):
                raise
            reason = self._sink.server.reason_of(error)
            raise BadRecordError(f"{what}: {reason}{advice}") from None
        except UnicodeEncodeError as error:  # the connection string names a client_encoding
            raise BadRecordError(f"{what}: {error}{advice}") from None

    def _begin(self, *statements: str) -> None:
        settings = ("SET LOCAL array_nulls = on", durable_commits(local=True))
        self._session.begin("READ COMMITTED", *settings, *statements)
        if not (self._schema and self._columns.are_recent):
            self._look_at_table()

    def _look_at_table(self) -> None:
        table = quoted(*self._sink.table) % ()
        if not (found := self._execute(_COLUMNS, table).fetchall()):
            raise WriteError(
                f"There is no table {table}.\nCreate it first. Names are taken as they are "
                "spelled, capitals included."
            )
        self._schema = found[0][0]
        self._columns.update({name: Column(*details) for _, name, *details in found})
        self._columns.seen_at = time.time()

    def _insert(self, rows: list[SqlRow]) -> None:
        sink, connection = self._sink, self._session.connection
        runs = list(sendable_runs(sink, rows, self._columns))
        with connection.pipeline() if len(runs) > 1 else contextlib.nullcontext():
            for run, columns in runs:
                names, _, *more = run[0]
                action = more[1] if len(more) > 1 else "insert"
                statement, order = statement_for(
                    action, tuple(sink.table), names, tuple(sink.key or ())
                )
                values = zip(*(columns[index] for index in order), strict=True) if order else [()]
                connection.cursor().executemany(statement, values)


@dataclass
class _SharedTransaction:
    session: Session
    has_begun: bool = False


class PostgresTransaction(_TableWriter):
    """Implements `Transaction`. It begins with the first rows.

    A job's sinks with one connection string share it, or one could wait for the other's locks.
    """

    def __init__(self, sink: Target) -> None:
        super().__init__(sink, KnownColumns())
        self._has_written = False
        self._shared = own = _SharedTransaction(self._session)
        if (by_server := shared_by_sinks.get()) is not None:
            self._shared = by_server.setdefault(sink.server, own)
        if self._shared is not own:
            self.close()
            self._session = self._shared.session

    def write(self, records: Sequence[Any]) -> None:
        rows, diverts = self._sink.rows(records), self._sink.on_error is not None
        with self._naming_errors():
            if not self._shared.has_begun:
                self._begin()
                self._shared.has_begun = True
            if diverts and not self._has_written:  # at the commit, it is too late to divert a row
                self._execute("SET CONSTRAINTS ALL IMMEDIATE")
            self._has_written = True
            savepoint = self._session.connection.transaction if diverts else contextlib.nullcontext
            advice = "" if diverts else "\nMend it, or give the sink on_error=ab.divert(...)."
            with savepoint(), self._blaming_rows(advice):
                self._insert(rows)

    def commit(self) -> None:
        with self._naming_errors():
            self._session.connection.commit()


class PostgresLedger(_TableWriter):
    """Implements `Ledger`. It can be used again after it has refused a row."""

    def __init__(self, sink: Target, name: str, columns: KnownColumns) -> None:
        self._name = name
        super().__init__(sink, columns)

    def append(self, number: int, digest: str, rows: list[SqlRow]) -> tuple[int, str]:
        advice = (
            "\nThe job keeps the batch. Start it again with on_error=ab.divert(...) on the sink, "
            "or alter the table so that the row fits."
        )
        with self._naming_errors():
            # A writer that froze must not keep its ledger's row from the one that replaces it.
            self._begin("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            if not self._advance(number, digest):
                last: tuple[int, str] = self._lock_ledger(-1)
                if not comes_next(number, last[0]):
                    self._session.connection.commit()
                    return last
                self._advance(number, digest)
            try:
                with self._blaming_rows("" if self._sink.on_error else advice):
                    self._insert(rows)
                    self._session.connection.commit()
            except BadRecordError:
                self._session.connection.rollback()
                raise
        return number, digest

    def start_at(self, number: int) -> None:
        """Let this batch be the writer's first, unless the server knows of the writer."""
        with self._naming_errors():
            self._begin()
            self._lock_ledger(number - 1)
            self._session.connection.commit()

    @property
    def _ledger(self) -> str:
        return quoted(self._schema, LEDGER)

    def _advance(self, number: int, digest: str) -> bool:
        """Note this batch, if the one before it is noted. A replaced writer waits here."""
        note = f"UPDATE {self._ledger} SET batch = %s, digest = %s WHERE writer = %s AND batch = %s"
        return bool(self._execute(note, number, digest, self._name, number - 1).rowcount)

    def _lock_ledger(self, default: int) -> Any:
        """Give the last batch and its digest. A writer with no row gets one."""
        return self._execute(
            f"INSERT INTO {self._ledger} AS old VALUES (%s, %s, '') ON CONFLICT (writer) DO "
            "UPDATE SET batch = old.batch RETURNING batch, digest",
            self._name,
            default,
        ).fetchone()

    def _prepare_table(self) -> None:
        if not self._execute("SELECT to_regclass(%s)", self._ledger % ()).fetchone()[0]:
            self._execute("SELECT pg_advisory_xact_lock(hashtext(%s))", LEDGER)
            definition = "(writer text PRIMARY KEY, batch bigint NOT NULL, digest text NOT NULL)"
            self._execute(f"CREATE TABLE IF NOT EXISTS {self._ledger} {definition}")

"""Append or upsert rows. A live job notes each batch's number in the same transaction."""

import contextlib
import json
import pickle
from collections.abc import Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, UnavailableError, UsageError
from anabranch.base.system.postgres import PostgresServer, TableArgument, quoted, table_parts
from anabranch.base.text import shown_record
from anabranch.connectors.changes import Change, step_for
from anabranch.connectors.numbered import NumberedAppender
from anabranch.connectors.postgres.writing import (
    LEDGER,
    KnownColumns,
    PostgresLedger,
    PostgresTransaction,
    SqlRow,
    sendable_runs,
)
from anabranch.connectors.rows import check_columns, named_row, unexpected_field
from anabranch.connectors.sink import Appender, Divert, check_divert
from anabranch.connectors.transaction import TransactionalSink


class PostgresSink(TransactionalSink[Any]):
    """Writes dicts, instances of a record class, or tuples with `columns`, to an existing table.

    With `key`, the columns of a unique index, a row updates the one that has its key, and an
    `ab.Change` is applied.
    """

    def __init__(
        self,
        url: str,
        table: TableArgument,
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

    def begin(self) -> PostgresTransaction:
        return PostgresTransaction(self)

    def appender(self) -> Appender[Any]:
        return _PostgresAppender(self)

    def rows(self, records: Sequence[Any]) -> list[SqlRow]:
        rows: list[SqlRow] = []
        known: dict[tuple[str, ...], tuple[str, ...]] = {}
        key = tuple(self.key or ())
        for record in records:
            if not (self.key and isinstance(record, Change)):
                op, fields, old_key = "insert", named_row(record, self._columns), None
            else:
                op, fields, old_key = step_for(record, self.key, self._columns)
            if op in ("delete", "truncate"):
                rows.append((key if old_key else (), old_key or (), (), op))
                continue
            if (names := tuple(fields)) not in known:
                known[names] = self._checked(names, record)
            row = known[names], tuple(fields.values())
            if old_key is not None:
                rows.append((row[0] + key, row[1] + old_key, (), "move"))
            else:
                rows.append(row if op == "insert" else (*row, (), op))
        return rows

    def _checked(self, names: tuple[str, ...], record: object) -> tuple[str, ...]:
        for name in names:
            try:
                quoted(name)
            except (UsageError, UnicodeError) as error:
                raise BadRecordError(
                    f"The record {shown_record(record)} has a bad field. {error}"
                ) from None
            if self._columns and name not in self._columns:
                raise unexpected_field(name, "columns")
        if not names or not set(self.key or ()) <= set(names):
            lacks = f"its key, {self.key}" if names else "any field"
            raise BadRecordError(
                f"The record {shown_record(record)} cannot go to {self} without {lacks}."
            )
        return names


class _PostgresAppender(NumberedAppender):
    keeps_ledger_after_refusal = True

    def __init__(self, sink: PostgresSink) -> None:
        super().__init__(sink)
        self._sink = sink
        self._table = KnownColumns()
        """The columns as they were last seen, since a turn cannot ask the server."""

    def start(self, first: bool) -> None:
        """Say now if the table is missing. If the server is down, the job will wait for it."""
        with contextlib.suppress(UnavailableError):
            self.connect("check").close()

    def rows(self, records: Sequence[Any]) -> list[SqlRow]:
        """Check the values now, while a step can still mend them."""
        plain = self._sink.rows(records)
        try:
            return self._checked(plain)
        except BadRecordError:
            if self._sink.on_error is None or self._table.are_recent:
                raise
        return plain  # the table may have been altered to take them, which `append` will see

    def _checked(self, plain: list[SqlRow]) -> list[SqlRow]:
        """JSON is encoded only once, so the rows keep it as text."""
        table = self._table.copy()
        rows: list[SqlRow] = []
        for run, columns in sendable_runs(self._sink, plain, table):
            names, action = run[0][0], run[0][3:]
            if encoded := tuple(name for name in names if name in table and table[name].is_json):
                originals = zip(*(row[1] for row in run), strict=True)
                kept = [
                    sent if name in encoded else original
                    for name, sent, original in zip(names, columns, originals, strict=True)
                ]
                run = [(names, values, encoded, *action) for values in zip(*kept, strict=True)]
            rows += run
        return rows

    def as_record(self, row: SqlRow) -> dict[str, Any]:
        names, values, *encoded = row
        action = encoded[1] if len(encoded) > 1 else None
        count = len(set(names))  # an old key comes last
        record = dict(zip(names[:count], values[:count], strict=True))
        for name in encoded[0] if encoded else ():
            record[name] = record[name] and json.loads(record[name])
        if action is None:
            return record
        if action in ("delete", "truncate"):
            return {"op": action, "before": record or None, "after": None}
        old_key = dict(zip(names[count:], values[count:], strict=True))
        return {"op": "update", "before": old_key or None, "after": record}

    def connect(self, name: str) -> PostgresLedger:
        return PostgresLedger(self._sink, name, self._table)

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> str:
        """The position names the server and table of the last batch. If the sink now writes
        elsewhere, a missing row in the ledger there does not mean that commits were lost."""
        place = f"{self._sink.server.address} {self._sink}"
        if number and position != place:
            name, _ = pickle.loads(pieces[0])
            with contextlib.closing(self.connect(name)) as ledger:
                ledger.start_at(number)
        super().append(writer, number, pieces, position)
        return place

    def how_to_accept_loss(self, name: str, number: int) -> str:
        return (
            "run this in the table's schema, and start the job again:\n"
            f"UPDATE {LEDGER} SET batch = {number - 1} WHERE writer = '{name}'"
        )

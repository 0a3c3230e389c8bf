"""A table as a sink. A batch job's tasks stage their rows, and the client makes one commit."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from anabranch.base.errors import WriteError
from anabranch.base.system.locations import Location, Reach
from anabranch.connectors.arrow import ColumnTypes, common_types
from anabranch.connectors.lake.appender import TableAppender
from anabranch.connectors.lake.destination import TableLayout
from anabranch.connectors.lake.fitting import blaming_records
from anabranch.connectors.lake.writer import TableWriter
from anabranch.connectors.sink import Appender, Divert, Sink, Writer, check_divert
from anabranch.connectors.staging import attempts, tables
from anabranch.connectors.staging.attempts import Receipt, Staged


class Ticket(NamedTuple):
    folder: Location
    layout: TableLayout


class TableSink(Sink[Any]):
    def __init__(self, writer: TableWriter, overwrite: bool, on_error: Divert | None) -> None:
        self.on_error = check_divert(on_error)
        self._writer, self._overwrite = writer, overwrite
        self.takes_columns = writer.key is None

    def __str__(self) -> str:
        return self._writer.table.name

    @property
    def destination(self) -> str:
        return str(self)

    @property
    def scope(self) -> Reach:
        """The rows are staged on the client's machine."""
        return "machine"

    def appender(self) -> Appender[Any]:
        return TableAppender(self._writer, self._overwrite)

    def begin(self) -> Ticket:
        with self._writer.naming_errors():
            layout = self._writer.planned(self._writer.table.layout())
            folder = Location(f"{tempfile.gettempdir()}/anabranch-rows-{os.urandom(8).hex()}")
            attempts.claim_folder(folder)
            os.chmod(folder.path, 0o700)
        return Ticket(folder, layout)

    def writer(self, ticket: Ticket) -> Writer[Any]:
        stage = partial(self._stage, ticket.layout)
        return attempts.StagingWriter(ticket.folder, stage, self._writer.naming_errors)

    def _stage(self, layout: TableLayout, records: Sequence[Any], summary: Any) -> Staged:
        """A new column gets the type that holds all the job's values."""
        table, _ = self._writer.fitter.fit(records, layout)
        types = ColumnTypes.of(table)
        if summary is not None:
            types = common_types([ColumnTypes.from_data(summary), types])
        return Staged(tables.as_bytes(table), {}, types.as_data())

    def commit(self, ticket: Ticket, receipts: list[Receipt]) -> None:
        receipts = [receipt for receipt in receipts if receipt.summary is not None]
        types = common_types(ColumnTypes.from_data(receipt.summary) for receipt in receipts)
        with self._writer.naming_errors():
            with blaming_records():
                layout = self._writer.create_or_grow(types.schema)
            if layout is None and receipts and self._writer.key is None:
                raise WriteError(
                    f"{self} cannot be created, since every value is None. Pass schema=."
                )
            if layout is not None and (receipts or self._overwrite):
                staged = partial(attempts.staged_data, receipts)
                self._writer.commit(staged, None, replaces=self._overwrite)

    def end(self, ticket: Ticket) -> None:
        attempts.remove_folder(ticket.folder)

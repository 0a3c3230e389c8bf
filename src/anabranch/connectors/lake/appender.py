"""Write a table in a live job. Each commit notes the number of the writer's last batch.

The table's schema grows when a batch is staged, in a commit of its own. So a record that does not
go with another writer's is refused while it can still be diverted.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest

from anabranch.base.errors import BadRecordError, UnavailableError, UsageError
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow import conformed
from anabranch.connectors.arrow.library import Misfit, pa
from anabranch.connectors.lake.change_rows import by_record, staged_rows
from anabranch.connectors.lake.destination import BatchMark, TableLayout
from anabranch.connectors.lake.fitting import blaming_records
from anabranch.connectors.lake.schemas import grown_schema
from anabranch.connectors.lake.writer import TableWriter, rows_schema
from anabranch.connectors.staging import STAGING_FOLDER, tables
from anabranch.connectors.staging.appender import StagedBatches, StagingAppender
from anabranch.connectors.staging.attempts import Staged

Fitted = tuple[bytes, dict[str, int], int | None]
"""An Arrow table, its bytes by partition, and a fingerprint of the layout that it fits, if any."""


class TableAppender(StagingAppender):
    def __init__(self, writer: TableWriter, overwrite: bool) -> None:
        super().__init__(writer.table.name, writer.rolling)
        self._writer, self._overwrite = writer, overwrite
        self.destination = writer.table.name
        self.shape = (
            f"{writer.table.name} with {f'the key {writer.key}' if writer.key else 'no key'}"
        )
        self._layout: TableLayout | None = None
        """As it was last seen, since a turn cannot ask. None if there was no table."""
        self._folder: Location | None = None

    def start(self, first: bool) -> None:
        """If the table cannot be reached, the job waits for it, unless it is to be emptied."""
        empties = first and self._overwrite
        ignored = () if empties else (UnavailableError,)
        with contextlib.suppress(*ignored), self.naming_errors():
            exists = self._writer.table.layout() is not None
            try:
                self._layout = self._writer.create_or_grow(None)
            except Misfit as misfit:
                raise UsageError(f"{self.destination} cannot be created. {misfit}") from None
            if exists and empties:
                self._writer.commit(partial(iter, ()), None, replaces=True)

    def prepare(self, records: Sequence[Any], memo: None) -> tuple[Fitted, None]:
        """Convert the records now, while a step can still mend them."""
        layout = self._writer.planned(self._layout)
        table, labels = self._writer.fitter.fit(records, layout)
        fits = None if self._has_new_fields(table, layout) else _fingerprint(layout)
        return (tables.as_bytes(table), self._sizes(table, labels), fits), None

    def each_record(self, prepared: Fitted) -> Iterator[tuple[Fitted, Any]]:
        for rows, record in by_record(tables.from_bytes(prepared[0])):
            yield (tables.as_bytes(rows), {}, None), record

    def stage(self, writer: int, prepared: list[Fitted], summary: None) -> Staged:
        self._layout = self._layout or self._writer.table.layout()
        parts, sizes = [], Counter[str]()
        for data, own_sizes, fits in prepared:
            table = tables.from_bytes(data)
            if self._layout is None or fits != _fingerprint(self._layout):
                table, own_sizes = self._fit_again(table)
            parts.append(table)
            sizes.update(own_sizes)
        if self._layout is None:
            return Staged(b"", {}, None)
        schema = self._writer.staged_schema(self._layout.schema)
        whole = pa.concat_tables(conformed(table, schema) for table in parts).combine_chunks()
        return Staged(tables.as_bytes(whole), sizes, None)

    def _fit_again(self, table: Any) -> tuple[Any, dict[str, int]]:
        """Convert staged rows again: they have new fields, or the layout has changed since."""
        fit, rows = self._writer.fitter.fit_rows, staged_rows(table)
        table, labels = fit(rows, layout := self._writer.planned(self._layout))
        if self._layout is None or self._has_new_fields(table, self._layout):
            with blaming_records():
                self._layout = self._writer.create_or_grow(table.schema)
            if self._layout is None and self._writer.key is None:  # else it is only a truncate
                raise BadRecordError("Every value is None, so no column has a type.")
            table, labels = fit(rows, self._layout or layout)
        return table, self._sizes(table, labels)

    def _sizes(self, table: Any, labels: Any) -> dict[str, int]:
        """Changes are held in memory when they are applied, so their partitions count together."""
        return tables.sizes_of(table, None if self._writer.key else labels)

    def _has_new_fields(self, table: Any, layout: TableLayout) -> bool:
        with blaming_records():
            wanted = grown_schema(layout.schema, rows_schema(table.schema))
            return bool(wanted != grown_schema(layout.schema, pa.schema([])))

    def staging_folder(self) -> Location:
        self._folder = self._folder or self._writer.table.folder() / STAGING_FOLDER
        return self._folder

    def last_published(self, batches: StagedBatches) -> int | None:
        return self._writer.table.last_batch(batches.name)

    def show(self, batches: StagedBatches, read: Callable[[], Iterator[bytes]]) -> int:
        mark = BatchMark(batches.name, batches.numbers[-1], partial(self.is_published, batches))
        self._layout = self._writer.table.layout()
        return self._writer.commit(read, mark, replaces=False)

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._writer.naming_errors()


def _fingerprint(layout: TableLayout) -> int:
    schema = b"" if layout.schema is None else layout.schema.serialize().to_pybytes()
    return xxh3_64_intdigest(schema + repr(layout.partition_by).encode())

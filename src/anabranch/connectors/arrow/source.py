"""A source over an Arrow table in the caller's process."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.chunks import cut_evenly
from anabranch.base.errors import ReadError
from anabranch.columns.records import ROWS
from anabranch.connectors.arrow.columns import fields_of, may_be_unreadable
from anabranch.connectors.arrow.frames import table_of_frame
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.arrow.records import batches_of_rows, read_rows
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.source import BATCH, PARTITIONS, BatchSource, Place, SourceBatch


class TableSlice:
    def __init__(self, first: int, table: Any) -> None:
        self.first, self.table = first, table

    def __reduce__(self) -> tuple[Any, ...]:
        """A slice of a table would be pickled with all the rest."""
        with pa.ipc.new_stream(written := pa.BufferOutputStream(), self.table.schema) as writer:
            writer.write_table(self.table)
        return _table_slice, (self.first, written.getvalue().to_pybytes())

    def pieces(self, most: int) -> Iterator[tuple[int, Any]]:
        """Give record batches, each with the index of its first row in the whole table."""
        first = self.first
        for start in range(0, len(self.table), most):
            for batch in self.table.slice(start, most).combine_chunks().to_batches():
                yield first, batch
                first += len(batch)


def _table_slice(first: int, data: bytes) -> TableSlice:
    return TableSlice(first, pa.ipc.open_stream(data).read_all())


class TableSource(BatchSource[dict[str, Any]]):
    """The rows of a table or a DataFrame, as dicts."""

    holds_columns = True

    def __init__(self, frame: Any, partitions: int | None = None) -> None:
        if partitions is not None:
            require_count("partitions", partitions, 1)
        self._name, self._count = type(frame).__name__, partitions
        self._table = _without_views(table_of_frame(frame))

    def __getstate__(self) -> dict[str, Any]:
        """Each partition carries its own records."""
        return vars(self) | {"_table": None}

    def __str__(self) -> str:
        return f"stream({self._name})"

    def partitions(self) -> list[TableSlice]:
        rows = len(self._table)
        count = self._count or max(1, min(rows // BATCH, PARTITIONS))
        return [
            TableSlice(run.start, self._table[run.start : run.stop])
            for run in cut_evenly(rows, count)
        ]

    def size(self, partition: TableSlice) -> int:
        return int(partition.table.nbytes)

    def batches(self, partition: TableSlice) -> Iterator[SourceBatch | ReadError]:
        for first, batch in partition.pieces(BATCH):
            yield from batches_of_rows(read_rows(batch), partial(_place, first))

    def column_reader(self) -> ColumnReader:
        return _TableReader()


def _without_views(table: Any) -> Any:
    """A slice of Polars' strings holds on to the bytes of all the rest."""
    kinds = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for index, field in enumerate(table.schema):
        if field.type in list(kinds):
            table = table.set_column(index, field.name, table.column(index).cast(kinds[field.type]))
    return table


class _TableReader(ColumnReader):
    checks_unused_fields = False

    def batches(self, partition: TableSlice, wanted: Wanted) -> Iterator[SourceBatch | ReadError]:
        for first, batch in partition.pieces(ROWS):
            names, start = batch.column_names, first - partition.first
            used = [
                n
                for n, name in enumerate(names)
                if wanted.has(name) or may_be_unreadable(batch.schema[n].type)
            ]
            fields = fields_of(batch.select(used)) if len(set(names)) == len(names) else None
            if fields is None:
                yield from batches_of_rows(read_rows(batch), partial(_place, first))
            else:
                yield wanted.batch(fields, range(start, start + len(batch)), partial(_place, first))


def _place(first: int, index: int) -> Place:
    return Place("the table", first + index, "index")

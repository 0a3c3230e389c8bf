"""Stage Arrow tables, and sort their rows by partition. A partition is named by a text label."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from anabranch.connectors.arrow.library import pa, pc
from anabranch.connectors.staging.regrouping import MOST_IN_MEMORY, Piece, regrouped

_MOST_TABLES = 256
"""Many small tables are joined, since each has a cost of its own."""


def as_bytes(table: Any, compression: str | None = "lz4") -> bytes:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(data := pa.BufferOutputStream(), table.schema, options=options) as out:
        out.write_table(table)
    return bytes(data.getvalue().to_pybytes())


def from_bytes(data: bytes) -> Any:
    return pa.ipc.open_stream(data).read_all()


def labels_of(columns: Sequence[Any], texts: Sequence[Callable[[Any], str]]) -> Any:
    """For each row, join with slashes the text of its value in each of the columns."""
    parts = []
    for column, text_of in zip(columns, texts, strict=True):
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        distinct = array.dictionary_encode(null_encoding="encode")
        words = pa.array(map(text_of, distinct.dictionary.to_pylist()), pa.string())
        parts.append(words.take(distinct.indices))
    return pc.binary_join_element_wise(*parts, "/")


def sizes_of(table: Any, labels: Any) -> dict[str, int]:
    """Share the table's bytes among its partitions. Without labels, there is one."""
    if labels is None:
        return {"": table.nbytes}
    counts, size = labels.value_counts(), table.nbytes
    pairs = zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)
    return {label: count * size // len(table) for label, count in pairs}


def in_sizes(tables: Iterable[Any], size: int) -> Iterator[Any]:
    """Join and cut tables of one schema into tables of about this many bytes."""
    joined: list[Any] = []
    small: list[Any] = []
    room = size
    for table in tables:
        row_size = table.nbytes / (len(table) or 1) or 1
        while len(table):
            rows = max(1, int(room / row_size))
            small.append(table[:rows])
            room, table = room - int(len(small[-1]) * row_size), table[rows:]
            if len(table) or room <= 0:
                yield pa.concat_tables(joined + small).combine_chunks()
                joined, small, room = [], [], size
            elif len(small) >= _MOST_TABLES:
                joined, small = [*joined, pa.concat_tables(small).combine_chunks()], []
    if joined or small:
        yield pa.concat_tables(joined + small).combine_chunks()


def by_partition(labelled: Iterable[Any]) -> Iterator[tuple[str, Iterator[Any]]]:
    """Take tables of one schema whose last column is the label. Give each label with its rows."""
    pieces = (piece for table in in_sizes(labelled, MOST_IN_MEMORY // 2) for piece in _cut(table))
    for label, own in regrouped(pieces):
        yield label, (from_bytes(data) for data, _ in own)


def _cut(labelled: Any) -> Iterator[tuple[str, Piece]]:
    last = labelled.num_columns - 1
    labelled = labelled.take(pc.sort_indices(labelled.column(last)))
    rows, start = labelled.remove_column(last), 0
    for entry in labelled.column(last).value_counts().to_pylist():
        yield entry["values"], (as_bytes(rows.slice(start, entry["counts"]), None), None)
        start += entry["counts"]

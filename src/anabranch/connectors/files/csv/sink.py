"""Write CSV. A field that first appears in a late record becomes a column of every row."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from anabranch.base.errors import BadRecordError
from anabranch.base.system.locations import PathLike
from anabranch.connectors.files.csv.header import DELIMITER_HINT, DELIMITERS, header_line
from anabranch.connectors.files.csv.source import allow_fields_of, check_delimiter
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.partitioning import PartitionBy
from anabranch.connectors.files.parts import Part, PartWriter, copy_bytes, encoded
from anabranch.connectors.rows import check_columns, named_row, unexpected_field
from anabranch.connectors.sink import Divert
from anabranch.connectors.source import BATCH

_DELIMITERS = frozenset(DELIMITERS)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Shape(NamedTuple):
    columns: list[Any]
    header_columns: int
    """How many of them the part's header names. Its early rows have no more."""
    header_bytes: int


class CsvSink(FileSink[object]):
    """Writes dicts, dataclasses or named tuples under a header, in UTF-8 with CRLF line ends.

    `columns` fixes the header, and names the values of plain tuples. With `escape_formulas`, a
    string that a spreadsheet would run, such as `=1+1`, gets an apostrophe in front.
    """

    suffix = ".csv"

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        escape_formulas: bool = False,
        partition_by: PartitionBy | None = None,
        roll_size: int | str | None = None,
        roll_seconds: float | timedelta | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.record_columns = check_columns(columns)
        super().__init__(
            path,
            partition_by=partition_by,
            roll_size=roll_size,
            roll_seconds=roll_seconds,
            overwrite=overwrite,
            storage_options=storage_options,
            on_error=on_error,
        )
        in_folders = self.partitioning.fields if self.partitioning else []
        self.columns = [
            name for name in self.record_columns or () if name not in in_folders
        ] or None
        self._delimiter = check_delimiter(delimiter)
        self._escape_formulas = escape_formulas

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _CsvWriter(file, self)

    def common_shape(self, shapes: list[_Shape]) -> list[Any]:
        return self.columns or list(dict.fromkeys(chain.from_iterable(s.columns for s in shapes)))

    def is_ready(self, part: Part, shape: list[Any]) -> bool:
        return bool(part.shape.columns == shape and part.shape.header_columns == len(shape))

    def distinct_shapes(self, shapes: list[Any]) -> list[Any]:
        return [(self.common_shape(list(map(self.shape_from, shapes))), 0, 0)]

    def shape_from(self, plain: Any) -> _Shape:
        return _Shape(*plain)

    def join(self, parts: Iterable[Part], shape: list[Any], file: IO[bytes]) -> None:
        if shape:
            file.write(self.encode_header(shape))
        for part in parts:
            with part.location.open() as source:
                source.seek(part.shape.header_bytes)
                if self.is_ready(part, shape):
                    copy_bytes(source, file)
                else:
                    self._rearrange(source, part.shape.columns, shape, file)

    def encode_more(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        """A header cannot grow once it is written, so the first record fixes the columns."""
        rows = [named_row(record, self.columns) for record in records]
        columns = memo or self.columns or list(rows[0])
        for name in dict.fromkeys(chain.from_iterable(rows)):
            if name not in columns:
                raise BadRecordError(
                    f"A record has the field {name!r}, but the header of {self} is {columns}.\n"
                    "Drop the field in a map, or write to a new sink, with columns=[...]."
                )
        header = b"" if memo else self.encode_header(columns)
        return header + self.encode_rows(rows, columns), columns

    def encode_header(self, columns: list[Any]) -> bytes:
        if not columns:
            raise BadRecordError("The record {} has no fields, so CSV has no row for it.")
        return encoded([columns], self._encode_header, "a CSV header", self.on_error)

    def encode_rows(self, rows: Sequence[Mapping[Any, Any]], columns: list[Any]) -> bytes:
        def encode(some: Sequence[Mapping[Any, Any]]) -> bytes:
            cells = (list(map(row.get, columns)) for row in some)
            if self._escape_formulas:
                cells = (list(map(_as_text, row)) for row in cells)
            return self._encode(cells)

        return encoded(rows, encode, "CSV", self.on_error)

    def _encode_header(self, headers: Sequence[list[Any]]) -> bytes:
        names = map(_as_text, headers[0]) if self._escape_formulas else headers[0]
        line = header_line(("" if name is None else str(name) for name in names), self._delimiter)
        if DELIMITER_HINT.fullmatch(line):
            raise ValueError("readers would take it for the line that names the delimiter")
        return f"{line}\r\n".encode()

    def _encode(self, rows: Iterable[Sequence[Any]]) -> bytes:
        text = io.StringIO()
        plain = csv.writer(text, delimiter=self._delimiter)
        quoted = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        for row in rows:
            # Readers, ours too, skip a row of bare delimiters as blank.
            blank = all(
                cell is None or (isinstance(cell, str) and not cell.strip()) for cell in row
            )
            # And a lone column with a semicolon would look like two.
            lone = len(row) == 1 and not _DELIMITERS.isdisjoint(str(row[0]))
            (quoted if blank or lone else plain).writerow(row)
        return text.getvalue().encode()

    def _rearrange(
        self, source: IO[bytes], old: list[Any], new: list[Any], file: IO[bytes]
    ) -> None:
        allow_fields_of(2**31)
        rows = csv.reader(io.TextIOWrapper(source, "utf-8", newline=""), delimiter=self._delimiter)
        records = (dict(zip(old, row, strict=False)) for row in rows)
        while batch := list(islice(records, BATCH)):
            file.write(self._encode([record.get(name) for name in new] for record in batch))


class _CsvWriter(PartWriter):
    def __init__(self, file: IO[bytes], sink: CsvSink) -> None:
        super().__init__(file)
        self._sink = sink
        self._columns: list[Any] = sink.columns or []
        self._header: tuple[int, int] | None = None

    def write(self, records: Sequence[Any]) -> None:
        """Nothing changes until the whole batch is encoded, so a refused one adds no column."""
        fixed = self._sink.columns
        rows = [record if type(record) is dict else named_row(record, fixed) for record in records]
        columns = list(dict.fromkeys(chain(self._columns, chain.from_iterable(rows))))
        if fixed and len(columns) > len(fixed):
            raise unexpected_field(columns[len(fixed)], "columns")
        # A late name is only written at the commit, when its record can no longer be diverted.
        grown = self._header is None or len(columns) > len(self._columns)
        header = self._sink.encode_header(columns) if grown else b""
        data = self._sink.encode_rows(rows, columns)
        self._columns = columns
        if self._header is None:
            self._header = (len(columns), self.file.write(header))
        self.file.write(data)

    def finish(self) -> _Shape:
        return _Shape(self._columns, *(self._header or (0, 0)))


def _as_text(cell: Any) -> Any:
    if cell is None or (hasattr(cell, "__float__") and not isinstance(cell, str)):
        return cell
    text = str(cell)
    risky = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else text

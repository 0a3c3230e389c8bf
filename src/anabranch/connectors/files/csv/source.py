"""Read CSV files in parallel. A range owns the rows whose first line starts in it."""

import csv
import logging
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import KB, MB
from anabranch.base.system.locations import Location
from anabranch.connectors.files.csv.cells import CellTypes, Converter
from anabranch.connectors.files.csv.header import DELIMITERS
from anabranch.connectors.files.csv.layout import Options, find_layout
from anabranch.connectors.files.csv.parsing import NO_QUOTING, BlockParser, RowParser
from anabranch.connectors.files.csv.quotes import Quotes
from anabranch.connectors.files.finding import Paths
from anabranch.connectors.files.folder_fields import folder_fields
from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.textfile import (
    END,
    MAX_LINE,
    BadLine,
    ByteRange,
    Header,
    TextFile,
    gathered,
)
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import SourceBatch

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 256 * KB
_BLOCK = 2 * MB
_QUOTES = frozenset(string.punctuation) - frozenset(DELIMITERS)
_log = logging.getLogger("anabranch")


def check_delimiter(delimiter: str) -> str:
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(f"delimiter must be one character, such as ';', not {delimiter!r}.")
    return delimiter


def _check_quote(quote: str | None, delimiter: str | None) -> str | None:
    if quote is None:
        return None
    if not isinstance(quote, str) or len(quote) != 1 or quote not in _QUOTES or quote == delimiter:
        raise UsageError(
            f"quote must be None, or a punctuation mark that is not a delimiter, not {quote!r}."
        )
    return quote


def allow_fields_of(size: int) -> None:
    """The csv module has one limit for the whole process, which is only ever raised here."""
    csv.field_size_limit(max(csv.field_size_limit(), min(size, 2**31 - 1)))


class CsvSource(LineSource[dict[str, Any]]):
    """The rows of CSV files, as dicts. See `ab.read_csv` for the options."""

    reader = "read_csv"

    def __init__(
        self,
        paths: Paths,
        *,
        types: Mapping[str, Converter] | None = None,
        delimiter: str | None = None,
        quote: str | None = '"',
        columns: Sequence[str] | None = None,
        skip_rows: int | None = None,
        skip_spaces: bool | None = None,
        decimal: str = ".",
        folder_fields: bool = True,
        encoding: str | None = None,
        block_size: int | str | None = None,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        follow: bool = False,
        olddir: Paths = (),
    ) -> None:
        super().__init__(
            paths,
            encoding=encoding,
            block_size=block_size,
            max_line=max_line,
            storage_options=storage_options,
            follow=follow,
            olddir=olddir,
        )
        if skip_rows is not None:
            require_count("skip_rows", skip_rows, 0)
        delimiter = None if delimiter is None else check_delimiter(delimiter)
        quote = _check_quote(quote, delimiter)
        self._options = Options(delimiter, check_columns(columns), skip_rows, skip_spaces, quote)
        self._folder_fields = folder_fields
        self._types = CellTypes(types or {}, decimal)

    def typed_fields(self, fields: dict[str, Any], location: Location) -> dict[str, Any]:
        present = {name: text for name, text in fields.items() if text is not None}
        if reason := self._types.only(present).convert(present):
            raise ReadError(f"In the name of a folder above it: {reason}", file=str(location))
        return fields | present

    def records_in(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        return self._table(self.open(partition.location)).read(partition.start, partition.stop)

    def column_reader(self) -> Any:
        from anabranch.connectors.files.csv.columns import CsvReader

        if type(self) is not CsvSource:
            return None
        return CsvReader(self._types, lambda at: self._table(self.open(at)), self._fields_of)

    def whole_records(self, file: TextFile, start: int, stop: int) -> int:
        return self._table(file).whole_rows(start, stop)

    def header(self, file: TextFile) -> Header:
        table = self._table(file)
        return Header([] if self._options.columns else table.layout.names, table.is_sample_full)

    def _table(self, file: TextFile) -> "_CsvFile":
        if file.format is None:
            file.format = _CsvFile(file, self._options, self._types)
        table: _CsvFile = file.format
        return table


class _CsvFile:
    """One CSV file: its layout, and what is known of where its rows start."""

    def __init__(self, file: TextFile, options: Options, types: CellTypes) -> None:
        allow_fields_of(file.max_line * 2 + _SAMPLE_CHARACTERS)
        self.file = file
        sample = self._sample(options.skip_rows or 0)
        self.is_sample_full = (
            len(sample) == _SAMPLE_LINES or sum(map(len, sample)) > _SAMPLE_CHARACTERS
        )
        self.layout = layout = find_layout(sample, options, file.name)
        self.quotes = Quotes(layout.delimiter, layout.skip_spaces, layout.quote)
        self.types = types.only(layout.names)
        self._first_row = self._offset_of_line(layout.lines_above)
        self._known = (self._first_row, False)
        known = {*layout.names, *folder_fields(file.name.split("/")[:-1])}
        if layout.names and (unknown := [name for name in types.types if name not in known]):
            raise ReadError(
                f"types= names the column {unknown[0]!r}, but the columns are {layout.names}.",
                file=file.name,
                line=max(1, layout.lines_above),
            )

    def read(
        self, start: int, stop: int, parse_block: BlockParser | None = None
    ) -> Iterator[SourceBatch | ReadError]:
        file, seekable = self.file, self.file.opening.seekable
        offset = file.first_line_in(max(start, self._first_row) if seekable else start, stop)
        if offset is None:
            return
        if (skipped := self.layout.skipped_details) and offset == self._first_row:
            _log.warning(
                f"{file.name}: Line {skipped + 1} is taken for the header, and the lines above it "
                f"are not read. Pass skip_rows={skipped} to confirm it, or skip_rows=0."
            )
        known_offset, inside = self._known
        if seekable and offset != known_offset:
            inside = self.quotes.inside_at(file, offset, self._first_row)
        above = 0 if seekable else self.layout.lines_above
        rows = RowParser(file, self.layout, self.quotes, self.types, offset, inside, above)
        after = offset
        for pieces in gathered(file.pieces(offset, stop), _BLOCK if parse_block else 0):
            after = pieces[-1][1]
            if parse_block and (batch := rows.take_block(pieces, parse_block)):
                yield batch
                continue
            for lines, _ in file.decoded(pieces, keep_ends=True):
                yield from rows.take(lines)
        if seekable:
            self._known = (after, rows.inside)
            if rows.unfinished:
                for lines, _ in file.lines(after, END, keep_ends=True):
                    yield from rows.take(lines, only_finish=True)
                    if not rows.unfinished:
                        break
        if rows.unfinished:
            yield rows.error(f"A quote opens in this row and is never closed.\n{NO_QUOTING}")

    def whole_rows(self, start: int, stop: int) -> int:
        """Give the end of the last row whose quotes are closed.

        An open row that is longer than `max_line` counts as closed, so that reading reports it.
        """
        position = closed = max(start, min(self._first_row, stop))
        inside = False
        for data in self.file.raw_lines(position, stop):
            quoted = inside or self.quotes.may_be_in(data)
            for lines in data.splitlines(keepends=True) if quoted else [data]:
                position += len(lines)
                inside = self.quotes.inside_after(lines.decode(errors="replace"), inside)
                closed = closed if inside else position
        return closed if inside and stop - closed <= self.file.max_line else stop

    def _sample(self, skip: int) -> list[str]:
        sample: list[str] = []
        length = 0
        for lines, _ in self.file.lines(self.file.opening.mark, END, keep_ends=True):
            if isinstance(lines, BadLine):
                if not "".join(sample[skip:]).strip() and len(sample) >= skip:
                    raise ReadError(lines.reason, file=self.file.name, line=len(sample) + 1)
                if not lines.complete:
                    break
                lines = [lines.text]
            sample += lines
            length += sum(map(len, lines)) if len(sample) > skip else 0
            if len(sample) >= skip + _SAMPLE_LINES or length > _SAMPLE_CHARACTERS:
                break
        return sample[skip : skip + _SAMPLE_LINES]

    def _offset_of_line(self, count: int) -> int:
        offset = self.file.opening.mark
        for _ in range(count if self.file.opening.seekable else 0):
            offset = self.file.first_line_in(offset + 1, END) or END
            if offset == END:
                break
        return offset

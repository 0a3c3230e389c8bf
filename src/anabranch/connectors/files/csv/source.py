"""Read CSV files in parallel. A range owns the rows whose first line starts in it."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import KB, format_size
from anabranch.connectors.files.csv.cells import CellTypes, Converter
from anabranch.connectors.files.csv.layout import Options, find_layout
from anabranch.connectors.files.csv.quotes import Quotes
from anabranch.connectors.files.finding import Paths
from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.textfile import END, MAX_LINE, BadLine, ByteRange, TextFile
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import Place, SourceBatch

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 256 * KB


def check_delimiter(delimiter: str) -> str:
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(f"delimiter must be one character, such as ';', not {delimiter!r}.")
    return delimiter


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
        columns: Sequence[str] | None = None,
        skip_rows: int | None = None,
        skip_spaces: bool | None = None,
        decimal: str = ".",
        encoding: str | None = None,
        block_size: int | str | None = None,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        follow: bool = False,
    ) -> None:
        super().__init__(
            paths,
            encoding=encoding,
            block_size=block_size,
            max_line=max_line,
            storage_options=storage_options,
            follow=follow,
        )
        if skip_rows is not None:
            require_count("skip_rows", skip_rows, 0)
        delimiter = None if delimiter is None else check_delimiter(delimiter)
        self._options = Options(delimiter, check_columns(columns), skip_rows, skip_spaces)
        self._types = CellTypes(types or {}, decimal)

    def batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        return self._table(self.open(partition.location)).read(partition.start, partition.stop)

    def whole_records(self, file: TextFile, start: int, stop: int) -> int:
        return self._table(file).whole_rows(start, stop)

    def _table(self, file: TextFile) -> "_CsvFile":
        if file.format is None:
            file.format = _CsvFile(file, self._options, self._types)
        table: _CsvFile = file.format
        return table


class _CsvFile:
    """One CSV file: its layout, and what is known of where its rows start."""

    def __init__(self, file: TextFile, options: Options, types: CellTypes) -> None:
        allow_fields_of(file.max_line * 2 + _SAMPLE_CHARACTERS)
        self.file, self.types = file, types
        self.layout = layout = find_layout(self._sample(options.skip_rows or 0), options, file.name)
        self.quotes = Quotes(layout.delimiter, layout.skip_spaces)
        self._first_row = self._offset_of_line(layout.lines_above)
        self._known = (self._first_row, False)
        if layout.names and (unknown := [n for n in types.types if n not in layout.names]):
            raise ReadError(
                f"types= names the column {unknown[0]!r}, but the columns are {layout.names}.",
                file=file.name,
                line=max(1, layout.lines_above),
            )

    def read(self, start: int, stop: int) -> Iterator[SourceBatch | ReadError]:
        file, seekable = self.file, self.file.opening.seekable
        offset = file.first_line_in(max(start, self._first_row) if seekable else start, stop)
        if offset is None:
            return
        known_offset, inside = self._known
        if seekable and offset != known_offset:
            inside = self.quotes.inside_at(file, offset, self._first_row)
        rows = _RowParser(self, offset, inside, 0 if seekable else self.layout.lines_above)
        after = offset
        for lines, after in file.lines(offset, stop, keep_ends=True):  # noqa: B007
            yield from rows.take(lines)
        if seekable:
            self._known = (after, rows.inside)
            if rows.unfinished:
                for lines, _ in file.lines(after, END, keep_ends=True):
                    yield from rows.take(lines, only_finish=True)
                    if not rows.unfinished:
                        break
        if rows.unfinished:
            yield rows.error("A quote opens in this row and is never closed.")

    def whole_rows(self, start: int, stop: int) -> int:
        """Give the end of the last row whose quotes are closed. One that is too long counts."""
        position = closed = max(start, min(self._first_row, stop))
        inside = False
        for data in self.file.raw_lines(position, stop):
            for lines in data.splitlines(keepends=True) if inside or b'"' in data else [data]:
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


class _RowParser:
    """Turns the lines of one range into records."""

    def __init__(self, table: _CsvFile, offset: int, inside: bool, lines_above: int) -> None:
        self._table, self._layout, self._file = table, table.layout, table.file
        self._offset, self._lines_above = offset, lines_above
        self._parse = partial(
            csv.reader,
            delimiter=table.layout.delimiter,
            skipinitialspace=table.layout.skip_spaces,
            strict=True,
        )
        self._count = 0
        self.inside = inside
        self.unfinished: list[str] = []
        """The lines so far of a row that starts in this range and has an open quote."""
        self._first_line, self._length, self._damage = 0, 0, ""

    def take(
        self, lines: list[str] | BadLine, only_finish: bool = False
    ) -> Iterator[SourceBatch | ReadError]:
        damage = lines if isinstance(lines, BadLine) else None
        texts = [lines.text] if isinstance(lines, BadLine) else lines
        above = min(len(texts), max(0, self._lines_above - self._count))
        texts, self._count = texts[above:], self._count + above
        if damage and not damage.complete and texts:
            yield self._lost_line(damage)
        elif not (damage or self.inside or only_finish) and (batch := self._all_at_once(texts)):
            self._count += len(texts)
            yield batch
        else:
            yield from self._one_by_one(texts, damage.reason if damage else "", only_finish)

    def error(self, reason: str) -> ReadError:
        """Blame the row in hand, and drop it."""
        text, self.unfinished = "".join(self.unfinished), []
        return self._file.error(reason, self._offset, self._first_line, text)

    def _lost_line(self, damage: BadLine) -> ReadError:
        if not self.unfinished:
            self._first_line = self._count
        self.unfinished.append(damage.text)
        error = self.error(damage.reason)
        if damage.too_long:
            raise error  # its quotes are unknown, so no later row could be trusted
        return error

    def _all_at_once(self, lines: list[str]) -> SourceBatch | None:
        """The common case: each line is a row that fits."""
        names, layout = self._layout.names, self._layout
        if layout.skip_spaces or layout.width != len(names) or len(names) == 1:
            return None
        try:
            rows = list(self._parse(lines))
        except csv.Error:
            return None
        if len(rows) != len(lines) or set(map(len, rows)) != {len(names)}:
            return None
        if not all(map(str.strip, map("".join, rows))):
            return None
        records = [dict(zip(names, row, strict=False)) for row in rows]
        if self._table.types.types and any(map(self._table.types.convert, records)):
            return None
        return SourceBatch(records, partial(self._file.place, self._offset, self._count))

    def _one_by_one(
        self, lines: list[str], damage: str, only_finish: bool
    ) -> Iterator[SourceBatch | ReadError]:
        records: list[dict[str, Any]] = []
        numbers: list[int] = []
        for line in lines:
            if not self.inside:
                if only_finish:
                    break
                self._first_line, self._length, self._damage = self._count, 0, ""
            ours = not self.inside or bool(self.unfinished)
            self.inside = self._table.quotes.inside_after(line, self.inside)
            self._count += 1
            if not ours:
                continue
            self.unfinished.append(line)
            self._damage = self._damage or damage
            self._length += len(line) if line.isascii() else len(line.encode())
            if self._length > self._file.max_line and len(self.unfinished) > 1:
                raise self.error(
                    f"A quote opens in this row and is not closed within "
                    f"{format_size(self._file.max_line)}.\nMend the file, or raise max_line=."
                )
            if self.inside:
                continue
            outcome = self._damage or self._record("".join(self.unfinished))
            if isinstance(outcome, str):
                yield SourceBatch(records, partial(self._place, numbers))
                records, numbers = [], []
                yield self.error(outcome)
            elif outcome is not None:
                records.append(outcome)
                numbers.append(self._first_line)
            self.unfinished = []
        yield SourceBatch(records, partial(self._place, numbers))

    def _place(self, numbers: list[int], index: int) -> Place:
        return self._file.place(self._offset, numbers[index])

    def _record(self, text: str) -> dict[str, Any] | str | None:
        """Give the row's record, or what is wrong with it, or None for a blank row."""
        names, layout = self._layout.names, self._layout
        if not text.replace(layout.delimiter, "").strip():
            return None
        try:
            row = next(self._parse([text.rstrip(" \r\n") if layout.skip_spaces else text]))
        except csv.Error as error:
            return f'The quotes in this row are broken ({error}).\nInside quotes, write " as "".'
        if len(row) not in (len(names), layout.width) or any(map(str.strip, row[len(names) :])):
            return (
                f"This row has {len(row)} field{'s' * (len(row) != 1)}, but the columns are "
                f"{names!r:.200}.\nIf those are wrong, pass delimiter=, or skip_rows= for lines "
                "above the header."
            )
        record = dict(zip(names, row, strict=False))
        return self._table.types.convert(record) or record

"""Turn the lines of a CSV file into records, and say what is wrong with a row that is none."""

import csv
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.sizes import format_size
from anabranch.base.text import counted
from anabranch.connectors.files.csv.cells import CellTypes
from anabranch.connectors.files.csv.layout import CsvLayout, quoting
from anabranch.connectors.files.csv.quotes import Quotes
from anabranch.connectors.files.textfile import BadLine, Piece, TextFile
from anabranch.connectors.source import Place, SourceBatch

NO_QUOTING = "If quotes are ordinary characters in this file, pass quote=None."
BlockParser = Callable[[bytes, Callable[[int], Place]], SourceBatch | None]
"""Takes lines in UTF-8, and the `locate` of their rows. None leaves them to `RowParser`."""


class RowParser:
    """Turns the lines of one range into records.

    The range starts at the byte `offset`, which is within quotes if `inside`. Its first
    `lines_above` lines are the header and what precedes it, and are skipped.
    """

    def __init__(
        self,
        file: TextFile,
        layout: CsvLayout,
        quotes: Quotes,
        types: CellTypes,
        offset: int,
        inside: bool,
        lines_above: int,
    ) -> None:
        self._file, self._layout, self._quotes, self._types = file, layout, quotes, types
        self._offset, self._lines_above = offset, lines_above
        self._parse = partial(
            csv.reader,
            delimiter=layout.delimiter,
            skipinitialspace=layout.skip_spaces,
            strict=True,
            **quoting(layout.quote),
        )
        self._count = 0
        self._starts: tuple[bytes, list[int]] = b"", []
        """A block, and the line in it at which each row starts."""
        self.inside = inside
        self.unfinished: list[str] = []
        """The lines so far of a row that starts in this range and has an open quote."""
        self._first_line, self._length, self._damage = 0, 0, ""

    def take(
        self, lines: list[str] | BadLine, only_finish: bool = False
    ) -> Iterator[SourceBatch | ReadError]:
        """Parse the next lines. With `only_finish`, end the unfinished row and start no other."""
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

    def take_block(self, pieces: list[Piece], parse: BlockParser) -> SourceBatch | None:
        """Let `parse` make the records of these lines, if a row starts with them."""
        is_at_row = not self.inside and self._count >= self._lines_above
        data = self._file.as_utf8(pieces) if is_at_row else None
        if data is None or not (batch := parse(data, partial(self._place_in, data, self._count))):
            return None
        self._count += data.count(b"\n") + (not data.endswith((b"\n", b"\r")))
        if b"\r" in data:
            self._count += data.count(b"\r") - data.count(b"\r\n")
        return batch

    def _place_in(self, data: bytes, lines_before: int, index: int) -> Place:
        """A row may have several lines."""
        if not self._quotes.may_be_in(data):
            return self._file.place(self._offset, lines_before, index)
        if self._starts[0] is not data:
            rows = self._parse(io.StringIO(data.decode(), newline=""))
            self._starts = data, [0, *(rows.line_num for _ in rows)]
        return self._file.place(self._offset, lines_before, self._starts[1][index])

    def error(self, reason: str) -> ReadError:
        """Give an error for the unfinished row, and drop that row."""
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
        if self._types.types and any(map(self._types.convert, records)):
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
            self.inside = self._quotes.inside_after(line, self.inside)
            self._count += 1
            if not ours:
                continue
            self.unfinished.append(line)
            self._damage = self._damage or damage
            self._length += len(line) if line.isascii() else len(line.encode())
            if self._length > self._file.max_line and len(self.unfinished) > 1:
                raise self.error(
                    f"A quote opens in this row and is not closed within "
                    f"{format_size(self._file.max_line)}.\nMend the file, or raise max_line=. "
                    + NO_QUOTING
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
            return (
                f"The quotes in this row are broken ({error}).\nInside quotes, write a quote "
                f"twice. {NO_QUOTING}"
            )
        has_more = any(map(str.strip, row[len(names) :]))
        if has_more and len(row) == len(names) + len(layout.spare_names):
            names = [*names, *layout.spare_names]
        elif has_more or len(row) not in (len(names), layout.width):
            return (
                f"This row has {counted(len(row), 'field')}, but the columns are "
                f"{names!r:.200}.\nIf those are wrong, pass delimiter=, or skip_rows= for lines "
                "above the header. A value that holds the delimiter needs quotes."
            )
        record = dict(zip(names, row, strict=False))
        return self._types.convert(record) or record

"""Read the lines of a byte range of a text file.

A line ends at LF, CRLF or CR and nowhere else. A range owns the lines that start in it, so
adjacent ranges give each line once, whatever their size. A file that cannot be entered in the
middle, such as a compressed one, belongs wholly to its first range.
"""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB, format_size
from anabranch.base.system.locations import Location
from anabranch.connectors.files.compression import DamagedArchiveError
from anabranch.connectors.files.opening import Opening
from anabranch.connectors.source import Place

MAX_LINE = 16 * MB
END = sys.maxsize
_LINE_END = re.compile(rb"\r\n?|\n")
_EXCERPT = 200


class ByteRange(NamedTuple):
    location: Location
    start: int
    stop: int
    """`END` for a file's last range."""
    size: int
    folders: tuple[str, ...] | None = None
    """Those whose `name=value` fields its records get. With None, the path tells."""


class BadLine(NamedTuple):
    reason: str
    text: str
    complete: bool
    """False if `text` is only the start of the line."""
    too_long: bool = False


Piece = tuple[bytes | BadLine, int]
"""Whole lines, and the offset after them."""


def gathered(pieces: Iterator[Piece], size: int) -> Iterator[list[Piece]]:
    """Give lists of adjacent pieces, each of at least `size` bytes until the last."""
    some: list[Piece] = []
    length = 0
    for piece in pieces:
        some.append(piece)
        length += size if isinstance(piece[0], BadLine) else len(piece[0])
        if length >= size:
            yield some
            some, length = [], 0
    if some:
        yield some


class Header(NamedTuple):
    names: list[str]
    """The columns that a file's own first lines name."""
    is_final: bool
    """Whether the file is long enough that more lines cannot change how it is read."""


class TextFile:
    """One file as a worker sees it. It remembers line numbers that it has had to count."""

    def __init__(self, location: Location, encoding: str | None, max_line: int) -> None:
        self.name, self.max_line = str(location), max_line
        self.opening = Opening.of(location, encoding)
        self._encoding = "utf-8" if self.opening.transcoded else self.opening.encoding
        self.format: Any = None
        """For the reader, to keep what it has learnt of this file."""
        self._lines_before = {self.opening.mark: 0}

    def first_line_in(self, start: int, stop: int) -> int | None:
        """Give the offset of the first line that starts in the range, if one does."""
        mark = self.opening.mark
        if not self.opening.seekable:
            return None if start else mark
        if start >= stop:
            return None
        if start <= mark:
            return mark if stop > mark else None
        position = start - 1
        for piece in _whole_line_ends(self.opening.read(position)):
            if found := _LINE_END.search(piece):
                return position + found.end() if position + found.end() < stop else None
            if (position := position + len(piece)) >= stop:
                break
        return None

    def lines(
        self, start: int, stop: int, *, keep_ends: bool = False
    ) -> Iterator[tuple[list[str] | BadLine, int]]:
        """Give runs of the lines from offset `start` that begin before `stop`.

        With each comes the offset after it.
        """
        return self.decoded(self.pieces(start, stop), keep_ends=keep_ends)

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Like `lines`, but undecoded."""
        return self._whole_lines(start, stop if self.opening.seekable else END)

    def decoded(
        self, pieces: Iterable[Piece], *, keep_ends: bool
    ) -> Iterator[tuple[list[str] | BadLine, int]]:
        for data, after in pieces:
            if isinstance(data, BadLine):
                yield data, after
                continue
            try:
                if len(data) <= self.max_line:
                    yield _split(data.decode(self._encoding), keep_ends), after
                    continue
            except UnicodeDecodeError:
                pass
            position = after - len(data)
            for line in data.splitlines(keepends=True):
                position += len(line)
                yield self._one_line(line, keep_ends), position

    def as_utf8(self, pieces: list[Piece]) -> bytes | None:
        """Join the pieces, unless a line in them may be bad."""
        good = [data for data, _ in pieces if isinstance(data, bytes)]
        if len(good) < len(pieces) or len(data := b"".join(good)) > self.max_line:
            return None
        try:
            is_ready = self._encoding == "utf-8" and data.isascii()
            return data if is_ready else data.decode(self._encoding).encode()
        except UnicodeError:
            return None

    def raw_lines(self, start: int, stop: int) -> Iterator[bytes]:
        """Give runs of undecoded lines, leaving out any line that is too long to hold."""
        return (data for data, _ in self._whole_lines(start, stop) if isinstance(data, bytes))

    def line_number(self, offset: int) -> int:
        """Give the number of the line that starts at `offset`. This reads up to there."""
        if offset not in self._lines_before:
            position = max(known for known in list(self._lines_before) if known < offset)
            count, previous = self._lines_before[position], b""
            for piece in self.opening.read(position):
                data = piece[: offset - position]
                count += data.count(b"\n") + data.count(b"\r") - (previous + data).count(b"\r\n")
                position, previous = position + len(data), data[-1:]
                if position >= offset:
                    break
            self._lines_before[offset] = count
        return self._lines_before[offset] + 1

    def rebase(self, offset: int, lines: int) -> None:
        """Record how many lines come before `offset`, so that they need not be counted."""
        mark = self.opening.mark
        if offset > mark and next(self.opening.read(offset - 1), b"").startswith(b"\r\n"):
            offset += 1  # that line was counted at its CR
        self._lines_before = {mark: 0, max(offset, mark): lines}

    def place(self, offset: int, lines_on: int, index: int = 0) -> Place:
        return Place(self.name, self.line_number(offset) + lines_on + index)

    def error(self, reason: str, offset: int, lines_on: int, text: str) -> ReadError:
        line = self.place(offset, lines_on).position
        return ReadError(reason, file=self.name, line=line, text=text.rstrip("\r\n"))

    def _whole_lines(self, position: int, stop: int) -> Iterator[tuple[bytes | BadLine, int]]:
        held: list[bytes] = []
        length, skipping = 0, False
        try:
            for piece in _whole_line_ends(self.opening.read(position)):
                cut = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
                if cut and skipping:
                    first = _end_of_line(piece, 0)
                    position, piece, cut = position + length + first, piece[first:], cut - first
                    length, skipping = 0, False
                if cut and position < stop:
                    if position + length + cut > stop:
                        cut = _end_of_line(piece, max(0, stop - position - length - 1))
                    position += length + cut
                    yield b"".join([*held, piece[:cut]]), position
                    held, length, piece = [], 0, piece[cut:]
                if position >= stop:
                    return
                length += len(piece)
                if not skipping:
                    held.append(piece)
                    if length > self.max_line:
                        yield self._too_long(b"".join(held)), position
                        held, skipping = [], True
        except DamagedArchiveError as damage:
            yield BadLine(str(damage), self._lossy(b"".join(held)), False), position
            return
        if length and not skipping:
            yield b"".join(held), position + length

    def _one_line(self, line: bytes, keep_ends: bool) -> list[str] | BadLine:
        if len(line.rstrip(b"\r\n")) > self.max_line:
            return self._too_long(line)
        try:
            return _split(line.decode(self._encoding), keep_ends)
        except UnicodeDecodeError as error:
            what = (
                "Some bytes are" if self.opening.transcoded else f"Byte {line[error.start]:#x} is"
            )
            reason = (
                f"{what} not valid {self.opening.encoding}.\nPass the file's encoding, such as "
                'encoding="cp1252" (Windows) or encoding="latin-1".'
            )
            return BadLine(reason, self._lossy(line), True)

    def _too_long(self, line: bytes) -> BadLine:
        reason = (
            f"The line is longer than {format_size(self.max_line)}.\n"
            "If the file really has such lines, raise max_line=."
        )
        return BadLine(reason, self._lossy(line[:_EXCERPT]), False, too_long=True)

    def _lossy(self, data: bytes) -> str:
        return data.decode(self._encoding, "backslashreplace")


def _whole_line_ends(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Move the cuts between pieces so that none falls between CR and LF."""
    held = b""
    try:
        for piece in pieces:
            data = held + piece
            held = b"\r" if data.endswith(b"\r") else b""
            yield data[:-1] if held else data
    except DamagedArchiveError:
        yield held
        raise
    yield held


def _end_of_line(data: bytes, start: int) -> int:
    found = _LINE_END.search(data, start)
    assert found is not None
    return found.end()


def _split(text: str, keep_ends: bool) -> list[str]:
    if keep_ends:
        return io.StringIO(text, newline="").readlines()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines

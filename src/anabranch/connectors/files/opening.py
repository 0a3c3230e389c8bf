"""Work out from a text file's first bytes how it is compressed and encoded, and read its bytes.

Files in UTF-16 and the like come out as UTF-8, so that a line end is always the byte 10 or 13.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import KB
from anabranch.base.system.locations import Location
from anabranch.connectors.files.compression import (
    MAGIC_LENGTH,
    DamagedArchiveError,
    compression_of,
    suffix_compression,
    unpacked,
)

CHUNK = 64 * KB

# Each is long enough that no text starts so.
_NOT_TEXT = {
    rb"PK\x03\x04[\n-?]\0": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook. Save it as CSV",
    rb"PAR1\x15[\0-\x06]": "a Parquet file. Use ab.read_parquet",
    rb"(?s).{148}[0-7 \0]{8}.{101}ustar( +)?\0": "a tar archive. Unpack it",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# In these, a byte below 128 always stands for that ASCII character, so reading can start anywhere.
_ASCII_SAFE = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d|cp437|cp85\d|mac-.*|koi8-.|euc_(jp|kr)")

# Bytes that a wide encoding cannot decode become one that UTF-8 cannot, and fail with their line.
codecs.register_error("anabranch.mark", lambda error: ("\udcff", error.end))


def check_encoding(encoding: str | None) -> str | None:
    try:
        "".encode(encoding or "utf-8").decode(encoding or "utf-8")
        return encoding and codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise UsageError(f"encoding={encoding!r} is not a text encoding of Python's.") from None


@dataclass(frozen=True)
class Opening:
    location: Location
    compression: str | None
    encoding: str
    mark: int
    """The length of the byte-order mark."""

    @classmethod
    def of(cls, location: Location, encoding: str | None) -> "Opening":
        """Look at the file. A byte-order mark wins over `encoding`."""
        compression, head = _compression_and_head(location)
        for magic, kind in _NOT_TEXT.items():
            if re.match(magic, head):
                raise ReadError(f"This is not text: it is {kind}.", file=str(location))
        for mark, marked in _MARKS.items():
            if head.startswith(mark):
                return cls(location, compression, marked, len(mark))
        wide = _unmarked_utf16(head)
        if encoding in ("utf-16", "utf-32"):
            encoding += "-be" if head.startswith(b"\0") else "-le"
        if wide and encoding is None:
            raise ReadError(
                "Every other byte is zero: it looks like UTF-16 without a byte-order mark.\n"
                f"Pass encoding={wide!r}, or encoding='utf-8' if the zeros belong to the text.",
                file=str(location),
                line=1,
            )
        return cls(location, compression, encoding or "utf-8", 0)

    @property
    def transcoded(self) -> bool:
        return not _ASCII_SAFE.fullmatch(self.encoding)

    @property
    def seekable(self) -> bool:
        return not (self.compression or self.transcoded or self.location.is_on_the_web)

    def read(self, start: int = 0) -> Iterator[bytes]:
        """Give the bytes after the mark, or from `start` on in a seekable file."""
        pieces = _pieces(self.location, self.compression, max(start, self.mark))
        if not self.transcoded:
            yield from pieces
            return
        decoder = codecs.getincrementaldecoder(self.encoding)("anabranch.mark")
        for piece in pieces:
            yield decoder.decode(piece).encode("utf-8", "surrogateescape")
        yield decoder.decode(b"", final=True).encode("utf-8", "surrogateescape")


def _pieces(location: Location, compression: str | None, start: int) -> Iterator[bytes]:
    try:
        with location.open(seek=False) as file:
            if compression:
                for piece in unpacked(file, compression):
                    yield piece[start:]
                    start = max(0, start - len(piece))
                return
            if location.is_on_the_web:
                file.read(start)  # only ever the mark
            else:
                file.seek(start)
            yield from iter(lambda: file.read(CHUNK), b"")
    except OSError as error:
        raise ReadError(f"It cannot be read: {error}", file=str(location)) from error


def _compression_and_head(location: Location) -> tuple[str | None, bytes]:
    """Give the compression, and the first bytes of the content."""
    raw = _head(location, None)
    compression, promised = compression_of(raw), suffix_compression(location)
    if not compression:
        return promised if len(raw) < MAGIC_LENGTH else None, raw  # cut off in its first bytes
    head = _head(location, compression)
    if head or promised or "\ufffd" in codecs.utf_8_decode(raw, "replace")[0]:
        return compression, head
    return None, raw  # text that starts as bz2 does, with letters and digits


def _head(location: Location, compression: str | None) -> bytes:
    head = b""
    try:
        for piece in _pieces(location, compression, 0):
            if len(head := head + piece) >= KB:
                break
    except DamagedArchiveError:
        pass  # reading reports it, at the line where it happens
    return head[:KB]


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) * 4 > len(head) and min(even, odd) * 4 < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None

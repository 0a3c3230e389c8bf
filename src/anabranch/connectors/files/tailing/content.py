"""Read a followed file through an open descriptor, which outlasts a rename or a deletion.

The content of a compressed file is what it unpacks to. Zeros at the start are no part of it: they
are the hole that a writer leaves when it goes on at its old offset after a truncation.
"""

import contextlib
import io
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from xxhash import xxh3_64_intdigest

from anabranch.base.sizes import KB, MB
from anabranch.base.system.birth import birth_time
from anabranch.base.system.locations import Location
from anabranch.connectors.files.compression import (
    MAGIC_LENGTH,
    DamagedArchiveError,
    compression_of,
    suffix_compression,
    unpacked,
)
from anabranch.connectors.files.ranged import RangedFile
from anabranch.connectors.files.tailing.survey import SeenFile

HEAD = 256
_SAMPLE = KB
_CONTROL_BYTES = re.compile(rb"[\x01-\x06\x0e-\x1a]")
_EVERYTHING = 1 << 62


class ChangedError(Exception):
    """A file was moved, replaced or cut while it was being looked at. Look again."""


class Extent(NamedTuple):
    size: int
    digest: int
    """Of the first KB, and of the last KB before `size`."""
    damage: str | None = None
    """Why a compressed file gives no more."""


class Content:
    def __init__(self, descriptor: int, promised: str | None = None) -> None:
        """`promised` is the compression that the file's name says it has."""
        self._descriptor, self._promised = descriptor, promised
        weakref.finalize(self, os.close, descriptor)
        self.born = birth_time(descriptor)
        self.refresh()

    @classmethod
    def at(cls, path: str) -> "Content":
        return cls(os.open(path, os.O_RDONLY), suffix_compression(Location(path)))

    @classmethod
    def of(cls, file: SeenFile) -> "Content":
        try:
            content = cls.at(file.path)
        except FileNotFoundError:
            raise ChangedError from None
        if content.identity != file.identity:
            raise ChangedError
        return content

    def refresh(self) -> None:
        """Take in what has been written since."""
        status = os.fstat(self._descriptor)
        self.identity, self.is_deleted = (status.st_dev, status.st_ino), not status.st_nlink
        self.stored_size, self.modified = status.st_size, status.st_mtime_ns
        first = os.pread(self._descriptor, min(HEAD, self.stored_size), 0)
        self.compression = compression_of(first) or (
            self._promised if len(first) < MAGIC_LENGTH else None
        )
        self.hole = self._length_of_hole() if first.startswith(b"\0\0") else 0
        self._extents: dict[int, Extent] = {}
        self.head = self._unpacked_head() if self.compression else first
        if self.hole:
            self.head = self.read(0, HEAD)

    @property
    def size(self) -> int:
        """For a compressed file, this unpacks all of it."""
        return self.extent().size if self.compression else self.stored_size - self.hole

    @property
    def is_text(self) -> bool:
        """False for a file that `shred` is overwriting."""
        return len(_CONTROL_BYTES.findall(self.head)) < 2 or self._decodes()

    def read(self, start: int, size: int) -> bytes:
        """Not for a compressed file: use `unpack` first."""
        size = min(size, self.stored_size - self.hole - start)
        return os.pread(self._descriptor, size, self.hole + start) if size > 0 else b""

    def extent(self, most: int = _EVERYTHING) -> Extent:
        """Describe the first `most` bytes, or all if there are fewer."""
        if not self.compression:
            size = min(most, self.size)
            sample = min(size, _SAMPLE)
            return Extent(size, _digest(self.read(0, sample), self.read(size - sample, sample)))
        if most not in self._extents:
            self._extents[most] = self._unpacked_extent(most)
        return self._extents[most]

    def begins_with(self, head: bytes, size: int, digest: int) -> bool:
        return self.head.startswith(head) and self.extent(size)[:2] == (size, digest)

    def contains(self, other: "Content") -> bool:
        """Is the other a copy of this file, or of its start?"""
        return self.head.startswith(other.head) and self.begins_with(b"", *other.extent()[:2])

    def unpack(self) -> "Content":
        """Give the same content in a temporary file, which has no name to be left behind."""
        with tempfile.TemporaryFile() as file:
            with contextlib.suppress(DamagedArchiveError):
                file.writelines(self._unpacked())
            file.flush()
            return Content(os.dup(file.fileno()))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Reader(self.size, self.read))

    def _length_of_hole(self) -> int:
        length = 0
        with contextlib.suppress(OSError):  # there is no data, or no way to ask
            length = os.lseek(self._descriptor, 0, os.SEEK_DATA)
        while data := os.pread(self._descriptor, MB // 16, length):
            length += len(data) - len(rest := data.lstrip(b"\0"))
            if rest:
                break
        return min(length, self.stored_size)

    def _decodes(self) -> bool:
        return self.head.decode(errors="replace").count("\ufffd") < 2

    def _unpacked(self) -> Iterator[bytes]:
        assert self.compression is not None
        stored = _Reader(self.stored_size, lambda at, size: os.pread(self._descriptor, size, at))
        in_hole = None
        for piece in filter(None, unpacked(io.BufferedReader(stored), self.compression)):
            if in_hole or (in_hole is None and piece.startswith(b"\0\0")):
                piece = piece.lstrip(b"\0")
            in_hole = not piece
            yield piece

    def _unpacked_head(self) -> bytes:
        head = b""
        with contextlib.suppress(DamagedArchiveError):
            for piece in self._unpacked():
                if len(head := head + piece) >= HEAD:
                    break
        return head[:HEAD]

    def _unpacked_extent(self, most: int) -> Extent:
        size, first, last, damage = 0, b"", b"", None
        try:
            for piece in self._unpacked():
                piece = piece[: most - size]
                first += piece[: _SAMPLE - len(first)]
                last = (last + piece[-_SAMPLE:])[-_SAMPLE:]
                if (size := size + len(piece)) == most:
                    break
        except DamagedArchiveError as error:
            damage = str(error)
        return Extent(size, _digest(first, last), damage)


class _Reader(RangedFile):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._read = read

    def fetch(self, start: int, size: int) -> bytes:
        return self._read(start, size)


def _digest(first: bytes, last: bytes) -> int:
    return xxh3_64_intdigest(first + last) if first else 0

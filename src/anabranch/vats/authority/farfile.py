"""A real file that vats append to exactly once.

Bytes and their offset are committed before they are written, so writing them again changes nothing,
even when a replaced host does it late. What lies beyond the committed length is cut off.
"""

import logging
import os
from functools import partial
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError, WriteError
from anabranch.base.sizes import KB, MB, format_size
from anabranch.base.system import disks
from anabranch.base.system.locations import Location
from anabranch.vats import verbs
from anabranch.vats.authority.proxies import revocable
from anabranch.vats.containers import List
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread

MAX_PIECE = 16 * MB
_FOR_EVER = 1 << 62
_REST_SECONDS = 0.02
"""Appends that nobody waits for gather for this long after a write, and share the next sync."""
SizeAndTime = tuple[int, int]
"""A file's size, and when it last changed."""


class FarFile:
    """Spawn it with a path. What the file already holds stays, as its beginning."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        os.makedirs(folder := os.path.dirname(self._path), exist_ok=True)
        with open(self._path, "ab") as file:
            self._length = self._written = file.tell()
        Location(folder).sync()
        self._pieces: List[bytes] = List()
        self._waiting: List[tuple[int, Ref[Any]]] = List()
        """Resolvers, each with the length that it waits for."""
        self._busy, self._resting, self._checked = False, False, True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": False}

    def append(self, data: bytes | str, *, wait: bool = True) -> Promise[int] | int:
        """Add bytes, or text as UTF-8. Answer with the new length, once the file has them.

        Without `wait`, answer once the store has them. That is as safe, and the file follows.
        """
        if not isinstance(data, bytes | bytearray | str):
            raise UsageError(f"append takes bytes or text, not a {type(data).__name__}.")
        piece = data.encode() if isinstance(data, str) else bytes(data)
        _check_size(len(piece))
        self._pieces.append(piece)
        self._length += len(piece)
        if wait:
            return self.length()
        if not (self._busy or self._resting):
            self._go_on()
        return self._length

    def length(self) -> Promise[int]:
        """Answer once the file has exactly what was appended until now."""
        done, resolver = verbs.promise()
        self._waiting.append((self._length, resolver))
        if not self._busy:
            self._go_on()
        return done

    def read(self, start: int = 0, size: int = MB) -> Promise[bytes]:
        """Give `size` bytes, or as many as there are."""
        return self._reading(read_bytes, start, size)

    def lines(self, start: int = 0, size: int = 256 * KB) -> Promise[dict[str, Any]]:
        """Give about `size` bytes of whole `lines` of UTF-8, and the offset of the `next`."""
        return self._reading(read_lines, start, size)

    def read_only(self) -> tuple[Ref[Any], Ref[Any]]:
        """Give a new reference that cannot append, and its revoker."""
        return revocable(verbs.export(self), only=["length", "read", "lines"])

    def _reading(self, reader: Any, start: int, size: int) -> Promise[Any]:
        require_count("start", start, 0)
        require_count("size", size, 0)
        _check_size(size)
        read = partial(verbs.effect, reader, self._path, start, size, retries=0)
        return verbs.when(self.length(), read)

    def _go_on(self) -> None:
        count = size = 0
        while count < len(self._pieces) and size < MAX_PIECE:
            count, size = count + 1, size + len(self._pieces[count])
        self._busy = bool(count) or not self._checked
        if self._busy:
            data = b"".join(self._pieces[:count])
            del self._pieces[:count]
            self._write(data, None)
        else:
            self._answer()

    def _write(self, data: bytes, cut: SizeAndTime | None) -> None:
        done = verbs.effect(write_at, self._path, self._written, data, cut, retries=_FOR_EVER)
        verbs.when(done, partial(self._wrote, len(data)), partial(self._write_again, data))

    def _write_again(self, data: bytes, error: Exception) -> None:
        """The host kept dying, which is not the fault of these bytes."""
        self._write(data, None)

    def _wrote(self, size: int, found: SizeAndTime) -> None:
        self._written, self._checked = self._written + size, True
        if (tail := found[0] - self._written) > 0:
            # This turn's commit proves that the host is still in charge, so it may cut.
            text = f"{self._path} has {tail:,} bytes that were never committed. They are cut off."
            thread.scope.notify(logging.WARNING, text)
            self._write(b"", found)
            return
        self._busy = False
        self._answer()
        if self._waiting:
            self._go_on()
        elif not self._resting:
            self._resting = True
            verbs.after(_REST_SECONDS, self._rested)

    def _rested(self) -> None:
        self._resting = False
        if not self._busy:
            self._go_on()

    def _answer(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._written:
            length, resolver = self._waiting.pop(0)
            resolver.resolve(length)


def _check_size(size: int) -> None:
    if size > MAX_PIECE:
        raise UsageError(f"One call may append or read at most {format_size(MAX_PIECE)}.")


def write_at(path: str, offset: int, data: bytes, cut: SizeAndTime | None) -> SizeAndTime:
    with open(path, "r+b") as file:
        before = os.fstat(file.fileno())
        if before.st_size < offset:
            raise _shortened(path)
        if cut == (before.st_size, before.st_mtime_ns):
            file.truncate(offset)
        file.seek(offset)
        file.write(data)
        file.flush()
        disks.sync(file.fileno())
        after = os.fstat(file.fileno())
    return after.st_size, after.st_mtime_ns


def read_bytes(path: str, start: int, size: int, length: int) -> bytes:
    if (size := min(size, length - start)) <= 0:
        return b""
    with open(path, "rb") as file:
        file.seek(start)
        if len(data := file.read(size)) < size:
            raise _shortened(path)
    return data


def read_lines(path: str, start: int, size: int, length: int) -> dict[str, Any]:
    data = read_bytes(path, start, size, length)
    if b"\n" not in data:  # one long line
        data = read_bytes(path, start, MAX_PIECE, length)
        if len(data) == MAX_PIECE and b"\n" not in data:
            raise UsageError(f"The line at {start:,} is too long. Take it in pieces, with read.")
        data = data[: data.find(b"\n") + 1]
    data = data[: data.rfind(b"\n") + 1]
    try:
        return {"lines": data.decode().split("\n")[:-1], "next": start + len(data)}
    except UnicodeDecodeError as error:
        raise UsageError(f"Byte {start + error.start:,} is not UTF-8. Use read.") from None


def _shortened(path: str) -> WriteError:
    return WriteError(f"{path} is shorter than what was written to it. Put the whole file back.")

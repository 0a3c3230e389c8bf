"""A file to read, made from a way to fetch a range of it."""

import io
from typing import Any


class RangedFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._at = size, 0

    def fetch(self, start: int, size: int) -> bytes:
        """Give at least one byte, and at most `size`."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._at)
        data = self.fetch(self._at, size) if size > 0 else b""
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)

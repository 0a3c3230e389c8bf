"""Keep a workflow's compressed output a valid archive from the start.

A file of no bytes is not one, so the output begins with an archive of nothing, and each batch
is an archive after that.
"""

from collections.abc import Sequence
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.files.compression import empty_archive
from anabranch.connectors.files.parts import FileOutput
from anabranch.connectors.sink import Appender


class ArchiveAppender(Appender[Any]):
    """Wraps the appender of one compressed file, whose position is the file's length."""

    single = True

    def __init__(self, sink: FileOutput[Any], appender: Appender[Any], compression: str) -> None:
        self._sink, self._appender, self._compression = sink, appender, compression
        self._target, self.destination = sink.resolved_target(), appender.destination
        self._empty = empty_archive(compression)

    def start(self, first: bool) -> None:
        head = self._head()
        if first and head == self._empty:  # an earlier start went no further
            self._replace_with(b"")
        self._appender.start(first)
        if first:
            self._replace_with(self._empty)
        elif self._compression == "zstd" and _is_plain(head):
            raise WriteError(
                f"{self._target} holds plain text, and this job would add zstd to it.\n"
                "Take the ending off the file's name, and off the sink's path."
            )

    def encode(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        return self._appender.encode(records, memo)

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> Any:
        if position is None and self._head().startswith(self._empty):
            position = len(self._empty)
        return self._appender.append(writer, number, pieces, position)

    def _head(self) -> bytes:
        with self._sink.naming_errors():
            if not self._target.exists():
                return b""
            with self._target.open() as file:
                return file.read(len(self._empty) + 1)

    def _replace_with(self, data: bytes) -> None:
        with self._sink.naming_errors():
            with self._target.open("wb") as file:
                file.write(data)
            self._target.sync()


def _is_plain(head: bytes) -> bool:
    """An older release wrote plain text to .zst files. Zeros may be an interrupted write."""
    magic = empty_archive("zstd")[:4]
    return any(found not in (0, wanted) for found, wanted in zip(head, magic, strict=False))

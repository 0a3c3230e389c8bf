"""Blocks as files: each attempt of a task appends all its outputs to one file of its own."""

import pickle
from array import array
from collections.abc import Iterator
from typing import IO, Any, NamedTuple


class FileBlock(NamedTuple):
    path: str
    offsets: "array[int]"

    def frames(self) -> Iterator[Any]:
        with open(self.path, "rb") as file:
            for offset in self.offsets:
                file.seek(offset)
                yield pickle.load(file)


class BlockWriter:
    def __init__(self, path: str, outputs: int) -> None:
        self.offsets = [array("Q") for _ in range(outputs)]
        self._path = path
        self._file: IO[bytes] | None = None

    def emit(self, output: int, frame: Any) -> None:
        self._file = self._file or open(self._path, "wb")  # noqa: SIM115
        self.offsets[output].append(self._file.tell())
        pickle.dump(frame, self._file, protocol=5)

    def close(self) -> None:
        if self._file:
            self._file.close()

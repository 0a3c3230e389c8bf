"""Blocks as bytes, for systems that move whole objects."""

import io
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch.base.sizes import MB
from anabranch.streams.tasks.program import Program


class SortedInputs:
    """Splits (input, frame) pairs that come sorted by input. The inputs are read in that order."""

    def __init__(self, pairs: Iterator[tuple[int, Any]]) -> None:
        self._pairs, self._next = pairs, next(pairs, None)

    def __getitem__(self, wanted: int) -> Iterator[Any]:
        while self._next and self._next[0] <= wanted:
            number, frame = self._next
            self._next = next(self._pairs, None)
            if number == wanted:
                yield pickle.loads(frame) if isinstance(frame, bytes) else frame

    def skip_rest(self) -> None:
        for _ in self._pairs:
            pass


class Outputs:
    """A task's frames, pickled. They wait, on disk if they are many, until the task is done."""

    def __init__(self, count: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 * MB)  # noqa: SIM115
        self._spans: list[list[tuple[int, int]]] = [[] for _ in range(count)]

    def emit(self, output: int, frame: Any) -> None:
        data = pickle.dumps(frame, protocol=5)
        self._spans[output].append((self._file.tell(), len(data)))
        self._file.write(data)

    def __iter__(self) -> Iterator[Iterator[bytes]]:
        """Give each output's pickled frames."""
        with self._file:
            for spans in self._spans:
                yield (self._read(*span) for span in spans)

    def _read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)


def run_task(
    program: Program, work: Any, outputs: int, inputs: Sequence[Iterable[Any]]
) -> tuple[Any, Outputs]:
    blocks = Outputs(outputs)
    return program.run(work, inputs, blocks.emit), blocks


def frames_in(block: Any) -> Iterator[Any]:
    """Give the frames of a block that is their pickles, end to end."""
    file = io.BytesIO(block)
    while file.tell() < len(block):
        yield pickle.load(file)

"""Sort frames by tag within a memory budget, by moving them to an unnamed temporary file."""

from array import array
from collections.abc import Iterable, Iterator
from typing import IO, Any

from anabranch.streams.tasks.frames import Frame, read_frames, write_frame

_FRAME_OVERHEAD = 200


class Spool:
    """Holds at most `budget` bytes of frames in memory; None is no limit.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self, budget: int | None, frames: Iterable[Frame] = ()) -> None:
        self.weights: dict[Any, int] = {}
        """For each tag, what its records will weigh once unpickled."""
        self.spilled = 0
        self._budget, self._held = budget, 0
        self._in_memory: dict[Any, list[Frame]] = {}
        self._on_disk: dict[Any, array[int]] = {}
        self._file: IO[bytes] | None = None
        for frame in frames:
            self.add(frame)

    def add(self, frame: Frame) -> None:
        self.weights[frame.tag] = self.weights.get(frame.tag, 0) + frame.weight
        self._in_memory.setdefault(frame.tag, []).append(frame)
        if self._budget is not None:
            self._held += len(frame.payload) + _FRAME_OVERHEAD
            if self._held > self._budget:
                self._spill()

    def frames(self, tag: Any) -> Iterator[Frame]:
        """Give the frames of a tag in the order they were added. This can be repeated."""
        offsets = self._on_disk.get(tag, ())
        for start, stop in zip(offsets[0::2], offsets[1::2], strict=True):
            assert self._file is not None
            yield from read_frames(self._file, start, stop)
        yield from self._in_memory.get(tag, ())

    def close(self) -> None:
        self._in_memory.clear()
        if self._file:
            self._file.close()

    def _spill(self) -> None:
        import tempfile

        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(self.spilled)
        for tag, frames in self._in_memory.items():
            start = self.spilled
            self.spilled += sum(write_frame(self._file, frame) for frame in frames)
            self._on_disk.setdefault(tag, array("Q")).extend((start, self.spilled))
        self._in_memory, self._held = {}, 0

"""Frames are what blocks are made of: a run of records, pickled together."""

import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from anabranch.base.errors import EngineError

_LENGTH = struct.Struct("<Q")


class Frame(NamedTuple):
    tag: Any
    """The partition that the records are in or, in a shuffle, the bucket that they go to."""
    rows: int
    weight: int
    """An estimate of the records' bytes in memory."""
    payload: Any


class NoCodec:
    """Stands in for pickling where tasks run in the caller's process."""

    def dumps(self, records: object, /) -> Any:
        return records

    def loads(self, data: Any, /) -> Any:
        return data


def checked(frames: Iterable[Frame], rows: int | None) -> Iterator[Frame]:
    """Give a block's frames. An engine that lost it may have made it again, and differently."""
    if rows is None:
        yield from frames
        return
    left = rows
    for frame in frames:
        left -= frame.rows
        yield frame
    if left:
        raise EngineError(
            f"The engine lost a block of {rows} records, and running its task again gave "
            f"{rows - left}.\nA step is not repeatable, or its input changed. Run the job again."
        )


def write_frame(file: IO[bytes], frame: Frame) -> int:
    """Append a frame with a pickled payload, and give its length in the file."""
    header = pickle.dumps((frame.tag, frame.rows, frame.weight, len(frame.payload)), protocol=5)
    return file.write(_LENGTH.pack(len(header)) + header) + file.write(frame.payload)


def read_frames(file: IO[bytes], start: int, stop: int) -> Iterator[Frame]:
    """Give the frames between two offsets. Several readers may share the file, in one thread."""
    while start < stop:
        file.seek(start)
        (length,) = _LENGTH.unpack(_exactly(file, _LENGTH.size))
        tag, rows, weight, size = pickle.loads(_exactly(file, length))
        start += _LENGTH.size + length + size
        yield Frame(tag, rows, weight, _exactly(file, size))


def _exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError("the file is cut off")
    return data

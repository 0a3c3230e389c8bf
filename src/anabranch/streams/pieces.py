"""Stored partitions, as a source."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from anabranch.base.errors import CollectionError
from anabranch.base.locations import Location
from anabranch.connectors.source import Batch, BatchSource
from anabranch.streams.frames import Frame, read_frames
from anabranch.streams.registry import in_task


class Piece(Protocol):
    """A small, picklable reference to one stored partition."""

    @property
    def rows(self) -> int: ...
    @property
    def size(self) -> int: ...
    def frames(self) -> Iterator[Frame]: ...


class FilePiece(NamedTuple):
    location: Location
    start: int
    stop: int
    rows: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def frames(self) -> Iterator[Frame]:
        try:
            with self.location.open() as file:
                yield from read_frames(file, self.start, self.stop)
        except (FileNotFoundError, EOFError) as error:
            raise CollectionError(
                f"{self.location} is missing or cut off: its collection has been dropped, replaced "
                "or damaged.\nFind it again with engine.collection(name), or persist it again."
            ) from error


class Pieces(BatchSource[Any]):
    """Every read unpickles afresh, so a step that changes its records changes only copies."""

    is_stored = True

    def __init__(self, pieces: Sequence[Piece] = ()) -> None:
        self.pieces = pieces

    def partitions(self) -> Sequence[Piece]:
        return self.pieces

    def size(self, partition: Piece) -> int:
        return partition.size

    def batches(self, partition: Piece) -> Iterator[Batch]:
        from anabranch.base.shipping import Codec

        codec = getattr(in_task, "codec", None) or Codec()
        for frame in partition.frames():
            yield Batch(codec.loads(frame.payload))

"""Stored partitions: how they are referred to, shipped and read as a source."""

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from anabranch.base.errors import CollectionError
from anabranch.base.system.locations import Location
from anabranch.connectors.source import BatchSource, Source, SourceBatch
from anabranch.streams.engine import Block, Engine
from anabranch.streams.plan import Label
from anabranch.streams.planning.stages import Batches, Feed
from anabranch.streams.tasks.context import TaskContext, in_task
from anabranch.streams.tasks.frames import Frame, read_frames
from anabranch.streams.tasks.inlets import Inputs, Partitions

_shipping = threading.local()


@contextlib.contextmanager
def shipping_to(engine: Engine) -> Iterator[None]:
    """Say for whose workers functions are being pickled, with the collections they hold."""
    outer, _shipping.engine = getattr(_shipping, "engine", None), engine
    try:
        yield
    finally:
        _shipping.engine = outer


def shipping_target() -> Engine | None:
    """Give the engine of the `shipping_to` that this thread is in, if any."""
    return getattr(_shipping, "engine", None)


class Piece(Protocol):
    """A small, picklable reference to some stored partitions."""

    @property
    def rows(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def block(self) -> Block | None:
        """The block that it is, if the engine that made it still holds it as one."""

    def frames(self) -> Iterator[Frame]: ...


class FilePiece(NamedTuple):
    location: Location
    start: int
    stop: int
    rows: int
    block: None = None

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


def records_of(frames: Iterable[Frame], classes: Mapping[str, type] = {}) -> Batches:
    """Every read unpickles afresh, so a step that changes its records changes only copies."""
    from anabranch.shipping.codec import Codec

    codec = getattr(in_task, "codec", None) or Codec(classes=classes)
    return ((frame.tag, codec.loads(frame.payload)) for frame in frames)


def from_pieces(
    context: TaskContext, inputs: Inputs, pieces: list[tuple[Any, Piece]]
) -> Partitions:
    """The inlet for stored records. Each partition keeps the identity that it was stored under."""
    frames = chain(*inputs, *(piece.frames() for _, piece in pieces))
    for tag, batches in groupby(records_of(frames), itemgetter(0)):
        yield tag, (SourceBatch(records) for _, records in batches)


class Pieces(BatchSource[Any]):
    def __init__(self, pieces: Sequence[Piece] = ()) -> None:
        self.pieces = pieces

    def partitions(self) -> Sequence[Piece]:
        return self.pieces

    def size(self, partition: Piece) -> int:
        return partition.size

    def batches(self, partition: Piece) -> Iterator[SourceBatch]:
        return (SourceBatch(records) for _, records in records_of(partition.frames()))


class EngineSource(Source[Any]):
    """Data that an engine already holds."""

    engine: Engine | None
    """Where a stream over it runs, unless told otherwise."""
    holder: Engine | None
    """An engine that can certainly read it."""

    @abstractmethod
    def feed(self, label: Label) -> Feed: ...

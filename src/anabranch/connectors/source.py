"""The contract of a source: it lists partitions, and reads each on whichever worker asks."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Generic, NamedTuple, TypeVar

from anabranch.base.awaiting import PlainMethods
from anabranch.base.chunks import chunked
from anabranch.base.errors import ReadError, UsageError
from anabranch.base.system.locations import Reach

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

BATCH = 1024
PARTITIONS = 64
"""How many partitions an input is cut into by default. It does not depend on the engine, so
neither do results; an engine gives each task a run of adjacent partitions."""


class Place(NamedTuple):
    """Where a record came from. `last` is set when only a range is known."""

    source: str
    position: int
    unit: str = "line"
    last: int | None = None

    def __str__(self) -> str:
        if self.last is None or self.last == self.position:
            return f"{self.source}, {self.unit} {self.position}"
        return f"{self.source}, {self.unit}s {self.position} to {self.last}"


def _nowhere(index: int) -> None:
    return None


class SourceBatch(NamedTuple):
    """Consecutive records. `locate(index)` is called only for errors, so it may be slow."""

    records: list[Any]
    locate: Callable[[int], Place | None] = _nowhere


class EncodedBatch(SourceBatch):
    """Items that the source's `parse_text` has yet to turn into records, one for each.

    They are cheaper to store and to send than the records that they hold.
    """

    __slots__ = ()


class TextBatch(EncodedBatch):
    """Its items are lines."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _text_batch, ("\n".join([*self.records, ""]), self.locate)


class ColumnBatch(SourceBatch):
    """Its `records` are not a list, but `columns.records.Columns`."""

    __slots__ = ()


def batch_of(records: Any, locate: Callable[[int], Place | None] = _nowhere) -> SourceBatch:
    return (SourceBatch if type(records) is list else ColumnBatch)(records, locate)


def _text_batch(text: str, locate: Callable[[int], Place | None]) -> TextBatch:
    return TextBatch(text.split("\n")[:-1], locate)


class Track(NamedTuple):
    """Partitions that a workflow reads one after another, and keeps one position in."""

    partitions: list[Any]
    extent: int | None = None
    """Changes when it grows. None if that is not known."""
    complete: Callable[[SourceBatch], SourceBatch] | None = None
    """Adds to its records what is not in the input itself, so that no position depends on that."""


class Source(PlainMethods, ABC, Generic[T_co]):
    """Records in a fixed order, cut into partitions. A subclass needs `partitions` and `read`.

    The source and its partitions are pickled to the workers. A partition may be read more than
    once, after a crash, and must give the same records each time.
    """

    endless: bool | None = False
    """None if it is endless in a live job, while a batch job reads what is there."""
    polled = False
    """Whether a workflow polls it as a `following.Followable`, instead of reading its `tracks`."""
    shape: str | None = None
    """What its positions are in. A job that has positions in another is refused."""
    holds_columns = False
    """Whether its records are in Arrow already, so that even a few are read as columns."""
    spreads = False
    """Whether its followers share the work, so that each host should have one."""

    @abstractmethod
    def partitions(self) -> Iterable[Any]:
        """Describe the partitions, in order. Runs in the caller's process when a job starts.

        Return a list where possible. An iterator is consumed as the job goes, and may be endless.
        """

    @abstractmethod
    def read(self, partition: Any) -> Iterable[T_co]:
        """Give the records of one partition. Runs on a worker."""

    def size(self, partition: Any) -> int:
        """Give the partition's size in bytes, or 0 if unknown. It guides planning only."""
        return 0

    @property
    def scope(self) -> Reach:
        """Say from where the data can be read. The client reads it for workers that cannot."""
        return "anywhere"

    def batches(self, partition: Any) -> Iterator[SourceBatch | ReadError]:
        """Give the records in batches, and in place of each unreadable one a `ReadError`."""
        return map(SourceBatch, chunked(self.read(partition), BATCH))

    def text_batches(self, partition: Any) -> Iterator[SourceBatch | ReadError]:
        """For a workflow: `batches`, of which any may be left as a `TextBatch`."""
        return self.batches(partition)

    def parse_text(self, batch: SourceBatch) -> Iterable[SourceBatch | ReadError]:
        """Give the records of an `EncodedBatch`. It may run on another host than the reading."""
        return [SourceBatch(*batch)]

    def column_reader(self) -> Any:
        """For anabranch's own sources: give a `column_reader.ColumnReader`, if there is one."""
        return None

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        """For a workflow: name the tracks, in order. A name means the same at every deployment.

        Between deployments, tracks may be added, and may grow at their end.
        """
        partitions = self.partitions()
        if not isinstance(partitions, Sequence):
            raise UsageError(f"In a workflow, {self}.partitions() must give a list.")
        return {index: Track([partition]) for index, partition in enumerate(partitions)}

    def __str__(self) -> str:
        return type(self).__name__


class BatchSource(Source[T_co]):
    """A source that defines `batches` instead of `read`."""

    @abstractmethod
    def batches(self, partition: Any) -> Iterator[SourceBatch | ReadError]: ...

    def read(self, partition: Any) -> Iterator[T_co]:
        for batch in self.batches(partition):
            if isinstance(batch, ReadError):
                raise batch
            yield from batch.records


def sliced(batch: SourceBatch, start: int, count: int) -> SourceBatch:
    if not start and count >= len(batch.records):
        return batch
    return type(batch)(
        batch.records[start : start + count], lambda index: batch.locate(start + index)
    )


def joined(batches: list[SourceBatch]) -> SourceBatch:
    if len(batches) == 1:
        return batches[0]
    starts = [0, *accumulate(len(batch.records) for batch in batches)]

    def locate(index: int) -> Place | None:
        part = bisect(starts, index) - 1
        return batches[part].locate(index - starts[part])

    return type(batches[0])(list(chain.from_iterable(batch.records for batch in batches)), locate)


def parsed(
    source: Source[Any], batches: Iterable[SourceBatch | ReadError]
) -> Iterator[SourceBatch | ReadError]:
    for batch in batches:
        yield from source.parse_text(batch) if isinstance(batch, EncodedBatch) else [batch]

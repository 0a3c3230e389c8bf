"""Read a track from a stored position."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.keys import fingerprint
from anabranch.connectors.following import PollResult, Positions, TrackRecords
from anabranch.connectors.source import Source, SourceBatch, Track, parsed, sliced


class Position(NamedTuple):
    partition: int = 0
    records: int = 0
    """Counted from that partition's start. If the track has grown, they may reach into the next."""
    first: int | None = None
    last: int | None = None
    """Fingerprints of the first and the last record read, to tell a changed input from a longer."""
    ended_at: int | None = None
    """The track's extent when its end was reached."""


class _UnreadableRecord:
    """Counts as a record, so that a position can lie beyond it."""

    def __init__(self, error: ReadError) -> None:
        self.error = error

    def _fingerprint(self) -> str | None:
        return self.error.text


def first_fingerprint(batches: Iterable[SourceBatch | ReadError]) -> int | None:
    for batch in batches:
        if isinstance(batch, ReadError):
            return fingerprint(_UnreadableRecord(batch))
        if batch.records:
            return fingerprint(batch.records[0])
    return None


class TrackCursor:
    """Reads one track from a position. Raises `ReadError` if the input before it has changed."""

    def __init__(self, source: Source[Any], name: object, track: Track, position: Position) -> None:
        self._source, self._name, self._track = source, name, track
        self.position = position
        self._batches = self._resume()
        self._batch, self._taken = SourceBatch([]), 0

    def read(self, count: int) -> SourceBatch | ReadError | None:
        """Give up to `count` records, or None at the end.

        While it skips to its starting position, it gives empty batches.
        """
        if self._taken == len(self._batch.records):
            self._batch, self._taken = next(self._batches, None) or SourceBatch([]), 0
            if self._ended:
                self.position = self.position._replace(ended_at=self._track.extent)
                return None
        taken = sliced(self._batch, self._taken, count)
        if records := taken.records:
            self._taken += len(records)
            self._before += len(records)
            first = self.position.first
            first = self._fingerprint(taken, 0) if first is None else first
            last = self._fingerprint(taken, len(records) - 1)
            self.position = Position(self._partition, self._before, first, last)
        if records and type(records[0]) is _UnreadableRecord:
            return records[0].error
        return self._track.complete(taken) if self._track.complete else taken

    def _resume(self) -> Iterator[SourceBatch]:
        start, skip, first, last, ended_at = self.position
        self._ended = False
        if first is not None and first != self._first_fingerprint():
            raise self._changed("begins differently from")
        unchanged = ended_at is not None and ended_at == self._track.extent
        for index in () if unchanged else range(start, len(self._track.partitions)):
            self._partition, self._before = index, 0
            for batch in self._read(index):
                passed = min(skip, len(batch.records))
                skip -= passed
                self._before += passed
                if passed and not skip and self._fingerprint(batch, passed - 1) != last:
                    raise self._changed("has a changed, longer or other record at the end of")
                yield sliced(batch, passed, len(batch.records)) if passed else batch
        if skip and not unchanged:
            raise self._changed("is shorter than")
        self._ended = True

    def _read(self, index: int) -> Iterator[SourceBatch]:
        read = self._source.batches if self._track.complete else self._source.text_batches
        for batch in read(self._track.partitions[index]):
            yield SourceBatch([_UnreadableRecord(batch)]) if isinstance(batch, ReadError) else batch

    def _fingerprint(self, batch: SourceBatch, index: int) -> int | None:
        return first_fingerprint(parsed(self._source, [sliced(batch, index, 1)]))

    def _first_fingerprint(self) -> int | None:
        return first_fingerprint(
            chain.from_iterable(map(self._source.batches, self._track.partitions))
        )

    def _changed(self, how: str) -> ReadError:
        part = f"{self._name} of " if isinstance(self._name, str) else ""
        return ReadError(
            f"{part}{self._source} {how} what this job has read of it, so its position means "
            "nothing.\nAn input may only grow, by whole records. Put it back as it was, or give "
            "the source a new name to read it from its start."
        )


class Scan:
    """Reads tracks one after another. It never waits for more."""

    def __init__(
        self, source: Source[Any], tracks: list[tuple[Hashable, Track]], positions: Positions
    ) -> None:
        self._source, self._left, self._positions = source, tracks[::-1], positions
        self._cursor: TrackCursor | None = None

    @property
    def tracks_left(self) -> int:
        return len(self._left)

    def read(self, count: int, is_late: Callable[[], bool]) -> PollResult:
        """Give up to `count` records of one track."""
        if not self._left:
            return PollResult([], ended=True)
        name, track = self._left[-1]
        if self._cursor is None:
            position = Position(*self._positions.get(name, ()))
            self._cursor = TrackCursor(self._source, name, track, position)
        cursor, batches = self._cursor, list[SourceBatch | ReadError]()
        while count and not (batches and is_late()):
            if (batch := cursor.read(count)) is None:
                self._cursor = None
                self._left.pop()
                break
            batches.append(batch)
            count -= 1 if isinstance(batch, ReadError) else len(batch.records)
        piece = TrackRecords(name, tuple(cursor.position), batches, self._cursor is None)
        return PollResult([piece], [name for name, _ in self._left[-2:]], not self._left)

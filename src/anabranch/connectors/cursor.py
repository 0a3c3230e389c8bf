"""Read a track from a stored position."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.keys import fingerprint
from anabranch.connectors.source import Batch, Place, Source, Track


class Position(NamedTuple):
    partition: int = 0
    records: int = 0
    """Counted from that partition's start. If the track has grown, they may reach into the next."""
    first: int | None = None
    last: int | None = None
    """Fingerprints of the first and the last record read, to tell a changed input from a longer."""
    ended_at: int | None = None
    """The track's extent when its end was reached."""


class Cursor:
    def __init__(self, source: Source[Any], name: object, track: Track, position: Position) -> None:
        self._source, self._name, self._track = source, name, track
        self.position = position
        self._batches = self._resume()
        self._batch, self._taken = Batch([]), 0

    def read(self, count: int) -> Batch | None:
        """Give up to `count` records, or None at the end. While it catches up, it gives none."""
        if self._taken == len(self._batch.records):
            self._batch, self._taken = next(self._batches, None) or Batch([]), 0
            if self._ended:
                self.position = self.position._replace(ended_at=self._track.extent)
                return None
        taken = _slice(self._batch, self._taken, count)
        if records := taken.records:
            self._taken += len(records)
            self._before += len(records)
            first = self.position.first
            first = fingerprint(records[0]) if first is None else first
            self.position = Position(self._partition, self._before, first, fingerprint(records[-1]))
        return taken

    def _resume(self) -> Iterator[Batch]:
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
                if passed and not skip and fingerprint(batch.records[passed - 1]) != last:
                    raise self._changed("has a changed, longer or other record at the end of")
                yield _slice(batch, passed, len(batch.records)) if passed else batch
        if skip and not unchanged:
            raise self._changed("is shorter than")
        self._ended = True

    def _read(self, index: int) -> Iterator[Batch]:
        for batch in self._source.batches(self._track.partitions[index]):
            if isinstance(batch, ReadError):
                raise batch
            yield batch

    def _first_fingerprint(self) -> int | None:
        batches = (b for index in range(len(self._track.partitions)) for b in self._read(index))
        return next((fingerprint(batch.records[0]) for batch in batches if batch.records), None)

    def _changed(self, how: str) -> ReadError:
        part = f"{self._name} of " if isinstance(self._name, str) else ""
        return ReadError(
            f"{part}{self._source} {how} what this job has read of it, so its position means "
            "nothing.\nAn input may only grow, by whole records. Put it back as it was, or give "
            "the source a new name to read it from its start."
        )


def _slice(batch: Batch, start: int, count: int) -> Batch:
    if not start and count >= len(batch.records):
        return batch
    return Batch(batch.records[start : start + count], partial(_shifted, batch.locate, start))


def _shifted(locate: Callable[[int], Place | None], start: int, index: int) -> Place | None:
    return locate(start + index)

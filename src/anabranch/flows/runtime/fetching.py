"""Poll a source in an effect, so that it may block, and give what it read as plain data.

The answer is an ordinary message, so nothing is lost when a turn is undone. The follower that is
kept between effects is only a cache: a reader whose host has lost it sends its positions again.
"""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

from anabranch.base.errors import ReadError, UnavailableError
from anabranch.connectors.following import PollResult, Positions, open_follower
from anabranch.connectors.source import Place, SourceBatch
from anabranch.flows.runtime.supply import ReaderInput, reading_name
from anabranch.vats.supplies import supplied


@dataclass
class Places:
    """A batch's `locate`, as data."""

    first: Place
    positions: range | list[int]

    def __call__(self, index: int) -> Place:
        return self.first._replace(position=self.positions[index])


def fetch(
    job: str, reader: int, turn: int, positions: Positions | None, count: int
) -> PollResult | None:
    """Give None if the positions are needed. `turn` counts the reader's fetches."""
    reading: ReaderInput = supplied(reading_name(job, reader))
    expected, follower = reading.open.pop() if reading.open else (None, None)
    with contextlib.ExitStack() as on_error:
        try:
            if follower is not None and (positions is not None or turn != expected):
                follower = follower.close()
            if follower is None:
                if positions is None:
                    return None
                follower = open_follower(reading.source, reading.share, positions)
            on_error.callback(follower.close)
            follower.committed()
            polled = follower.poll(count, reading.patience)
        except UnavailableError as error:
            return PollResult([], None, trouble=str(error))
        pieces = [p._replace(batches=list(map(_plain, p.batches))) for p in polled.pieces]
        reading.open.append((turn + 1, follower))
        on_error.pop_all()
    return polled._replace(pieces=pieces)


def close_follower(job: str, reader: int, turn: int) -> None:
    reading: ReaderInput = supplied(reading_name(job, reader))
    if reading.open:
        expected, follower = reading.open.pop()
        with contextlib.closing(follower):
            if turn == expected:
                follower.committed()


def _plain(batch: SourceBatch | ReadError) -> SourceBatch | ReadError:
    if isinstance(batch, ReadError):
        return batch
    count, locate = len(batch.records), batch.locate
    if not count or (first := locate(0)) is None:
        return SourceBatch(batch.records)
    positions: Any = range(first.position, first.position + count)
    if locate(count - 1) != first._replace(position=positions[-1]):
        places = map(locate, range(count))
        positions = [place.position for place in itertools.takewhile(bool, places) if place]
    return SourceBatch(batch.records, Places(first, positions))

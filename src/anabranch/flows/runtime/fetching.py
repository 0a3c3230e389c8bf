"""Poll a source in an effect, so that it may block, and give what it read as plain data.

The answer is an ordinary message, so nothing is lost when a turn is undone. The follower that is
kept between effects is only a cache: a reader whose host has lost it sends its positions again.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from anabranch.base.errors import UnavailableError
from anabranch.base.system.log_sources import logging_as
from anabranch.connectors.following import PollResult, Positions, open_follower
from anabranch.flows.runtime.places import as_data
from anabranch.flows.runtime.supply import ReaderInput, reading_name
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.core.performing import may_linger
from anabranch.vats.scope import thread
from anabranch.vats.supplies import by_home, supplied


class Quiet(NamedTuple):
    """How long a fetch may go on polling while there is no news, since each answer is a commit."""

    seconds: float = 0
    trouble: str | None = None
    """The trouble that the reader knows of, which is no news."""


def fetch(
    job: str,
    reader: int,
    turn: int,
    positions: Positions | None,
    count: int,
    quiet: Quiet | None = None,
) -> PollResult | None:
    """Give None if the positions are needed. `turn` counts the reader's fetches."""
    reading: ReaderInput = supplied(reading_name(job, reader))
    expected, follower = reading.open.pop() if reading.open else (None, None)
    with logging_as(f"source {reading.source} of job {job!r}"), contextlib.ExitStack() as on_error:
        try:
            if follower is not None and (positions is not None or turn != expected):
                follower = follower.close()
            if follower is None:
                if positions is None:
                    return None
                follower = open_follower(reading.source, reading.share, positions)
            on_error.callback(follower.close)
            for _ in _polls(job, reader, turn, quiet.seconds if quiet else 0):
                follower.committed()
                polled = follower.poll(count, reading.patience)
                if not quiet or not is_quiet(polled) or polled.trouble != quiet.trouble:
                    break
        except UnavailableError as error:
            return PollResult([], None, trouble=str(error))
        pieces = [p._replace(batches=list(map(as_data, p.batches))) for p in polled.pieces]
        reading.open.append((turn + 1, follower))
        on_error.pop_all()
    return polled._replace(pieces=pieces)


def is_quiet(polled: PollResult) -> bool:
    """Has the source caught up, with nothing to report?"""
    has_news = polled.pieces or polled.ended or polled.gaps or polled.warnings
    return not has_news and polled.behind is not None and not polled.behind


def _polls(job: str, reader: int, turn: int, seconds: float) -> Iterator[None]:
    """Yield once, and again until time is up, the reader wants an answer, or it is replaced."""
    name, until = reading_name(job, reader), time.monotonic() + seconds
    reading, supplies = supplied(name), by_home[thread.scope.home]
    while True:
        next_poll = time.monotonic() + reading.patience
        yield
        if time.monotonic() >= until or not may_linger():
            return
        time.sleep(max(0.0, next_poll - time.monotonic()))  # the poll should have waited
        if reading.interrupted >= turn or supplies.get(name) is not reading:
            return


def close_follower(job: str, reader: int, turn: int) -> None:
    try:
        reading: ReaderInput = supplied(reading_name(job, reader))
    except NotSupplied:  # then this host has no follower, and the job may have been deleted
        return
    if reading.open:
        expected, follower = reading.open.pop()
        with contextlib.closing(follower):
            if turn == expected:
                follower.committed()

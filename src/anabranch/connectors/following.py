"""The contract of a source that a live job polls: it goes on from positions kept in the store."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.keys import stable_hash
from anabranch.connectors.source import Source, SourceBatch

T_co = TypeVar("T_co", covariant=True)
Positions = Mapping[Hashable, Any]


class Share(NamedTuple):
    """Which of a source's readers this is."""

    job: str
    reader: int
    readers: int
    token: str = ""
    """For a source that `KeepsOnServer`: random, and the same for as long as the job has it."""

    def has(self, track: Hashable) -> bool:
        """Small numbers, and (name, number) pairs, are assigned round-robin."""
        name, number = track if isinstance(track, tuple) and len(track) == 2 else (None, track)
        offset = number if isinstance(number, int) else stable_hash(number)
        return (stable_hash(name) + offset) % self.readers == self.reader


class TrackRecords(NamedTuple):
    """The next records of one track, and its position after them."""

    track: Hashable
    position: Any
    batches: Sequence[SourceBatch | ReadError] = ()
    last: bool = False
    """Whether the track ends here. If its position is then None, it is forgotten."""


class PollResult(NamedTuple):
    pieces: list[TrackRecords]
    behind: Collection[Hashable] | None = ()
    """The tracks that may have more to read right now. None says that the follower is closed."""
    ended: bool = False
    trouble: str | None = None
    """What it is waiting for, other than records."""
    gaps: Sequence[str] = ()
    """Where records are lost, or may be. Each is logged, and counted in the job's status."""
    warnings: Sequence[str] = ()


class Follower(ABC):
    """One reader's connection to a source. It runs outside turns, so it may block."""

    @abstractmethod
    def poll(self, count: int, seconds: float) -> PollResult:
        """Give about `count` records at most, waiting up to `seconds` for the first.

        A new track is announced by a piece, even an empty one, before any other track's records
        go ahead of it. After an error the follower is closed; `ab.UnavailableError` has the job
        wait and open another, and any other pauses it.
        """

    def committed(self) -> None:  # noqa: B027
        """Called when everything that `poll` has given is committed to the store."""

    def close(self) -> None:  # noqa: B027
        pass


@runtime_checkable
class Followable(Protocol):
    """A source that a workflow can poll."""

    def follower(self, share: Share, positions: Positions) -> Follower:
        """Go on from the stored position of each track. It runs on a host."""


@runtime_checkable
class HasFirstPositions(Protocol):
    """A followable source whose starting point depends on when its job first starts."""

    def first_positions(self, shares: Sequence[Share]) -> list[Positions]:
        """Give each reader's positions. It runs in the caller's process, when the source is new,
        and they are stored in one commit."""


@runtime_checkable
class KeepsOnServer(Protocol):
    """A followable source for which a server keeps data, under a name made of `Share.token`."""

    def kept_on_server(self, token: str) -> str:
        """Say what the server keeps, for a user who must remove it."""

    def server_lag(self, token: str) -> int | None:
        """Give the bytes that the server keeps and the job has yet to commit, if it answers."""

    def leave_server(self, token: str) -> None:
        """Remove it. The job is being deleted."""


def open_follower(source: Source[Any], share: Share, positions: Positions) -> Follower:
    if not isinstance(source, Followable):
        raise UsageError(
            f"This job has followed another source, and {source} cannot go on from there."
        )
    return source.follower(share, positions)


class PolledSource(Source[T_co]):
    """An endless source in one method, `poll`. A batch engine reads it until it gives nothing."""

    endless: bool | None = None
    polled = spreads = True
    every = 0.1
    """The seconds between polls that find nothing."""

    def partitions(self) -> Iterable[Hashable]:
        """Name the partitions. A live job asks again every few seconds, so more may appear."""
        return [0]

    @abstractmethod
    def poll(self, partition: Any, position: Any) -> tuple[Iterable[T_co], Any]:
        """Give the records after `position`, at first None, and the position after those.

        After a crash it is called again with the last position that was committed.
        """

    def read(self, partition: Any) -> Iterator[T_co]:
        records, position = _poll(self, partition, None)
        while records:
            yield from records
            records, position = _poll(self, partition, position)

    def follower(self, share: Share, positions: Positions) -> Follower:
        return _PollingFollower(self, share, positions)


def _poll(source: PolledSource[Any], partition: Hashable, position: Any) -> tuple[list[Any], Any]:
    answer = source.poll(partition, position)
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[0], Iterable):
        raise UsageError(f"{source}.poll must return (records, position), not {answer!r:.100}.")
    return list(answer[0]), answer[1]


class _PollingFollower(Follower):
    _DISCOVER_EVERY = 2.0

    def __init__(self, source: PolledSource[Any], share: Share, positions: Positions) -> None:
        self._source, self._share, self._positions = source, share, dict(positions)
        self._due: dict[Hashable, float] = dict.fromkeys(positions, 0.0)
        """When to poll each track next, or 0 while it is behind. The longest unserved is first."""
        self._discover_at = 0.0

    def poll(self, count: int, seconds: float) -> PollResult:
        deadline = time.monotonic() + seconds
        # With no time to wait, as in the simulator, the real clock decides nothing.
        pieces = (
            self._discover_tracks() if not seconds or time.monotonic() >= self._discover_at else []
        )
        while True:
            ready = [t for t, due in self._due.items() if not seconds or due <= time.monotonic()]
            for track in ready:
                records, position = _poll(self._source, track, self._positions[track])
                del self._due[track]
                self._due[track] = 0.0 if records else time.monotonic() + self._source.every
                if records or position != self._positions[track]:
                    pieces.append(TrackRecords(track, position, [SourceBatch(records)]))
                    self._positions[track] = position
                if (count := count - len(records)) <= 0:
                    break
            if pieces or time.monotonic() >= deadline:
                behind = [track for track, due in self._due.items() if not due]
                ended = self._source.endless is False and not behind
                return PollResult(pieces, behind, ended)
            wake_at = min([deadline, *self._due.values()])
            time.sleep(max(0.0, wake_at - time.monotonic()))

    def _discover_tracks(self) -> list[TrackRecords]:
        self._discover_at = time.monotonic() + self._DISCOVER_EVERY
        named = {track: None for track in self._source.partitions() if self._share.has(track)}
        pieces = [TrackRecords(track, None) for track in named if track not in self._positions]
        for piece in pieces:
            self._positions[piece.track], self._due[piece.track] = None, 0.0
        return pieces

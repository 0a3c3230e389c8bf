"""Read a table in a live job: one version whole, and then the rows that each later commit adds.

For event time, each partition of the table is a track. Only the one that is being read, or was read
last, exists at a time, and it has the position.
"""

import contextlib
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Protocol

from anabranch.base.errors import ReadError
from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.lake.history import DataFile, History, Version
from anabranch.connectors.source import SourceBatch, sliced

_WHOLE = "table"
_UNREAD = "the unread partitions"
"""A track without records. It holds the watermark while a version has other partitions to come."""
_LOOK_EVERY = 0.5
_MOST_COMMITS = 100
"""One poll passes over this many commits that add no rows."""


class TablePosition(NamedTuple):
    identity: str
    version: Version
    is_first: bool
    """Whether it reads all the files of that version, and not only those that it added."""
    file: int | None
    """None once they have all been read."""
    row: int = 0


class FollowedTable(Protocol):
    """What a follower needs of a `TableSource`."""

    endless: bool | None
    is_pinned: bool
    skip_changes: bool

    def checked_history(self) -> History: ...
    def naming_errors(self) -> contextlib.AbstractContextManager[None]: ...
    def rows_from(self, file: DataFile, row: int) -> Iterator[SourceBatch | ReadError]: ...


class TableFollower(Follower):
    def __init__(self, source: FollowedTable, positions: Positions) -> None:
        self._source, self._history = source, source.checked_history()
        identity, version = self._history.identity, self._history.version
        self._track = next((track for track in positions if track != _UNREAD), _WHOLE)
        self._given: TablePosition | None = positions.get(self._track)
        first = TablePosition(identity, version, True, None if version is None else 0)
        self._at: TablePosition = self._given or first
        if self._at.identity != identity:
            raise ReadError(
                f"{source} is not the table that this job has been reading: it was made anew, or "
                "the name has changed.\nTo read it from its start, give the source a new name."
            )
        self._files: list[DataFile] | None = None
        self._last_change = 0
        """The index of the first file of the version's last run of one partition."""
        self._batches: Iterator[SourceBatch | ReadError] | None = None
        self._rest: SourceBatch | None = None
        self._look_at = 0.0
        self._gaps: list[str] = []

    def poll(self, count: int, seconds: float) -> PollResult:
        batches: list[SourceBatch | ReadError] = []
        track, holds = self._track, False
        with self._source.naming_errors():
            is_behind = self._at.file is not None or self._next_commit(seconds)
            if (file := self._current_file()) is not None:
                track = file.partition_name or _WHOLE
                holds = (self._at.file or 0) < self._last_change
                batches = self._read(file, count)
        pieces = []
        if is_behind:  # it is named as behind even if it holds nothing, so it must then end again
            pieces.append(TrackRecords(_UNREAD, holds or None, last=not holds))
        if track != self._track:
            pieces.append(TrackRecords(self._track, None, last=True))
        if self._at != self._given or track != self._track:
            pieces.append(TrackRecords(track, self._at, batches))
        self._track, self._given, gaps, self._gaps = track, self._at, self._gaps, []
        behind: list[Hashable] = [_UNREAD, track] * is_behind
        return PollResult(pieces, behind, not is_behind and not self._source.endless, gaps=gaps)

    def _current_file(self) -> DataFile | None:
        at, history = self._at, self._history
        if at.file is None:
            return None
        if self._files is None:
            read = history.files_at if at.is_first else lambda own: history.commit(own).added
            self._files = files = read(at.version)
            names = [file.partition_name for file in files]
            changes = (index for index in range(1, len(names)) if names[index] != names[index - 1])
            self._last_change = max(changes, default=0)
        if at.file < len(self._files):
            return self._files[at.file]
        self._at, self._files = at._replace(file=None), None
        return None

    def _read(self, file: DataFile, count: int) -> list[SourceBatch | ReadError]:
        """Give up to `count` rows of this file, and move the position past them."""
        at, batches = self._at, list[SourceBatch | ReadError]()
        self._batches = self._batches or self._source.rows_from(file, at.row)
        row = at.row
        while (room := at.row + count - row) > 0:
            batch, self._rest = self._rest or next(self._batches, None), None
            if batch is None:
                self._at, self._batches = at._replace(file=(at.file or 0) + 1, row=0), None
                return batches
            if isinstance(batch, SourceBatch) and len(batch.records) > room:
                batch, self._rest = sliced(batch, 0, room), sliced(batch, room, len(batch.records))
            batches.append(batch)
            row += 1 if isinstance(batch, ReadError) else len(batch.records)
        self._at = at._replace(row=row)
        return batches

    def _next_commit(self, seconds: float) -> bool:
        """Move to the next commit that adds rows. Say whether there may be more to read."""
        if self._source.is_pinned and not self._source.endless:
            return False
        if seconds and (wait := self._look_at - time.monotonic()) > 0:
            time.sleep(min(wait, seconds))
            if wait > seconds:
                return False
        for _ in range(_MOST_COMMITS):
            if (version := self._history.version_after(self._at.version)) is None:
                self._look_at = time.monotonic() + _LOOK_EVERY * bool(self._source.endless)
                return False
            if self._at.version is None:
                self._at = TablePosition(self._at.identity, version, True, 0)
                break
            commit = self._history.commit(version)
            if commit.removes_rows:
                self._pass_over(commit.name)
            has_rows = commit.added and not commit.removes_rows
            self._at = TablePosition(self._at.identity, version, False, 0 if has_rows else None)
            if has_rows:
                break
        return True

    def _pass_over(self, commit: str) -> None:
        what = f"In {self._source}, {commit} has changed or deleted rows"
        if not self._source.skip_changes:
            raise ReadError(
                f"{what}, and a stream of rows cannot say that.\nPass skip_changes=True to leave "
                "out such commits, along with any rows that they add. Or give the source a new "
                "name, to read the table again as it is now."
            )
        self._gaps.append(f"{what}. That whole commit is left out.")

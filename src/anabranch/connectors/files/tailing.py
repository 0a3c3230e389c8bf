"""Follow growing files, through rotation by rename and by truncation.

A track is one file, whatever it is named. The file is recognised by its inode together with the
bytes that have been read of it, since inodes are reused and a copy has another.
"""

import contextlib
import copy
import itertools
import os
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from anabranch.base.errors import ReadError
from anabranch.base.sizes import KB, MB
from anabranch.base.system.locations import Location
from anabranch.connectors.cursor import Position
from anabranch.connectors.files.textfile import END, ByteRange, TextFile
from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.source import SourceBatch

LINGER = 5.0
"""How long a file that was rotated away must stay unchanged before its track ends."""
_EVERY = 0.01
_SAMPLE = KB
_LARGEST_READ = 2 * MB


class FilePosition(NamedTuple):
    """A track's position."""

    name: str
    path: str
    inode: int
    modified: int
    offset: int = 0
    lines: int = 0
    digest: int = 0
    """Of the file's first bytes, and of those just before `offset`."""


class _FileStat(NamedTuple):
    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "_FileStat | None":
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass
class _FollowedFile:
    position: FilePosition
    found: _FileStat | None = None
    exhausted: _FileStat | None = None
    """The file as it was when it last had no whole record to give."""
    changed_at: float = 0.0
    rotated: bool = False
    text: TextFile | None = None


class TailedSource(Protocol):
    """What `Tail` needs of a `LineSource`, whose methods say what these do."""

    endless: bool | None

    def listing(self) -> dict[str, str]: ...
    def open(self, location: Location) -> TextFile: ...
    def adopt(self, location: Location, file: TextFile | None) -> None: ...
    def whole_records(self, file: TextFile, start: int, stop: int) -> int: ...
    def batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]: ...


class Tail(Follower):
    """If the source is not endless, it reads what is there and ends."""

    def __init__(self, source: TailedSource, positions: Positions) -> None:
        self._source = copy.copy(source)
        self._announced: list[TrackRecords] = []
        self._tracks = {
            name: _FollowedFile(self._resume(name, at)) for name, at in positions.items()
        }

    def poll(self, count: int, seconds: float) -> PollResult:
        deadline = time.monotonic() + seconds
        while True:
            start = time.monotonic()
            try:
                pieces = self._scan() + list(self._read(count))
            except FileNotFoundError:  # moved while it was being looked at
                return PollResult([], list(self._tracks))
            except OSError as error:
                raise ReadError(f"It cannot be read: {error}", file=error.filename) from error
            self._announced = []
            behind = [name for name, t in self._tracks.items() if t.exhausted != t.found]
            if pieces or (now := time.monotonic()) >= deadline or not self._source.endless:
                trouble = None if self._tracks else f"{self._source} matches no file yet"
                return PollResult(pieces, behind, not (self._source.endless or behind), trouble)
            time.sleep(min(deadline - now, max(_EVERY, 10 * (now - start))))

    def _resume(self, name: Hashable, stored: Any) -> FilePosition:
        """Take over from a run without `follow`, which counted records and not bytes."""
        if isinstance(stored, FilePosition):
            return stored
        path = self._source.listing().get(str(name))
        size = Position(*stored).ended_at
        if path is None or size is None or os.path.getsize(path) < size:
            raise ReadError(
                f"This job began {name} without follow=True, and has not read it to its end, or "
                "it has been cut since.\nRun the job to its end as it was, and then follow."
            )
        lines = self._source.open(Location(path)).line_number(size) - 1 if size else 0
        return FilePosition(
            str(name), path, os.stat(path).st_ino, 0, size, lines, _digest(path, size)
        )

    def _scan(self) -> list[TrackRecords]:
        """Find each track's file, and make tracks of the files that are left."""
        listed = {n: f for n, path in self._source.listing().items() if (f := _FileStat.at(path))}
        by_inode = {found.inode: found for found in listed.values()}
        taken: set[int] = set()
        lost = dict(self._tracks)
        for find in (self._by_inode, self._by_name, self._as_copy):
            for name, track in list(lost.items()):
                for found in find(track.position, listed, by_inode):
                    if found.inode not in taken and (
                        found == track.found or _fits(found, track.position)
                    ):
                        self._match(track, found, rotated=found.inode not in by_inode)
                        taken.add(found.inode)
                        del lost[name]
                        break
        for name in lost:
            del self._tracks[name]
            self._announced.append(TrackRecords(name, None, last=True))
        for name, found in listed.items():
            if found.inode not in taken:
                taken.add(found.inode)
                names = (f"{name} ({n})" if n > 1 else name for n in itertools.count(1))
                free = next(n for n in names if n not in self._tracks and n not in lost)
                self._tracks[free] = _FollowedFile(
                    FilePosition(name, found.path, found.inode, found.modified)
                )
                self._match(self._tracks[free], found, rotated=False)
                self._announced.append(TrackRecords(free, self._tracks[free].position))
        return self._announced[:]

    def _by_inode(
        self, position: FilePosition, listed: Any, by_inode: dict[int, _FileStat]
    ) -> Iterator[_FileStat]:
        if position.inode in by_inode:
            yield by_inode[position.inode]
        else:
            near = (found for found in _files_in_folder(position) if found.inode == position.inode)
            yield from (
                found for found in near if position.offset or _has_same_stem(found, position)
            )

    def _by_name(
        self, position: FilePosition, listed: dict[str, _FileStat], by_inode: Any
    ) -> Iterator[_FileStat]:
        """The file was replaced by a longer copy, or moved to another disk."""
        if position.name in listed:
            yield listed[position.name]

    def _as_copy(self, position: FilePosition, listed: Any, by_inode: Any) -> Iterator[_FileStat]:
        copies = [
            f
            for f in _files_in_folder(position)
            if f.modified >= position.modified and _has_same_stem(f, position)
        ]
        yield from sorted(copies if position.offset else (), key=lambda found: -found.modified)

    def _match(self, track: _FollowedFile, found: _FileStat, *, rotated: bool) -> None:
        if track.found is None or found.path != track.found.path:
            track.text = None
        if found != track.found:
            track.changed_at = time.monotonic()
        track.found, track.rotated = found, rotated

    def _read(self, count: int) -> Iterator[TrackRecords]:
        """Read from the oldest track that has a record, so that rotation keeps the order."""
        for name, track in list(self._tracks.items()):
            found, endless = track.found, self._source.endless
            over = not endless or (track.rotated and time.monotonic() > track.changed_at + LINGER)
            if found != track.exhausted or over:
                assert found is not None
                if piece := self._read_track(name, track, found, count, over):
                    yield piece
                    return
                track.exhausted = found
            if over and endless:
                del self._tracks[name]
                self._announced.append(TrackRecords(name, None, last=True))
                yield self._announced[-1]

    def _read_track(
        self, name: Hashable, track: _FollowedFile, found: _FileStat, count: int, over: bool
    ) -> TrackRecords | None:
        position, location = track.position, Location(found.path)
        if found.size <= position.offset:
            return None
        self._source.adopt(location, track.text)
        text = self._source.open(location)
        if not text.opening.seekable:
            raise ReadError(
                "A file that is compressed, or in an encoding such as UTF-16, cannot be followed.\n"
                "Narrow the pattern, and read it first: history.concat(tail).",
                file=found.path,
            )
        text.rebase(position.offset, position.lines)
        wanted = min(
            _LARGEST_READ, count * (position.offset // position.lines if position.lines else 64) + 1
        )
        stop = position.offset
        while stop == position.offset:
            line_end = _line_end(found, position.offset, wanted)
            stop = self._source.whole_records(text, position.offset, line_end) if line_end else stop
            if not line_end or position.offset + wanted >= found.size:
                break
            wanted *= 4
        if stop == position.offset and not over:
            return None
        span = ByteRange(location, position.offset, stop if stop > position.offset else END, 0)
        batches = list(self._source.batches(span))
        stop = min(span.stop, found.size)
        lines = text.line_number(max(stop, text.opening.mark)) - 1
        digest = _digest(found.path, stop)
        now = _FileStat.at(found.path)
        grown = now != found and span.stop == END
        if (
            not now
            or now.inode != found.inode
            or now.size < stop
            or grown
            or not _fits(now, position)
        ):
            raise FileNotFoundError  # rotated while it was being read
        track.position = FilePosition(
            position.name, found.path, found.inode, found.modified, stop, lines, digest
        )
        if any(isinstance(batch, SourceBatch) and batch.records for batch in batches):
            track.text = text  # no sooner, since a CSV file's header may be yet to come
        if stop == found.size:
            track.exhausted = found
        return TrackRecords(name, track.position, batches)


def _line_end(found: _FileStat, start: int, wanted: int) -> int | None:
    """Give the end of the last whole line within `wanted` bytes, or else of the first beyond.

    A line is whole at its CR. If an LF follows, no line starts there, so the next range skips it.
    """
    with open(found.path, "rb") as file:
        while start < found.size:
            file.seek(start)
            data = file.read(min(wanted, found.size - start))
            if cut := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                return start + cut
            start, wanted = start + wanted, max(wanted, 4 * KB)
    return None


def _digest(path: str, offset: int) -> int:
    if not offset:
        return 0
    with open(path, "rb") as file:
        size = min(offset, _SAMPLE)
        return xxh3_64_intdigest(file.read(size) + os.pread(file.fileno(), size, offset - size))


def _fits(found: _FileStat, position: FilePosition) -> bool:
    return found.size >= position.offset and _digest(found.path, position.offset) == position.digest


def _files_in_folder(position: FilePosition) -> list[_FileStat]:
    with (
        contextlib.suppress(FileNotFoundError),
        os.scandir(os.path.dirname(position.path)) as entries,
    ):
        return [found for e in entries if e.is_file() and (found := _FileStat.at(e.path))]
    return []


def _has_same_stem(found: _FileStat, position: FilePosition) -> bool:
    """As app.log.1 and app-20261224.log are of app.log."""
    return os.path.basename(found.path).startswith(
        os.path.basename(position.name).partition(".")[0]
    )

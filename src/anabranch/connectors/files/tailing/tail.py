"""The follower of files. It looks at the folders from time to time, and reads in between."""

import contextlib
import copy
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable

from anabranch.base.errors import ReadError
from anabranch.connectors.files.tailing.content import ChangedError, Content
from anabranch.connectors.files.tailing.matching import LogMatch, Placement, same_file
from anabranch.connectors.files.tailing.reading import LARGEST_READ, TailedSource, read_next
from anabranch.connectors.files.tailing.survey import LastSeen, SeenFile, Surveyor
from anabranch.connectors.files.tailing.tracks import FilePosition, FileTrack, resume
from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.source import SourceBatch

LINGER = 5.0
"""How long a rotated file must stay unchanged before it counts as ended."""
OPEN_FILES = 64
_EVERY = 0.01
_REST = 10
"""It waits this many times as long as a look took, before the next."""
_BEGAN = ""
"""The name of a track without a file. Its position holds the time of the job's first look."""


class Tail(Follower):
    """If the source is not endless, it reads what is there and ends."""

    def __init__(self, source: TailedSource, positions: Positions) -> None:
        self._source, self._stored = copy.copy(source), dict(positions)
        self._surveyor = Surveyor(self._source.listing, source.olddir)
        self._tracks: dict[Hashable, FileTrack] = {}
        self._began: FilePosition | None = None
        self._old_before = sys.maxsize
        """Files that were rotated before this time are none of the job's concern."""
        self._due: dict[Hashable, FileTrack] = {}
        """The tracks to read, in order."""
        self._holding: dict[FileTrack, None] = {}
        """The tracks whose files are open, with the least recently used first."""
        self._unsettled = False
        """Whether a log was being rotated during the last look, and must wait for the next."""
        self._next_look, self._last_order = 0.0, 0
        self._pieces: list[TrackRecords] = []
        self._gaps: list[str] = []
        self._warnings: list[str] = []

    def poll(self, count: int, seconds: float) -> PollResult:
        deadline = time.monotonic() + seconds
        while True:
            try:
                # With no time to wait, as in the simulator, the real clock decides nothing.
                if time.monotonic() >= self._next_look if seconds else not self._due:
                    self._look()
                self._read(count)
            except OSError as error:
                raise ReadError(f"It cannot be read: {error}", file=error.filename) from error
            now = time.monotonic()
            if self._pieces or self._warnings or self._due or now >= deadline:
                return self._result()
            if not (self._source.endless or self._unsettled):
                return self._result()
            time.sleep(min(deadline - now, max(_EVERY, self._next_look - now)))

    def close(self) -> None:
        self._tracks, self._due, self._holding = {}, {}, {}

    def _result(self) -> PollResult:
        behind = list(self._tracks if self._unsettled else self._due)
        ended = not (self._source.endless or behind or self._unsettled)
        is_idle = not (self._tracks or self._unsettled or self._gaps)
        trouble = f"{self._source} matches no file yet" if is_idle else None
        result = PollResult(self._pieces, behind, ended, trouble, self._gaps, self._warnings)
        self._pieces, self._gaps, self._warnings = [], [], []
        return result

    # Looking

    def _look(self) -> None:
        start = time.monotonic()
        if self._began is None:
            self._began = self._resume()
        known = [
            LastSeen(track.position.log, track.position.path, track.position.inode)
            for track in self._tracks.values()
        ]
        files = self._surveyor.survey(known)
        placed, waiting = self._place_by_inode(files)
        matches = self._match(files, placed, waiting)
        if matches:
            self._drop_outdated(matches, self._surveyor.survey(known), placed, waiting)
        for match in matches.values():
            placed.update(match.placed)
            self._apply(match, placed)
        for name, placement in placed.items():
            if placement.position.log_path not in waiting:
                self._place(name, placement)
        self._old_before, self._unsettled = self._began.modified, bool(waiting)
        self._due = {
            name: track
            for name, track in self._tracks.items()
            if track.position.log_path not in waiting and self._is_due(track)
        }
        self._next_look = start + (1 + _REST) * (time.monotonic() - start)

    def _resume(self) -> FilePosition:
        positions, self._stored = self._stored, {}
        began: FilePosition | None = positions.pop(_BEGAN, None)
        if began is not None:
            self._old_before = began.modified
        began = began or FilePosition("", "", 0, time.time_ns())
        self._pieces.append(TrackRecords(_BEGAN, began, last=True))
        self._tracks = resume(positions, self._source.listing() if positions else {})
        self._last_order = max((t.position.order for t in self._tracks.values()), default=0)
        for name, track in self._tracks.items():
            if track.position.state != "reading":  # or it would hold the watermark
                self._announce(name)
        return began

    def _place_by_inode(self, files: list[SeenFile]) -> tuple[dict[Hashable, Placement], set[str]]:
        """Give the tracks that still have their files, and the logs that must wait."""
        by_inode: dict[int, list[SeenFile]] = defaultdict(list)
        for file in files:
            by_inode[file.inode].append(file)
        placed, waiting = {}, set()
        for name, track in self._tracks.items():
            candidates = by_inode.get(track.position.inode)
            try:
                if candidates and (placement := same_file(track, candidates)):
                    placed[name] = placement
                    candidates.remove(placement.file)
            except ChangedError:
                waiting.add(track.position.log_path)
                waiting.update(file.log.path for file in candidates or () if file.log)
        return placed, waiting

    def _match(
        self, files: list[SeenFile], placed: dict[Hashable, Placement], waiting: set[str]
    ) -> dict[str, LogMatch]:
        """Work out the changes for each log of which a track or a file is left over."""
        taken = {placement.file for placement in placed.values()}
        logs = {file.log.path: file.log for file in files if file.log and file not in taken}
        for name, track in self._tracks.items():
            if name not in placed and not track.detached:
                logs.setdefault(track.position.log_path, track.position.log)
        if not logs:
            return {}
        files_of = _by_log(files)
        tracks_of: dict[str, dict[Hashable, FileTrack]] = defaultdict(dict)
        for name, track in self._tracks.items():
            tracks_of[(placed.get(name) or track).position.log_path][name] = track
        matches = {}
        for path, log in logs.items():
            if path in waiting:
                continue
            tracks = tracks_of[path]
            own = {name: placed[name] for name in tracks if name in placed}
            try:
                match = LogMatch(log, tracks, own, files_of[path], self._old_before)
            except ChangedError:
                waiting.add(path)
                continue
            if not match.is_empty:
                matches[path] = match
        return matches

    def _drop_outdated(
        self,
        matches: dict[str, LogMatch],
        later: list[SeenFile],
        placed: dict[Hashable, Placement],
        waiting: set[str],
    ) -> None:
        files_of = _by_log(later)
        seen = {placement.file.identity for placement in placed.values()}
        seen.update(file.identity for match in matches.values() for file in match.files)
        appeared = {file.inode for file in later if file.identity not in seen}
        for path, match in list(matches.items()):
            gone = (self._tracks[name].position for name in (*match.forgotten, *match.detached))
            with contextlib.suppress(ChangedError):
                was_renamed = any(position.inode in appeared for position in gone)
                if not was_renamed and match.still_holds(files_of[path]):
                    continue
            del matches[path]
            waiting.add(path)

    def _apply(self, match: LogMatch, placed: dict[Hashable, Placement]) -> None:
        self._gaps += match.gaps
        self._warnings += match.warnings
        for name in match.detached:
            track = self._tracks[name]
            track.detached, track.exhausted, track.changed_at = True, False, time.monotonic()
            self._holding.pop(track, None)
            if track.held and track.held.head != track.position.head:  # to find its copy by
                track.position = track.position._replace(head=track.held.head)
                self._announce(name)
        # A file that was empty keeps its track's name, but takes its place among the new files.
        emptied = {
            position.inode: name
            for name in match.forgotten
            if (position := self._tracks[name].position).is_empty
        }
        reused = set()
        for file, position in match.new:
            self._last_order += 1
            name = emptied.pop(file.inode, None) or self._free_name(position.name)
            if name in self._tracks:
                self._holding.pop(self._tracks.pop(name), None)
                reused.add(name)
            position = position._replace(order=self._last_order)
            self._tracks[name], placed[name] = FileTrack(position), Placement(file, position)
            self._announce(name)
        for name in set(match.forgotten) - reused:
            placed.pop(name, None)
            self._forget(name)

    def _free_name(self, name: str) -> Hashable:
        names = (f"{name} ({n})" if n > 1 else name for n in itertools.count(1))
        return next(free for free in names if free not in self._tracks)

    def _place(self, name: Hashable, placement: Placement) -> None:
        track, (file, position) = self._tracks[name], placement
        if file == track.found and not track.detached:
            return
        track.from_format_1 = track.detached = False
        if track.found is None or file.version != track.found.version:
            is_known = (file.size, file.modified) == (position.stored_size, position.modified)
            track.exhausted = position.state == "ended" and is_known
            track.changed_at, track.unpacked = time.monotonic(), None
        if track.held and track.held.identity != file.identity:
            self._let_go(track)
        track.found = file
        if position != track.position:
            track.position = position
            self._announce(name)
        if len(self._holding) < OPEN_FILES and position.state == "reading" and not track.held:
            with contextlib.suppress(ChangedError):
                self._open(track)

    def _is_due(self, track: FileTrack) -> bool:
        if track.position.is_skipped:
            return False
        if track.detached and track.held:
            size = track.held.stored_size
            track.held.refresh()
            if track.held.stored_size != size:
                track.exhausted, track.changed_at = False, time.monotonic()
        is_open = track.position.state == "reading" or track.detached
        return not track.exhausted or (is_open and self._is_over(track))

    def _is_over(self, track: FileTrack) -> bool:
        """Has it been rotated away or compressed, and then been quiet for a while?"""
        if not self._source.endless:
            return True
        if track.found and track.found.listed and not (track.detached or track.is_compressed):
            return False
        return time.monotonic() > track.changed_at + LINGER

    # Reading

    def _read(self, count: int) -> None:
        """Read the oldest tracks first, so that rotation keeps the order."""
        room = LARGEST_READ
        while self._due and count > 0 and room > 0:
            name = next(iter(self._due))
            track, before = self._due[name], len(self._pieces)
            offset = track.position.offset
            try:
                self._read_track(name, track, count)
            except ChangedError:
                self._recover(name, track)
            except (ReadError, OSError):
                if not self._pieces:
                    raise
                return  # what came before is delivered first, and the next poll fails again
            for piece in self._pieces[before:]:
                count -= sum(_count(batch) for batch in piece.batches)
            room -= track.position.offset - offset
            if name in self._due:
                return

    def _recover(self, name: Hashable, track: FileTrack) -> None:
        """Its later files wait too, until a look has found this one again."""
        log = track.position.log_path
        self._due = {n: t for n, t in self._due.items() if t.position.log_path != log}
        self._unsettled = True
        if track.detached:  # overwritten, as by shred
            track.detached = False
            self._let_go(track)

    def _read_track(self, name: Hashable, track: FileTrack, count: int) -> None:
        stored, is_over = self._open(track), self._is_over(track)
        content, damage = stored, None
        if stored.compression:
            size, _, damage = stored.extent()
            if damage and not is_over:  # it is still being written
                self._caught_up(name, track)
                return
            is_over = True
            if size > track.position.offset:
                content = track.unpacked = track.unpacked or stored.unpack()
        if content is track.unpacked or not stored.compression:
            if content.size < track.position.offset or not track.position.fits(content):
                raise ChangedError
            if track.position.is_empty and not track.detached:  # the next look sees what it is
                self._caught_up(name, track)
            elif progress := read_next(self._source, track, content, count, to_the_end=is_over):
                track.position = progress.position._replace(
                    state="reading", modified=stored.modified, stored_size=-1
                )
                self._pieces.append(TrackRecords(name, track.position, progress.batches))
                self._gaps += filter(None, [progress.gap])
                if track.position.offset < content.size:
                    return
        self._caught_up(name, track)
        if is_over and (self._source.endless or stored.compression):
            self._end(name, track, stored, damage)

    def _caught_up(self, name: Hashable, track: FileTrack) -> None:
        track.exhausted = True
        self._due.pop(name, None)

    def _end(self, name: Hashable, track: FileTrack, stored: Content, damage: str | None) -> None:
        position, track.unpacked = track.position, None
        self._let_go(track)
        if track.detached:
            self._forget(name)
            others = (other for other in self._tracks.values() if other.found)
            if not stored.is_deleted and any(o.position.log == position.log for o in others):
                self._warnings.append(
                    f"{position.path} was rotated to a place that is not known. It was read to "
                    "its end, but after a stop it could not have been. Pass olddir=."
                )
            return
        track.position = position._replace(
            state="ended", modified=stored.modified, stored_size=stored.stored_size
        )
        errors = [ReadError(damage, file=position.path, line=position.lines + 1)] if damage else []
        self._pieces.append(TrackRecords(name, track.position, errors, last=True))

    # Open files, and pieces without records

    def _open(self, track: FileTrack) -> Content:
        """Keep the file open, so that it can still be read if it is deleted."""
        if track.held is None:
            assert track.found is not None
            track.held = Content.of(track.found)
        elif not (track.held.compression and track.unpacked):
            track.held.refresh()
        held, track.is_compressed = track.held, bool(track.held.compression)
        if not track.detached:
            self._holding.pop(track, None)
            self._holding[track] = None
            if len(self._holding) > OPEN_FILES:
                self._let_go(next(iter(self._holding)))
        return held

    def _let_go(self, track: FileTrack) -> None:
        self._holding.pop(track, None)
        track.held = None

    def _announce(self, name: Hashable) -> None:
        position = self._tracks[name].position
        self._pieces.append(TrackRecords(name, position, last=position.state != "reading"))

    def _forget(self, name: Hashable) -> None:
        self._let_go(self._tracks.pop(name))
        self._pieces.append(TrackRecords(name, None, last=True))


def _by_log(files: Iterable[SeenFile]) -> dict[str, list[SeenFile]]:
    grouped = defaultdict(list)
    for file in files:
        if file.log:
            grouped[file.log.path].append(file)
    return grouped


def _count(batch: SourceBatch | ReadError) -> int:
    return 1 if isinstance(batch, ReadError) else len(batch.records)

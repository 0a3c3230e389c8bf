"""Look at the folders, and bring the tracks up to date with what is there."""

import contextlib
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable

from anabranch.connectors.files.tailing.content import ChangedError
from anabranch.connectors.files.tailing.known import KnownFiles
from anabranch.connectors.files.tailing.matching import LogMatch, Placement, same_file
from anabranch.connectors.files.tailing.names import uncompressed_name
from anabranch.connectors.files.tailing.reading import TailedSource
from anabranch.connectors.files.tailing.resuming import resume
from anabranch.connectors.files.tailing.survey import LastSeen, SeenFile, Surveyor
from anabranch.connectors.files.tailing.tracks import FilePosition, FileTrack
from anabranch.connectors.files.tailing.unseen import unseen_files
from anabranch.connectors.following import Positions, TrackRecords

_BEGAN = ""
"""The name of a track without a file. Its position holds the time of the job's first look, and in
`born` the time up to which unseen files have been reported."""
UNSEEN_EVERY = 2.0


class Looker:
    def __init__(self, source: TailedSource, known: KnownFiles, positions: Positions) -> None:
        self._source, self._known, self._stored = source, known, dict(positions)
        self._surveyor = Surveyor(source.listing, source.olddir)
        self._began: FilePosition | None = None
        self._old_before = sys.maxsize
        """Files that were rotated before this time are not read."""
        self._last_order = 0
        self._next_search = 0.0

    def look(self) -> set[str]:
        """Give the logs that were being rotated meanwhile. They must wait for the next look."""
        if self._began is None:
            self._began = self._resume()
        positions = (track.position for track in self._known.tracks.values())
        last_seen = [LastSeen(p.log, p.path, p.inode) for p in positions]
        files = self._surveyor.survey(last_seen)
        placed, waiting = self._place_by_inode(files)
        if matches := self._match(files, placed, waiting):
            self._drop_outdated(matches, self._surveyor.survey(last_seen), placed, waiting)
        for match in matches.values():
            placed.update(match.placed)
            self._apply(match, placed)
        for name, placement in placed.items():
            if placement.position.log_path not in waiting:
                self._place(name, placement)
        self._old_before = self._began.modified
        if not waiting and time.monotonic() >= self._next_search:
            self._began = self._report_unseen(self._began, files, last_seen)
            self._next_search = time.monotonic() + UNSEEN_EVERY
        return waiting

    def _report_unseen(
        self, began: FilePosition, files: list[SeenFile], last_seen: list[LastSeen]
    ) -> FilePosition:
        known = {file.path for file in files}
        unseen = dict(unseen_files(self._source.patterns(), known, began.modified, began.born))
        for file in self._surveyor.survey(last_seen) if unseen else ():  # it may be new since
            unseen.pop(file.path, None)
        if unseen:
            self._known.gaps += [
                f"{path} is not read, as the pattern does not match it. If it was compressed or "
                "renamed while the job was not looking, its lines are missing: unpack it, or "
                "give it a name that matches."
                for path in sorted(unseen)
            ]
            began = began._replace(born=max(unseen.values()))
            self._known.pieces.append(TrackRecords(_BEGAN, began, last=True))
        return began

    def _resume(self) -> FilePosition:
        positions, self._stored = self._stored, {}
        began: FilePosition | None = positions.pop(_BEGAN, None)
        if began is not None:
            self._old_before = began.modified
        began = began or FilePosition("", "", 0, time.time_ns())
        self._known.pieces.append(TrackRecords(_BEGAN, began, last=True))
        self._known.tracks = resume(self._source, positions)
        self._last_order = max((t.position.order for t in self._known.tracks.values()), default=0)
        for name, track in self._known.tracks.items():
            if track.position.state != "reading":  # or it would hold the watermark
                self._known.announce(name)
        return began

    def _place_by_inode(self, files: list[SeenFile]) -> tuple[dict[Hashable, Placement], set[str]]:
        """Give the tracks that still have their files, and the logs that must wait."""
        by_inode: dict[int, list[SeenFile]] = defaultdict(list)
        for file in files:
            by_inode[file.inode].append(file)
        placed, waiting = {}, set()
        for name, track in self._known.tracks.items():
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
        for name, track in self._known.tracks.items():
            if name not in placed and not track.detached:
                if unpacked := logs.get(uncompressed_name(track.position.log_path)):
                    track.position = track.position.in_log(unpacked)
                logs.setdefault(track.position.log_path, track.position.log)
        if not logs:
            return {}
        files_of = _by_log(files)
        tracks_of: dict[str, dict[Hashable, FileTrack]] = defaultdict(dict)
        for name, track in self._known.tracks.items():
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
            gone = (
                self._known.tracks[name].position for name in (*match.forgotten, *match.detached)
            )
            with contextlib.suppress(ChangedError):
                was_renamed = any(position.inode in appeared for position in gone)
                if not was_renamed and match.still_holds(files_of[path]):
                    continue
            del matches[path]
            waiting.add(path)

    def _apply(self, match: LogMatch, placed: dict[Hashable, Placement]) -> None:
        self._known.gaps += match.gaps
        self._known.warnings += match.warnings
        for name in match.detached:
            track = self._known.tracks[name]
            self._known.detach(track)
            track.exhausted, track.changed_at = False, time.monotonic()
            if track.held and track.held.head != track.position.head:  # to find its copy by
                track.position = track.position._replace(head=track.held.head)
                self._known.announce(name)
        # A file that was empty keeps its track's name, but takes its place among the new files.
        emptied = {
            position.inode: name
            for name in match.forgotten
            if (position := self._known.tracks[name].position).is_empty
        }
        reused = set()
        for file, position in match.new:
            self._last_order += 1
            name = emptied.pop(file.inode, None) or self._free_name(position.name)
            if name in self._known.tracks:
                self._known.close_file(self._known.tracks.pop(name))
                reused.add(name)
            position = position._replace(order=self._last_order)
            self._known.tracks[name], placed[name] = FileTrack(position), Placement(file, position)
            self._known.announce(name)
        for name in set(match.forgotten) - reused:
            placed.pop(name, None)
            self._known.forget(name)

    def _free_name(self, name: str) -> Hashable:
        names = (f"{name} ({n})" if n > 1 else name for n in itertools.count(1))
        return next(free for free in names if free not in self._known.tracks)

    def _place(self, name: Hashable, placement: Placement) -> None:
        track, (file, position) = self._known.tracks[name], placement
        if file == track.found and not track.detached:
            return
        track.from_format_1 = track.detached = False
        if track.found is None or file.version != track.found.version:
            is_known = (file.size, file.modified) == (position.stored_size, position.modified)
            track.exhausted = position.state == "ended" and is_known
            track.changed_at, track.unpacked = time.monotonic(), None
        if track.held and track.held.identity != file.identity:
            self._known.close_file(track)
        track.found = file
        if position != track.position:
            track.position = position
            self._known.announce(name)
        if self._known.can_open_more and position.state == "reading" and not track.held:
            with contextlib.suppress(ChangedError):
                self._known.open(track)


def _by_log(files: Iterable[SeenFile]) -> dict[str, list[SeenFile]]:
    grouped = defaultdict(list)
    for file in files:
        if file.log:
            grouped[file.log.path].append(file)
    return grouped

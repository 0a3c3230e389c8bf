"""Decide which file belongs to which track, and what to do with the files that are left.

A file belongs to a track if it begins with the bytes that the track has seen, and it is the same
file on disk, or has the log's name or one of its rotated names.

Rotation goes on while we look. So nothing here changes a track: `LogMatch` works out the changes
for one log, and the follower applies them only if a second look agrees.
"""

import os
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from anabranch.connectors.files.tailing.comparing import (
    Contents,
    birth_times_differ,
    open_if_readable,
    still_open,
)
from anabranch.connectors.files.tailing.content import Content
from anabranch.connectors.files.tailing.names import age_order, uncompressed_name
from anabranch.connectors.files.tailing.survey import Log, SeenFile
from anabranch.connectors.files.tailing.tracks import FilePosition, FileState, FileTrack

_COPYING_TIME = 1_000_000_000
"""A copy that lacks lines which we have read was finished within this many nanoseconds of them."""
_OLDDIR_ADVICE = "If rotated files go to another folder, pass olddir=."


class Placement(NamedTuple):
    file: SeenFile
    position: FilePosition


def same_file(track: FileTrack, candidates: Iterable[SeenFile]) -> Placement | None:
    """Find the track among files with its inode, which may have been reused for another file."""
    position = track.position
    for file in sorted(candidates, key=lambda file: file.path != position.path):
        if track.found and file.version == track.found.version:
            return Placement(
                file, position if file == track.found else position.moved_to(file, None)
            )
        unchanged = (file.size, file.modified) == (position.stored_size, position.modified)
        if unchanged and position.state != "reading":
            return Placement(file, position.moved_to(file, None))
        if position.state == "copy" and not file.rotated:
            continue  # it has changed, so it may be a copy no longer
        content = open_if_readable(file)
        if content is None or birth_times_differ(position, content):
            continue
        if not content.head if position.is_empty else position.fits(content):
            return Placement(file, position.moved_to(file, content))
    return None


class LogMatch:
    """The changes for one log, of which a track has lost its file, or a file has no track."""

    def __init__(
        self,
        log: Log,
        tracks: dict[Hashable, FileTrack],
        placed: dict[Hashable, Placement],
        files: list[SeenFile],
        old_before: int,
    ) -> None:
        """Of a log that is new to the job, files rotated before `old_before` are not read."""
        self._log, self._tracks, self.files, self._old_before = log, tracks, files, old_before
        self.placed = placed
        self.new: list[Placement] = []
        self.detached: list[Hashable] = []
        self.forgotten: list[Hashable] = []
        self.gaps: list[str] = []
        self.warnings: list[str] = []
        self._stayed = set(placed)
        self._contents = Contents()
        taken = {placement.file for placement in placed.values()}
        free = [file for file in files if file not in taken]
        self._current = next((file for file in free if not file.rotated), None)
        """The file at the log's own path, if it has no track."""
        self._free = sorted(
            (file for file in free if file.rotated and not self._is_being_made(file)),
            key=lambda file: (file.modified, age_order(os.path.basename(file.path))),
        )
        self._notice_truncation()
        self._find_copies()
        self._settle_missing()
        self._add_new_files()
        del self._contents  # closes the files: one look may have a match for each of 100,000 logs

    @property
    def is_empty(self) -> bool:
        changes = self.new, self.detached, self.forgotten, self.gaps, self.warnings
        return not any(changes) and self.placed.keys() == self._stayed

    def still_holds(self, files: list[SeenFile]) -> bool:
        """Given the log's files at a later look: was none moved or cut in between?"""
        if {file[:3] for file in files} != {file[:3] for file in self.files}:
            return False
        for file, position in (*self.placed.values(), *self.new):
            content = open_if_readable(file) if uncompressed_name(file.path) == file.path else None
            if content and not position.fits(content):
                return False
        return True

    # Tracks that have lost their file

    def _missing(self) -> list[tuple[Hashable, FileTrack]]:
        settled = {*self.placed, *self.detached, *self.forgotten}
        return [
            (name, track)
            for name, track in self._tracks.items()
            if name not in settled and not track.detached
        ]

    def _notice_truncation(self) -> None:
        """A log that is cut and written anew may begin as before, as with a CSV header. Its copy
        then begins the same way too, but goes on differently."""
        for name, (file, _) in list(self.placed.items()):
            position = self._tracks[name].position  # as it was before this look
            for copy in () if file.rotated or position.is_empty else self._free:
                if (
                    copy.numbered
                    and self._contents.fits(copy, position)
                    and not self._contents.contains(file, copy)
                ):
                    self._stayed.remove(name)
                    self._current = file
                    self._move(name, copy, position)
                    break

    def _find_copies(self) -> None:
        """Compression keeps a file's time, which tells apart files that begin alike."""
        missing = [(name, track) for name, track in self._missing() if not track.position.is_empty]
        missing.sort(key=lambda item: item[1].position.state != "reading")
        for same_time in (True, False):
            for name, track in missing:
                position = track.position
                if name in self.placed or name in self.detached:
                    continue
                if position.is_skipped and not (position.offset or same_time):
                    continue
                known = [] if position.is_skipped else self._known_copies()
                unpacked = uncompressed_name(position.path)
                if self._current and self._current.path == unpacked != position.path:
                    known = [self._current]
                for file in (*known, *self._free):
                    if (not same_time or file.modified == position.modified) and self._take_copy(
                        name, track, file
                    ):
                        break

    def _take_copy(self, name: Hashable, track: FileTrack, file: SeenFile) -> bool:
        held, copy = still_open(track), self._contents.open(file)
        if held and copy and copy.head and held.contains(copy):
            # Read on in the open file, which a writer may still have too.
            self.detached.append(name)
            if file in self._free:
                self._add(file, "copy")
            return True
        if not track.position.is_empty and self._contents.fits(file, track.position):
            self._move(name, file, track.position)
            return True
        return False

    def _settle_missing(self) -> None:
        for name, track in self._missing():
            position, held = track.position, still_open(track)
            if position.is_empty:
                self._settle_empty(name, track, held)
            elif position.is_skipped:
                self.forgotten.append(name)
            elif position.state == "reading" and self._take_replacement(name, track, held):
                continue
            elif held:
                self.detached.append(name)
            elif position.state == "ended" or not self._take_shorter_copy(name, position):
                self.forgotten.append(name)
                if position.state == "reading":
                    self._report_loss(track)

    def _take_replacement(self, name: Hashable, track: FileTrack, held: Content | None) -> bool:
        """The log was replaced by a longer copy of itself, as rsync and editors do."""
        file, position = self._current, track.position
        if (
            file is None
            or (track.found and track.found.rotated)
            or not self._contents.fits(file, position)
        ):
            return False
        content = self._contents.open(file)
        if content is None or (held and not content.contains(held)):
            return False
        if position.offset and content.size == position.offset:
            self.warnings.append(
                f"{file.path} was replaced by a file with the same content, which is not read "
                "again. To have it read, give it a new name."
            )
        self.placed[name], self._current = Placement(file, position.moved_to(file, content)), None
        return True

    def _take_shorter_copy(self, name: Hashable, position: FilePosition) -> bool:
        """With copytruncate, we may have read lines that were written after the copy was made."""
        for file in (*self._known_copies(), *self._free):
            copy = self._contents.open(file)
            if copy is None or not copy.head or not position.head.startswith(copy.head):
                continue
            is_near = abs(file.modified - position.modified) < _COPYING_TIME
            is_known = file not in self._free
            size, digest, _ = copy.extent()
            if (is_near or is_known) and size <= position.offset:
                self._move(name, file, position._replace(offset=size, digest=digest))
                self.gaps.append(
                    f"{self._log.path} was written to after it was copied to {file.path}, and "
                    f"then cut. Any lines after line {position.lines:,} are lost. Rotate it by "
                    "renaming, which loses none."
                )
                return True
        return False

    def _report_loss(self, track: FileTrack) -> None:
        position = track.position
        was_read = track.found and (track.is_compressed or track.found.size <= position.offset)
        if was_read and track.exhausted and self._current is None:
            return  # it was at its end a moment ago, and has been taken away
        how = "cut, replaced or deleted" if self._current else "deleted or moved away"
        self.gaps.append(
            f"{position.path} was {how}, and no copy of it is found. Any lines after line "
            f"{position.lines:,} are lost. {_OLDDIR_ADVICE}"
        )

    def _settle_empty(self, name: Hashable, track: FileTrack, held: Content | None) -> None:
        """If the file has content now, it counts as new."""
        position = track.position
        still_there = any(file.inode == position.inode for file in self.files)
        if held and not still_there:
            if not any(
                self._take_copy(name, track, file) for file in self._free[:] if file.numbered
            ):
                self.detached.append(name)
            return
        self.forgotten.append(name)
        if track.found is None and not position.is_skipped and self._may_have_missed(position):
            self.gaps.append(
                f"{position.path} was empty when the job stopped. It has been rotated since, and "
                f"a rotated file may be gone, with its lines. {_OLDDIR_ADVICE}"
            )

    def _may_have_missed(self, empty: FilePosition) -> bool:
        """Rotated files are deleted oldest first. So none is missing if an older one is left."""
        others = [track for track in self._tracks.values() if track.position is not empty]
        newer = [file for file in self._free if file.modified >= empty.modified]
        itself = [file for file in self.files if self._contents.is_same_inode(file, empty)]
        if any(file.rotated for file in itself) or (self.placed and newer):
            return False
        return (bool(others) or len(newer) > 1) if newer else not itself

    # Files that have no track

    def _add_new_files(self) -> None:
        current = None
        if file := self._current:
            archive = self._known_archive_of(file)
            is_copy = archive and file.size and self._contents.contains(archive, file)
            current = self._placement(file, "copy" if is_copy else "reading")
        for file in self._free[:]:
            if (state := self._state_of_new(file, current)) is not None:
                self._add(file, state)
        if current:
            self.new.append(current)

    def _state_of_new(self, file: SeenFile, current: Placement | None) -> FileState | None:
        """Say what a rotated file is, or give None to leave it for a later look."""
        if not (file.numbered or file.listed):
            return None
        content = self._contents.open(file)
        if not file.listed and self._is_old(file, content):
            return "old" if file.size else None
        is_archive = uncompressed_name(file.path) != file.path
        if is_archive and file.size and not (content and content.compression):
            self.gaps.append(f"{file.path} cannot be unpacked, so its lines are not read.")
            return "old"
        if content is None or not content.head or not content.is_text:
            return None
        if self._is_snapshot(file, current):
            extension = os.path.splitext(self._log.path)[1]
            if file.listed and extension and file.path.endswith(extension):  # it may be a delivery
                self.warnings.append(f"{file.path} is not read: it is a copy of {self._log.path}.")
            return "copy"
        if not file.listed and not self._has_rotated():
            self.warnings.append(f"{file.path} is not read: {self._log.path} was not rotated.")
            return "old"
        for other, position in (*self.placed.values(), *self.new):
            if (
                position.state == "reading"
                and other.rotated
                and self._contents.overlap(other, file)
            ):
                self.warnings.append(
                    f"{file.path} begins as {other.path} does. Both are read, so if one is a "
                    "copy of the other, lines are repeated."
                )
                break
        return "reading"

    def _is_old(self, file: SeenFile, content: Content | None) -> bool:
        made = min(file.modified, (content and content.born) or file.modified)
        if not self._tracks:
            return made <= self._old_before
        # Format 1 forgot a rotated file once it had read it.
        upgraded = [(name, track) for name, track in self._tracks.items() if track.from_format_1]
        was_empty = any(track.position.inode == file.inode for _, track in upgraded)
        if was_empty and content and not content.compression:
            return False
        rotated_after = [
            track.position.modified
            for name, track in upgraded
            if name not in self._stayed or self.placed[name].file.rotated
        ]
        return bool(upgraded) and (not rotated_after or made <= min(rotated_after))

    def _is_snapshot(self, file: SeenFile, current: Placement | None) -> bool:
        """Is it a copy of the log's current file? A copy cannot be older than its original."""
        kept = next((p for p in self.placed.values() if not p.file.rotated), None)
        if (log := kept or current) is None or log.position.born > file.modified:
            return False
        return self._contents.contains(log.file, file)

    def _has_rotated(self) -> bool:
        """Might the log have been rotated? If not, a file with a rotated name is unrelated."""
        read = {name: t for name, t in self._tracks.items() if not t.position.is_skipped}
        return not read or any(
            name not in self._stayed or track.position.is_empty or self.placed[name].file.rotated
            for name, track in read.items()
        )

    def _is_being_made(self, file: SeenFile) -> bool:
        """Is it being compressed or unpacked from a file beside it, or copied from app.log.tmp?"""
        paths = {uncompressed_name(file.path), f"{self._log.target}.tmp" * file.numbered}
        originals = [other for other in self.files if other.path in paths and other != file]
        for other in filter(None, [*originals, self._known_archive_of(file)]):
            original, copy = self._contents.open(other), self._contents.open(file)
            if original and copy and original.head.startswith(copy.head):
                return True
        return False

    def _known_archive_of(self, file: SeenFile) -> SeenFile | None:
        known = (other for other, _ in self.placed.values() if other != file)
        return next((other for other in known if uncompressed_name(other.path) == file.path), None)

    # Changes

    def _add(self, file: SeenFile, state: FileState) -> None:
        self._free.remove(file)
        self.new.append(self._placement(file, state))

    def _placement(self, file: SeenFile, state: FileState) -> Placement:
        content = self._contents.open(file) if file.rotated else self._contents.require(file)
        position = FilePosition("", "", 0, file.modified, state=state, stored_size=file.size)
        columns = (track.position.column for track in reversed(self._tracks.values()))
        position = position._replace(column=next(filter(None, columns), ""))
        if position.is_skipped and content and not content.compression:
            offset, digest, _ = content.extent()
            position = position._replace(offset=offset, digest=digest)
        return Placement(file, position.in_log(self._log).moved_to(file, content))

    def _move(self, name: Hashable, file: SeenFile, position: FilePosition) -> None:
        if file in self._free:
            self._free.remove(file)
        if file == self._current:
            self._current = None
        for other in [other for other, placed in self.placed.items() if placed.file == file]:
            del self.placed[other]  # it was known as a copy
            self.forgotten.append(other)
        self.placed[name] = Placement(file, position.moved_to(file, self._contents.open(file)))

    def _known_copies(self) -> list[SeenFile]:
        copies = [file for file, position in self.placed.values() if position.state == "copy"]
        return sorted(copies, key=lambda file: -file.modified)

"""The follower of files. It looks at the folders from time to time, and reads in between."""

import copy
import time
from collections.abc import Hashable

from anabranch.base.errors import ReadError
from anabranch.connectors.files.tailing.content import ChangedError, Content
from anabranch.connectors.files.tailing.known import KnownFiles
from anabranch.connectors.files.tailing.looking import Looker
from anabranch.connectors.files.tailing.reading import LARGEST_READ, TailedSource, read_next
from anabranch.connectors.files.tailing.tracks import FileTrack
from anabranch.connectors.following import Follower, PollResult, Positions, TrackRecords
from anabranch.connectors.source import SourceBatch

LINGER = 5.0
"""How long a rotated file must stay unchanged before it counts as ended."""
_EVERY = 0.01
"""The seconds of the shortest sleep in a poll."""
_REST = 10
"""The pause after a look is this many times as long as the look took."""
_QUIET_EVERY, _QUIET_REST = 0.25, 200
"""While no file changes, the pause grows to these seconds, or to this multiple if that is more."""


class Tail(Follower):
    """If the source is not endless, it reads what is there and ends."""

    def __init__(self, source: TailedSource, positions: Positions) -> None:
        self._source, self._known = copy.copy(source), KnownFiles()
        self._looker = Looker(self._source, self._known, positions)
        self._due: dict[Hashable, FileTrack] = {}
        """The tracks to read, in order."""
        self._unsettled = False
        """Whether a log was being rotated during the last look, and must wait for the next."""
        self._next_look, self._busy_at = 0.0, time.monotonic()

    def poll(self, count: int, seconds: float) -> PollResult:
        deadline = time.monotonic() + seconds
        while True:
            try:
                # With no time to wait, as in the simulator, the real clock decides nothing.
                if time.monotonic() >= self._next_look if seconds else not self._due:
                    self._look()
                # A bad record undoes its whole poll, so what a look has found is committed first.
                if not self._known.pieces:
                    self._read(count)
            except OSError as error:
                raise ReadError(f"It cannot be read: {error}", file=error.filename) from error
            now = time.monotonic()
            if self._known.pieces or self._known.warnings or self._due or now >= deadline:
                return self._result()
            if not (self._source.endless or self._unsettled):
                return self._result()
            time.sleep(min(deadline - now, max(_EVERY, self._next_look - now)))

    def close(self) -> None:
        for track in self._known.tracks.values():
            self._known.close_file(track)
            track.unpacked = None

    def _result(self) -> PollResult:
        known = self._known
        behind = list(known.tracks if self._unsettled else self._due)
        ended = not (self._source.endless or behind or self._unsettled)
        is_idle = not (known.tracks or known.gaps or self._unsettled)
        trouble = f"{self._source} matches no file yet" if is_idle else None
        result = PollResult(known.pieces, behind, ended, trouble, known.gaps, known.warnings)
        known.pieces, known.gaps, known.warnings = [], [], []
        return result

    def _look(self) -> None:
        start = time.monotonic()
        waiting = self._looker.look()
        self._unsettled = bool(waiting)
        self._due = {
            name: track
            for name, track in self._known.tracks.items()
            if track.position.log_path not in waiting and self._is_due(track)
        }
        self._warn_of_unended()
        now = time.monotonic()
        self._busy_at = now if self._due or self._unsettled else self._busy_at
        quiet_pause = min(
            (now - self._busy_at) / 10, max(_QUIET_EVERY, _QUIET_REST * (now - start))
        )
        self._next_look = now + max(_REST * (now - start), quiet_pause)

    def _warn_of_unended(self) -> None:
        for name, track in self._known.tracks.items():
            if track.unended and not track.warned_of_end and name not in self._due:
                track.warned_of_end = time.monotonic() > track.changed_at + LINGER
                if track.warned_of_end:
                    self._known.warnings.append(
                        f"{track.position.path}, line {track.position.lines + 1:,}, is not read "
                        "yet: it waits for its line end, or for a closing quote."
                    )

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

    def _read(self, count: int) -> None:
        """Read the oldest tracks first, so that rotation keeps the order."""
        room = LARGEST_READ
        while self._due and count > 0 and room > 0:
            name = next(iter(self._due))
            track, before = self._due[name], len(self._known.pieces)
            offset = track.position.offset
            try:
                self._read_track(name, track, count)
            except ChangedError:
                self._wait_for_look(track)
            except (ReadError, OSError):
                if not self._known.pieces:
                    raise
                return  # what came before is delivered first, and the next poll fails again
            for piece in self._known.pieces[before:]:
                count -= sum(_count(batch) for batch in piece.batches)
            room -= track.position.offset - offset
            if name in self._due:
                return

    def _wait_for_look(self, track: FileTrack) -> None:
        """The file has changed. Read no file of its log until a look has found this one again."""
        log = track.position.log_path
        self._due = {n: t for n, t in self._due.items() if t.position.log_path != log}
        self._unsettled = True
        if track.detached:  # overwritten, as by shred
            track.detached = False
            self._known.close_file(track)

    def _read_track(self, name: Hashable, track: FileTrack, count: int) -> None:
        stored, is_over = self._known.open(track), self._is_over(track)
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
                self._known.pieces.append(TrackRecords(name, track.position, progress.batches))
                self._known.gaps += progress.gaps
                if track.position.offset < content.size:
                    return
            track.unended = track.position.offset < content.size and not track.position.is_empty
        self._caught_up(name, track)
        if is_over and (self._source.endless or stored.compression):
            self._end(name, track, stored, damage)

    def _caught_up(self, name: Hashable, track: FileTrack) -> None:
        track.exhausted = True
        self._due.pop(name, None)

    def _end(self, name: Hashable, track: FileTrack, stored: Content, damage: str | None) -> None:
        position, track.unpacked = track.position, None
        self._known.close_file(track)
        if track.detached:
            self._known.forget(name)
            others = (other for other in self._known.tracks.values() if other.found)
            if not stored.is_deleted and any(o.position.log == position.log for o in others):
                self._known.warnings.append(
                    f"{position.path} was rotated to a place that is not known. It was read to "
                    "its end, but after a stop it could not have been. Pass olddir=."
                )
            return
        track.position = position._replace(
            state="ended", modified=stored.modified, stored_size=stored.stored_size
        )
        errors = [ReadError(damage, file=position.path, line=position.lines + 1)] if damage else []
        self._known.pieces.append(TrackRecords(name, track.position, errors, last=True))


def _count(batch: SourceBatch | ReadError) -> int:
    return 1 if isinstance(batch, ReadError) else len(batch.records)

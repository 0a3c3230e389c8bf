"""A follower's tracks, the files that it keeps open, and what it has yet to tell its reader."""

from collections.abc import Hashable

from anabranch.connectors.files.tailing.content import Content
from anabranch.connectors.files.tailing.tracks import FileTrack
from anabranch.connectors.following import TrackRecords

OPEN_FILES = 64


class KnownFiles:
    def __init__(self) -> None:
        self.tracks: dict[Hashable, FileTrack] = {}
        """In the order of reading."""
        self.pieces: list[TrackRecords] = []
        self.gaps: list[str] = []
        self.warnings: list[str] = []
        self._holding: dict[FileTrack, None] = {}
        """The tracks whose files are open, with the least recently used first."""

    @property
    def can_open_more(self) -> bool:
        return len(self._holding) < OPEN_FILES

    def detach(self, track: FileTrack) -> None:
        """The file is deleted or out of sight, so never close it to make room for another."""
        track.detached = True
        self._holding.pop(track, None)

    def open(self, track: FileTrack) -> Content:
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
                self.close_file(next(iter(self._holding)))
        return held

    def close_file(self, track: FileTrack) -> None:
        self._holding.pop(track, None)
        track.held = None

    def announce(self, name: Hashable) -> None:
        position = self.tracks[name].position
        self.pieces.append(TrackRecords(name, position, last=position.state != "reading"))

    def forget(self, name: Hashable) -> None:
        self.close_file(self.tracks.pop(name))
        self.pieces.append(TrackRecords(name, None, last=True))

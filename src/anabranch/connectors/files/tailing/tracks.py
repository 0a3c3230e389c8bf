"""What a follower knows of one file, and how it resumes from the positions of other runs."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.system.locations import Location
from anabranch.connectors.cursor import Position
from anabranch.connectors.files.tailing.content import Content
from anabranch.connectors.files.tailing.survey import Log, SeenFile
from anabranch.connectors.files.textfile import TextFile

FileState = Literal["reading", "ended", "old", "copy"]
"""An ended file is rotated and read to its end, but may yet grow. An old file was rotated before
the job began. Old files and copies are not read: they have a position so that they are not new."""


class FilePosition(NamedTuple):
    """A track's position. Store format 1 had the fields up to `digest`."""

    name: str
    path: str
    """Where the file was last seen."""
    inode: int
    modified: int
    offset: int = 0
    lines: int = 0
    digest: int = 0
    """Of the file's first bytes, and of those just before `offset`."""
    head: bytes = b""
    """Its first bytes, even if they have not been read."""
    born: int = 0
    log_path: str = ""
    log_target: str = ""
    state: FileState = "reading"
    order: int = 0
    """Files are read in this order."""
    stored_size: int = -1
    cut: bool = False
    """Whether a line without an end was delivered at `offset`."""

    @property
    def log(self) -> Log:
        return Log(self.log_path, self.name, self.log_target)

    @property
    def is_empty(self) -> bool:
        """An empty file has no content by which it could be recognised."""
        return not (self.head or self.offset)

    @property
    def is_skipped(self) -> bool:
        return self.state in ("old", "copy")

    def fits(self, content: Content) -> bool:
        return content.begins_with(self.head, self.offset, self.digest)

    def moved_to(self, file: SeenFile, content: Content | None) -> "FilePosition":
        moved = self._replace(path=file.path, inode=file.inode).in_log(file.log or self.log)
        if content is None:
            return moved
        return moved._replace(head=content.head, born=content.born)

    def in_log(self, log: Log) -> "FilePosition":
        return self._replace(name=log.name, log_path=log.path, log_target=log.target)


@dataclass(eq=False)
class FileTrack:
    position: FilePosition
    found: SeenFile | None = None
    held: Content | None = None
    """The open file, for a track that was active lately."""
    detached: bool = False
    """Whether the open file is all that is left: it has been deleted, or moved out of sight."""
    is_compressed: bool = False
    exhausted: bool = False
    """Whether it had no whole record to give, and has not changed since."""
    changed_at: float = 0.0
    text: TextFile | None = None
    unpacked: Content | None = None
    from_format_1: bool = False


def resume(positions: dict[Hashable, Any], listed: dict[str, str]) -> dict[Hashable, FileTrack]:
    tracks = {}
    for order, (name, stored) in enumerate(positions.items()):
        position = stored if isinstance(stored, FilePosition) else _after_scan(name, stored, listed)
        track = tracks[name] = FileTrack(position, from_format_1=not position.log_path)
        if track.from_format_1:
            beside = os.path.join(os.path.dirname(position.path), os.path.basename(position.name))
            log = Log.at(listed.get(position.name, beside), position.name)
            track.position = _without_hole(position).in_log(log)._replace(order=order)
    known = {track.position.log_path for track in tracks.values()}
    for track in tracks.values():
        path = listed.get(track.position.name)
        if path and path not in known and not os.path.exists(track.position.log_path):
            track.position = track.position.in_log(Log.at(path, track.position.name))  # input moved
    return dict(sorted(tracks.items(), key=lambda item: item[1].position.order))


def _without_hole(position: FilePosition) -> FilePosition:
    """Format 1 counted the zeros at a file's start."""
    try:
        content = Content.at(position.path)
    except OSError:
        return position
    hole, content.hole = content.hole, 0
    if not 0 < hole <= position.offset or not position.fits(content):
        return position
    content.hole = hole
    offset, digest, _ = content.extent(position.offset - hole)
    return position._replace(offset=offset, digest=digest)


def _after_scan(name: Hashable, stored: Any, listed: dict[str, str]) -> FilePosition:
    """Take over from a run without `follow`, which counted records and not bytes."""
    path, size = listed.get(str(name)), Position(*stored).ended_at
    content = None if path is None else Content.at(path)
    if (
        path is None
        or content is None
        or size is None
        or content.stored_size < size
        or (content.compression and content.stored_size != size)
    ):
        raise ReadError(
            f"This job began {name} without follow=True, and has not read it to its end, or "
            "it has been cut since.\nRun the job to its end as it was, and then follow."
        )
    inode = content.identity[1]
    if content.compression:
        offset, digest, _ = content.extent()
        return FilePosition(str(name), path, inode, content.modified, offset, 0, digest)
    lines = TextFile(Location(path), "utf-8", size).line_number(size) - 1 if size else 0
    offset, digest, _ = content.extent(max(0, size - content.hole))
    cut = offset > 0 and content.read(offset - 1, 1) not in b"\r\n"
    return FilePosition(str(name), path, inode, content.modified, offset, lines, digest, cut=cut)

"""What a follower knows of one file."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
    """When the file was created, or 0 if that is not known."""
    log_path: str = ""
    log_target: str = ""
    state: FileState = "reading"
    order: int = 0
    """Files are read in this order."""
    stored_size: int = -1
    cut: bool = False
    """Whether a line without an end was delivered at `offset`."""
    column: str = ""
    """In CSV, the first name in the header that the log's latest rows were read with."""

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
    unended: bool = False
    """Whether it ended within a record when it was last read."""
    warned_of_end: bool = False
    changed_at: float = 0.0
    text: TextFile | None = None
    unpacked: Content | None = None
    from_format_1: bool = False

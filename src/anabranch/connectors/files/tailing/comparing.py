"""Compare files with each other, and with what a track has read."""

from anabranch.base.errors import MissingExtraError
from anabranch.connectors.files.tailing.content import Content
from anabranch.connectors.files.tailing.survey import SeenFile
from anabranch.connectors.files.tailing.tracks import FilePosition, FileTrack

_MOST_OPEN = 40


class Contents:
    """The files last asked about stay open, so that answers are about one state of each."""

    def __init__(self) -> None:
        self._opened: dict[SeenFile, Content | None] = {}
        self._heads: dict[SeenFile, bytes] = {}
        """How each file begins. That settles most comparisons without opening it again."""

    def require(self, file: SeenFile) -> Content:
        """Unlike `open`, this raises the error if the file cannot be read."""
        content = self._opened.get(file) or Content.of(file)
        self._keep(file, content)
        return content

    def open(self, file: SeenFile) -> Content | None:
        content = self._opened[file] if file in self._opened else open_if_readable(file)
        self._keep(file, content)
        return content

    def _keep(self, file: SeenFile, content: Content | None) -> None:
        self._opened.pop(file, None)
        self._opened[file], self._heads[file] = content, content.head if content else b""
        if len(self._opened) > _MOST_OPEN:
            del self._opened[next(iter(self._opened))]

    def _head(self, file: SeenFile) -> bytes:
        if file not in self._heads:
            self.open(file)
        return self._heads[file]

    def fits(self, file: SeenFile, position: FilePosition) -> bool:
        content = self.open(file)
        return content is not None and position.fits(content)

    def contains(self, file: SeenFile, other: SeenFile) -> bool:
        if not self._head(file).startswith(self._head(other)):
            return False
        whole, part = self.open(file), self.open(other)
        return whole is not None and part is not None and whole.contains(part)

    def overlap(self, one: SeenFile, other: SeenFile) -> bool:
        """Does one repeat the other? A first line alone may be a header, which all files have."""
        return any(
            self.contains(whole, part) and len(self._head(part).splitlines()) > 1
            for whole, part in ((one, other), (other, one))
        )

    def is_same_inode(self, file: SeenFile, position: FilePosition) -> bool:
        content = self.open(file) if file.inode == position.inode else None
        return content is not None and not birth_times_differ(position, content)


def birth_times_differ(position: FilePosition, content: Content) -> bool:
    return bool(position.born and content.born and position.born != content.born)


def still_open(track: FileTrack) -> Content | None:
    """Give the track's open file, unless it has been cut or overwritten."""
    if track.held is None or track.held.compression:
        return None
    track.held.refresh()
    return track.held if track.position.fits(track.held) else None


def open_if_readable(file: SeenFile) -> Content | None:
    """A rotated file may be for root only, or need an extra. That must not stop the job."""
    try:
        return Content.of(file)
    except (PermissionError, MissingExtraError):
        if file.listed:
            raise
        return None

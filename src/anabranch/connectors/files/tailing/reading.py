"""Read the next whole records of one followed file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple, Protocol

from anabranch.base.errors import ReadError
from anabranch.base.sizes import KB, MB
from anabranch.base.system.locations import Location
from anabranch.connectors.files.tailing.content import ChangedError, Content
from anabranch.connectors.files.tailing.names import uncompressed_name
from anabranch.connectors.files.tailing.tracks import FilePosition, FileTrack
from anabranch.connectors.files.textfile import END, ByteRange, Header, TextFile
from anabranch.connectors.source import SourceBatch

LARGEST_READ = 2 * MB
_LONGEST_TEXT = 2 * KB


class TailedSource(Protocol):
    """What following needs of a `LineSource`, whose methods say what these do."""

    endless: bool | None
    olddir: tuple[str, ...]

    def patterns(self) -> Iterator[tuple[str, str]]: ...
    def listing(self) -> dict[str, str]: ...
    def open(self, location: Location) -> TextFile: ...
    def adopt(self, location: Location, file: TextFile | None) -> None: ...
    def whole_records(self, file: TextFile, start: int, stop: int) -> int: ...
    def header(self, file: TextFile) -> Header: ...
    def batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]: ...
    def text_batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]: ...


@dataclass(frozen=True)
class _TrackLocation(Location):
    """It has the path of the log, is shown as the file's own path, and opens `content[0]`."""

    shown: str = ""
    content: list[Content] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        return self.shown

    def open(self, mode: Literal["rb", "wb"] = "rb", *, seek: bool = True) -> IO[bytes]:
        return self.content[0].open()


class Progress(NamedTuple):
    position: FilePosition
    batches: list[SourceBatch | ReadError]
    gaps: list[str]


def read_next(
    source: TailedSource, track: FileTrack, content: Content, count: int, *, to_the_end: bool
) -> Progress | None:
    """Give about `count` records, or None if no whole one is left. With `to_the_end`, a last line
    without an end counts as whole."""
    position = track.position
    if content.size <= position.offset:
        return None
    old = track.text and track.text.opening.location
    if isinstance(old, _TrackLocation) and old.shown == position.path:
        location = old
    else:
        location = _TrackLocation(uncompressed_name(position.log_path), {}, position.path)
        track.text = None
    location.content.append(content)
    try:
        progress = _read(source, track, location, content, count, to_the_end)
    except ReadError as error:
        _require_unchanged(content, position, position.offset)
        error.text = error.text and error.text[:_LONGEST_TEXT]  # it would be stored with the pause
        raise
    finally:
        location.content.clear()
    if progress:
        _require_unchanged(content, position, progress.position.offset)
    return progress


def _read(
    source: TailedSource,
    track: FileTrack,
    location: Location,
    content: Content,
    count: int,
    to_the_end: bool,
) -> Progress | None:
    position, start = track.position, track.position.offset
    source.adopt(location, track.text)
    text = source.open(location)
    if not text.opening.seekable:
        raise ReadError(
            "A file in an encoding such as UTF-16 cannot be followed.\n"
            "Narrow the pattern, and read it first: history.concat(tail).",
            file=position.path,
        )
    text.rebase(start, position.lines)
    line_length = start // position.lines if position.lines else 64
    stop = _end_of_records(source, text, content, start, count * line_length + 1)
    if stop == start and not to_the_end:
        return None
    cut, stop = stop == start, content.size if stop == start else stop
    batches = list(source.text_batches(ByteRange(location, start, END if cut else stop, 0)))
    filled = [batch for batch in batches if isinstance(batch, SourceBatch) and batch.records]
    for batch in filled:
        batch.locate(0)  # this counts its lines now, while the file is open
    header = source.header(text)
    if filled and header.is_final:
        track.text = text
    column, gaps = position.column, []
    may_be_title = len(header.names) == 1 and not filled
    if column and header.names and column not in header.names and not may_be_title:
        gaps.append(_changed_header(position, header))
        column = ""
    after = position._replace(
        column=next(filter(None, header.names), "") if filled else column,
        offset=stop,
        lines=text.line_number(max(stop, text.opening.mark)) - 1,
        digest=content.extent(stop).digest,
        head=content.head,
        cut=cut and content.read(stop - 1, 1) not in b"\r\n",
    )
    if position.cut and (rest := content.read(start, min(200, stop - start)).splitlines()[0]):
        gaps.append(
            f"{position.path}, line {position.lines + 1:,}, was delivered without its end, which "
            f"was written later and is lost: {rest.decode(errors='replace')!r}."
        )
    return Progress(after, batches, gaps)


def _changed_header(position: FilePosition, header: Header) -> str:
    return (
        f"{position.path} now has the header {header.names[:5]}, without {position.column!r}, "
        "which earlier rows had. If that line is a row, it is lost: pass columns=[...] where a "
        "writer does not repeat its header in each file. If there are titles, pass skip_rows=."
    )


def _end_of_records(
    source: TailedSource, text: TextFile, content: Content, start: int, wanted: int
) -> int:
    """Give the end of the last whole record within about `wanted` bytes, or else of the first."""
    wanted = min(wanted, LARGEST_READ)
    while line_end := _line_end(content, start, wanted, text.max_line):
        if (stop := source.whole_records(text, start, line_end)) > start:
            return stop
        if start + wanted >= content.size:
            break
        wanted += min(3 * wanted, max(LARGEST_READ, wanted // 8))
    return start


def _line_end(content: Content, start: int, wanted: int, max_line: int) -> int | None:
    """Give the end of the last whole line within `wanted` bytes, or else of the first beyond.

    A line is whole at its CR. If an LF follows, no line starts there, so the next range skips it.
    A line beyond `max_line` ends where we stop looking: the reader refuses it, and skips the rest.
    """
    at = start
    while data := content.read(at, wanted):
        if cut := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            return at + cut
        at, wanted = at + len(data), max(wanted, 64 * KB)
        if at - start > max_line + 4:  # a byte-order mark is no part of the line
            return at
    return None


def _require_unchanged(content: Content, before: FilePosition, stop: int) -> None:
    """What was read counts only if the file was not cut or overwritten meanwhile."""
    head = content.head
    content.refresh()
    if content.size < stop or not content.head.startswith(head) or not before.fits(content):
        raise ChangedError

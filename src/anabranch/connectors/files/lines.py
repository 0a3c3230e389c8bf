"""The base of the sources whose files are made of lines. It cuts them into byte ranges."""

import os
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import parse_size
from anabranch.base.system.locations import Location
from anabranch.connectors.files.compression import suffix_compression
from anabranch.connectors.files.finding import FileSource, Paths
from anabranch.connectors.files.folder_fields import folder_fields, with_fields
from anabranch.connectors.files.opening import check_encoding
from anabranch.connectors.files.textfile import END, MAX_LINE, BadLine, ByteRange, Header, TextFile
from anabranch.connectors.following import Follower, Positions, Share
from anabranch.connectors.source import SourceBatch, Track

T = TypeVar("T")


class LineSource(FileSource[T]):
    """A reader of files made of lines. As it stands, it gives the lines themselves."""

    _folder_fields = False
    olddir: tuple[str, ...] = ()
    """Other folders for rotated files, each absolute or relative to a followed file's own."""

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str | None = None,
        block_size: int | str | None = None,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        follow: bool = False,
        olddir: Paths = (),
    ) -> None:
        super().__init__(paths, block_size, storage_options)
        self.endless = self.polled = bool(follow)
        if follow and not all(location.is_local for location in self._locations):
            raise UsageError(f"follow=True needs local files, and {self} has a URL.")
        folders = [olddir] if isinstance(olddir, str | os.PathLike) else olddir
        self.olddir = tuple(os.path.expanduser(folder) for folder in folders)
        self._encoding = check_encoding(encoding)
        self._max_line = parse_size("max_line", max_line)
        self._current: tuple[Location, TextFile] | None = None

    def partitions(self) -> list[ByteRange]:
        self._current = None
        files = self.files()
        block = self.block_size(files)
        ranges = []
        for location, size, folders in files:
            whole = suffix_compression(location) or location.is_on_the_web
            starts = range(0, 1 if whole else size or 1, block)
            ranges += [ByteRange(location, at, at + block, block, folders) for at in starts[:-1]]
            ranges.append(ByteRange(location, starts[-1], END, size - starts[-1], folders))
        return ranges

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        """A position has fingerprints of records as the file holds them, without folder fields."""
        tracks = super().tracks(readers)
        for name, track in tracks.items():
            if track.partitions and (fields := self._fields_of(track.partitions[0])):
                bare = [partition._replace(folders=()) for partition in track.partitions]
                tracks[name] = Track(bare, track.extent, partial(with_fields, fields))
        return tracks

    def size(self, partition: ByteRange) -> int:
        return partition.size

    def open(self, location: Location) -> TextFile:
        """Give the file. A task reads adjacent ranges, so the latest one is kept."""
        current = self._current
        if current is None or current[0] != location:
            current = self._current = location, TextFile(location, self._encoding, self._max_line)
        return current[1]

    def adopt(self, location: Location, file: TextFile | None) -> None:
        """Have `open` give this file, or with None, look afresh."""
        self._current = (location, file) if file else None

    def whole_records(self, file: TextFile, start: int, stop: int) -> int:
        """Of the whole lines in this range, give the end of the last that completes a record."""
        return stop

    def header(self, file: TextFile) -> Header:
        return Header([], is_final=True)

    def follower(self, share: Share, positions: Positions) -> Follower:
        from anabranch.connectors.files.tailing.tail import Tail

        return Tail(self, positions)

    def batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        batches = self.records_in(partition)
        if fields := self._fields_of(partition):
            return (b if isinstance(b, ReadError) else with_fields(fields, b) for b in batches)
        return batches

    def _has_own_batches(self) -> bool:
        """Has a subclass changed what the records are? Then its lines cannot be left as text."""
        return type(self).batches is not LineSource.batches

    def typed_fields(self, fields: dict[str, Any], location: Location) -> dict[str, Any]:
        """Convert the values of folder fields, which are text."""
        return self.folder_values(fields) if self.folder_values else fields

    def _fields_of(self, partition: ByteRange) -> dict[str, Any]:
        location, folders = partition.location, partition.folders
        if not self._folder_fields or "=" not in location.path:
            return {}
        folders = self.folders_above(location.path) if folders is None else folders
        return self.typed_fields(folder_fields(folders), location)

    def records_in(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        """Give the records as the file holds them. A format overrides this."""
        file = self.open(partition.location)
        start = file.first_line_in(partition.start, partition.stop)
        if start is None:
            return
        count = 0
        for lines, _ in file.lines(start, partition.stop):
            if isinstance(lines, BadLine):
                yield file.error(lines.reason, start, count, lines.text)
                count += 1
            else:
                yield SourceBatch(lines, partial(file.place, start, count))
                count += len(lines)

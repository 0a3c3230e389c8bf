"""Make tracks of stored positions, also those of store format 1 and of a run without `follow`."""

import os
from collections.abc import Hashable, Iterator
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.system.locations import Location
from anabranch.connectors.cursor import Position, first_fingerprint
from anabranch.connectors.files.tailing.content import Content
from anabranch.connectors.files.tailing.names import logs_named_by
from anabranch.connectors.files.tailing.reading import TailedSource
from anabranch.connectors.files.tailing.survey import LastSeen, Log, Surveyor
from anabranch.connectors.files.tailing.tracks import FilePosition, FileTrack
from anabranch.connectors.files.textfile import END, ByteRange, TextFile


def resume(source: TailedSource, positions: dict[Hashable, Any]) -> dict[Hashable, FileTrack]:
    tracks, listed = {}, source.listing() if positions else {}
    for order, (name, stored) in enumerate(positions.items()):
        position = (
            stored
            if isinstance(stored, FilePosition)
            else _after_scan(source, str(name), Position(*stored), listed)
        )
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


def _after_scan(
    source: TailedSource, name: str, scanned: Position, listed: dict[str, str]
) -> FilePosition:
    """A run without `follow` noted a file's size and first record. It may be rotated since."""
    if (size := scanned.ended_at) is None:
        raise ReadError(
            f"This job began {name} without follow=True, and has not read it to its end.\n"
            "Run the job to its end as it was, and then follow."
        )
    for path in _paths_of(source, name, listed):
        content = Content.at(path)
        was_compressed = bool(content.compression) and content.stored_size == size
        wanted = content.size if was_compressed else max(0, size - content.hole)
        offset, digest, _ = content.extent(wanted)
        if offset == wanted and scanned.first in (None, _first_record(source, path)):
            inode, text = content.identity[1], TextFile(Location(path), "utf-8", END)
            lines = text.line_number(max(offset, text.opening.mark)) - 1
            cut = not content.compression and content.read(max(0, offset - 1), 1) not in b"\r\n"
            facts = inode, content.modified, offset, lines, digest
            return FilePosition(name, path, *facts, cut=cut and offset > 0)
    # No file has this digest, so it will be reported as gone.
    return FilePosition(name, listed.get(name, name), 0, 0, size, scanned.records)


def _paths_of(source: TailedSource, name: str, listed: dict[str, str]) -> Iterator[str]:
    """Give the file with this name, and then those that it may have been rotated to."""
    folder, base = os.path.split(name)
    if path := listed.get(name):
        yield path
    # It may have been a rotated file already.
    logs = [base, *(log for log, numbered in logs_named_by(base) if numbered)]
    for other, path in [(name, listed[name])] if name in listed else listed.items():
        other_folder, other_base = os.path.split(other)
        if other_folder == folder and {other_base, *dict(logs_named_by(other_base))} & {*logs}:
            for log in logs:
                yield from _files_of(source, os.path.join(os.path.dirname(path), log), name)
            return


def _files_of(source: TailedSource, log_path: str, name: str) -> list[str]:
    files = Surveyor(dict, source.olddir).survey([LastSeen(Log.at(log_path, name), log_path, 0)])
    return [file.path for file in sorted(files, key=lambda file: -file.modified)]


def _first_record(source: TailedSource, path: str) -> int | None:
    source.adopt(location := Location(path), None)
    try:
        return first_fingerprint(source.batches(ByteRange(location, 0, END, 0, ())))
    except ReadError:
        return None

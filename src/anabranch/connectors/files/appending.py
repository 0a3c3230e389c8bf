"""Write a workflow's output to files exactly once.

A batch's bytes and its offset are committed before it is written, so writing it again changes
nothing, even if a replaced host does so late. Readers never see a record twice, or one taken back.
"""

import contextlib
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from anabranch.base import stored
from anabranch.base.errors import UsageError, WriteError
from anabranch.base.system import disks
from anabranch.base.system.locations import Location
from anabranch.connectors.blaming import pickled_records
from anabranch.connectors.files.compression import packed, suffix_compression
from anabranch.connectors.files.finding import is_data
from anabranch.connectors.files.folder_fields import folder_fields
from anabranch.connectors.files.parts import FileOutput, Part
from anabranch.connectors.sink import Appender
from anabranch.connectors.staging import STAGING_FOLDER


def appender_for(sink: FileOutput[Any]) -> Appender[Any]:
    """For the formats made of lines, where bytes added to a file's end add records to it."""
    target = sink.resolved_target()
    if target.is_local:
        return _SingleFileAppender(sink, target)
    return FilePerBatch(sink, check_folder_of_batches(sink))


def check_folder_of_batches(sink: FileOutput[Any]) -> Location:
    target = sink.resolved_target()
    if not sink.writes_folder(target):
        raise UsageError(
            f"A workflow cannot add to {sink} as one file.\nName a folder, such as "
            f'"{target.name.partition(".")[0]}/": it gets a file for each batch.'
        )
    return target


class _FileAppender(Appender[Any]):
    def __init__(self, sink: FileOutput[Any], target: Location) -> None:
        self._sink, self._target = sink, target
        self.single, self.destination = not sink.writes_folder(target), sink.destination

    def start(self, first: bool) -> None:
        target = self._target
        with self._sink.naming_errors():
            empty = self.single and target.exists() and not os.path.getsize(target.path)
            if not first and target.is_local and not target.exists():
                raise WriteError(
                    f"{target} is not there, but this job has been writing to it.\nIf the path has "
                    "changed, move the output there, or give the sink a new name. If this is "
                    "another pipeline, give its job a name of its own."
                )
            if first and not empty:
                self._sink.check_target(target)
                if target.exists() and not (target.is_folder() and not target.children()):
                    target.remove()
            if not first and not self.single:
                _check_partitions(target, list(self._sink.partition_names))
            (target.parent if self.single else target).make_folder()
            if self.single:
                open(target.path, "ab").close()
            target.parent.sync()

    def _mismatch(self, file: Location, how: str) -> WriteError:
        return WriteError(
            f"{file} holds {how} than this job has written to it. Nothing was changed.\nIt was "
            "edited, or the sink had another path, or the store is an older one. "
            "Put back the file that belongs with "
            "the store, or give the sink a new name and a new path."
        )


class _SingleFileAppender(_FileAppender):
    """One file for each writer. The position is its length."""

    def encode(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        data, memo = self._sink.encode_more(records, memo)
        if self.single and (compression := suffix_compression(self._target)):
            data = packed(data, compression)
        return data, memo

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> int:
        name = f"part-{writer:05}{self._sink.suffix}"
        location = self._target if self.single else self._target / name
        data, start = b"".join(pieces), position or 0
        with self._sink.naming_errors():
            flags = os.O_RDWR | (0 if start else os.O_CREAT)
            with open(os.open(location.path, flags, 0o666), "r+b") as file:
                if file.seek(0, os.SEEK_END) < start:
                    raise self._mismatch(location, "less")
                file.seek(start)
                if not _could_begin(file.read(len(data) + 1), data):
                    raise self._mismatch(location, "more")
                file.seek(start)
                file.write(data)
                file.flush()
                disks.sync(file.fileno())
            if not start:
                location.parent.sync()
        return start + len(data)


def _could_begin(found: bytes, data: bytes) -> bool:
    """Is this what an interrupted write of the data leaves? A power cut may leave zeros."""
    if data.startswith(found):
        return True
    return len(found) <= len(data) and all(a in (0, b) for a, b in zip(found, data, strict=False))


class FilePerBatch(_FileAppender):
    """For Parquet, and for storage that cannot append. Each file appears whole."""

    def encode(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        memo = self.check(records, memo)
        return pickled_records(list(records), self._sink), memo

    def check(self, records: Sequence[Any], memo: Any) -> Any:
        """Raise for a bad record now, so that it fails in its own turn. Give the next memo."""
        with open(os.devnull, "wb") as nowhere:
            self._sink.part_writer(nowhere).write(records)
        return memo

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        return [(stored.dumps([record]), record) for record in pickle.loads(piece)]

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> None:
        sink = self._sink
        file = self._target / f"part-{writer:05}{number:010}{sink.suffix}"
        following = self._target / f"part-{writer:05}{number + 1:010}{sink.suffix}"
        with sink.naming_errors():
            if following.exists():
                raise self._mismatch(self._target, "more")
            self.write_file(file, writer, [r for piece in pieces for r in pickle.loads(piece)])

    def write_file(self, file: Location, writer: int, records: list[Any]) -> None:
        sink = self._sink
        folder = self._target
        with draft_of(folder, file.name) as draft, draft_of(folder, file.name, "2") as whole:
            with draft.open("wb") as opened:
                encoder = sink.part_writer(opened)
                encoder.write(records)
                part = Part(draft, encoder.finish())
            sink.write_parts([part], sink.common_shape([part.shape]), whole, None).move_to(file)
        self._target.sync()


@contextlib.contextmanager
def draft_of(folder: Location, name: str, ending: str = "1") -> Iterator[Location]:
    """Name a file beside the folder, so that a crash leaves nothing in it, and remove it after.

    `name` is the path of the finished file within the folder. `ending` is "1" or "2", so that a
    file can have two drafts at once.
    """
    if "/" in name:
        name = f"part-{xxh3_64_intdigest(name.encode())}.draft"
    draft = folder.parent / f".{folder.name}.{name}.{ending}"
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.remove()


def remove_drafts(folder: Location) -> None:
    pattern = re.compile(rf"\.{re.escape(folder.name)}\.part-[\d-]+\.\w+\.[12]")
    for name in filter(pattern.fullmatch, folder.parent.children()):
        (folder.parent / name).remove()


def _check_partitions(target: Location, names: list[str]) -> None:
    """Refuse to go on in a folder that is partitioned in another way."""
    if not names and not (target / STAGING_FOLDER).exists():
        return
    folder, found = target, list[str]()
    while (child := next(filter(is_data, folder.children()), None)) and "=" in child:
        folder = folder / child
        found += folder_fields([child])
    if found != (names if child else names[: len(found)]):
        raise UsageError(
            f"{target} is partitioned by {found or 'nothing'}, and the sink now by "
            f"{names or 'nothing'}.\nGive the sink a new path and a new name."
        )

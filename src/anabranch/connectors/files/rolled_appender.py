"""Write a live job's output to a folder, by partition and in files that hold many batches.

A file's name comes from the writer and its last batch, so publishing again gives the same files.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import Any

from anabranch.base.system.locations import Location
from anabranch.connectors.files.appending import FilePerBatch, draft_of
from anabranch.connectors.files.parts import FileOutput
from anabranch.connectors.files.rolled import NextFile, RolledFormat
from anabranch.connectors.staging import STAGING_FOLDER
from anabranch.connectors.staging.appender import (
    StagedBatches,
    StagingAppender,
    put,
)
from anabranch.connectors.staging.attempts import Staged


class RolledAppender(StagingAppender):
    """`plain` is the sink's appender without these options. It prepares the folder."""

    def __init__(self, sink: FileOutput[Any], plain: FilePerBatch, format: RolledFormat) -> None:
        super().__init__(str(sink), format.rolling)
        self._sink, self._plain, self._format = sink, plain, format
        self._target, self.destination = sink.resolved_target(), sink.destination
        self._names = sink.partition_names
        self.shape = f"rolled {sink.suffix} files, partitioned by {self._names}"

    def start(self, first: bool) -> None:
        self._plain.start(first)

    def prepare(self, records: Sequence[Any], memo: Any) -> tuple[list[Any], Any]:
        folders = self._format.folders(records)
        memo = self.check(records, memo)
        return list(zip(folders or repeat(""), records, strict=False)), memo

    def check(self, records: Sequence[Any], memo: Any) -> Any:
        self._format.stage(records, None, None)
        return memo

    def each_record(self, prepared: list[tuple[str, Any]]) -> Iterator[tuple[Any, Any]]:
        return (([(folder, record)], record) for folder, record in prepared)

    def stage(self, writer: int, prepared: list[Any], summary: Any) -> Staged:
        folders, records = map(list, zip(*chain.from_iterable(prepared), strict=True))
        return self._format.stage(records, folders if self._names else None, summary)

    def staging_folder(self) -> Location:
        return self._target / STAGING_FOLDER

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._sink.naming_errors()

    def last_published(self, batches: StagedBatches) -> int | None:
        try:
            with self._note_of(batches).open() as file:
                return int(file.read())
        except FileNotFoundError:
            return None

    def show(self, batches: StagedBatches, read: Callable[[], Iterator[bytes]]) -> int:
        written = self.write_files(batches, read)
        put(self._note_of(batches), str(batches.numbers[-1]).encode())
        return written

    def write_files(self, batches: StagedBatches, read: Callable[[], Iterator[bytes]]) -> int:
        return self.write_in_shape(batches, read(), self._format.shape([batches.summary]))

    def write_in_shape(self, batches: StagedBatches, staged: Iterator[bytes], shape: Any) -> int:
        written, last_files = 0, dict[str, NextFile]()
        for file in self._format.files(staged, shape):
            name = self._name_of(batches, file)
            with draft_of(self._target, name) as draft:
                with draft.open("wb") as opened:
                    file.write(opened)
                    written += opened.tell()
                draft.sync()
                (self._target / name).parent.make_folder()
                self.move_in(draft, self._target / name, shape)
            last_files[file.folder] = file
        for file in last_files.values():
            self._remove_later_files(batches, file)
        self._sync(list(last_files))
        return written

    def move_in(self, draft: Location, file: Location, shape: Any) -> None:
        """A job that follows the folder would take a replaced file for a new one."""
        is_there = file.is_local and file.exists()
        if not (is_there and os.path.getsize(file.path) == os.path.getsize(draft.path)):
            draft.move_to(file)

    def _remove_later_files(self, batches: StagedBatches, last: NextFile) -> None:
        """An attempt before a crash has made more files, if it had a smaller `roll_size`."""
        for number in count(last.number + 1):
            file = self._target / self._name_of(batches, last._replace(number=number))
            if not file.exists():
                return
            file.remove()

    def _sync(self, folders: list[str]) -> None:
        levels = (folder.split("/") for folder in folders)
        for name in {"/".join(parts[:n]) for parts in levels for n in range(len(parts) + 1)}:
            (self._target / name).sync()

    def _name_of(self, batches: StagedBatches, file: NextFile) -> str:
        batch = f"{batches.writer:05}{batches.numbers[-1]:010}"
        name = f"part-{batch}-{file.folder_number}-{file.number:04}{self._sink.suffix}"
        return f"{file.folder}/{name}" if file.folder else name

    def _note_of(self, batches: StagedBatches) -> Location:
        return self.staging_folder() / f"published-{batches.writer}"

"""Write a file, or a folder of parts, so that it appears whole or not at all.

Tasks write parts under names of their own into a hidden folder beside the output. The commit
arranges the parts that have a receipt, and renames the result into place.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from anabranch.base.errors import OutputExistsError, UsageError, WriteError
from anabranch.base.system.locations import Location, PathLike
from anabranch.connectors.files.compression import suffix_compression
from anabranch.connectors.files.finding import INCOMPLETE
from anabranch.connectors.files.partitioning import PartitionBy, Partitioning
from anabranch.connectors.files.parts import FileOutput, Part, already_exists
from anabranch.connectors.sink import Appender, Divert, Writer
from anabranch.connectors.staging.rolling import Rolling

if TYPE_CHECKING:
    from anabranch.connectors.files.rolled import RolledFormat

T = TypeVar("T")


class FileSink(FileOutput[T]):
    """A path that ends in a slash, has no extension or is a folder gets a folder of parts.

    `partition_by` names the fields whose values become `name=value` subfolders, or maps names to
    functions of the record. A file ends at about `roll_size`. A live job's records appear within
    `roll_seconds`.
    """

    record_columns: list[str] | None = None
    """The names of the values of plain tuples."""
    partitioning: Partitioning | None = None
    rolling: Rolling | None = None
    """None if it has none of the three options, and writes its parts directly."""

    def __init__(
        self,
        path: PathLike,
        *,
        partition_by: PartitionBy | None = None,
        roll_size: int | str | None = None,
        roll_seconds: float | timedelta | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        super().__init__(
            path, overwrite=overwrite, storage_options=storage_options, on_error=on_error
        )
        if partition_by is not None:
            self.partitioning = Partitioning(partition_by, self.record_columns, on_error)
            self.partition_names = self.partitioning.names
        if (partition_by, roll_size, roll_seconds) != (None, None, None):
            self.rolling = Rolling.of(roll_size, roll_seconds)
            if not self._named_as_folder and not self._target.is_folder():
                raise UsageError(
                    f"partition_by=, roll_size= and roll_seconds= need a folder, and {self} names "
                    "a file.\nEnd the path with a slash."
                )

    def rolled_format(self, rolling: Rolling) -> "RolledFormat":
        from anabranch.connectors.files.rolled import RolledLines

        return RolledLines(self, self.partitioning, rolling)

    def appender(self) -> Appender[T]:
        from anabranch.connectors.files.appending import FilePerBatch, appender_for
        from anabranch.connectors.files.archives import ArchiveAppender
        from anabranch.connectors.files.rolled_appender import RolledAppender

        if self.rolling:
            plain = FilePerBatch(self, self.resolved_target())
            return RolledAppender(self, plain, self.rolled_format(self.rolling))
        appender, compression = appender_for(self), suffix_compression(self.resolved_target())
        if appender.single and compression:
            return ArchiveAppender(self, appender, compression)
        return appender

    def begin(self) -> Location:
        from anabranch.connectors.staging.attempts import claim_folder

        with self.naming_errors():
            target = self.resolved_target()
            if target.parent.path.endswith("://") and target.scope == "anywhere":
                raise WriteError(
                    f"{self} is a whole bucket or host.\nName a folder or a file in it."
                )
            self.check_target(target)
            staging = target.parent / f".{target.name[:100]}.anabranch-{os.urandom(6).hex()}"
            claim_folder(staging)
        return staging

    def writer(self, ticket: Location) -> Writer[T]:
        if self.rolling:
            from anabranch.connectors.staging.attempts import StagingWriter

            stage = self.rolled_format(self.rolling).stage_records
            return StagingWriter(ticket, stage, self.naming_errors)
        return _Attempt(self, ticket / f"attempt-{os.urandom(8).hex()}")

    def commit(self, ticket: Location, receipts: list[Any]) -> None:
        if self.rolling is None:
            self.commit_parts(ticket, receipts)
        elif staged := [receipt for receipt in receipts if receipt.summary is not None]:
            self._commit_staged(ticket, staged, self.rolled_format(self.rolling))
        else:
            self.commit_parts(ticket, [])

    def _commit_staged(self, ticket: Location, receipts: list[Any], format: "RolledFormat") -> None:
        from anabranch.connectors.staging.attempts import staged_data

        shape, ready = format.shape([receipt.summary for receipt in receipts]), list[Any]()
        with self.naming_errors():
            for file in format.files(staged_data(receipts), shape):
                ready.append((file.folder, ticket / f"file-{len(ready)}"))
                with ready[-1][1].open("wb") as opened:
                    file.write(opened)
            digits = max(5, len(str(len(ready))))
            named = {
                f"{folder}/part-{number:0{digits}}{self.suffix}".lstrip("/"): location
                for number, (folder, location) in enumerate(ready)
            }
            self.check_target(target := self.resolved_target())
            _publish_folder(named, ticket, target)

    def commit_parts(self, ticket: Location, receipts: list[Part]) -> None:
        shape = self.common_shape([part.shape for part in receipts])
        with self.naming_errors():
            target = self.resolved_target()
            if not self.writes_folder(target):
                self.write_parts(
                    receipts, shape, ticket / "whole", suffix_compression(self._target)
                )
                self.check_target(target)
                _publish_file(ticket / "whole", target, self._overwrite)
                return
            ready = {}
            digits = max(5, len(str(len(receipts))))
            for number, parts in enumerate([[part] for part in receipts] or [[]]):
                name = f"part-{number:0{digits}}{self.suffix}"
                name = name if parts else self.empty_part_name(shape)
                if parts and self.is_ready(parts[0], shape):
                    ready[name] = parts[0].location
                else:
                    ready[name] = self.write_parts(parts, shape, ticket / name, None)
            self.check_target(target)
            _publish_folder(ready, ticket, target)

    def empty_part_name(self, shape: Any) -> str:
        """Name the one file of a folder that has no records."""
        return f"part-00000{self.suffix}"

    def end(self, ticket: Location) -> None:
        from anabranch.connectors.staging.attempts import remove_folder

        remove_folder(ticket)


class _Attempt(Writer[Any]):
    def __init__(self, sink: FileSink[Any], location: Location) -> None:
        self._sink, self._location = sink, location
        with sink.naming_errors():
            self._part = sink.part_writer(location.open("wb"))

    def write(self, records: Sequence[Any]) -> None:
        with self._sink.naming_errors():
            self._part.write(records)

    def close(self) -> Part:
        with self._sink.naming_errors():
            shape = self._part.finish()
            self._part.file.close()
        return Part(self._location, shape)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._part.abandon()


def _publish_file(file: Location, target: Location, overwrite: bool) -> None:
    if target.is_local and not overwrite:
        try:
            os.link(file.path, target.path)  # unlike a rename, this fails if another job won
        except FileExistsError:
            raise OutputExistsError(already_exists(target)) from None
        except OSError:  # a file system without links
            file.move_to(target)
    else:
        if target.is_local and target.exists():
            os.chmod(file.path, os.stat(target.path).st_mode)
        file.move_to(target)
    target.parent.sync()


def _publish_folder(parts: dict[str, Location], staging: Location, target: Location) -> None:
    if not target.is_local:
        old = set(target.files_below()) - {INCOMPLETE, *parts}
        target.make_folder()
        (target / INCOMPLETE).open("wb").close()
        for name, part in parts.items():
            if "/" in name:
                (target / name).parent.make_folder()
            part.move_to(target / name)
        emptied = set(target.children()) - {INCOMPLETE, *(name.split("/")[0] for name in parts)}
        for name in (*old, *(emptied - old), INCOMPLETE):
            (target / name).remove()
        return
    folder = staging / "whole"
    folder.make_folder()
    for name, part in parts.items():
        part.sync()
        (folder / name).parent.make_folder()
        part.move_to(folder / name)
    for path, _, _ in os.walk(folder.path):
        Location(path).sync()
    # The old output is moved to outside the staging folder, so that no crash can delete both.
    replaced = staging.parent / f"{staging.name}-replaced"
    if target.children():
        target.move_to(replaced)
    folder.move_to(target)
    target.parent.sync()
    replaced.remove()

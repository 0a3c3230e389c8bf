"""Write a file, or a folder of parts, so that it appears whole or not at all.

Tasks write parts under names of their own into a hidden folder beside the output. The commit
arranges the parts that have a receipt, and renames the result into place.
"""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, TypeVar

from anabranch.base.errors import OutputExistsError, WriteError
from anabranch.base.system.locations import Location
from anabranch.connectors.files.compression import suffix_compression
from anabranch.connectors.files.finding import INCOMPLETE
from anabranch.connectors.files.parts import FileOutput, Part, already_exists
from anabranch.connectors.sink import Appender, Writer

T = TypeVar("T")


class FileSink(FileOutput[T]):
    """A path that ends in a slash, has no extension or is a folder gets a folder of parts."""

    def appender(self) -> Appender[T]:
        from anabranch.connectors.files.appending import appender_for
        from anabranch.connectors.files.archives import ArchiveAppender

        appender, compression = appender_for(self), suffix_compression(self.resolved_target())
        if appender.single and compression:
            return ArchiveAppender(self, appender, compression)
        return appender

    def begin(self) -> Location:
        from anabranch.base.system.scratch import Scratch

        with self.naming_errors():
            target = self.resolved_target()
            if target.parent.path.endswith("://") and target.scope == "anywhere":
                raise WriteError(
                    f"{self} is a whole bucket or host.\nName a folder or a file in it."
                )
            self.check_target(target)
            staging = target.parent / f".{target.name[:100]}.anabranch-{os.urandom(6).hex()}"
            scratch = _scratches[staging] = Scratch()
            scratch.claim(staging)
            try:
                staging.make_folder()
            except OSError:
                self.end(staging)
                raise
        return staging

    def writer(self, ticket: Location) -> Writer[T]:
        return _Attempt(self, ticket / f"attempt-{os.urandom(8).hex()}")

    def commit(self, ticket: Location, receipts: list[Part]) -> None:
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
        _scratches.pop(ticket).close()


_scratches: dict[Location, Any] = {}
"""The scratch of each write in progress. It stays here because a sink is pickled to workers."""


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
        old = set(target.children()) - {INCOMPLETE, *parts}
        target.make_folder()
        (target / INCOMPLETE).open("wb").close()
        for name, part in parts.items():
            part.move_to(target / name)
        for name in (*old, INCOMPLETE):
            (target / name).remove()
        return
    folder = staging / "whole"
    folder.make_folder()
    for name, part in parts.items():
        part.sync()
        part.move_to(folder / name)
    folder.sync()
    # The old output is moved to outside the staging folder, so that no crash can delete both.
    replaced = staging.parent / f"{staging.name}-replaced"
    if target.children():
        target.move_to(replaced)
    folder.move_to(target)
    target.parent.sync()
    replaced.remove()

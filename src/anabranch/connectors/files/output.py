"""Write a file, or a folder of parts, so that it appears whole or not at all.

Tasks write parts under names of their own into a hidden folder beside the output. The commit
arranges the parts that have a receipt, and renames the result into place.
"""

import contextlib
import importlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar

from anabranch.base.errors import OutputExistsError, WriteError
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.connectors.files.finding import INCOMPLETE
from anabranch.connectors.files.opening import suffix_compression
from anabranch.connectors.sink import Appender, Sink, Writer

T = TypeVar("T")

_OURS = re.compile(rf"part-\d+\.\w+|{INCOMPLETE}|\.DS_Store")


class Part(NamedTuple):
    location: Location
    shape: Any
    """What the format needs to know of it, such as its columns."""


class PartWriter(ABC):
    """Encodes records into one open file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    @abstractmethod
    def write(self, records: Sequence[Any]) -> None: ...

    def finish(self) -> Any:
        """Write what is pending, and give the part's shape."""
        return None


class FileSink(Sink[T]):
    """A path that ends in a slash, has no extension or is a folder gets a folder of parts."""

    suffix: str
    appendable = True
    """Whether bytes added to a file's end can add records to it."""

    def __init__(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._target, self._overwrite = Location.of(path, storage_options), overwrite
        self._named_as_folder = os.fspath(path).endswith("/") or "." not in self._target.name

    @abstractmethod
    def part_writer(self, file: IO[bytes]) -> PartWriter: ...

    def common_shape(self, shapes: list[Any]) -> Any:
        """Give the one shape that every part must have in the output."""
        return None

    def is_ready(self, part: Part, shape: Any) -> bool:
        """Can the part go into a folder as it is?"""
        return bool(part.shape == shape)

    def join(self, parts: list[Part], shape: Any, file: IO[bytes]) -> None:
        """Write the parts, of which there may be none, as one file of the given shape."""
        for part in parts:
            with part.location.open() as source:
                copy_bytes(source, file)

    def encode_more(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        """Give the bytes that add records to a file, and the next `memo`, at first None."""
        self.part_writer(file := io.BytesIO()).write(records)
        return file.getvalue(), memo

    def appender(self) -> Appender[T]:
        from anabranch.connectors.files.appending import appender_for

        return appender_for(self)

    def __str__(self) -> str:
        return str(self._target)

    @property
    def scope(self) -> Reach:
        return self._target.scope

    @property
    def destination(self) -> str:
        return self._resolved().path.rstrip("/")

    def begin(self) -> Location:
        from anabranch.base.system.scratch import Scratch

        with self._naming_errors():
            target = self._resolved()
            if target.parent.path.endswith("://") and target.scope == "anywhere":
                raise WriteError(
                    f"{self} is a whole bucket or host.\nName a folder or a file in it."
                )
            self._check(target)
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
        with self._naming_errors():
            target = self._resolved()
            if not self._is_folder(target):
                self._write(receipts, shape, ticket / "whole", suffix_compression(self._target))
                self._check(target)
                _publish_file(ticket / "whole", target, self._overwrite)
                return
            ready = {}
            for number, parts in enumerate([[part] for part in receipts] or [[]]):
                name = f"part-{number:0{max(5, len(str(len(receipts))))}}{self.suffix}"
                if parts and self.is_ready(parts[0], shape):
                    ready[name] = parts[0].location
                else:
                    ready[name] = self._write(parts, shape, ticket / name, None)
            self._check(target)
            _publish_folder(ready, ticket, target)

    def end(self, ticket: Location) -> None:
        _scratches.pop(ticket).close()

    def _resolved(self) -> Location:
        """Write through a link, as open() would, and stage on the disk that it leads to."""
        return (
            Location(os.path.realpath(self._target.path)) if self._target.is_local else self._target
        )

    def _is_folder(self, target: Location) -> bool:
        return self._named_as_folder or target.is_folder()

    def _check(self, target: Location) -> None:
        if target.is_folder():
            names = target.children()
            if strangers := [name for name in names if not _OURS.fullmatch(name)]:
                raise OutputExistsError(
                    f"{self} is a folder that holds {strangers[0]!r}, which a sink did not write, "
                    "so it is never replaced.\nChoose a new folder, or name a file."
                )
            taken = bool(names)
        else:
            taken = target.exists()
            if taken and self._named_as_folder:
                raise OutputExistsError(
                    f"{self} exists and is not a folder, but a path without an extension is "
                    "written as one.\nChoose another path."
                )
        if taken and not self._overwrite:
            raise OutputExistsError(_exists(self._target))

    def _write(
        self, parts: list[Part], shape: Any, location: Location, compression: str | None
    ) -> Location:
        with location.open("wb") as file:
            if compression:
                with importlib.import_module(compression).open(file, "wb") as packed:
                    self.join(parts, shape, packed)
            else:
                self.join(parts, shape, file)
        location.sync()
        return location

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, WriteError):
                raise
            raise WriteError(f"{self} cannot be written: {error}") from error


_scratches: dict[Location, Any] = {}
"""The scratch of each write in progress. It stays here because a sink is pickled to workers."""


class _Attempt(Writer[Any]):
    def __init__(self, sink: FileSink[Any], location: Location) -> None:
        self._sink, self._location = sink, location
        with sink._naming_errors():
            self._part = sink.part_writer(location.open("wb"))

    def write(self, records: Sequence[Any]) -> None:
        with self._sink._naming_errors():
            self._part.write(records)

    def close(self) -> Part:
        with self._sink._naming_errors():
            shape = self._part.finish()
            self._part.file.close()
        return Part(self._location, shape)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._part.file.close()


def copy_bytes(source: IO[bytes], target: IO[bytes]) -> None:
    while data := source.read(MB):
        target.write(data)


def _exists(target: Location) -> str:
    return f"{target} already exists.\nPass overwrite=True to the sink to replace it."


def _publish_file(file: Location, target: Location, overwrite: bool) -> None:
    if target.is_local and not overwrite:
        try:
            os.link(file.path, target.path)  # unlike a rename, this fails if another job won
        except FileExistsError:
            raise OutputExistsError(_exists(target)) from None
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
    # The old output steps aside outside the staging folder, so that no crash can delete both.
    replaced = staging.parent / f"{staging.name}-replaced"
    if target.children():
        target.move_to(replaced)
    folder.move_to(target)
    target.parent.sync()
    replaced.remove()

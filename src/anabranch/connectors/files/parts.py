"""What a batch job and a workflow share in writing files: the target, and the format's parts."""

import contextlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar

from anabranch.base.errors import BadRecordError, OutputExistsError, UnavailableError, WriteError
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.base.text import shown_record
from anabranch.connectors.files.compression import library_for, packing_into, suffix_compression
from anabranch.connectors.files.finding import INCOMPLETE
from anabranch.connectors.sink import Divert, Sink, check_divert
from anabranch.connectors.staging import STAGING_FOLDER

T = TypeVar("T")

SCHEMA_FILE = "_SCHEMA"
"""In a Parquet folder: a file without rows, which readers leave out because of its name."""
_OURS = re.compile(rf"part-[\d-]+\.\w+|{INCOMPLETE}|{SCHEMA_FILE}|{STAGING_FOLDER}|\.DS_Store")


class Part(NamedTuple):
    location: Any
    """A `Location`, or anything else that can be opened for reading."""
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

    def abandon(self) -> None:
        """Close the file, after an error."""
        self.file.close()


class FileOutput(Sink[T]):
    """A path and a format. `FileSink` adds the commit, and `appending` a workflow's writes."""

    suffix: str
    writes_fields = True
    """Whether a record is written as its fields, of which some can be left out."""
    partition_names: Sequence[str] = ()

    def __init__(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self._target, self._overwrite = Location.of(path, storage_options), overwrite
        self._named_as_folder = os.fspath(path).endswith("/") or "." not in self._target.name
        if not self._named_as_folder and (compression := suffix_compression(self._target)):
            library_for(compression)  # a missing extra is named before any work

    @abstractmethod
    def part_writer(self, file: IO[bytes]) -> PartWriter: ...

    def common_shape(self, shapes: list[Any]) -> Any:
        """Give the one shape that every part must have in the output."""
        return None

    def is_ready(self, part: Part, shape: Any) -> bool:
        """Can the part go into a folder as it is?"""
        return bool(part.shape == shape)

    def distinct_shapes(self, shapes: list[Any]) -> list[Any]:
        """Keep only those that `common_shape` needs. They are given as plain values."""
        return []

    def shape_from(self, plain: Any) -> Any:
        """Give a part's shape, which has been stored as plain values."""
        return plain

    def join(self, parts: Iterable[Part], shape: Any, file: IO[bytes]) -> None:
        """Write the parts, of which there may be none, as one file of the given shape."""
        for part in parts:
            with part.location.open() as source:
                copy_bytes(source, file)

    def encode_more(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        """Give the bytes that add records to a file, and the next `memo`, at first None."""
        self.part_writer(file := io.BytesIO()).write(records)
        return file.getvalue(), memo

    def __str__(self) -> str:
        return str(self._target)

    @property
    def scope(self) -> Reach:
        return self._target.scope

    @property
    def destination(self) -> str:
        return self.resolved_target().path.rstrip("/")

    def resolved_target(self) -> Location:
        """Write through a link, as open() would, and stage on the disk that it leads to."""
        return (
            Location(os.path.realpath(self._target.path)) if self._target.is_local else self._target
        )

    def writes_folder(self, target: Location) -> bool:
        return self._named_as_folder or target.is_folder()

    def check_target(self, target: Location) -> None:
        """Raise if something is there that this sink may not replace."""
        if target.is_folder():
            names = target.children()
            foreign = [name for name in names if not _OURS.fullmatch(name)]
            if self.partition_names and foreign and all("=" in name for name in foreign):
                paths = (path for path in target.files_below() if "=" in path)
                foreign = [path for path in paths if not _OURS.fullmatch(path.rpartition("/")[2])]
            if foreign:
                raise OutputExistsError(
                    f"{self} is a folder that holds {foreign[0]!r}, which a sink did not write, "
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
            raise OutputExistsError(already_exists(self._target))

    def write_parts(
        self, parts: list[Part], shape: Any, location: Location, compression: str | None
    ) -> Location:
        with location.open("wb") as file:
            if compression:
                with packing_into(file, compression) as packed:
                    self.join(parts, shape, packed)
            else:
                self.join(parts, shape, file)
        location.sync()
        return location

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn an OSError into a WriteError that names this sink."""
        try:
            yield
        except OSError as error:
            if isinstance(error, WriteError | UnavailableError):
                raise
            raise WriteError(f"{self} cannot be written: {error}") from error


def encoded(
    records: Sequence[Any],
    encode: Callable[[Sequence[Any]], bytes],
    form: str,
    on_error: Divert | None,
) -> bytes:
    """Give `encode(records)`, or raise BadRecordError for the first record that it refuses.

    Without `on_error`, another error, such as one from a record's own `__str__`, keeps its type.
    """
    refusals = (Exception,) if on_error else (TypeError, ValueError, RecursionError)
    try:
        return encode(records)
    except refusals:
        for record in records:
            try:
                encode([record])
            except refusals as error:
                raise BadRecordError(
                    f"The record {shown_record(record)} cannot be written as {form}: {error}.\n"
                    "Convert it in a map step first, or give the sink on_error=ab.divert(...)."
                ) from error
        raise


def copy_bytes(source: IO[bytes], target: IO[bytes]) -> None:
    while data := source.read(MB):
        target.write(data)


def already_exists(target: Location) -> str:
    return f"{target} already exists.\nPass overwrite=True to the sink to replace it."

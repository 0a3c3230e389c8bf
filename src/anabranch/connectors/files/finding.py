"""Find the files that paths, globs, folders and URLs name, and cut them into byte ranges."""

import copy
import os
import re
import stat
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import KB, MB, parse_size
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.connectors.source import PARTITIONS, BatchSource, Track

T = TypeVar("T")
Paths = PathLike | Iterable[PathLike]

INCOMPLETE = "_INCOMPLETE"
"""Marks a folder that a sink is filling, where the storage cannot rename a folder at once."""

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4 * KB, 32 * MB
_TRACK_BLOCK = 4 * MB
"""Stored positions count in these, so changing it would misplace them."""


class File(NamedTuple):
    location: Location
    size: int
    folders: tuple[str, ...] = ()
    """The folders between the last that the user spelled out and the file."""

    @property
    def track(self) -> str:
        """The name under which stores keep its position."""
        return "/".join([*self.folders, self.location.name])


class FileSource(BatchSource[T]):
    """What every file reader shares. Paths are expanded anew each time a job starts."""

    reader = "read"

    def __init__(
        self, paths: Paths, block_size: int | str | None, storage_options: Mapping[str, Any] | None
    ) -> None:
        several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
        given: list[Any] = list(paths) if several else [paths]  # type: ignore[arg-type]
        if not given:
            raise UsageError(f"{self.reader} was given an empty list of paths.")
        self._locations = [Location.of(path, storage_options) for path in given]
        self._block_size = None if block_size is None else parse_size("block_size", block_size)

    def __str__(self) -> str:
        more = len(self._locations) - 1
        return f"{self.reader}({self._locations[0]}{f' and {more} more' if more else ''})"

    @property
    def scope(self) -> Reach:
        scopes = {location.scope for location in self._locations}
        narrowest_first: tuple[Reach, ...] = ("process", "machine", "anywhere")
        return next(scope for scope in narrowest_first if scope in scopes)

    def files(self) -> list[File]:
        return [file for location in self._locations for file in _expand(location)]

    def listing(self) -> dict[str, str]:
        """Give the path of each local file that is there now, by the name of its track."""
        paths: dict[str, str] = {}
        for index, location in enumerate(self._locations):
            for file in _local(location, may_vanish=True):
                name = file.track
                paths[str((name, index)) if name in paths else name] = file.location.path
        return paths

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        """A track is a file, named so that moving the whole input does not rename it."""
        tracks: dict[Hashable, Track] = {}
        for index, location in enumerate(self._locations):
            one = copy.copy(self)
            one.narrow_to(location, _TRACK_BLOCK)
            files, partitions = one.files(), defaultdict(list)
            for partition in one.partitions():
                partitions[partition.location].append(partition)
            for file in files:
                name = file.track
                own = partitions[file.location]
                tracks[(name, index) if name in tracks else name] = Track(own, file.size)
        return tracks

    def narrow_to(self, location: Location, block_size: int) -> None:
        """Read only this location from now on. Call it on a copy."""
        self._locations, self._block_size = [location], block_size

    def block_size(self, files: list[File]) -> int:
        share = -(-sum(file.size for file in files) // PARTITIONS)
        return self._block_size or min(max(share, _SMALLEST_BLOCK), _LARGEST_BLOCK)


def _expand(location: Location) -> list[File]:
    try:
        files = list(_local(location) if location.is_local else _remote(location))
    except FileNotFoundError:
        raise ReadError("There is no such file or folder.", file=str(location)) from None
    except OSError as error:
        raise ReadError(f"It cannot be listed: {error}", file=str(location)) from error
    if not files:
        raise ReadError(
            "This matches no file. Names that start with . or _ inside a folder are left out.",
            file=str(location),
        )
    return files


def _is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def _local(location: Location, may_vanish: bool = False) -> Iterator[File]:
    """With `may_vanish`, a file that vanishes during the walk is skipped."""
    if location.exists() or not _is_glob(location.path):
        yield from _walk(location.path, (), may_vanish)
        return
    import glob

    # The folders that exist are taken as they are spelled, even with a bracket in their name.
    root = location.parent
    while not root.is_folder():
        root = root.parent
    pattern = os.path.relpath(location.path, root.path)
    matches = sorted(glob.glob(pattern, root_dir=root.path, recursive=True))
    found = (
        file
        for match in matches
        for file in _walk(
            os.path.join(root.path, match), tuple(filter(None, match.split(os.sep))), may_vanish
        )
    )
    yield from {file.location: file for file in found}.values()  # ** meets a file at each level


def _walk(path: str, trail: tuple[str, ...], may_vanish: bool) -> Iterator[File]:
    if may_vanish and not os.path.exists(path):
        return
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        for name in filter(_is_data, sorted(os.listdir(path))):
            if not os.path.exists(child := os.path.join(path, name)) and not may_vanish:
                raise ReadError("It is a link to nothing.", file=child)
            yield from _walk(child, (*trail, name), may_vanish)
    elif stat.S_ISREG(status.st_mode):
        yield File(Location(path), status.st_size, trail[:-1])
    else:
        raise ReadError(
            "It is a pipe or a device, which workers cannot share.\nUse ab.stream(open(path)).",
            file=path,
        )


def _remote(location: Location) -> Iterator[File]:
    system, path = location.filesystem()
    _, chained, inner = location.path.partition("::")
    if location.is_on_the_web or (not _is_glob(path) and system.isfile(path)):
        yield File(location, system.size(path) or 0)
        return

    def file(name: str, size: int, folders: tuple[str, ...] = ()) -> File:
        if _is_glob(path) or chained or not path:
            url = system.unstrip_protocol(name) + chained + inner
        else:
            url = location.path.rstrip("/") + name.removeprefix(path.rstrip("/"))
        return File(Location(url, location.options), size, folders)

    matches = system.glob(path, detail=True) if _is_glob(path) else {path: system.info(path)}
    depth = re.split(r"[*?[]", path.rstrip("/") + "/")[0].count("/")
    found: dict[str, File] = {}
    for match, details in sorted(matches.items()):
        inside = system.find(match, detail=True) if details["type"] == "directory" else None
        for name, facts in sorted((inside if inside is not None else {match: details}).items()):
            trail = tuple(filter(None, name.removeprefix(match).split("/")))
            if all(map(_is_data, trail)) and not name.endswith("/"):
                found.setdefault(name, file(name, facts["size"], tuple(name.split("/")[depth:-1])))
    parts = (name for name in found if name.rpartition("/")[2].startswith("part-"))
    for folder in {name.rpartition("/")[0] for name in parts}:
        if system.exists(f"{folder}/{INCOMPLETE}"):
            raise ReadError(f"A job has not finished writing {folder}.", file=str(location))
    yield from found.values()

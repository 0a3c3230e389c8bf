"""Find the files that paths, globs, folders and URLs name, and cut them into byte ranges."""

import copy
import fnmatch
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.sizes import KB, MB, parse_size
from anabranch.base.system.locations import Location, PathLike, Reach, is_glob
from anabranch.connectors.source import PARTITIONS, BatchSource, Track

T = TypeVar("T")
Paths = PathLike | Iterable[PathLike]

INCOMPLETE = "_INCOMPLETE"
"""Marks a folder that a sink is filling, where the storage cannot rename a folder at once."""

_PARTITION_FOLDERS = re.compile(r"(/[^/=]+=[^/]*)+$")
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
    folder_values: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """For `into=`: converts the text of `name=value` folders."""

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
        return [file for location in self._locations for file in self.files_at(location)]

    def files_at(self, location: Location) -> list[File]:
        return _expand(location)

    def listing(self) -> dict[str, str]:
        """Give the path of each local file that is there now, by the name of its track."""
        paths: dict[str, str] = {}
        for index, location in enumerate(self._locations):
            for file in _local(location, may_vanish=True):
                name = file.track
                paths[str((name, index)) if name in paths else name] = file.location.path
        return paths

    def patterns(self) -> Iterator[tuple[str, str]]:
        """Give each local folder in which a path picks files by name, with the pattern for them."""
        for location in self._locations:
            if os.path.isdir(location.path):
                continue
            root = root_of(location.parent)
            below = os.path.relpath(location.parent.path, root.path)
            for folder in glob.glob(below, root_dir=root.path, recursive=True):
                yield os.path.normpath(os.path.join(root.path, folder)), location.name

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

    def folders_above(self, path: str) -> tuple[str, ...]:
        """Give `File.folders` of a local file, from its path alone."""
        roots = (root_of(location).path.rstrip("/") + "/" for location in self._locations)
        root = max((root for root in roots if f"{path}/".startswith(root)), key=len, default=path)
        return tuple(path[len(root) :].split("/")[:-1])

    def narrow_to(self, location: Location, block_size: int) -> None:
        """Read only this location from now on. Call it on a copy."""
        self._locations, self._block_size = [location], block_size

    def block_size(self, files: list[File]) -> int:
        share = -(-sum(file.size for file in files) // PARTITIONS)
        return self._block_size or min(max(share, _SMALLEST_BLOCK), _LARGEST_BLOCK)


def matching_files(location: Location) -> list[File]:
    try:
        return list(_local(location) if location.is_local else _remote(location))
    except FileNotFoundError:
        raise ReadError("There is no such file or folder.", file=str(location)) from None
    except OSError as error:
        raise ReadError(f"It cannot be listed: {error}", file=str(location)) from error


def _expand(location: Location) -> list[File]:
    if not (files := matching_files(location)):
        raise ReadError(
            "This matches no file. Names that start with . or _ are left out, unless the path "
            "spells out that character.",
            file=str(location),
        )
    return files


def is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def _may_match(pattern: list[str], names: list[str], is_file: bool) -> bool:
    """A wildcard skips names that start with . or _, unless the pattern asks for them.

    `_*` and `_logs/*` ask, and so does `*.csv` for a file named `_a.csv`.
    """
    asking = [part for part in pattern if not part.startswith(("*", "?", "[!"))]
    if is_file and names and names[-1].startswith("_") and not pattern[-1].endswith("*"):
        names = names[:-1]
    return all(
        is_data(name) or any(fnmatch.fnmatchcase(name, part) for part in asking) for name in names
    )


def root_of(location: Location) -> Location:
    """Give the part of a path before its wildcards. What exists is taken as it is spelled."""
    while is_glob(location.path) and not location.exists():
        location = location.parent
    return location


def _local(location: Location, may_vanish: bool = False) -> Iterator[File]:
    """With `may_vanish`, a file that vanishes during the walk is skipped."""
    root = root_of(location)
    if root == location:
        yield from _walk(location.path, (), may_vanish)
        return
    pattern = os.path.relpath(location.path, root.path)
    parts = pattern.split("/")
    found: dict[Location, File] = {}  # ** meets a file at each level
    for match in sorted(glob.glob(pattern, root_dir=root.path, recursive=True)):
        path, names = os.path.join(root.path, match), list(filter(None, match.split("/")))
        if all(map(is_data, names)) or _may_match(parts, names, os.path.isfile(path)):
            found.update((file.location, file) for file in _walk(path, tuple(names), may_vanish))
    yield from found.values()


def _walk(path: str, trail: tuple[str, ...], may_vanish: bool) -> Iterator[File]:
    try:
        status = os.stat(path)
        names = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else None
    except (FileNotFoundError, NotADirectoryError):
        if may_vanish:
            return
        raise
    if names is not None:
        for name in filter(is_data, names):
            child = os.path.join(path, name)
            if not may_vanish and not os.path.exists(child):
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
    if location.is_on_the_web or system.isfile(path):
        yield File(location, system.size(path) or 0)
        return
    root = path = path.rstrip("/") or path
    while is_glob(root) and not system.isdir(root):
        root = root.rpartition("/")[0]
    pattern = path[len(root) :]
    outer, chained, inner = location.path.partition("::")

    def below_root(name: str) -> list[str]:
        return list(filter(None, name[len(root) :].split("/")))

    def file(name: str, size: int) -> File:
        if chained or not root or not outer.rstrip("/").endswith(pattern):
            url = system.unstrip_protocol(name) + chained + inner
        else:  # as the user spelled it, with any host and port
            url = "/".join([outer.rstrip("/").removesuffix(pattern), *below_root(name)])
        return File(Location(url, location.options), size, tuple(below_root(name)[:-1]))

    if pattern:
        matches = system.glob(glob.escape(root) + pattern, detail=True)
    else:
        matches = {path: system.info(path)}
    found: dict[str, File] = {}
    listed, unfinished = set[str](), set[str]()
    for match, details in sorted(matches.items()):
        is_file = details["type"] != "directory"
        if not _may_match(below_root(path), below_root(match), is_file):
            continue
        inside = {match: details} if is_file else system.find(match, detail=True)
        listed.update(() if is_file else (name.rpartition("/")[0] for name in inside))
        unfinished.update(name for name in inside if name.endswith(f"/{INCOMPLETE}"))
        for name in sorted(inside, key=below_root):
            trail = filter(None, name.removeprefix(match).split("/"))
            if all(map(is_data, trail)) and not name.endswith("/"):
                found.setdefault(name, file(name, inside[name]["size"]))
    parts = (name for name in found if name.rpartition("/")[2].startswith("part-"))
    folders = {name.rpartition("/")[0] for name in parts}
    for folder in folders | {_PARTITION_FOLDERS.sub("", folder) for folder in folders}:
        mark = f"{folder}/{INCOMPLETE}"
        if mark in unfinished or (folder not in listed and system.exists(mark)):
            raise ReadError(f"A job has not finished writing {folder}.", file=str(location))
    yield from found.values()

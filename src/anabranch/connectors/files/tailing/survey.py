"""List the files that a follower must look at: those that match, and their rotated files."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from anabranch.connectors.files.tailing.names import logs_named_by, uncompressed_name

_CLOCK_STEP = 2_000_000_000
"""Two changes to a folder within this many nanoseconds may leave it with the same time."""


class Log(NamedTuple):
    path: str
    """As the pattern matched it."""
    name: str
    """What its tracks are named after."""
    target: str
    """Where `path` leads, if that is a link. Otherwise the same."""

    @classmethod
    def at(cls, path: str, name: str) -> "Log":
        return cls(path, name, os.path.realpath(path) if os.path.islink(path) else path)


class SeenFile(NamedTuple):
    path: str
    device: int
    inode: int
    size: int
    modified: int
    log: Log | None = None
    """None if it was found only by its inode."""
    listed: bool = False
    """Whether the pattern matches it."""
    rotated: bool = True
    numbered: bool = False
    """Whether its rotated name has a number or a date."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.device, self.inode

    @property
    def version(self) -> tuple[int, ...]:
        """It changes when the file is written, but not when it is renamed."""
        return self[1:5]


class LastSeen(NamedTuple):
    log: Log
    path: str
    inode: int


class Surveyor:
    def __init__(self, listing: Callable[[], dict[str, str]], olddir: Sequence[str]) -> None:
        self._listing, self._olddir = listing, olddir
        self._folders: dict[str, tuple[int, dict[str, int]]] = {}
        """Each folder's time, and the inode of each name in it."""

    def survey(self, known: Sequence[LastSeen]) -> list[SeenFile]:
        """Give each file once, with those that match first, in the order of their names."""
        listed = [Log.at(path, name) for name, path in self._listing().items()]
        logs = self._logs_by_place([*known, *(LastSeen(log, log.path, 0) for log in listed)])
        files: dict[tuple[int, int], SeenFile] = {}
        paths = set()

        def add(path: str, log: Log | None, *, listed: bool, rotated: bool, numbered: bool) -> None:
            paths.add(path)
            if found := _stat_file(path):
                facts = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
                file = SeenFile(path, *facts, log, listed, rotated, numbered)
                files.setdefault(file.identity, file)

        for log in listed:
            origin, numbered = _rotated_from(*os.path.split(log.path), logs)
            if origin and (numbered or _is_draft_or_archive(log.path, origin)):
                add(log.target, origin, listed=True, rotated=True, numbered=numbered)
            else:
                add(log.target, log, listed=True, rotated=False, numbered=False)
        folders = {folder: self._entries(folder) for folder in {folder for folder, _ in logs}}
        self._folders = {name: kept for name, kept in self._folders.items() if name in folders}
        inodes = {last.inode for last in known}
        for folder, entries in folders.items():
            for name, inode in entries.items():
                if (path := f"{folder.rstrip('/')}/{name}") not in paths:
                    origin, numbered = _rotated_from(folder, name, logs)
                    if origin or inode in inodes:
                        add(path, origin, listed=False, rotated=True, numbered=numbered)
        return list(files.values())

    def _logs_by_place(self, known: Iterable[LastSeen]) -> dict[tuple[str, str], Log]:
        """Key each log by every folder that its rotated files may be in, with its name there."""
        logs = {}
        for log, last_path, _ in known:
            for path in {log.path, log.target}:
                folder, name = os.path.split(path)
                logs[folder, name] = log
                for olddir in self._olddir:
                    logs[os.path.normpath(os.path.join(folder, olddir)), name] = log
            if last_path != log.path:
                logs.setdefault((os.path.dirname(last_path), os.path.basename(log.target)), log)
        return logs

    def _entries(self, folder: str) -> dict[str, int]:
        try:
            modified = os.stat(folder).st_mtime_ns
            if (kept := self._folders.get(folder)) and kept[0] == modified:
                return kept[1]
            is_settled = abs(time.time_ns() - modified) > _CLOCK_STEP
            with os.scandir(folder) as found:
                entries = {entry.name: entry.inode() for entry in found}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}
        if is_settled:
            self._folders[folder] = modified, entries
        return entries


def _stat_file(path: str) -> os.stat_result | None:
    """Give None if it is gone, or is not a regular file."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def _rotated_from(
    folder: str, name: str, logs: dict[tuple[str, str], Log]
) -> tuple[Log | None, bool]:
    for base, numbered in logs_named_by(name):
        if log := logs.get((folder, base)):
            return log, numbered
    return None, False


def _is_draft_or_archive(path: str, log: Log) -> bool:
    """Is it app.log.gz or app.log.tmp? Any other match, such as app.log.err, is a log itself."""
    name = uncompressed_name(os.path.basename(path)).removesuffix(".tmp")
    return name == os.path.basename(log.path)

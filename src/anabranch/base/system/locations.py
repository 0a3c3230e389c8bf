"""A file or folder, on this machine or behind an fsspec URL. Local paths never import fsspec."""

import contextlib
import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from anabranch.base import plugins
from anabranch.base.errors import MissingExtraError, UsageError
from anabranch.base.extras import missing_extra
from anabranch.base.system import disks

PathLike = str | os.PathLike[str]

Reach = Literal["process", "machine", "anywhere"]
"""From where some data can be reached."""

_READ_AHEAD = 2 << 20
_EXTRAS = {"hdfs": "hadoop", "coherence": "coherence", "s3": "s3", "s3a": "s3"}
"""By the scheme of a URL."""
_URL = re.compile(r"([A-Za-z][\w+.-]+)(://|::)")


def is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


@dataclass(frozen=True)
class Location:
    path: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, path: PathLike, options: Mapping[str, Any] | None = None) -> "Location":
        """Fix a relative path to today's working folder, so that every process agrees on it."""
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not text or not isinstance(text, str):
            raise UsageError(f"Expected a path or a URL, not {path!r:.60}.")
        text = text.removeprefix("file://")
        if not (_URL.match(text) and "://" in text):
            text = os.path.abspath(os.path.expanduser(text))
        return cls(text, dict(options or {}))

    def __str__(self) -> str:
        return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.path.removesuffix('/')}/{name}", self.options)

    @property
    def is_local(self) -> bool:
        return self.path.startswith("/")

    @property
    def is_on_the_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def scope(self) -> Reach:
        innermost = self.path.rpartition("::")[2]
        if self.is_local or innermost.startswith(("/", "file://")):
            return "machine"
        return "process" if innermost.startswith("memory://") else "anywhere"

    @property
    def name(self) -> str:
        return self.path.partition("::")[0].rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        above = self.path.rstrip("/").rpartition("/")[0]
        return Location(f"{above}/" if above.endswith(":/") or not above else above, self.options)

    def filesystem(self) -> tuple[Any, str]:
        """Give the fsspec file system and the path within it."""
        from fsspec.core import url_to_fs

        scheme = self.path.partition("://")[0]
        try:
            if scheme in plugins.file_systems:
                cls = plugins.file_systems.load(scheme)
                options = cls._get_kwargs_from_urls(self.path) | dict(self.options)
                return cls(**options), cls._strip_protocol(self.path)
            system, path = url_to_fs(self.path, **self.options)
        except ImportError as error:
            if scheme in _EXTRAS:
                raise missing_extra(_EXTRAS[scheme], error) from error
            raise MissingExtraError(f"{self} needs another package: {error}") from error
        except ValueError as error:
            raise UsageError(f"{self} is not a URL that fsspec can open: {error}") from error
        system.invalidate_cache()  # other processes change the folders that we list
        return system, path

    def open(self, mode: Literal["rb", "wb"] = "rb", *, seek: bool = True) -> IO[bytes]:
        """Without `seek`, a web server need not support ranges."""
        if self.is_local:
            return open(self.path, mode)
        system, path = self.filesystem()
        # s3fs would read 50 MB ahead of each look at a file's first bytes.
        ahead = 0 if self.is_on_the_web and not seek else _READ_AHEAD
        file: IO[bytes] = system.open(path, mode, **({"block_size": ahead} if mode == "rb" else {}))
        weakref.finalize(file, id, system)  # an archive's file system closes it when collected
        return file

    def exists(self) -> bool:
        if self.is_local:
            return os.path.lexists(self.path)
        system, path = self.filesystem()
        return bool(system.exists(path))

    def is_folder(self) -> bool:
        if self.is_local:
            return os.path.isdir(self.path)
        system, path = self.filesystem()
        return bool(system.isdir(path))

    def children(self) -> list[str]:
        """Give the names in this folder, or none if there is no such folder."""
        if not self.is_folder():
            return []
        if self.is_local:
            return sorted(os.listdir(self.path))
        system, path = self.filesystem()
        found = (name.rstrip("/") for name in system.ls(path, detail=False))
        return sorted(name.rpartition("/")[2] for name in found if name != path.rstrip("/"))

    def files_below(self) -> list[str]:
        """Give the path, within this folder, of each file in it or in a folder below it."""
        if self.is_local:
            found = (f"{at}/{name}" for at, _, names in os.walk(self.path) for name in names)
            return sorted(os.path.relpath(path, self.path) for path in found)
        system, path = self.filesystem()
        inside = path.rstrip("/") + "/"
        found = (name for name in system.find(path) if not name.endswith("/"))
        return sorted(name.removeprefix(inside) for name in found if name.startswith(inside))

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)
        elif not self.path.startswith(("s3://", "s3a://")):  # there it would create a bucket
            system, path = self.filesystem()
            system.makedirs(path, exist_ok=True)

    def move_to(self, target: "Location") -> None:
        """Move a file within one file system, replacing the target."""
        if self.is_local:
            os.replace(self.path, target.path)
            return
        from fsspec import AbstractFileSystem

        system, path = self.filesystem()
        if is_glob(path) and type(system).mv is AbstractFileSystem.mv:  # that would expand it
            system.cp_file(path, target.filesystem()[1])
            system.rm_file(path)
        else:
            system.mv(path, target.filesystem()[1])

    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not self.is_local:
                _remove_remote(*self.filesystem())
            elif self.is_folder() and not os.path.islink(self.path):
                import shutil

                shutil.rmtree(self.path, ignore_errors=True)
            else:
                os.unlink(self.path)

    def sync(self) -> None:
        """Make a local file, or a folder's entries, survive a power cut."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                disks.sync(descriptor)
            finally:
                os.close(descriptor)


def _remove_remote(system: Any, path: str) -> None:
    if not is_glob(path):
        system.rm(path, recursive=True)
        return
    # `rm` would take out[1] for a pattern, and remove out1.
    for name in system.find(path):
        system.rm_file(name)
    for folder in sorted({path, *system.find(path, withdirs=True)}, reverse=True):
        with contextlib.suppress(OSError):  # an object store's folders go with their last file
            system.rmdir(folder)

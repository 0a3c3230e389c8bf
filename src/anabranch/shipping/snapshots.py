"""Keep the user's modules as they were, so that all hosts of a cluster run one version of them.

Without this, a host that replaces another after a deployment would import the new files.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from anabranch.base.usercode import loaded_modules
from anabranch.shipping.module_sources import users_modules

Sources = dict[str, tuple[str, bytes]]
"""By a module's name: its file, and what that held."""


class SourceSnapshot:
    """A file is read when this first meets it, and again only if its module is imported anew."""

    def __init__(self) -> None:
        self._sources: Sources = {}
        self._specs: dict[str, object] = {}
        self._lock, self._count = threading.Lock(), 0
        self.update()

    def update(self) -> bool:
        """Say if a module that hosts may have was imported anew with other code."""
        with self._lock:
            reloaded = {name for name, spec in self._specs.items() if _is_other(name, spec)}
            if not reloaded and self._count == len(sys.modules):
                return False
            self._count, before = len(sys.modules), dict(self._sources)
            loaded = loaded_modules("__spec__")
            for name, path in users_modules(with_neighbours=not before).items():
                is_new = name not in self._sources or (name in loaded and name not in self._specs)
                if path.endswith(".py") and (is_new or name in reloaded):
                    with contextlib.suppress(OSError):
                        self._sources[name] = path, Path(path).read_bytes()
                    if name in loaded:
                        self._specs[name] = loaded[name]
            return any(self._sources[name] != old for name, old in before.items())

    def for_host(self) -> Sources:
        with self._lock:
            return dict(self._sources)


def _is_other(name: str, spec: object) -> bool:
    return getattr(sys.modules.get(name), "__spec__", spec) is not spec


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, path: str, source: bytes) -> None:
        self._path, self._source = path, source

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._source if path == self._path else Path(path).read_bytes()


class _Finder:
    """Serves only files that have changed. The usual finders have the others' cached bytecode."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
            return None
        file, source = self._sources[name]
        with contextlib.suppress(OSError):
            if Path(file).read_bytes() == source:
                return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(file, source))


def import_as_in(sources: Sources) -> None:
    """In a host: import these modules from the snapshot, even if their files have changed."""
    sys.meta_path.insert(0, _Finder(sources))

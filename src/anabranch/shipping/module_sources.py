"""Gather the code that another system's workers may lack: anabranch, and the user's modules."""

import importlib
import os
import pickle
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from anabranch.base.errors import ShippingError
from anabranch.base.sizes import MB, format_size
from anabranch.base.usercode import is_users, loaded_modules

LIMIT = 32 * MB
_DEPENDENCIES = ("cloudpickle", "msgspec", "xxhash")

ModuleFiles = dict[str, str]
"""For each module's name, its file; for a package without __init__.py, its folder and a slash."""


def packed_modules() -> bytes:
    """Give what `bootstrap` installs. It is packed again only when a file has changed."""
    files = users_modules(with_neighbours=True)
    if (size := _size(files)) > LIMIT:
        raise ShippingError(
            f"Your own modules take {format_size(size)}, and at most {format_size(LIMIT)} is sent "
            "to a cluster.\nInstall the large ones as packages, here and on the workers."
        )
    files |= _installed("anabranch")
    versions = tuple((name, path, os.stat(path).st_mtime_ns) for name, path in files.items())
    return _pack(versions)


def users_modules(*, with_neighbours: bool) -> ModuleFiles:
    """The neighbours of the script count too, since a function may import one when it is called."""
    size = _size(files := _loaded_packages())
    for neighbour in _beside_the_script() if with_neighbours else ():
        if size + (more := _size(neighbour)) <= LIMIT:
            files, size = neighbour | files, size + more
    return files


@lru_cache(maxsize=1)
def _pack(files: tuple[tuple[str, str, int], ...]) -> bytes:
    def read(path: str) -> tuple[str, bytes]:
        return path, b"" if path.endswith("/") else Path(path).read_bytes()

    modules = {name: read(path) for name, path, _ in files}
    fallbacks = {
        name: read(path) for library in _DEPENDENCIES for name, path in _installed(library).items()
    }
    return zlib.compress(pickle.dumps((modules, fallbacks)), 1)


def _size(files: ModuleFiles) -> int:
    return sum(map(os.path.getsize, files.values()))


def _installed(package: str) -> ModuleFiles:
    init_file = importlib.import_module(package).__file__ or ""
    return dict(_tree(package, os.path.dirname(init_file)))


def _loaded_packages() -> ModuleFiles:
    """Each of the user's modules that is loaded, and the rest of its package."""
    files: ModuleFiles = {}
    for name, path in sorted(loaded_modules("__file__").items()):
        if name in files or name.startswith("__m"):  # __main__, and multiprocessing's __mp_main__
            continue
        if not isinstance(path, str) or not is_users(path) or not os.path.isfile(path):
            continue
        if path.endswith("/__init__.py"):
            files |= _tree(name, os.path.dirname(path))
        elif path.endswith(".py"):
            files[name] = path
        if name in files and not path.endswith("/__init__.py"):
            parent, folder = name.rpartition(".")[0], os.path.dirname(path)
            while parent and parent not in files:
                files[parent] = folder + "/"
                parent, folder = parent.rpartition(".")[0], os.path.dirname(folder)
    return _without_compiled(files)


def _beside_the_script() -> Iterator[ModuleFiles]:
    script = getattr(sys.modules["__main__"], "__file__", None)
    folder = os.path.dirname(os.path.abspath(script)) if script else os.getcwd()
    if is_users(os.path.join(folder, "script.py")):
        for entry in _entries(folder):
            name = entry.name.removesuffix(".py")
            if name in sys.modules or name in sys.stdlib_module_names:
                continue
            if entry.name.endswith(".py") and entry.is_file():
                yield {name: entry.path}
            elif os.path.isfile(os.path.join(entry.path, "__init__.py")):
                yield _without_compiled(dict(_tree(name, entry.path)))


def _without_compiled(files: ModuleFiles) -> ModuleFiles:
    """A package with compiled code must be installed on the workers."""
    compiled = {n.partition(".")[0] for n, p in files.items() if not p.endswith((".py", "/"))}
    return {name: path for name, path in files.items() if name.partition(".")[0] not in compiled}


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        found = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []
    return [entry for entry in found if entry.name.partition(".")[0].isidentifier()]


def _tree(package: str, folder: str) -> Iterator[tuple[str, str]]:
    for entry in _entries(folder):
        stem = entry.name.partition(".")[0]
        if entry.name.removeprefix(stem) in (".py", *EXTENSION_SUFFIXES) and entry.is_file():
            yield package if stem == "__init__" else f"{package}.{stem}", entry.path
        elif os.path.isfile(os.path.join(entry.path, "__init__.py")) and not entry.is_symlink():
            yield from _tree(f"{package}.{stem}", entry.path)

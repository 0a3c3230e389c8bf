"""Runs first on another system's worker, sent as text, so it may import only the standard library.

It makes the client's modules importable from memory, anabranch among them, and keeps the latest
jobs' programs so that each is unpickled once.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import tempfile
import threading
import types
import zlib
from pathlib import Path
from typing import Any

Modules = dict[str, tuple[str, bytes]]
"""For each module's name, its file's path on the client and that file's content."""

_KEPT_PROGRAMS = 2
_lock = threading.RLock()
_programs: dict[str, Any] = {}


class _ModuleFinder:
    """Serves modules under the client's paths, so that tracebacks point at the client's files."""

    def __init__(self) -> None:
        self.modules: Modules = {}
        self.served: set[str] = set()

    def replace(self, modules: Modules) -> None:
        """A long-lived worker may have run other versions, for this client or another."""
        changed = {name for name in self.served if modules.get(name) != self.modules[name]}
        if any(name in modules for name in changed):
            # Any of the user's modules may hold objects from a changed one, so all are reloaded.
            ours = {name for name in self.served if name.startswith("anabranch")}
            changed |= self.served if changed & ours else self.served - ours
        for name in changed:
            sys.modules.pop(name, None)
        self.modules, self.served = modules, self.served - changed

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.modules:
            return None
        self.served.add(name)
        path, content = self.modules[name]
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == content:  # then the cached byte code is good too
                return importlib.util.spec_from_file_location(name, path)
        loader: Any = self if path.endswith((".py", "/")) else _ExtensionLoader(name, path, content)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
        spec.has_location = True
        if path.endswith(("/__init__.py", "/")):
            spec.submodule_search_locations = [os.path.dirname(path)]
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        path, content = self.modules[module.__name__]
        exec(compile(content, path, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(self.modules[name][1])


class _ExtensionLoader(importlib.machinery.ExtensionFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        with tempfile.NamedTemporaryFile(suffix=os.path.basename(self.path)) as file:
            file.write(self._content)
            file.flush()
            spec.origin = file.name
            return super().create_module(spec)


_users, _fallbacks = _ModuleFinder(), _ModuleFinder()


def call(job: str, data: bytes, target: str, *arguments: Any) -> Any:
    """Call "module:function" with the job's program and the arguments."""
    with _lock:
        if job not in _programs:
            _programs[job] = _unpack(data)
            while len(_programs) > _KEPT_PROGRAMS:
                del _programs[next(iter(_programs))]
        environment, program = _programs[job]
        if environment:
            _adopt(*environment)
    module, function = target.split(":")
    return getattr(importlib.import_module(module), function)(program, *arguments)


def _unpack(data: bytes) -> tuple[Any, Any]:
    """Make the bundle's modules importable. Give the environment to adopt, and the program."""
    client, packed, environment, program = pickle.loads(data)
    if client == getattr(sys.modules.get("anabranch.shipping.class_tokens"), "PROCESS", None):
        return None, pickle.loads(program)  # this worker is a thread of the client
    modules, fallbacks = pickle.loads(zlib.decompress(packed))
    _users.replace(modules)
    # A library comes whole from one place: the worker's own installation, if it has one.
    for library in {name.partition(".")[0] for name in fallbacks}:
        if not getattr(importlib.util.find_spec(library), "origin", None):
            sys.modules.pop(library, None)  # an empty folder of that name
            _fallbacks.modules |= {n: m for n, m in fallbacks.items() if n.startswith(library)}
    if _users not in sys.meta_path:
        sys.meta_path[:0] = _users, _fallbacks
    return environment, pickle.loads(program)


def _adopt(path: list[str], argv: list[str], folder: str, variables: dict[str, str]) -> None:
    """On a private cluster, take the client's environment, as a child process would."""
    sys.path += [entry for entry in path if entry not in sys.path]
    sys.argv[:] = argv
    os.chdir(folder)
    os.environ.update(variables)

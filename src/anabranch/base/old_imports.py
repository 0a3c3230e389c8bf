"""Keep the modules and names of earlier releases importable, for the pickles that hold them.

Pickles lie inside other pickles and inside users' own bytes, so they cannot all be rewritten, and
users load some with plain `pickle.loads`. Only the import system is common to every reader.
`anabranch/stored_names.py` says what has moved, and installs it here.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install(modules: Mapping[str, str], names: Mapping[str, str]) -> None:
    """`modules` gives the new module for each that is gone. `names` gives the new path for each
    old "module:name" that is not found that way."""
    finder = _OldImports(modules, names)
    # A long-lived worker may have imported another version of anabranch before.
    others = [other for other in sys.meta_path if type(other).__module__ != __name__]
    sys.meta_path[:] = [finder, *others]
    for name in finder.affected & sys.modules.keys():
        finder.add_old_names(sys.modules[name])


class _OldImports:
    """A finder that makes the modules that are gone, and adds old names to those that are not."""

    def __init__(self, modules: Mapping[str, str], names: Mapping[str, str]) -> None:
        self._modules, self._names = modules, names
        self.affected = {*modules, *(path.partition(":")[0] for path in names)}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.affected:
            return None
        specs = (other.find_spec(name, path) for other in sys.meta_path if other is not self)
        # A folder that holds only old byte code is found too, but has no origin.
        spec = next((spec for spec in specs if spec is not None and spec.origin), None)
        spec = spec or ModuleSpec(name, None, is_package=True)
        spec.loader = _OldNamesLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def add_old_names(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(self._find, module.__name__)

    def _find(self, module: str, name: str) -> Any:
        if path := self._names.get(f"{module}:{name}"):
            return pkgutil.resolve_name(path)
        if module in self._modules and not name.startswith("__"):
            return getattr(importlib.import_module(self._modules[module]), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _OldNamesLoader:
    """Runs a module's own loader, if it has one, and then adds the old names."""

    def __init__(self, loader: Any, finder: _OldImports) -> None:
        self._loader, self._finder = loader, finder

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None and module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._finder.add_old_names(module)

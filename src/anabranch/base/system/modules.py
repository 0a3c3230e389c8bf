"""Let a child process import the user's modules from the files that this process loaded them from.

`sys.path` does not lead to a module that was loaded by its path, as plug-in loaders do, and
pytest with --import-mode=importlib.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence

from anabranch.base.usercode import is_users, loaded_modules


def users_module_files() -> dict[str, str]:
    return {
        name: path
        for name, path in loaded_modules("__file__").items()
        if isinstance(path, str) and path.endswith(".py") and is_users(path)
        if name != "__main__"
    }


class _Finder:
    """It comes last, so it serves only what the usual ways cannot find."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in self.files and os.path.isfile(self.files[name]):
            return importlib.util.spec_from_file_location(name, self.files[name])
        if any(other.startswith(name + ".") for other in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


_finder = _Finder()


def import_from(files: dict[str, str]) -> None:
    _finder.files = files
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)

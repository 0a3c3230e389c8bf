"""Import optional dependencies on first use, and say how to install a missing one."""

import importlib
import sys
from typing import Any

from anabranch.base.errors import MissingExtraError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, error) from error


def if_imported(module: str, name: str, default: Any = ()) -> Any:
    """Give something of a module, without importing it. Another thread may be halfway through
    importing it, and then it may lack the name. The default matches nothing in `isinstance`."""
    return getattr(sys.modules.get(module), name, default)


def missing_extra(extra: str, cause: BaseException) -> MissingExtraError:
    return MissingExtraError(
        f"This needs anabranch's {extra!r} extra, which is not installed ({cause}).\n"
        f'Install it: pip install "anabranch[{extra}]", '
        f'or pip install ".[{extra}]" in a clone.'
    )


class LazyModule:
    """Stands in for a module of an extra, and imports it when something of it is first used."""

    def __init__(self, module: str, extra: str) -> None:
        self._module, self._extra = module, extra

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, value := getattr(import_extra(self._module, self._extra), name))
        return value

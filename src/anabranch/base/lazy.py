"""Let a module offer names that are imported at their first use, so that programs start sooner."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(module: str, places: Mapping[str, str]) -> Callable[[str], Any]:
    """Give the module's `__getattr__`. A place is like "engines.auto:Auto", within anabranch."""

    def get(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, own_name = places[name].partition(":")
        found = getattr(importlib.import_module(f"anabranch.{home}"), own_name)
        setattr(sys.modules[module], name, found)
        return found

    return get

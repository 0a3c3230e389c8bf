"""Keep `Page[User]` one class, where `Page` is a generic pydantic model that cannot be imported.

pydantic makes that class at first use, and remembers it. A worker would make one of its own, which
is not the script's. So those that the script has made travel with `Page`, and pydantic is told.
"""

import importlib
import sys
from typing import Any


def specialisations(cls: type) -> list[type]:
    if not _metadata(cls).get("parameters"):
        return []
    script = vars(sys.modules["__main__"])
    subclasses: list[type] = cls.__subclasses__()
    made = [sub for sub in subclasses if _metadata(sub).get("origin") is cls]
    return [sub for sub in made if script.get(sub.__name__) is sub]


def remember(cls: type) -> None:
    if origin := _metadata(cls).get("origin"):
        arguments = _metadata(cls)["args"]
        generics = importlib.import_module("pydantic._internal._generics")
        generics.set_cached_generic_type(origin, arguments, cls, origin, arguments)


def _metadata(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = vars(cls).get("__pydantic_generic_metadata__", {})
    return found

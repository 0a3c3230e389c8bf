"""Tell the user's own code from libraries, and find the user's line that called us."""

import os
import sys
from functools import lru_cache

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# These parts of anabranch are written as a user would write them, and are treated as such.
_AS_USER = (_PACKAGE + "examples", _PACKAGE + "testing")


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(_AS_USER)


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Is this source file outside anabranch, the standard library and installed packages?"""
    if file.startswith(_PACKAGE):
        return not is_ours(file)
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_importable(thing: object) -> bool:
    """Would another process find this function or class by importing its name?"""
    module = getattr(thing, "__module__", None)
    if module is None or module == "__main__":
        return False
    found: object = sys.modules.get(module)
    for name in getattr(thing, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is thing


def loaded_modules(attribute: str) -> dict[str, object]:
    """Give this attribute of each loaded module, or None, without importing a lazy module."""
    return {
        name: object.__getattribute__(module, "__dict__").get(attribute)
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), type(sys))
    }


def calling_line() -> str:
    """Give "file:line" of the nearest caller outside anabranch."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(function: object) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")

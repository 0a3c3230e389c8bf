"""Give a worker's copy of the user's modules the settings that they have in the client.

A worker imports a module afresh, so it would miss `config.RATE = 10`, or a table filled at
start-up. This finds the module globals and class attributes that the job's code can name.
"""

import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anabranch.base.usercode import is_importable, is_users
from anabranch.shipping.bindings import names_in

ModuleSetting = tuple[Any, str, bytes]
"""A module or class, a name in it, and the pickled value."""


def settings_of(
    code_seen: Iterable[object], dumps: Callable[[object, list[Any]], bytes]
) -> list[ModuleSetting]:
    """`code_seen` has the job's functions, classes and modules. `dumps` adds those in a value."""
    pending, followed = list(code_seen), dict[int, object]()
    names: set[str] = set()
    owners: list[Any] = []
    taken: set[tuple[int, str]] = set()
    settings: list[ModuleSetting] = []
    while pending:
        while pending:
            thing = pending.pop()
            if id(thing) not in followed:
                followed[id(thing)] = thing
                pending += _follow(thing, names, owners)
        for owner, name, value in _new_attributes(owners, names, taken):
            if _is_code(value):
                pending.append(value)
            elif type(value) is not object:  # a copy of a sentinel would not be that sentinel
                # What cannot be pickled, such as a lock, stays the worker's own.
                with contextlib.suppress(Exception):
                    settings.append((owner, name, dumps(value, pending)))
    return settings


def adopt(
    settings: list[ModuleSetting],
    dumps: Callable[[object], bytes],
    loads: Callable[[bytes], object],
) -> None:
    """A value that is already the same stays, since other objects may hold it."""
    for owner, name, data in settings:
        with contextlib.suppress(Exception):
            if dumps(vars(owner)[name]) == data:
                continue
        setattr(owner, name, loads(data))


def _new_attributes(
    owners: list[Any], names: set[str], taken: set[tuple[int, str]]
) -> Iterator[tuple[Any, str, object]]:
    """Give the owners' attributes of those names that are not yet in `taken`, and add them."""
    for owner in owners:
        for name in sorted(names.intersection(vars(owner))):
            if (id(owner), name) not in taken and not name.startswith("__"):
                taken.add((id(owner), name))
                yield owner, name, vars(owner)[name]


def _is_code(value: object) -> bool:
    return isinstance(value, type | types.ModuleType) or hasattr(type(value), "__get__")


def _is_users_module(module: object) -> bool:
    if not isinstance(module, types.ModuleType) or module.__name__ == "__main__":
        return False
    attributes = vars(module)
    place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return isinstance(place, str) and is_users(place)


def _follow(thing: Any, names: set[str], owners: list[Any]) -> Iterator[object]:
    """Give the code that `thing` leads to, and add to the names used and their possible owners."""
    if isinstance(thing, types.FunctionType) and is_users(thing.__code__.co_filename):
        found = names_in(thing.__code__)
        names |= found.everything
        yield from (sys.modules.get(name) for name in found.imported)
        module = sys.modules.get(thing.__module__)
        if getattr(module, "__dict__", None) is thing.__globals__:  # a frozen copy has its own
            yield module
    if _is_users_module(thing):
        owners.append(thing)
    elif isinstance(thing, type):
        if is_importable(thing) and _is_users_module(sys.modules.get(thing.__module__)):
            if not issubclass(thing, enum.Enum):
                owners.append(thing)
            yield from thing.__bases__
            yield from filter(_is_code, vars(thing).values())
    elif isinstance(thing, property | functools.cached_property):
        yield thing.fget if isinstance(thing, property) else thing.func
    elif _is_code(thing) and not isinstance(thing, types.ModuleType):
        yield getattr(thing, "__wrapped__", None)

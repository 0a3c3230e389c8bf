"""Write our own classes and functions to the store under names that do not follow the code.

Pickle names a class by its module, so moving or renaming one would strand the stores that hold it.
Our picklers write `find("anabranch:Window")` instead. `anabranch/stored_names.py` has the table of
these names, and installs it here. Users' classes keep pickle's own names.

Pickles refer to `find` by its module and name, so that one function can never move.
"""

import enum
import functools
import io
import operator
import pickle
import pkgutil
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

PREFIX = "anabranch:"

PICKLED_BY_NAME = (type, types.FunctionType, type(functools.lru_cache(len)))


class MissingCode(Exception):
    """A class or a function that the running program does not have, or not yet."""


class StoredName(NamedTuple):
    name: str
    """With `PREFIX`. That of a method is its class's stored name, a dot, and a word."""
    path: str
    """Where the code is today, as "module:qualified name"."""
    format_1: str | None
    """What format 1 wrote: a path, or for a method its name."""


names: dict[str, StoredName] = {}
_by_path: dict[str, str] = {}
_modules: set[str] = set()
_old_fields: dict[str, Mapping[str, str | None]] = {}
_found: dict[str, Any] = {}
_reductions: dict[Any, tuple[Any, ...]] = {}


def install(
    table: Iterable[StoredName], old_fields: Mapping[str, Mapping[str, str | None]]
) -> None:
    for row in table:
        assert names.get(row.name, row) == row, f"two rows have the stored name {row.name}"
        names[row.name], _by_path[row.path] = row, row.name
        _modules.add(row.path.partition(":")[0])
    _old_fields.update(old_fields)


def find(name: str) -> Any:
    """Give what a stored name stands for. Its module is imported on first use."""
    if name not in _found:
        if name not in names:
            raise MissingCode(f"This anabranch does not know the stored name {name}. Upgrade it.")
        try:
            _found[name] = pkgutil.resolve_name(names[name].path)
        except ImportError as error:
            raise MissingCode(f"{name} cannot be loaded: {error}") from error
    return _found[name]


def name_of(thing: Any) -> str | None:
    """Give the stored name of one of our classes or functions, or None if it has none."""
    if thing.__module__ not in _modules:
        return None
    name = _by_path.get(f"{thing.__module__}:{thing.__qualname__}")
    # A user's decorator copies the module and the name of the function that it wraps.
    return name if name is not None and find(name) is thing else None


def reduce(thing: Any) -> Any:
    """For a pickler's `reducer_override`, given something that is `PICKLED_BY_NAME`."""
    if thing.__module__ not in _modules:  # as most are; this runs for every message
        return NotImplemented
    if thing not in _reductions:
        if (name := name_of(thing)) is None:
            return NotImplemented
        _reductions[thing] = find, (name,)
    return _reductions[thing]


def spellings(name: str) -> tuple[str, str]:
    """Give the two texts by which a store's `class` column may name a class."""
    return name, names[name].format_1 or name


# Pickle stores the member of an enum by its value. With `auto()`, a new member renumbers those
# after it, and stored members would turn into others. So we store their names.


def reduce_member(member: enum.Enum) -> Any:
    cls, value = type(member), member.value
    if cls.__reduce_ex__ is not enum.Enum.__reduce_ex__:  # the class has chosen its own way
        return NotImplemented
    if cls.__members__.get(member.name) is member:
        return find_member, (cls, member.name, value if type(value) is str else None)
    if isinstance(member, enum.Flag) and value:
        flags = [flag for flag in type(member) if flag in member]  # those of one bit
        if sum(flag.value for flag in flags) == value:
            return join_flags, tuple(flags)
    return NotImplemented


def find_member(cls: type[enum.Enum], name: str, text: str | None) -> enum.Enum:
    """A member whose value is text is also found under a new name."""
    if name in cls.__members__:
        return cls[name]
    for member in cls:
        if text is not None and member.value == text:
            return member
    raise MissingCode(
        f"The store holds {cls.__qualname__}.{name}, which this code lacks. Put it back, or if it "
        f"has a new name, add an alias: {name} = NEW_NAME."
    )


def join_flags(*flags: enum.Flag) -> enum.Flag:
    return functools.reduce(operator.or_, flags)


# Callbacks


@functools.lru_cache(maxsize=1024)
def name_of_method(cls: type, method: str) -> str:
    """Give the name under which a callback is stored. A user's method keeps its own."""
    owner = next((base for base in cls.__mro__ if method in vars(base)), cls)
    return _by_path.get(f"{owner.__module__}:{owner.__qualname__}.{method}", method)


def method_named(cls: type, name: str) -> str:
    """Give today's name of a method, from the name that a store holds for it."""
    if name in names:
        return names[name].path.rpartition(".")[2]
    for base in cls.__mro__:
        inside = f"{base.__module__}:{base.__qualname__}."
        for row in names.values():
            if row.format_1 == name and row.path.startswith(inside):
                return row.path.removeprefix(inside)
    return name


# Fields


class HasOldFields:
    """A base for a stored class whose attributes have been renamed or removed since a release."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed: dict[str, str | None] = {}
        for cls in type(self).__mro__:
            renamed.update(_old_fields.get(name_of(cls) or "", {}))
        for field, value in state.items():
            if (today := renamed.get(field, field)) is not None:
                vars(self)[today] = value


# Pickling


class _NamingPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, PICKLED_BY_NAME):
            return reduce(thing)
        return reduce_member(thing) if isinstance(thing, enum.Enum) else NotImplemented


def dumps(value: object) -> bytes:
    """`pickle.dumps`, for bytes that may reach the store. `pickle.loads` reads them."""
    _NamingPickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


class ReplacingUnpickler(pickle.Unpickler):
    """Loads with a stand-in for one of our functions, under whichever name that was stored."""

    def __init__(self, data: bytes, function: object, stand_in: object) -> None:
        super().__init__(io.BytesIO(data))
        self._function, self._stand_in = function, stand_in

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # Not a bound method, which the memo would keep in a cycle with all that was loaded.
        if found is find:
            return functools.partial(_find_or_replace, self._function, self._stand_in)
        return self._stand_in if found is self._function else found


def _find_or_replace(function: object, stand_in: object, name: str) -> Any:
    found = find(name)
    return stand_in if found is function else found


# Looking into pickles without loading them, which would need the user's code.
# A short text is \x8c, its length and its bytes; \x94 follows it; \x93 makes a global of two texts.

_NAME = re.compile(rb"(anabranch:[\w.]+)\x94")
_PATH = re.compile(rb"(anabranch\.[\w.]+)\x94\x8c.([\w.]+)\x94\x93", re.DOTALL)


def names_in(data: bytes) -> set[str]:
    """Give the stored names in a pickle, and in the pickles inside it."""
    return {name.decode() for name in _NAME.findall(data)}


def paths_in(data: bytes) -> set[str]:
    """Give what a pickle names by a module of ours. Of each module it finds the first name."""
    return {f"{module.decode()}:{name.decode()}" for module, name in _PATH.findall(data)}

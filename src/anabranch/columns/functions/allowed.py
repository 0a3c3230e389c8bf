"""What an expression may use. All of it gives equal results for equal input, and changes nothing.

So it does not matter how often it runs, or in which order.
"""

import collections
import dataclasses
import datetime
import decimal
import inspect
import math
import operator
import re
import types
import zoneinfo
from collections.abc import Collection
from itertools import chain
from typing import Any

IMMUTABLE = frozenset(
    {
        *(type(None), bool, int, float, str, bytes, decimal.Decimal, range, re.Pattern),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
        *(datetime.timezone, zoneinfo.ZoneInfo, re.RegexFlag),
    }
)
_FROZEN_CONTAINERS = frozenset({tuple, frozenset, slice})
_CONTAINERS = _FROZEN_CONTAINERS | {list, set, dict}
_DEEPEST = 20

_OPERATORS = "abs add and_ contains eq floordiv ge getitem gt invert le lshift lt mod mul ne neg"
_OPERATORS += " not_ or_ pos pow rshift sub truediv truth xor"
FUNCTIONS = frozenset(
    {
        *(abs, all, any, ascii, bool, chr, dict, divmod, float, format, frozenset, int, len, list),
        *(max, min, ord, pow, repr, round, set, sorted, str, sum, tuple),
        *(getattr(operator, name) for name in _OPERATORS.split()),
        *(value for name, value in vars(math).items() if callable(value) and name[0] != "_"),
        *(decimal.Decimal, datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
        *(datetime.timezone, datetime.datetime.strptime, datetime.datetime.combine),
        *(datetime.datetime.fromtimestamp, datetime.date.fromordinal),
        *(kind.fromisoformat for kind in (datetime.date, datetime.datetime, datetime.time)),
        *(re.findall, re.fullmatch, re.match, re.search, re.split, re.sub),
    }
)

_OTHER_METHODS = """
    __contains__ __getitem__ copy get decode hex is_integer bit_length
    astimezone date isoformat isoweekday strftime time timestamp toordinal total_seconds weekday
    is_finite is_nan is_zero normalize quantize to_integral_value
    findall fullmatch group groups match search sub
"""
METHODS = frozenset({*(name for name in dir(str) if name[0] != "_"), *_OTHER_METHODS.split()})
"""No built-in type has a method of one of these names that changes its value."""


def is_function(thing: object) -> bool:
    kinds = (type, types.BuiltinFunctionType, types.FunctionType)
    return type(thing) in kinds and thing in FUNCTIONS


def are_plain(values: Collection[Any]) -> bool:
    """Are they made only of built-in types?"""
    return _are_made_of(values, _CONTAINERS)


def are_immutable(values: Collection[Any]) -> bool:
    return _are_made_of(values, _FROZEN_CONTAINERS)


def _are_made_of(values: Collection[Any], containers: frozenset[type]) -> bool:
    for _ in range(_DEEPEST):
        kinds = set(map(type, values))
        if kinds <= IMMUTABLE:
            return True
        if not kinds <= IMMUTABLE | containers:
            return False
        inner = {id(value): value for value in values if type(value) in containers}
        values = list(chain.from_iterable(map(_items, inner.values())))
    return False


def _items(container: Any) -> Any:
    if type(container) is slice:
        return container.start, container.stop, container.step
    return chain(container, container.values()) if type(container) is dict else container


def fields_of(cls: Any) -> dict[str, Any] | None:
    """For a class that only stores its arguments: each field's default, or `dataclasses.MISSING`.

    That is a dataclass or a named tuple, unless the user's own code takes part in making one.
    """
    if type(cls) is not type or cls.__getattribute__ not in _GETTERS or hasattr(cls, "__del__"):
        return None
    if issubclass(cls, tuple):
        return _fields_of_named_tuple(cls)
    if not dataclasses.is_dataclass(cls) or hasattr(cls, "__post_init__"):
        return None
    fields = dataclasses.fields(cls)
    is_generated = _is_generated(cls.__init__) and cls.__new__ is object.__new__
    only_stores = cls.__setattr__ is object.__setattr__ or _is_generated(cls.__setattr__)
    if not (is_generated and only_stores) or any(_is_computed(cls, f.name) for f in fields):
        return None
    if set(inspect.signature(cls).parameters) != {field.name for field in fields}:
        return None
    return {field.name: field.default for field in fields}


def _fields_of_named_tuple(cls: Any) -> dict[str, Any] | None:
    names = getattr(cls, "_fields", ())
    is_generated = getattr(cls.__new__, "__module__", "") == f"namedtuple_{cls.__name__}"
    is_own = all(type(vars(cls).get(name)) is _FIELD_GETTER for name in names)
    if not (names and is_generated and is_own and cls.__init__ is tuple.__init__):
        return None
    if any(getattr(cls, name) is not getattr(tuple, name) for name in _TUPLE_METHODS):
        return None
    parameters = inspect.signature(cls).parameters.values()
    return {p.name: dataclasses.MISSING if p.default is p.empty else p.default for p in parameters}


def _is_generated(method: Any) -> bool:
    return (
        isinstance(method, types.FunctionType)
        and method.__code__.co_filename == "<string>"
        and (method.__code__.co_qualname.startswith("__create_fn__"))
    )


def _is_computed(cls: type, name: str) -> bool:
    found = inspect.getattr_static(cls, name, None)
    return hasattr(type(found), "__set__") and type(found) is not types.MemberDescriptorType


_GETTERS: tuple[Any, ...] = (object.__getattribute__, tuple.__getattribute__)
_FIELD_GETTER = type(vars(collections.namedtuple("_One", "field"))["field"])
_TUPLE_METHODS = ("__getitem__", "__iter__", "__len__", "__eq__", "__hash__", "__lt__", "__gt__")

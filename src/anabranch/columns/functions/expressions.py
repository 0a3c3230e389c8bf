"""An expression is a function of one record, as a list of operations without jumps.

Each operation has a *guard*, which is true for the records that reach it. Where two branches meet,
`choose` picks each record's value. An operation's function is plain Python, and is what it means.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, NoReturn

Function = Callable[..., Any]


class Untranslatable(Exception):
    """Its text says what stands in the way, as in "it calls print"."""


class Constant:
    def __init__(self, value: Any, is_plain: bool = True) -> None:
        self.value, self.is_plain = value, is_plain
        """Whether it is made only of built-in types, so that using it runs no user's code."""


class Operation:
    def __init__(self, function: Function, arguments: "tuple[Term, ...]", guard: "Term") -> None:
        self.function, self.arguments, self.guard = function, arguments, guard


Term = Constant | Operation
ALWAYS, NEVER = Constant(True), Constant(False)


class Expression(NamedTuple):
    record: Operation
    operations: list[Operation]
    result: Term
    changeable: str | None
    """Something that it reads and that other code could change, such as a captured list."""


# Control


def the_record() -> NoReturn:
    raise NotImplementedError


def both(guard: bool, test: bool) -> bool:
    return guard and test


def unless(guard: bool, test: bool) -> bool:
    return guard and not test


def either(one: bool, other: bool) -> bool:
    return one or other


def choose(guard: bool, value: Any, other_guard: bool, other: Any) -> Any:
    return value if guard else other


def fail(*used: Any) -> NoReturn:
    """A `raise` in the user's function."""
    raise ValueError


CONTROL = (both, unless, either, choose)
"""These cannot fail, and have no guard."""


# What Python has syntax for, and no function


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_set(*items: Any) -> set[Any]:
    return set(items)


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def merged(first: Any, second: Any) -> dict[Any, Any]:
    return {**first, **second}


def joined_text(*parts: str) -> str:
    return "".join(parts)


def unpacked(items: Iterable[Any], count: int) -> tuple[Any, ...]:
    if len(taken := tuple(islice(items, count + 1))) != count:
        raise ValueError
    return taken


def is_none(value: Any) -> bool:
    return value is None


def unchangeable(value: Any) -> Any:
    """The left side of `+=`, which would change a list for all who hold it."""
    if isinstance(value, list | dict | set):
        raise TypeError
    return value


@dataclass(frozen=True)
class Method:
    method: str

    def __call__(self, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(value, self.method)(*arguments, **keywords)


@dataclass(frozen=True)
class Attribute:
    attribute: str

    def __call__(self, value: Any) -> Any:
        if callable(found := getattr(value, self.attribute)):  # a bound method is no plain value
            raise TypeError
        return found


@dataclass(frozen=True)
class WithKeywords:
    """Its last arguments are passed by these names."""

    function: Function
    names: tuple[str, ...]

    def __call__(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self.names)
        keywords = dict(zip(self.names, arguments[count:], strict=True))
        return self.function(*arguments[:count], **keywords)


@dataclass(frozen=True)
class MakeRecord:
    """Makes a dataclass or a named tuple from a value for each of its fields."""

    cls: type
    names: tuple[str, ...]

    def __call__(self, *values: Any) -> Any:
        return self.cls(**dict(zip(self.names, values, strict=True)))

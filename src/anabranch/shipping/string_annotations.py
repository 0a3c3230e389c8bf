"""Let a worker resolve a script's annotations that are strings, such as `next: "Node"`.

typing, msgspec and pydantic look those names up in the module of the class. For a script that is
`__main__`, where a worker has none of them. So they travel with the code, and are put there.
"""

import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anabranch.shipping.hints import annotations_of

_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_SMALL = (types.ModuleType, types.UnionType, int, float)
_defined_here: set[str] = set()


def names_needed(
    code_seen: Iterable[object], code_in: Callable[[object], list[object]]
) -> tuple[dict[str, Any], list[object]]:
    """Give the script's globals that the classes' annotations name, and the code in those.

    `code_in` pickles a value and gives its functions and classes.
    """
    script = vars(sys.modules["__main__"])
    needed: dict[str, Any] = {}
    pending, found, followed = list(code_seen), list[object](), set[int]()
    while pending:
        cls = pending.pop()
        if not isinstance(cls, type) or cls.__module__ != "__main__" or id(cls) in followed:
            continue
        followed.add(id(cls))
        names = [name for hint in annotations_of(cls).values() for name in _names_in(hint)]
        for name in names:
            if name in script and name not in needed and _could_be_in_a_type(script[name]):
                try:
                    inside = code_in(script[name])
                except Exception:
                    continue  # most annotations are never evaluated
                needed[name] = script[name]
                names += _names_in(script[name])  # an alias may hold strings too
                pending += inside
                found += inside
    return needed, found


def define(needed: dict[str, Any]) -> None:
    """The globals of the worker's own main program stay as they are."""
    main = vars(sys.modules["__main__"])
    for name, value in needed.items():
        if name not in main or name in _defined_here:
            main[name] = value
            _defined_here.add(name)


def _names_in(hint: object) -> Iterator[str]:
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        yield from _NAME.findall(hint)
    elif typing.get_origin(hint) is not typing.Literal:
        for argument in hint if isinstance(hint, list) else typing.get_args(hint):
            yield from _names_in(argument)


def _could_be_in_a_type(value: object) -> bool:
    """A word of a string may also be the name of a large table, which must not be sent."""
    return callable(value) or isinstance(value, _SMALL) or type(value).__module__ == "typing"

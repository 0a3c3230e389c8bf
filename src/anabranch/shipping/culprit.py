"""Follow what fails to pickle down to the innermost object that does, and give its path."""

import functools
import types
from collections.abc import Callable, Iterator, MutableSequence
from typing import Any

from anabranch.shipping.bindings import globals_read, is_empty

_MAX_DEPTH = 50


def find_culprit(
    thing: object, fails: Callable[[object, set[int]], bool], leaves: tuple[type, ...] = ()
) -> tuple[str, object]:
    """Give a path such as `.cfg.lock`, and the object there.

    `fails(part, ancestors)` tells whether a part fails for a reason other than a reference back to
    what holds it, given by id. Instances of `leaves` are not looked into.
    """
    path, seen = "", {id(thing)}
    while len(seen) < _MAX_DEPTH and not isinstance(thing, leaves):
        inside = ((p, part) for p, part in parts_of(path, thing) if id(part) not in seen)
        if type in leaves:  # an object whose class has no name is itself at fault
            inside = (pair for pair in list(inside) if pair[1] is not type(thing))
        found = next(((p, part) for p, part in inside if fails(part, seen)), None)
        if found is None:
            break
        path, thing = found
        seen.add(id(thing))
    return path, thing


def parts_of(path: str, thing: Any) -> Iterator[tuple[str, object]]:
    """Give what a thing holds, each with its path."""
    if isinstance(thing, types.FunctionType):
        yield from globals_read(thing).items()
        code = thing.__code__
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            if not is_empty(cell):
                yield name, cell.cell_contents
        parameters = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(parameters, reversed(thing.__defaults__ or ()), strict=False)
        yield from (thing.__kwdefaults__ or {}).items()
    elif isinstance(thing, types.MethodType | types.BuiltinMethodType):
        yield path or type(thing.__self__).__name__, thing.__self__
    elif isinstance(thing, functools.partial):
        yield from ((path, thing.func), (f"{path}.args", thing.args), *thing.keywords.items())
    elif isinstance(thing, dict):
        yield from ((f"{path}[{key!r:.40}]", value) for key, value in thing.items())
    elif isinstance(thing, MutableSequence | tuple | set | frozenset):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(thing))
    else:
        names = [*getattr(thing, "__dict__", ()), *getattr(type(thing), "__slots__", ())]
        for name in names:
            yield f"{path}.{name}", getattr(thing, name, None)
        if not isinstance(thing, type):
            yield type(thing).__name__, type(thing)

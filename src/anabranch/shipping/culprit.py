"""Follow what fails to pickle down to the innermost object that does, and give its path."""

import functools
import io
import pickle
import types
from collections.abc import Iterator, MutableSequence
from typing import Any, NamedTuple

from anabranch.shipping.bindings import globals_read, is_empty

_MAX_DEPTH = 50


class Culprit(NamedTuple):
    path: str
    """From the outermost object, such as `.cfg.lock`. Empty if that is itself at fault."""
    thing: object

    def describe(self, error: Exception, name: str = "") -> str:
        """Give "cfg.lock is a lock (the error)". `name` is that of the outermost object."""
        where = (name + self.path).lstrip(".") or "it"
        return f"{where} is a {type(self.thing).__qualname__} ({error})"


def pickling_error(thing: object, pickler_class: type[pickle.Pickler]) -> Exception | None:
    try:
        pickler_class(io.BytesIO(), 5).dump(thing)
    except Exception as error:
        return error
    return None


def find_culprit(
    thing: object,
    pickler_class: type[pickle.Pickler],
    *,
    leaves: tuple[type, ...] = (),
    fine: tuple[type, ...] = (),
) -> Culprit:
    """Instances of `leaves` are not looked into. Instances of `fine` are never at fault."""
    culprit, ancestors = Culprit("", thing), {id(thing)}

    class Probe(pickler_class):  # type: ignore[misc, valid-type]
        """A part is not at fault for referring back to what holds it."""

        def persistent_id(self, part: object) -> int | None:
            return 0 if id(part) in ancestors or isinstance(part, fine) else None

    while len(ancestors) < _MAX_DEPTH and not isinstance(culprit.thing, leaves + fine):
        for path, part in parts_of(culprit.path, culprit.thing):
            if type in leaves and part is type(culprit.thing):
                continue  # an object whose class has no name is itself at fault
            if id(part) not in ancestors and pickling_error(part, Probe) is not None:
                culprit = Culprit(path, part)
                ancestors.add(id(part))
                break
        else:
            break
    return culprit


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

"""Check a class and its arguments at the caller's line, before a vat is spawned with them."""

import functools
import inspect
from typing import Any, TypeVar, cast, get_origin

from anabranch.base.errors import UsageError
from anabranch.shipping.hints import signature_of
from anabranch.vats.core.methods.functions import async_layers, compiled, helpers_of, package_of

T = TypeVar("T")

MAX_NAME = 1000
"""The characters in a vat's name or a `once` key."""


def check_constructor(cls: type[T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> type[T]:
    """Refuse at the caller's line what could only fail later, in the host."""
    cls = get_origin(cls) or cls
    if not isinstance(cls, type):
        raise UsageError(f"spawn takes a class and its arguments, not {cls!r:.80}.")
    if signature := _constructor_of(cast(type, cls)):
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            taken = {"name", "host"} & signature.parameters.keys()
            raise UsageError(
                f"{cls.__qualname__}{signature} cannot be spawned with these arguments: {error}."
                + "\nname= and host= are spawn's own: pass the class's by position." * bool(taken)
            ) from None
    return cls


@functools.lru_cache(maxsize=256)
def _constructor_of(cls: type) -> inspect.Signature | None:
    if "<locals>" in cls.__qualname__:
        raise UsageError(
            f"{cls.__name__} is defined inside a function, so it could not be found again after "
            "a restart. Define it at the top level of a module or a script."
        )
    _check_async_methods(cls)
    try:
        return signature_of(cls)
    except ValueError:
        return None


def _check_async_methods(cls: type) -> None:
    """Compile the public ones, and the helpers that they plainly await."""
    members = (inspect.getattr_static(cls, name, None) for name in dir(cls) if name[:1] != "_")
    pending = [f for member in members for f in async_layers(member, package_of(cls.__module__))]
    for function in map(compiled, pending):
        for number in range(1, len(function.code.points) + 1):
            helpers = helpers_of(function, number, cls)
            pending += [helper for helper in helpers if helper not in pending]

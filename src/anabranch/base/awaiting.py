"""Refuse async code where nothing would await it, since its body would never run."""

import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

from anabranch.base.errors import UsageError

UNAWAITED = (types.CoroutineType, types.AsyncGeneratorType)
"""What calling an `async def` gives."""

_ADVICE = (
    "Use map_async, which awaits many calls at a time, or sinks.function. Elsewhere, give a plain "
    "function that runs it, such as lambda x: asyncio.run(fetch(x))."
)


def refuse_async(function: object, argument: str, *, awaited: bool = False) -> None:
    """With `awaited`, the caller awaits what it gets, so only an async generator is refused."""
    while isinstance(function, functools.partial):
        function = function.func
    for called in (function, type(function).__call__):
        if inspect.isasyncgenfunction(called):
            raise UsageError(
                f"{argument} is an async generator, which nothing here would run.\n"
                "Gather its items in an async function, and call that with asyncio.run."
            )
        if inspect.iscoroutinefunction(called) and not awaited:
            raise UsageError(f"{argument} is async, and nothing here would await it.\n{_ADVICE}")


def refuse_async_methods(cls: type, names: Iterable[str]) -> None:
    for name in names:
        method = getattr(cls, name, None)
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise UsageError(
                f"{cls.__name__}.{name} is async, and nothing would await it.\n"
                "Make it a plain method, and call asyncio.run inside it."
            )


class PlainMethods:
    """A base for an interface whose methods we call: a subclass may not make them async."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        interfaces = [base for base in cls.__mro__[1:] if PlainMethods in base.__bases__]
        names = [name for base in interfaces for name in vars(base) if not name.startswith("_")]
        refuse_async_methods(cls, names)


def unawaited_error(result: Any) -> UsageError:
    """For a function that returned one of `UNAWAITED`."""
    if isinstance(result, types.CoroutineType):
        result.close()  # or Python would also warn of it
    return UsageError(
        f"{result.__qualname__} is async, and nothing awaits the call of it.\n{_ADVICE}"
    )


def is_true(result: object) -> bool:
    """`bool` of a predicate's result. A coroutine would count as true."""
    if isinstance(result, UNAWAITED):
        raise unawaited_error(result)
    return bool(result)

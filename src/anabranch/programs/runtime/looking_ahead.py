"""The tools that the generated code of an atomic method calls. See `compiler.transactions`.

The thread's scope is then an `Attempt`.
"""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anabranch.programs.views import whole_field
from anabranch.vats.scope import thread


class Missing(BaseException):
    """Ends a run that lacks an entry, or was refused. The `Attempt` records which."""


def _go_on() -> None:
    attempt = thread.scope
    if attempt.is_missing:
        attempt.look_ahead -= 1
        if attempt.look_ahead < 0:
            raise Missing


def _stop_if_missing() -> None:
    if thread.scope.is_missing:
        raise Missing


def _each(iterable: Iterable[Any]) -> Iterator[Any]:
    def each(items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            _go_on()
            yield item
        _stop_if_missing()

    return each(iter(iterable))


def _unless_missing(compute: Callable[[], Any]) -> tuple[Any, ...]:
    try:
        return (compute(),)
    except Missing:
        return ()


def tools_for(functions: list[types.FunctionType]) -> dict[str, Any]:
    return {
        "_Missing": Missing,
        "_each": _each,
        "_go_on": _go_on,
        "_method": types.MethodType,
        "_stop_if_missing": _stop_if_missing,
        "_super": lambda index, owner: types.MethodType(functions[index], owner),
        "_unless_missing": _unless_missing,
        "_whole": whole_field,
    }

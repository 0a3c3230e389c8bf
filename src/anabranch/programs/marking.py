"""The decorator `@ab.atomic`. The compiler reads its mark with `fields.atomic_function`."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

from anabranch.base.errors import UsageError
from anabranch.programs.undoing import call_with_undo

F = TypeVar("F", bound=Callable[..., Any])


@overload
def atomic(method: bool, /) -> Callable[[F], F]: ...
@overload
def atomic(method: F, /) -> F: ...
def atomic(method: Any, /) -> Any:
    """Make a method of a program a transaction. No other call sees half of it, and an exception
    undoes its writes, in the plain class too.

    `@ab.atomic(False)` says that the method need not be one, so that compiling does not warn.
    """
    if isinstance(method, bool):
        return atomic if method else _not_atomic
    function = _require_function(method)

    @functools.wraps(function)
    def transaction(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_with_undo(function, self, args, kwargs)

    vars(transaction)["_atomic"] = function
    return transaction


def _not_atomic(method: Any) -> Any:
    vars(_require_function(method))["_atomic"] = False
    return method


def _require_function(method: object) -> types.FunctionType:
    if not isinstance(method, types.FunctionType):
        raise UsageError(
            f"ab.atomic marks a method that is written with def, not {method!r:.60}.\n"
            "Write @ab.atomic or @ab.atomic(False) on the line above the def."
        )
    return method

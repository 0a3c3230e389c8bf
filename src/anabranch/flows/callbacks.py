"""Ask which callbacks an operation has."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def has(operation: object, callback: str) -> bool:
    return callable(getattr(operation, callback, None))


def is_stateful(operation: object) -> bool:
    return has(operation, "key") or has(operation, "initial")


def paces(function: F) -> F:
    """Mark a hook, or an operation's `apply`, that loops over `ctx.pace(batch)`.

    It may be called again with the rest of its batch, so it must do nothing else with the records.
    A method that overrides it is not marked, and always gets through its whole batch.
    """
    vars(function)["paces"] = True
    return function


def is_paced(hook: object, operation: object) -> bool:
    functions = [hook] if is_stateful(operation) else [hook, getattr(operation, "apply", None)]
    return all(getattr(function, "paces", False) for function in functions)

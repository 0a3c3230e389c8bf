"""`ab.policy`: how the effects of one function are run."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])
MAX_CONCURRENCY = 1000
Errors = type[BaseException] | tuple[type[BaseException], ...]


class Policy(NamedTuple):
    timeout: float | None = None
    retries: int = 3
    give_up_on: Errors = ()
    concurrency: int | None = None
    rate: float | None = None

    @property
    def is_limited(self) -> bool:
        """If so, one host runs all the function's effects, so that it can count them."""
        return self.concurrency is not None or self.rate is not None


NO_POLICY = Policy()


def policy(
    *,
    timeout: float | None = None,
    retries: int = 3,
    give_up_on: Errors = (),
    concurrency: int | None = None,
    rate: float | None = None,
) -> Callable[[F], F]:
    """Decorate a function, to say how `ab.effect` runs it. Calling it yourself is unchanged.

    An attempt fails after `timeout` seconds. Errors in `give_up_on` are not retried. At most
    `concurrency` attempts run at a time, and `rate` start each second, in the whole cluster.
    """
    require_count("retries", retries, 0)
    if timeout is not None and not (timeout := require_seconds("timeout", timeout)):
        raise UsageError("timeout must be above 0 seconds. Leave it out to wait without a limit.")
    if concurrency is not None:
        require_count("concurrency", concurrency, 1, MAX_CONCURRENCY)
    if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
        raise UsageError(f"rate is how many start each second, a number above 0, not {rate!r:.80}.")
    errors: Any = tuple(give_up_on) if isinstance(give_up_on, tuple | list) else (give_up_on,)
    if not all(isinstance(error, type) and issubclass(error, BaseException) for error in errors):
        raise UsageError(f"give_up_on takes a class of errors or several, not {give_up_on!r:.80}.")

    def decorate(function: F) -> F:
        if not isinstance(function, types.FunctionType):
            raise UsageError(f"ab.policy decorates a def or an async def, not {function!r:.80}.")
        vars(function)["_effect_policy"] = Policy(timeout, retries, errors, concurrency, rate)
        return function

    return decorate


def unwrapped(function: Any) -> Any:
    """Give the function that a `functools.partial` calls."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def policy_of(function: Any) -> Policy:
    found = getattr(unwrapped(function), "_effect_policy", None)
    return found if isinstance(found, Policy) else NO_POLICY

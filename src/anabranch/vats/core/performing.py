"""Make one attempt at an effect. A driver calls this away from the turns."""

import inspect
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple

from anabranch.base.errors import TimedOutError
from anabranch.base.stored import MissingCode
from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import Fatal, broken, summary
from anabranch.vats.core.policy import NO_POLICY, Policy, policy_of
from anabranch.vats.core.records import Effect
from anabranch.vats.scope import Scope

running_effect: ContextVar[str | None] = ContextVar("running_effect", default=None)
"""The key of the effect that this thread or this asyncio task belongs to."""
_performing = threading.local()


class Finished(NamedTuple):
    effect: Effect
    outcome: Outcome | None
    """None if its code is missing. It then waits, without using up a retry."""
    error: str = ""
    may_retry: bool = False


def may_linger() -> bool:
    """In an effect that waits for something: may it go on waiting?

    It may not if its host is stopping, or has few threads left for others of its function.
    """
    return bool(_performing.may_linger())


class EffectScope(Scope):
    def __init__(self, home: str, effect: Effect) -> None:
        super().__init__(home)
        self.effect = effect


def perform(
    effect: Effect,
    home: str,
    may_linger: Callable[[], bool] = bool,
    stand_in: Callable[[Any], Any] | None = None,
) -> Finished:
    """`stand_in` gives what to call in place of a function."""
    scope, policy = EffectScope(home, effect), NO_POLICY
    _performing.may_linger, outer = may_linger, running_effect.set(effect.key)
    try:
        with scope:
            function, args, kwargs = unpack(effect.call, scope)
            policy = policy_of(function)
            result = (stand_in(function) if stand_in else function)(*args, **kwargs)
            if inspect.iscoroutine(result):
                result = _await(result, effect, policy, scope)
    except MissingCode as error:
        return Finished(effect, None, str(error), True)
    except Fatal:
        raise
    except BaseException as error:
        return failed(effect, error, policy, scope)
    finally:
        running_effect.reset(outer)
    try:
        return Finished(
            effect, (True, scope.pack(result, f"The result of {effect.name}", "result"))
        )
    except Exception as error:
        return Finished(effect, broken(error, scope))


def failed(effect: Effect, error: BaseException, policy: Policy, scope: Scope) -> Finished:
    note = f"In the effect {effect.name}, at attempt {effect.failures + 1}"
    may_retry = not isinstance(error, policy.give_up_on)
    return Finished(effect, broken(error, scope, note), summary(error), may_retry)


def too_slow(policy: Policy) -> TimedOutError:
    return TimedOutError(f"The attempt took more than timeout={policy.timeout:g} seconds.")


def _await(
    coroutine: Coroutine[Any, Any, Any], effect: Effect, policy: Policy, scope: Scope
) -> Any:
    import asyncio

    from anabranch.vats.core.effect_loop import run_async

    async def attempt() -> tuple[Any, BaseException | None]:
        running_effect.set(effect.key)
        limit = asyncio.timeout(policy.timeout)
        try:
            async with limit:
                return await coroutine, None
        except BaseException as error:  # SystemExit would end the loop
            return None, too_slow(policy) if limit.expired() else error

    result, error = run_async(attempt(), effect.queue, scope)
    if error is not None:
        raise error
    return result

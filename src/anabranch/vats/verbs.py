"""The functions that work with references and promises, inside vats and outside."""

import functools
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from types import CoroutineType
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import UsageError
from anabranch.base.keys import fingerprint
from anabranch.base.usercode import name_of
from anabranch.vats.core.pending import Pending
from anabranch.vats.core.performing import running_effect
from anabranch.vats.core.policy import NO_POLICY, policy_of, unwrapped
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import (
    FAR,
    Caller,
    Method,
    Once,
    Promise,
    Ref,
    address_of,
    caller_for,
    caller_of,
    clients,
    home_of,
    method_name,
    reattach_after_fork,
    require_public,
)
from anabranch.vats.scope import thread
from anabranch.vats.spawning import MAX_NAME, check_constructor

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
_UNEXPORTABLE = (type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset)


class _Default(int):
    """A number that the caller has not given."""


_UNLESS_A_POLICY_SAYS = _Default(NO_POLICY.retries)


def wait(promise: Promise[T], timeout: float | None = None) -> T:
    """Give a promise's value, or raise its error. After a timeout the outcome is unknown."""
    if _turn() is not None:
        raise UsageError(
            "ab.wait cannot be used in a vat, because a turn never blocks.\n"
            "Make the method `async def`, and await the promise."
        )
    if not isinstance(promise, Pending):
        caller_for(_require_promise("wait", promise))
    seconds = None if timeout is None else require_seconds("timeout", timeout)
    value: T = caller_of(promise).wait(promise, seconds)
    return value


def when(
    promise: Awaitable[T],
    on_value: Callable[[T], Any] | None,
    on_error: Callable[[Exception], Any] | None = None,
) -> Promise[Any]:
    """Call one of the callbacks later, once the promise is settled. Give a promise of its result.

    Where that callback is None, the value or the error passes through.
    """
    for callback in (on_value, on_error):
        if callback is not None:
            require_callable("when", callback)
    watched = _require_promise("when", promise)
    return caller_for(watched).when(watched, on_value, on_error)


@overload
def gather(promises: Iterable[Awaitable[T]]) -> Promise[list[T]]: ...
@overload
def gather(promises: Iterable[Any]) -> Promise[list[Any]]: ...
def gather(promises: Iterable[Any]) -> Promise[list[Any]]:
    """Give a promise of all the values, in order. The first error to arrive breaks it."""
    parts, caller = _several("gather", promises)
    return caller.gather([p if isinstance(p, Promise) else caller.resolved(p) for p in parts])


@overload
def first(promises: Iterable[Awaitable[T]]) -> Promise[T]: ...
@overload
def first(promises: Iterable[Any]) -> Promise[Any]: ...
def first(promises: Iterable[Any]) -> Promise[Any]:
    """Give a promise of the outcome of the one that settles first. The others go on."""
    parts, caller = _several("first", promises)
    if not parts:
        raise UsageError("ab.first needs at least one promise.")
    return caller.first([_require_promise("first", part) for part in parts])


def _several(verb: str, promises: Iterable[Any]) -> tuple[list[Any], Caller]:
    if isinstance(promises, Promise | Mapping) or not isinstance(promises, Iterable):
        raise UsageError(f"ab.{verb} takes a list of promises: ab.{verb}([one, other]).")
    parts = [_require_promise(verb, p) if type(p) is CoroutineType else p for p in promises]
    callers = {id(caller_of(p)): caller_for(p) for p in parts if isinstance(p, Promise)}
    if len(callers) > 1:
        raise UsageError(f"ab.{verb} cannot join promises of different clusters.")
    return parts, next(iter(callers.values()), None) or _caller(verb)


def timeout(promise: Awaitable[T], seconds: float) -> Promise[T]:
    """Give a promise that breaks with `TimedOutError` if this one is slow. It cancels nothing."""
    seconds, watched = require_seconds("seconds", seconds), _require_promise("timeout", promise)
    return caller_for(watched).timeout(watched, seconds)


def cancel(promise: Promise[Any]) -> Promise[None]:
    """Raise `CancelledError` at the await of the method behind the promise, or end its timer, its
    schedule or its effect's retries. The promise itself tells how that came out."""
    if not isinstance(promise, Promise):
        raise UsageError(f"ab.cancel takes a promise, not {promise!r:.80}. See ab.start.")
    return caller_for(promise).cancel(promise)


def shield(promise: Awaitable[T]) -> Promise[T]:
    """Give a promise of the same outcome, which can be cancelled without stopping the work."""
    inner = _require_promise("shield", promise)
    return caller_for(inner).shield(inner)


def promise() -> tuple[Promise[Any], Ref[Any]]:
    """Give a promise, and a reference that settles it: `resolve(value)` or `reject(error)`."""
    return _caller("promise").promise()


@overload
def after(
    seconds: float, method: Callable[..., Awaitable[R]], /, *args: Any, **kwargs: Any
) -> Promise[R]: ...
@overload
def after(seconds: float, method: Callable[..., R], /, *args: Any, **kwargs: Any) -> Promise[R]: ...
def after(seconds: float, method: Any, /, *args: Any, **kwargs: Any) -> Promise[Any]:
    """In a vat: call a method or a named function in a later turn. Give a promise of its result."""
    vat, seconds = vat_for("after"), require_seconds("seconds", seconds)
    require_callable("after", method)
    return vat.after(seconds, functools.partial(method, *args, **kwargs))


@overload
def effect(
    function: Callable[..., Coroutine[Any, Any, R]],
    /,
    *args: Any,
    retries: int = ...,
    **kwargs: Any,
) -> Promise[R]: ...
@overload
def effect(
    function: Callable[..., R], /, *args: Any, retries: int = ..., **kwargs: Any
) -> Promise[R]: ...
def effect(
    function: Any, /, *args: Any, retries: int = _UNLESS_A_POLICY_SAYS, **kwargs: Any
) -> Promise[Any]:
    """In a vat: run a named function in a thread, after the commit, at least once.

    If it raises, it is tried `retries` more times, with growing pauses. Without `retries=`, the
    function's `ab.policy` decides.
    """
    vat, called, policy = vat_for("effect"), unwrapped(function), policy_of(function)
    if type(function) is CoroutineType:
        function.close()
    require_callable("effect", function)
    if retries is _UNLESS_A_POLICY_SAYS:
        retries = policy.retries
    require_count("retries", retries, 0)
    owner = getattr(called, "__self__", None)
    if isinstance(function, Method) or (
        owner is not None and vat.heap.number_of(owner) is not None
    ):
        raise UsageError(
            "An effect runs outside the vat, so it cannot be a vat's method.\nUse a function, pass "
            "it the data that it needs, and await its result."
        )
    name = name_of(called)
    queue = name if policy is NO_POLICY else f"{called.__module__}:{called.__qualname__}"
    call, retries = vat.pack_call(name, function, args, kwargs), min(retries, 1 << 62)
    return vat.effect(name, call, retries, queue, is_limited=policy.is_limited)


def effect_key() -> str:
    """In an effect: give a key that is the same at every attempt, and at no other effect."""
    if (key := running_effect.get()) is None:
        raise UsageError("ab.effect_key works only in a function that ab.effect is running.")
    return key


def export(thing: T) -> Ref[T]:
    """In a vat: give a reference to one of its objects, `self` included. The vat keeps it."""
    vat = vat_for("export")
    if type(thing) in _UNEXPORTABLE or isinstance(thing, type | Promise | Method):
        raise UsageError(
            f"ab.export takes an object of your own class, not a {type(thing).__name__}."
        )
    return thing if isinstance(thing, Ref) else vat.export(thing)


def spawn(cls: type[T], /, *args: Any, host: str | int | None = None, **kwargs: Any) -> Ref[T]:
    """In a vat: make another vat. Outside, use `cluster.spawn`."""
    vat = vat_for("spawn")
    cls = check_constructor(cls, args, kwargs)
    return vat.spawn(cls, vat.pack_call(cls.__qualname__, cls, args, kwargs), host)


def destroy(ref: Ref[Any]) -> Promise[None]:
    """Delete a vat, after the sender's earlier calls. For an exported object, end the export. For
    the service that `deploy` gave, delete it with its state."""
    if not isinstance(ref, Ref) or home_of(ref) == FAR or address_of(ref)[1] < 0:
        raise UsageError(f"ab.destroy takes a reference to a vat or an object, not {ref!r:.80}.")
    return ref._destroy()  # noqa: SLF001


@overload
def send(
    ref: Ref[T] | Promise[Ref[T]],
    method: Callable[Concatenate[T, P], Awaitable[R]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Promise[R]: ...
@overload
def send(
    ref: Ref[T] | Promise[Ref[T]],
    method: Callable[Concatenate[T, P], R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Promise[R]: ...
def send(ref: Any, method: Any, /, *args: Any, **kwargs: Any) -> Promise[Any]:
    """`ref.method(...)`, spelled so that a type checker verifies the arguments."""
    if not isinstance(ref, Ref | Promise | _OnceTarget) or not hasattr(method, "__name__"):
        raise UsageError(
            "ab.send takes a reference and a method: ab.send(ann, Account.deposit, 10)."
        )
    answer: Promise[Any] = getattr(ref, method.__name__)(*args, **kwargs)
    return answer


def once(key: object, ref: Ref[T] | Promise[Ref[T]]) -> Any:
    """Give a stand-in for the reference. Repeating a call on it gives the first call's answer."""
    if not isinstance(ref, Ref | Promise):
        raise UsageError(f"ab.once takes a key and a reference, not {ref!r:.80}.")
    if len(text := _key_text(key)) > MAX_NAME:
        raise UsageError(f"A once key can have at most {MAX_NAME:,} characters.")
    return _OnceTarget(text, ref)


def now() -> float:
    """Give the time as `time.time()` does, or the simulator's."""
    caller = _turn() or next(reversed(clients.values()), None)
    return caller.now() if caller else time.time()


class _OnceTarget:
    def __init__(self, key: str, ref: Ref[Any] | Promise[Any]) -> None:
        self._key, self._ref = key, ref

    def __getattr__(self, name: str) -> Method:
        require_public(name)
        return self._ref._method_once(name, functools.partial(_mark, self._key))  # noqa: SLF001


def _mark(key: str, method: str, args: Any, kwargs: Any) -> Once:
    return key, fingerprint((method, args, kwargs))


def _key_text(key: object) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, key))})"
    if isinstance(key, str | uuid.UUID):
        return ascii(str.__str__(key) if isinstance(key, str) else str(key))
    if isinstance(key, bytes) or hasattr(key, "__index__"):
        return repr(key if isinstance(key, bytes) else key.__index__())
    raise UsageError(
        f"A once key is a string, bytes, an integer, a UUID or a tuple, not {key!r:.80}."
    )


def _turn() -> Vat | None:
    scope = thread.scope
    return scope if scope is not None and scope.in_turn else None


def vat_for(verb: str) -> Vat:
    if (vat := _turn()) is None:
        other = " Outside, use cluster.spawn." * (verb == "spawn")
        raise UsageError(f"ab.{verb} works only in a vat's turn, on the turn's own thread.{other}")
    return vat


def _caller(verb: str) -> Caller:
    if caller := _turn() or next(reversed(clients.values()), None):
        return caller
    for reattach in reversed(reattach_after_fork.values()):
        return reattach()
    raise UsageError(f"ab.{verb} needs an open cluster.")


def _require_promise(verb: str, thing: object) -> Promise[Any]:
    """In a vat, the call of an async function is started."""
    if isinstance(thing, Promise):
        return thing
    if type(thing) is CoroutineType and (vat := _turn()):
        return vat.start(thing)
    hint = ""
    if isinstance(thing, Method):
        hint = f" Call it: ref.{method_name(thing)}(). Attributes cannot be read from outside."
    elif isinstance(thing, list | tuple):
        hint = f" For several: ab.{verb}(ab.gather(promises))."
    elif isinstance(thing, Ref):
        hint = " A reference can be used at once."
    raise UsageError(f"ab.{verb} takes a promise, not {thing!r:.80}.{hint}")


def require_callable(verb: str, thing: object) -> None:
    if not callable(thing):
        raise UsageError(
            f"ab.{verb} takes a method or a function, not {thing!r:.80}. Do not call it."
        )

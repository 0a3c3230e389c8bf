"""Revocable references. Each is a small vat beside its target, which passes calls on.

References in its answers are replaced by further stand-ins of the same proxy, so one revocation
cuts them all. Arguments pass as they are.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, TypeVar

from anabranch.base.errors import RevokedError, UnknownMethodError, UsageError
from anabranch.base.keys import PLAIN
from anabranch.base.stored import HasOldFields
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.core.heap import ROOT
from anabranch.vats.core.messages import SLOTS
from anabranch.vats.core.outcomes import is_refusal, refusal
from anabranch.vats.core.vat import Interceptor
from anabranch.vats.references import (
    PING,
    Once,
    Promise,
    Ref,
    home_of,
    ping,
    require_public,
    vat_of,
)
from anabranch.vats.scope import Pickler, thread

T = TypeVar("T")
REVOKER = 1
"""The number of the first object that a vat exports."""


def revocable(ref: Ref[T], *, only: Iterable[str] | None = None) -> tuple[Ref[T], Ref[Any]]:
    """In a vat: give a stand-in for the reference, and its revoker. `only` lists its methods."""
    if not getattr(thread.scope, "in_turn", False):
        raise UsageError("ab.revocable works only in a vat's turn. Outside, use cluster.revocable.")
    proxy: Ref[Any] = verbs.spawn(RevocableProxy, ref, check(ref, only), host=slot_of(ref))
    return proxy, revoker_of(proxy)


def check(ref: object, only: Iterable[str] | None) -> list[str] | None:
    if not isinstance(ref, Ref):
        raise UsageError(
            f"revocable takes a reference, not {ref!r:.80}. For an object, use ab.export; for a "
            "promise, ab.when or ab.wait."
        )
    if only is None:
        return None
    methods = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [None]
    if not all(isinstance(method, str) for method in methods):
        raise UsageError(f'only= takes a list of names, such as ["balance"], not {only!r:.80}.')
    for method in (names := list(map(str, methods))):
        require_public(method)
    return names


def slot_of(ref: Ref[Any]) -> int:
    return vat_of(ref) % SLOTS


def revoker_of(ref: Ref[Any]) -> Ref[Any]:
    return Ref(home_of(ref), vat_of(ref), REVOKER)


def refuse_revoked(number: int) -> NoReturn:
    error = RevokedError("This reference was revoked. Ask whoever gave it to you for another.")
    raise refusal(error, thread.scope.id, number)


class Revoker(HasOldFields):
    def __init__(self, proxy: "RevocableProxy") -> None:
        self._proxy = proxy

    def revoke(self) -> None:
        """Calls that have passed the proxy still run, and are answered."""
        self._proxy.forget_targets()


class RevocableProxy(Interceptor):
    """It intercepts every call of itself, so none reaches these methods from outside."""

    def __init__(self, target: Ref[Any], only: list[str] | None) -> None:
        verbs.export(Revoker(self))
        self._only, self._last = only, REVOKER
        self._targets: Dict[int, Ref[Any]] = Dict({ROOT: target})
        self._numbers: Dict[Ref[Any], int] = Dict({target: ROOT})

    def forget_targets(self) -> None:
        self._targets.clear()
        self._numbers.clear()

    def _intercepts(self, number: int) -> bool:
        return number != REVOKER

    def _intercept(
        self, number: int, name: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        vat = thread.scope
        if (target := self._targets.get(number)) is None:
            refuse_revoked(number)
        if number == ROOT and self._only is not None and name not in (*self._only, PING):
            allowed = ", ".join(self._only) or "none"
            text = f"This reference does not allow {name}. It has: {allowed}."
            # If the target is gone, report that instead of the list of methods.
            return verbs.when(ping(target), partial(_deny, text), partial(_failed, number, target))
        once = once and (f"{vat.id:x}.{number} {once[0]}", once[1])
        answer = vat.call(target, name, arguments, once)
        return verbs.when(answer, self._narrowed, partial(self._broken, number, target))

    def _broken(self, number: int, target: Ref[Any], error: Exception) -> NoReturn:
        cause = error.__cause__ or error.__context__
        while cause:  # a narrowed copy would lose its causes, so drop them if one holds a reference
            if self._narrowed(cause) is not cause:
                error.__cause__ = error.__context__ = None
            cause = cause.__cause__ or cause.__context__
        _failed(number, target, self._narrowed(error).with_traceback(error.__traceback__))

    def _narrowed(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        (pickler := _Narrowing(self)).dump(value)
        return thread.scope.loads(pickler.file.getvalue()) if pickler.found else value

    def stand_in(self, ref: Ref[Any]) -> Ref[Any]:
        if self._targets and ref not in self._numbers:
            self._numbers[ref] = self._last = self._last + 1
            self._targets[self._last] = ref
        return Ref(thread.scope.home, thread.scope.id, self._numbers.get(ref, ROOT))


class _Narrowing(Pickler):
    def __init__(self, proxy: RevocableProxy) -> None:
        super().__init__()
        self._proxy, self.found = proxy, False

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, Ref):
            return super().reducer_override(thing)
        self.found = True
        return self._proxy.stand_in(thing).__reduce__()


def _deny(text: str, alive: None) -> NoReturn:
    raise refusal(UnknownMethodError(text), thread.scope.id, ROOT)


def _failed(number: int, target: Ref[Any], error: Exception) -> NoReturn:
    raise refusal(error, thread.scope.id, number) if is_refusal(error, target) else error

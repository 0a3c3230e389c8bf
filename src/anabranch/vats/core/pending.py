"""A promise outside vats. Its value is unpickled by the thread that asks for it."""

from collections.abc import Callable, Generator
from typing import Any

from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.outcomes import unobserved
from anabranch.vats.references import Promise

Result = Outcome | Callable[[], Any]
"""An outcome from a vat, or what gives or raises one that was made here."""


class Pending(Promise[Any]):
    __slots__ = ("_listeners", "_observed", "_result", "_vat")

    def __init__(self, caller: Any, id: int, vat: int = 0) -> None:
        self._caller = caller
        self._id = id
        self._vat = vat
        """The vat that it waits for, if that is known."""
        self._result: Result | None = None
        self._listeners: list[Callable[[Result], object]] | None = None
        self._observed = False

    def __await__(self) -> Generator[Any, None, Any]:
        if self._result is None:
            yield from self._caller.driver.arrival(self).__await__()
        return self._value()

    def __del__(self) -> None:
        if not self._observed and has_failed(self._result):
            try:
                self._value()
            except Exception as error:
                self._caller.driver.notify(unobserved(error))

    def __repr__(self) -> str:
        state = "broken" if has_failed(self._result) else "resolved"
        return f"<Promise {self._id}, {state if self._result else 'pending'}>"

    def _value(self) -> Any:
        self._observed = True
        return self._caller.open(self._result)


def is_settled(promise: Any) -> bool:
    return promise._result is not None


def awaited_vat(promise: Pending) -> int:
    """Give the vat that it waits for, or 0 if that is not known."""
    return promise._vat


def set_awaited_vat(promise: Any, vat: int) -> None:
    """A wait for the promise then raises if that vat is stuck."""
    promise._vat = vat


def mark_observed(promise: Any) -> None:
    """If it breaks, that is then not logged."""
    promise._observed = True


class Raise:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __call__(self) -> Any:
        raise self._error


def has_failed(result: Result | None) -> bool:
    return not result[0] if isinstance(result, tuple) else isinstance(result, Raise)

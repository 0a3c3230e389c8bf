"""Turn results and errors into outcomes, and back."""

import bdb
import contextlib
import logging
import pickle
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from anabranch.base import stored
from anabranch.base.errors import CancelledError, Error, UsageError
from anabranch.base.failures import Failure
from anabranch.base.stored import MissingCode
from anabranch.base.usercode import is_ours
from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.names import unpack
from anabranch.vats.core.records import Notice
from anabranch.vats.references import address_of
from anabranch.vats.scope import Scope, thread

E = TypeVar("E", bound=BaseException)


class Undo(BaseException):
    """Raise it in a turn to undo the turn and pause the vat, with the message kept.

    The vat tries the message again at `cluster.resume`, or when its host next starts. Like
    `KeyboardInterrupt`, it passes through `except Exception`.
    """


class UndoAndRepeat(Undo):
    """Undo the turn, and run its message again. Whoever raises it must avoid an endless loop."""


class Fatal(BaseException):
    """Ends the host, wherever it is raised. The simulator's stand-in for a crash."""


class StoreAway(Fatal):
    """A turn could not reach the store. The host ends with the `StoreError` that is its cause."""


class Terminated(SystemExit):
    """SIGTERM, which like Ctrl-C may arrive during a turn where there are no host processes."""


PASS_THROUGH = (Undo, MissingCode, Fatal, Terminated, KeyboardInterrupt, bdb.BdbQuit)
"""What a turn may raise without its changes staying."""


class AnswerLater:
    """A method may return this in place of a promise, which costs less. `keep(asker, promise)` is
    called, and the vat must later give these to `HostContext.answer`, or `Promising.forward`."""

    __slots__ = ("keep",)

    def __init__(self, keep: Callable[[int, int], None]) -> None:
        self.keep = keep


class Resolver:
    """What the reference from `ab.promise()` leads to. The first call of either method counts."""

    def __init__(self, caller: Any, promise: int) -> None:
        self._caller, self._promise = caller, promise

    def resolve(self, value: object = None) -> None:
        self._caller.settle(self._promise, (True, self._caller.dumps(value)))

    def reject(self, error: object) -> None:
        reason = error if isinstance(error, BaseException) else Error(str(error))
        self._caller.settle(self._promise, broken(reason, self._caller))


def not_a_reference(method: str, value: object) -> UsageError:
    return UsageError(
        f"{method}() was called on a promise whose value is a {type(value).__qualname__}, not a "
        "reference. Return ab.export(obj) from the method, or wait for the value first."
    )


def refusal(error: E, vat: int, number: Any) -> E:
    """Mark an error as saying that a call never ran, rather than as coming from one that did."""
    vars(error)["_refused_by"] = vat, number
    return error


def is_refusal(error: BaseException, target: Any) -> bool:
    return getattr(error, "_refused_by", None) == address_of(target)


def as_exception(error: BaseException) -> Exception:
    """Wrap one such as `SystemExit`, which would end the program that waits for the result."""
    if isinstance(error, Exception):
        return error
    wrapper = Error(f"The code raised {error!r}.")
    wrapper.__cause__ = error
    return wrapper


def broken(error: BaseException, scope: Scope, note: str | None = None) -> Outcome:
    failure = Failure.of(as_exception(error), scope)
    if note:
        failure.notes.append(note)
    return False, stored.dumps(failure)


def error_of(outcome: Outcome, scope: Scope) -> BaseException:
    failure: Failure = pickle.loads(outcome[1])
    return failure.exception(scope)


def value_of(outcome: Outcome, scope: Scope) -> Any:
    """Give the value, or raise the error."""
    if outcome[0]:
        return unpack(outcome[1], scope)
    raise error_of(outcome, scope)


def summary(error: BaseException) -> str:
    """Give the error on one line, with the last of the user's lines that it passed."""
    text = traceback.format_exception_only(error)[0].strip().removeprefix(f"{Error.__module__}.")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_ours(f.filename)]
    frames = [f for f in frames if f.filename != contextlib.__file__]  # our `with` blocks
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text


def expected(error: E) -> E:
    """Mark an error as one that the user hears of in another way, or need not hear of."""
    vars(error)["_is_expected"] = True
    return error


def cancelled(scope: Scope) -> Outcome:
    return broken(expected(CancelledError("It was cancelled with ab.cancel.")), scope)


def unobserved(error: BaseException) -> Notice:
    text = "".join(traceback.format_exception(error)).rstrip()
    level = logging.DEBUG if vars(error).get("_is_expected") else logging.ERROR
    return Notice(level, f"A promise was broken, and nothing observes it:\n{text}")


def joined(values: list[bytes]) -> Outcome:
    """Give the outcome that is a list of these values, without needing their classes."""
    return True, stored.dumps(_Joined(values))


class _Joined:
    def __init__(self, values: list[bytes]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _each, (self._values,)


def _each(values: list[bytes]) -> list[Any]:
    return [unpack(value, thread.scope) for value in values]

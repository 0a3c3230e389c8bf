"""What an `async def` method of a vat uses in place of asyncio: sleeps, tasks, labels and locks."""

import datetime
from collections.abc import Awaitable, Coroutine
from types import CoroutineType
from typing import Any, TypeVar

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.vats.containers import List
from anabranch.vats.core.messages import DONE
from anabranch.vats.core.methods.tools import Labelled, Ready
from anabranch.vats.references import Promise
from anabranch.vats.verbs import vat_for

T = TypeVar("T")


def sleep(
    seconds: float | datetime.timedelta = 0,
    *,
    minutes: float = 0,
    hours: float = 0,
    days: float = 0,
) -> Promise[None]:
    """In a vat: give a promise that resolves after this long, counting time while stopped."""
    total = require_seconds("seconds", seconds) + 60 * require_seconds("minutes", minutes)
    total += 3600 * require_seconds("hours", hours) + 86400 * require_seconds("days", days)
    return vat_for("sleep").sleep(total)


def step(label: str, awaited: Awaitable[T]) -> Awaitable[T]:
    """Label an await: `await ab.step("cooling off", ab.sleep(days=14))`.

    The status shows the label, and a waiting method finds its await by it in edited code.
    """
    return Labelled(label, awaited)  # type: ignore[return-value]


def start(call: Coroutine[Any, Any, T]) -> Promise[T]:
    """In a vat: run the call of an async method or function up to its first await, and let it go
    on by itself. Give a promise of its result, which you can keep, await or cancel."""
    if type(call) is not CoroutineType:
        raise UsageError(
            f"ab.start takes the call of an async function, not {call!r:.80}.\n"
            "Write ab.start(self.method(...))."
        )
    return vat_for("start").start(call)


class Lock:
    """Keep it in a vat's state. `async with self.lock:` lets in one method at a time, in the order
    in which they came, also across restarts."""

    __slots__ = ("_queue",)

    def __init__(self) -> None:
        self._queue: List[int] = List()
        """The holder, and then the promise of each method that waits. A container is one object
        wherever it is held, so copies of the lock within its vat are all the same lock."""

    def __repr__(self) -> str:
        return f"<Lock, {'locked' if self._queue else 'free'}>"

    def locked(self) -> bool:
        return bool(self._queue)

    def __aenter__(self) -> Awaitable[None]:
        vat = vat_for("Lock")
        if not self._queue:
            self._queue.append(0)
            return Ready()  # type: ignore[return-value]
        self._queue.append(number := vat.new_promise())
        return vat.promises.handle(number)

    def __aexit__(self, *error: object) -> Awaitable[None]:
        vat, queue = vat_for("Lock"), self._queue
        del queue[0]
        while queue and not vat.promises.pending(queue[0]):  # it was cancelled
            del queue[0]
        if queue:
            vat.settle(queue[0], DONE)
        return Ready()  # type: ignore[return-value]

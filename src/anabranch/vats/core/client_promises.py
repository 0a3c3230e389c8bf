"""The promises of a program outside vats: wait for them, join them, and cancel them."""

import functools
import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from anabranch.base.errors import StuckError, UsageError
from anabranch.base.stored import MissingCode
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.outcomes import as_exception, cancelled, value_of
from anabranch.vats.core.pending import Pending, Raise, Result, has_failed
from anabranch.vats.core.records import Clock, Notice
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import Scope


class Driver(Protocol):
    def send(self, packet: Packet) -> None: ...

    def notify(self, notice: Notice) -> None: ...

    def defer(self, callback: Callable[[], None]) -> None:
        """Run a user's callback later, in order, where it may block."""

    def wake(self) -> None:
        """Hear that a promise was settled, or a deadline set, other than by a packet."""

    def block(self, ready: Callable[[], object], vat: int, seconds: float | None = None) -> None:
        """Return once `ready()`. Raise if time runs out, or if it is held up at that vat."""

    async def arrival(self, promise: Pending, seconds: float = math.inf) -> None:
        """`block`, for asyncio."""


class ClientPromises(Scope):
    """The base of `Client`."""

    def __init__(self, home: str, address: int, clock: Clock, driver: Driver) -> None:
        super().__init__(home)
        self.address, self.driver, self._clock = address, driver, clock
        self.lock = threading.RLock()
        self.pending: dict[int, Pending] = {}
        self.held: dict[int, str] = {}
        """Why the methods that should answer some promises are on hold."""
        self._sources: dict[int, list[Any]] = {}
        """For each pending promise that is not a call: those that it waits for."""
        self._numbers = itertools.count(1)
        self._expiries: list[tuple[float, int, float]] = []
        self._settling: deque[tuple[Callable[[Result], object], Result]] = deque()
        self._closed = False

    def now(self) -> float:
        return self._clock.now()

    def wait(self, promise: Pending, seconds: float | None) -> Any:
        if promise._result is None:
            held, number = self.held, promise._id
            self.driver.block(lambda: promise._result or number in held, promise._vat, seconds)
            if promise._result is None:  # reported once, since the method may be mended
                raise StuckError(held.pop(number, "Its method is on hold."))
        return promise._value()

    def open(self, result: Result) -> Any:
        """Give a result's value, or raise its error."""
        if not isinstance(result, tuple):
            return result()
        try:
            return value_of(result, self)
        except MissingCode as error:
            raise UsageError(f"The result cannot be read here: {error}") from error

    def promise(self) -> tuple[Promise[Any], Ref[Any]]:
        promise = self._new_promise()
        return promise, Ref(self.home, self.address, -promise._id)

    def resolved(self, value: Any) -> Promise[Any]:
        promise = Pending(self, next(self._numbers))
        promise._result = lambda: value
        return promise

    def when(self, promise: Promise[Any], on_value: Any, on_error: Any) -> Promise[Any]:
        after = self._new_promise(promise)

        def observe(result: Result) -> None:
            try:
                try:
                    callback, argument = on_value, self.open(result)
                except Exception as error:
                    if on_error is None:
                        raise
                    callback, argument = on_error, error
                value = argument if callback is None else callback(argument)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self.settle(after._id, Raise(as_exception(error)))
            else:
                source = value if isinstance(value, Pending) else self.resolved(value)
                self.listen(source, lambda result: self.settle(after._id, result))

        self.listen(promise, lambda result: self.driver.defer(lambda: observe(result)))
        return after

    def gather(self, promises: list[Promise[Any]]) -> Promise[list[Any]]:
        if not promises:
            return self.resolved([])
        whole, arrived = self._new_promise(*promises), itertools.count(1)
        parts: list[Any] = list(promises)

        def hear(result: Result) -> None:
            if has_failed(result):
                self._settle(whole._id, result)
            elif next(arrived) == len(parts):
                self._settle(whole._id, lambda: [part._value() for part in parts])

        for promise in promises:
            self.listen(promise, hear)
        return whole

    def timeout(self, promise: Promise[Any], seconds: float) -> Promise[Any]:
        limited = self._new_promise()
        self._sources[limited._id] = [promise]
        number = limited._id
        with self.lock:
            if len(self._expiries) > 2 * len(self.pending) + 100:
                self._expiries = sorted(x for x in self._expiries if x[1] in self.pending)
            heapq.heappush(self._expiries, (self._clock.ticks() + seconds, number, seconds))
        self.listen(promise, lambda result: self._settle(number, result))
        self.driver.wake()
        return limited

    def first(self, promises: list[Promise[Any]]) -> Promise[Any]:
        winner = self._new_promise(*promises)
        for promise in promises:
            self.listen(promise, functools.partial(self._settle, winner._id))
        return winner

    def shield(self, promise: Promise[Any]) -> Promise[Any]:
        outer = self._new_promise(promise)
        self._sources[outer._id] = []
        self.listen(promise, functools.partial(self._settle, outer._id))
        return outer

    def cancel(self, promise: Any) -> Promise[Any]:
        with self.lock:
            if promise._result is not None:
                return self.resolved(None)
            if (sources := self._sources.get(promise._id)) is not None:
                self.settle(promise._id, cancelled(self))
        if sources is None:
            return self._cancel_call(promise)
        unwanted = [source for source in sources if len(source._listeners or ()) == 1]
        return self.when(self.gather(list(map(self.cancel, unwanted))), lambda _: None, None)

    def _cancel_call(self, promise: Pending) -> Promise[None]:
        raise NotImplementedError

    def listen(self, promise: Any, listener: Callable[[Result], object]) -> None:
        """The listener runs under the lock, so it must not block."""
        with self.lock:
            promise._observed = True
            if promise._result is not None:
                listener(promise._result)
            elif promise._listeners is None:
                promise._listeners = [listener]
            else:
                promise._listeners.append(listener)

    def settle(self, number: int, result: Result) -> None:
        with self.lock:
            self._settle(number, result)
        self.driver.wake()

    def _settle(self, number: int, result: Result) -> None:
        promise = self.pending.get(number)
        if promise is None:
            return
        promise._result = result
        del self.pending[number]
        if self._sources or self.held:
            self._sources.pop(number, None)
            self.held.pop(number, None)
        if promise._listeners:
            nested = bool(self._settling)  # a long chain must not recurse
            self._settling.extend((listener, result) for listener in promise._listeners)
            promise._listeners = None
            while self._settling and not nested:
                listener, result = self._settling[0]
                try:
                    listener(result)
                finally:
                    self._settling.popleft()

    def _new_promise(self, *sources: Any) -> Pending:
        promise = Pending(self, next(self._numbers), sources[0]._vat if sources else 0)
        with self.lock:
            if self._closed:
                raise UsageError("The cluster is closed.")
            self.pending[promise._id], self._sources[promise._id] = promise, list(sources)
        return promise

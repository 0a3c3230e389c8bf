"""The client's side of the protocol: number its calls, resend them, and settle their promises.

It keeps nothing in the store. Any thread may use it, and its driver does all the waiting.
"""

import heapq
import itertools
import math
import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from anabranch.base.errors import TimedOutError, UnknownMethodError, UsageError
from anabranch.base.sizes import KB, MB
from anabranch.base.stored import MissingCode
from anabranch.vats.core import messages as m
from anabranch.vats.core.lanes import LaneSender, new_messages
from anabranch.vats.core.messages import Message, Packet, Placement, VatIds
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import (
    Resolver,
    broken,
    not_a_reference,
    value_of,
)
from anabranch.vats.core.pending import Pending, Raise, Result, has_failed
from anabranch.vats.core.records import Clock, Limits, MessageBatch, Notice
from anabranch.vats.references import Once, Promise, Ref, address_of
from anabranch.vats.scope import Scope

_BATCH_CALLS, _BATCH_BYTES = 500, 256 * KB
_UNCOMMITTED_BYTES = 64 * MB
_ACKNOWLEDGE_AFTER = 0.05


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


class _Lane:
    def __init__(self, limits: Limits) -> None:
        self.unsent: list[Message] = []
        self.unsent_bytes = 0
        self.batches: deque[MessageBatch] = deque()
        self.sender = LaneSender(0, self._stored, limits)
        self.calls = self.bytes = 0
        """What is not yet committed, sent or not."""
        self.received = self.told = 0

    def _stored(self, after: int, size: int) -> list[MessageBatch]:
        found = []
        for batch in self.batches:
            if batch.last > after and size > 0:
                found.append(batch)
                size -= len(batch.data)
        return found


class Client(Scope):
    """Implements `Caller`."""

    def __init__(
        self,
        home: str,
        epoch: int,
        placement: Placement,
        clock: Clock,
        limits: Limits,
        driver: Driver,
    ) -> None:
        super().__init__(home)
        self.address, self.placement, self.driver = -epoch, placement, driver
        self.lock = threading.RLock()
        self.ids = VatIds(epoch, placement)
        self.pending: dict[int, Pending] = {}
        self.creating: dict[int, Pending] = {}
        self.destroying: dict[int, Pending] = {}
        self.endless: set[int] = set()
        """Promises that may never resolve, such as the end of a job."""
        self.unreleased = 0
        """Calls that wait here for their promise to become a reference."""
        self._clock, self._limits = clock, limits
        self._lanes = [_Lane(limits) for _ in range(placement.hosts)]
        self._numbers = itertools.count(1)
        self._expiries: list[tuple[float, int, float]] = []
        self._acknowledge_at = math.inf
        self._settling: deque[tuple[Callable[[Result], object], Result]] = deque()
        self._closed = False

    # What the driver calls

    def receive(self, packet: Packet) -> None:
        host, _, acknowledged, first, data = packet
        lane = self._lanes[host]
        with self.lock:
            if first:
                messages = new_messages(lane.received, first, data)
                for message in messages:
                    self._deliver(message)
                lane.received += len(messages)
                lane.told = min(lane.told, first - 1)
                at = self._clock.ticks() + (_ACKNOWLEDGE_AFTER if len(data) < _BATCH_BYTES else 0)
                self._acknowledge_at = min(self._acknowledge_at, at)
            if acknowledged > lane.sender.acknowledged:
                while lane.batches and lane.batches[0].last <= acknowledged:
                    lane.bytes -= len(lane.batches.popleft().data)
                lane.calls -= acknowledged - lane.sender.acknowledged
                self._post(host, lane.sender.acknowledge(acknowledged, self._clock.ticks()))
                self._flush(host)

    def reconnected(self, host: int) -> None:
        with self.lock:
            self._post(host, self._lanes[host].sender.resend(self._clock.ticks()))

    def flush(self) -> None:
        """Send the calls that are waiting to fill a batch."""
        for host, lane in enumerate(lanes := self._lanes):
            if lane.unsent:
                with self.lock:
                    if lanes is self._lanes:
                        self._flush(host)

    def deadline(self) -> float:
        """Give the tick at which `attend` has work."""
        with self.lock:
            expiry = self._expiries[0][0] if self._expiries else math.inf
            return min(expiry, self._acknowledge_at, *[x.sender.deadline for x in self._lanes])

    def attend(self) -> None:
        with self.lock:
            ticks = self._clock.ticks()
            for host, lane in enumerate(self._lanes):
                if lane.sender.deadline <= ticks:
                    self.reconnected(host)
                if self._acknowledge_at <= ticks and lane.told < lane.received:
                    lane.told = lane.received
                    self.driver.send(Packet(self.address, host, lane.received))
            if self._acknowledge_at <= ticks:
                self._acknowledge_at = math.inf
            while self._expiries and self._expiries[0][0] <= ticks:
                _, number, seconds = heapq.heappop(self._expiries)
                self._settle(number, Raise(TimedOutError(m.timed_out(seconds))))

    def uncommitted(self) -> int:
        return sum(lane.calls for lane in self._lanes)

    def has_awaited(self) -> bool:
        """Is a promise pending that closing should wait for?"""
        with self.lock:
            return any(number not in self.endless for number in self.pending)

    def received(self) -> list[int]:
        return [lane.received for lane in self._lanes]

    def busy_hosts(self) -> list[int]:
        return [host for host, lane in enumerate(self._lanes) if lane.calls]

    def relocate(
        self, placement: Placement, progress: dict[int, tuple[int, list[MessageBatch]]]
    ) -> None:
        """Take what the halted hosts had committed, and route the other calls to the new ones."""
        with self.lock:
            for host, (received, batches) in progress.items():
                for first, _, data in [MessageBatch(0, 0, b""), *batches]:
                    self.receive(Packet(host, self.address, received, first, data))
            old, self._lanes = self._lanes, [_Lane(self._limits) for _ in range(placement.hosts)]
            self.placement = self.ids.placement = placement
            for lane in old:
                done = lane.sender.acknowledged
                sent = [
                    x
                    for b in lane.batches
                    for x in new_messages(max(done, b.first - 1), b.first, b.data)
                ]
                for message in (*sent, *lane.unsent):
                    self._enqueue(message, sum(len(x) for x in message if type(x) is bytes))
                lane.calls = lane.bytes = 0

    def close(self) -> None:
        """Break the promises that are left, so that nothing waits for ever."""
        error = UsageError(
            "The cluster was closed before this promise resolved. A call that had reached the "
            "store goes on when it is next opened."
        )
        with self.lock:
            self._closed = True
            for number, promise in list(self.pending.items()):
                promise._observed = True
                self._settle(number, Raise(error))

    # Caller

    def now(self) -> float:
        return self._clock.now()

    def releasing(self, vat: int) -> None:
        """Nobody may hear of a vat before it is in the store, or their call could overtake it."""
        if (creating := self.creating.get(vat)) is not None:
            self.wait(creating, None)

    def wait(self, promise: Pending, seconds: float | None) -> Any:
        if promise._result is None:
            self.driver.block(lambda: promise._result, promise._vat, seconds)
        return promise._value()

    def open(self, result: Result) -> Any:
        """Give a result's value, or raise its error."""
        if not isinstance(result, tuple):
            return result()
        try:
            return value_of(result, self)
        except MissingCode as error:
            raise UsageError(f"The result cannot be read here: {error}") from error

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        if isinstance(target, Ref):
            vat, number = address_of(target)
            return self.ask(m.CALL, vat, (number, method, arguments, once), len(arguments))
        promise = self._new_promise(target)

        def release(result: Result) -> None:
            self.unreleased -= 1
            try:
                ref = self.open(result)
                if not isinstance(ref, Ref):
                    raise not_a_reference(method, ref)
            except Exception as error:
                self._settle(promise._id, Raise(error))
            else:
                self._release(promise._id, ref, method, arguments, once)

        with self.lock:
            self.unreleased += 1
            self.listen(target, release)
        return promise

    def _release(
        self, promise: int, ref: Ref[Any], method: str, arguments: bytes, once: Once | None
    ) -> None:
        vat, number = address_of(ref)
        message = (m.CALL, vat, self.address, promise, number, method, arguments, once)
        self._enqueue(message, len(arguments))

    def ask(self, kind: int, vat: int, details: tuple[Any, ...], size: int = 0) -> Pending:
        """Send a message that is answered. Waits while too much is uncommitted."""
        lanes = self._lanes
        lane = lanes[vat % m.SLOTS % len(lanes) if vat > 0 else 0]
        if lane.calls >= self._limits.client_calls or lane.bytes > _UNCOMMITTED_BYTES:
            calls = self._limits.client_calls * 3 // 4
            self.driver.block(lambda: lane.calls <= calls and lane.bytes <= _UNCOMMITTED_BYTES, vat)
        promise = Pending(self, number := next(self._numbers), vat)
        with self.lock:
            if self._closed:
                raise UsageError("The cluster is closed.")
            self.pending[number] = promise
            self._enqueue((kind, vat, self.address, number, *details), size)
        return promise

    def create(self, name: str | None, class_name: str, call: bytes, host: str | int | None) -> int:
        with self.lock:
            vat = self.ids.new(host)
        promise = self.ask(m.CREATE, vat, (name, class_name, call), len(call))
        with self.lock:
            self._enqueue((m.WAKE, vat, 0, 0), 0)
            self._track(self.creating, vat, promise)
        return vat

    def destroy(self, ref: Ref[Any]) -> Promise[None]:
        vat, number = address_of(ref)
        promise = self.ask(m.DESTROY, vat, (number,))
        self._track(self.destroying, vat, promise)
        return promise

    def ask_hosts(self, kind: int) -> Promise[list[Any]]:
        with self.lock:
            promises: list[Promise[Any]] = [self._new_promise() for _ in self._lanes]
            for host, promise in enumerate(promises):
                self._enqueue((kind, 0, self.address, promise._id), 0, host)
        return self.gather(promises)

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
            except Exception as error:
                self.settle(after._id, Raise(error))
            else:
                source = value if isinstance(value, Pending) else self.resolved(value)
                self.listen(source, lambda result: self.settle(after._id, result))

        self.listen(promise, lambda result: self.driver.defer(lambda: observe(result)))
        return after

    def gather(self, promises: list[Promise[Any]]) -> Promise[list[Any]]:
        if not promises:
            return self.resolved([])
        whole, arrived = self._new_promise(promises[0]), itertools.count(1)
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
        number = limited._id
        with self.lock:
            if len(self._expiries) > 2 * len(self.pending) + 100:
                self._expiries = sorted(x for x in self._expiries if x[1] in self.pending)
            heapq.heappush(self._expiries, (self._clock.ticks() + seconds, number, seconds))
        self.listen(promise, lambda result: self._settle(number, result))
        self.driver.wake()
        return limited

    # Promises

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

    def _new_promise(self, behind: Any = None) -> Pending:
        promise = Pending(self, next(self._numbers), 0 if behind is None else behind._vat)
        with self.lock:
            if self._closed:
                raise UsageError("The cluster is closed.")
            self.pending[promise._id] = promise
        return promise

    def _track(self, table: dict[int, Pending], vat: int, promise: Pending) -> None:
        with self.lock:
            table[vat] = promise
            self.listen(promise, lambda _: table.pop(vat, None))

    # Lanes

    def _deliver(self, message: Message) -> None:
        if message[0] == m.SETTLE:
            self._settle(message[4], message[5])
            return
        asker, promise, number, name, arguments = message[2:7]  # a call of a resolver
        outcome = m.DONE
        try:
            if name not in ("resolve", "reject"):
                raise UnknownMethodError(f"A resolver has resolve and reject, not {name}.")
            args, kwargs = unpack(arguments, self)
            getattr(Resolver(self, -number), name)(*args, **kwargs)
        except Exception as error:
            outcome = broken(error, self)
        if asker == self.address:
            self.settle(promise, outcome)
        elif asker > 0:
            self._enqueue((m.SETTLE, asker, 0, 0, promise, outcome), 0)

    def _enqueue(self, message: Message, size: int, host: int | None = None) -> None:
        if host is None:
            host = self.placement.peer_of(message[1])
        if host < 0:
            if host == self.address:
                self._deliver(message)
            else:
                self._settle(message[3], m.DONE)
            return
        lane = self._lanes[host]
        lane.unsent.append(message)
        lane.unsent_bytes += size
        lane.calls += 1
        # While the host is busy with earlier calls, later ones gather into a batch.
        if not lane.batches or len(lane.unsent) >= _BATCH_CALLS or lane.unsent_bytes > _BATCH_BYTES:
            self._flush(host)

    def _flush(self, host: int) -> None:
        lane = self._lanes[host]
        if lane.unsent:
            sent = lane.sender.sent
            batch = MessageBatch(sent + 1, sent + len(lane.unsent), pickle.dumps(lane.unsent, 5))
            lane.unsent, lane.unsent_bytes = [], 0
            lane.bytes += len(batch.data)
            lane.batches.append(batch)
            self._post(host, lane.sender.add(batch, self._clock.ticks()))

    def _post(self, host: int, batches: list[MessageBatch]) -> None:
        lane = self._lanes[host]
        for first, _, data in batches:
            lane.told = lane.received
            self.driver.send(Packet(self.address, host, lane.received, first, data))

"""The client's side of the protocol: number its calls, resend them, and settle their promises.

It keeps nothing in the store. Any thread may use it, and its driver does all the waiting.
"""

import heapq
import math
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

from anabranch.base.errors import TimedOutError, UnknownMethodError, UsageError
from anabranch.base.sizes import KB, MB
from anabranch.vats.core import messages as m
from anabranch.vats.core.client_promises import ClientPromises, Driver
from anabranch.vats.core.lanes import LaneSender, new_messages
from anabranch.vats.core.messages import Message, Packet, Placement, VatIds
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import (
    Resolver,
    broken,
    not_a_reference,
)
from anabranch.vats.core.pending import Pending, Raise, Result
from anabranch.vats.core.records import Clock, Limits, MessageBatch
from anabranch.vats.references import Once, Promise, Ref, address_of

_BATCH_CALLS, _BATCH_BYTES = 500, 256 * KB
_UNCOMMITTED_BYTES = 64 * MB
_ACKNOWLEDGE_AFTER = 0.05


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


class Client(ClientPromises):
    """Implements `Caller`."""

    start_trace: Callable[[str], str] | None = None
    """While calls are traced: gives the trace for a call of this method, or "" to leave it out."""

    def __init__(
        self,
        home: str,
        epoch: int,
        placement: Placement,
        clock: Clock,
        limits: Limits,
        driver: Driver,
    ) -> None:
        super().__init__(home, -epoch, clock, driver)
        self.placement = placement
        self.ids = VatIds(epoch, placement)
        self.creating: dict[int, Pending] = {}
        self.destroying: dict[int, Pending] = {}
        self.endless: set[int] = set()
        """Promises that may never resolve, such as the end of a job."""
        self.unreleased = 0
        """Calls that wait here for their promise to become a reference."""
        self._limits = limits
        self._lanes = [_Lane(limits) for _ in range(placement.hosts)]
        self._acknowledge_at = math.inf
        self.pass_on: Callable[[Packet], None] = lambda packet: None
        """Takes a packet that is for another client."""

    # What the driver calls

    def receive(self, packet: Packet) -> None:
        host, receiver, acknowledged, first, data = packet
        if receiver != self.address:
            self.pass_on(packet)
            return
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

    def greet(self, host: int) -> None:
        """On a new connection: send what may have been lost, and say how far it has heard."""
        with self.lock:
            self.reconnected(host)
            self.driver.send(Packet(self.address, host, self._lanes[host].received))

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

    def wait_until_committed(self) -> None:
        """Return once the calls that have been made so far are in the store."""
        with self.lock:
            marks = [(lane, lane.sender.acknowledged + lane.calls) for lane in self._lanes]
        self.driver.block(
            lambda: all(lane.sender.acknowledged >= n or not lane.calls for lane, n in marks), 0
        )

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

    def start_afresh(self, epoch: int, placement: Placement, error: Exception) -> None:
        """The store has forgotten this client. Break its promises, and go on as a new one."""
        with self.lock:
            for lane in self._lanes:
                lane.calls = lane.bytes = 0
            self.address, self.placement = -epoch, placement
            self.ids = VatIds(epoch, placement)
            self._lanes = [_Lane(self._limits) for _ in range(placement.hosts)]
            for number in list(self.pending):
                self._settle(number, Raise(error))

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

    def releasing(self, vat: int) -> None:
        """Nobody may hear of a vat before it is in the store, or their call could overtake it."""
        if (creating := self.creating.get(vat)) is not None:
            self.wait(creating, None)

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        if isinstance(target, Ref):
            vat, number = address_of(target)
            if self.start_trace and (trace := self.start_trace(method)):
                return self.ask(
                    m.CALL, vat, (number, method, arguments, once, trace), len(arguments)
                )
            return self.ask(m.CALL, vat, (number, method, arguments, once), len(arguments))
        promise = self._new_promise(target)
        self._sources[promise._id] = []

        def release(result: Result) -> None:
            self.unreleased -= 1
            if promise._result is not None:  # it was cancelled
                return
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
        if (waiting := self.pending.get(promise)) is not None:
            waiting._vat = vat
            self._sources.pop(promise, None)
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

    def _cancel_call(self, promise: Pending) -> Promise[None]:
        return self.ask(m.CANCEL, promise._vat, (self.address, promise._id))

    def ask_hosts(self, kind: int) -> Promise[list[Any]]:
        with self.lock:
            promises: list[Promise[Any]] = [self._new_promise() for _ in self._lanes]
            for host, promise in enumerate(promises):
                self._enqueue((kind, 0, self.address, promise._id), 0, host)
        return self.gather(promises)

    def _track(self, table: dict[int, Pending], vat: int, promise: Pending) -> None:
        with self.lock:
            table[vat] = promise
            self.listen(promise, lambda _: table.pop(vat, None))

    # Lanes

    def _deliver(self, message: Message) -> None:
        if message[0] == m.SETTLE:
            self._settle(message[4], message[5])
            return
        if message[0] == m.HELD:
            self.held[message[4]] = message[5]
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
        elif asker:
            self._enqueue((m.SETTLE, asker, 0, 0, promise, outcome), 0)

    def _enqueue(self, message: Message, size: int, host: int | None = None) -> None:
        if host is None:
            host = self.placement.peer_of(message[1])
        if host == self.address:
            self._deliver(message)
            return
        host = max(host, 0)  # a host passes on what is for another client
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

"""A host inside a Ray actor. A thread runs the host loop, and the actor's methods move its packets.

Other hosts and the owner call `deliver`. The owner is not an actor and cannot be called, so it
always keeps a call of `poll` waiting.
"""

import contextlib
import os
import pickle
import queue
import sys
import threading
import traceback
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.errors import StoreError
from anabranch.base.system.secret import VARIABLE
from anabranch.engines.ray.sender import UNNUMBERED, PacketSender
from anabranch.shipping.on_demand import PickledCode, RequestedName
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Notice
from anabranch.vats.hosts.loop import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    HostLoop,
    HostStart,
    prepare_process,
)
from anabranch.vats.store.tables import Replaced

_replaced_mains: list[types.ModuleType] = []
"""The owner's code gets a new `__main__`. This keeps Ray's own alive, since Ray runs in it."""


class ActorStart(NamedTuple):
    host: HostStart
    secret: str
    folder: str


class ActorStarted(NamedTuple):
    pid: int


class CodeRequest(NamedTuple):
    name: RequestedName


class CodeReply(NamedTuple):
    code: PickledCode


class Ended(NamedTuple):
    why: str | None
    """None after a clean stop."""
    blocker: str | None
    """The store's error, if that is why."""


def actor_class(enter: Callable[..., Any]) -> type:
    """It refers to nothing of ours, so Ray ships it by value to machines that lack anabranch."""

    class AnabranchHost:
        def __init__(self, bundle: Any, start: bytes) -> None:
            self.transport = enter(bundle, start)

        def deliver(self, batch: bytes) -> None:
            self.transport.deliver(batch)

        def add_peers(self, actors: dict[int, Any]) -> None:
            self.transport.add_peers(actors)

        def poll(self, batch: bytes) -> bytes:
            self.transport.deliver(batch)
            return bytes(self.transport.poll())

    return AnabranchHost


def begin(no_program: None, pickled_start: bytes) -> "_ActorTransport":
    """Make this process a host, and start its loop in a thread."""
    start: ActorStart = pickle.loads(pickled_start)
    os.environ[VARIABLE] = start.secret
    with contextlib.suppress(OSError):  # this machine may not have it
        os.chdir(start.folder)
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules["__main__"] = types.ModuleType("__main__")
    transport = _ActorTransport()
    prepare_process(start.host, transport.request_code)
    arguments = start.host, transport
    threading.Thread(target=_run_host, args=arguments, name="anabranch", daemon=True).start()
    return transport


def _run_host(start: HostStart, transport: "_ActorTransport") -> None:
    why = blocker = None
    try:
        HostLoop(start, transport).run()
    except Replaced:
        why = "was replaced, and the store refused its commit"
        print(f"anabranch: host-{start.incarnation.host} {why}.", file=sys.stderr, flush=True)
    except StoreError as error:
        why, blocker = f"cannot go on: {error}", str(error)
    except BaseException:
        why = f"failed: {traceback.format_exc()}"
    transport.finish(Ended(why, blocker))


class _ActorTransport:
    """Implements `Transport`, with queues between Ray's threads and the host's."""

    def __init__(self) -> None:
        self.new_peers: set[int] = set()
        self._inbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._code_replies: queue.SimpleQueue[CodeReply] = queue.SimpleQueue()
        self._new_actors: deque[tuple[int, Any]] = deque()
        self._senders: dict[int, PacketSender] = {}
        self._for_owner: list[Any] = []
        self._order_lock = threading.Lock()
        self._next_batch = 1
        self._early_batches: dict[int, list[Any]] = {}
        self._outbox.put([ActorStarted(os.getpid())])

    # Called by Ray's threads

    def deliver(self, batch: bytes) -> None:
        """Queue a `PacketSender`'s batch. Numbered ones are put back in order."""
        number, arrivals = pickle.loads(batch)
        with self._order_lock:
            if number == UNNUMBERED:
                self._enqueue(arrivals)
                return
            self._early_batches[number] = arrivals
            while self._next_batch in self._early_batches:
                self._enqueue(self._early_batches.pop(self._next_batch))
                self._next_batch += 1

    def add_peers(self, actors: dict[int, Any]) -> None:
        self._new_actors.extend(actors.items())
        self.wake()

    def poll(self) -> bytes:
        """Wait a while for something to tell the owner, and give it."""
        return pickle.dumps(_drain(self._outbox, 2 * HEARTBEAT_SECONDS), 5)

    def _enqueue(self, arrivals: list[Any]) -> None:
        for_loop = []
        for arrival in arrivals:
            if type(arrival) is CodeReply:  # the loop may be in the turn that waits for it
                self._code_replies.put(arrival)
            else:
                for_loop.append(arrival)
        if for_loop:
            self._inbox.put(for_loop)

    # Called by the host's threads

    def receive(self, seconds: float) -> list[Any]:
        self._tell_owner()
        arrivals = _drain(self._inbox, seconds)
        while self._new_actors:
            peer, actor = self._new_actors.popleft()
            if old := self._senders.get(peer):
                old.close()
            self._senders[peer] = PacketSender(actor)
            self.new_peers.add(peer)
        return arrivals

    def send(self, output: Packet | Notice | Heartbeat) -> None:
        if type(output) is not Packet or output.receiver < 0:
            self._for_owner.append(output)
        elif sender := self._senders.get(output.receiver):
            sender.send(output)
        if type(output) is Heartbeat:
            self._tell_owner()

    def _tell_owner(self) -> None:
        if self._for_owner:
            self._outbox.put(self._for_owner)
            self._for_owner = []

    def wake(self) -> None:
        self._inbox.put([])

    def request_code(self, name: RequestedName) -> PickledCode:
        self._outbox.put([CodeRequest(name)])
        return self._code_replies.get().code

    def finish(self, ended: Ended) -> None:
        for sender in self._senders.values():
            sender.close()
        self._outbox.put([*self._for_owner, ended])


def _drain(lists: "queue.SimpleQueue[list[Any]]", seconds: float) -> list[Any]:
    items: list[Any] = []
    with contextlib.suppress(queue.Empty):
        items += lists.get(timeout=seconds)
        for _ in range(lists.qsize()):
            items += lists.get_nowait()
    return items

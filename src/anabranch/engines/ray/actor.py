"""A host inside a Ray actor. A thread runs its turns, while the actor's methods move its packets.

Other hosts and the owner call `take`. The owner is no actor, so it keeps a call of `give` waiting.
"""

import contextlib
import gc
import os
import pickle
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.errors import StoreError
from anabranch.base.system.secret import VARIABLE
from anabranch.engines.ray.sender import PacketSender
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Incarnation, Limits, Notice
from anabranch.vats.hosts import lending
from anabranch.vats.hosts.runner import Runner, open_store
from anabranch.vats.hosts.supervised import HEARTBEAT, STOP, Heartbeat
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Replaced
from anabranch.vats.supplies import CodeName, Supplies, by_home


class ActorStart(NamedTuple):
    incarnation: Incarnation
    place: StorePlace
    limits: Limits
    secret: str
    folder: str


class CodeRequest(NamedTuple):
    name: str | CodeName


class CodeReply(NamedTuple):
    code: bytes | str | None


class Ended(NamedTuple):
    why: str | None
    """None after a clean stop."""
    blocker: str | None
    """The store's error, if that is why."""


class _Peer(NamedTuple):
    host: int
    actor: Any


def actor_class(enter: Callable[..., Any]) -> type:
    """It refers to nothing of ours, so Ray ships it by value to machines that lack anabranch."""

    class AnabranchHost:
        def __init__(self, parcel: Any, start: bytes) -> None:
            self.host = enter(parcel, start)

        def take(self, data: bytes) -> None:
            self.host.take(data)

        def meet(self, actors: dict[int, Any]) -> None:
            self.host.meet(actors)

        def give(self, data: bytes) -> bytes:
            self.host.take(data)
            return bytes(self.host.give())

    return AnabranchHost


def begin(nothing: None, start: bytes) -> "_HostActor":
    return _HostActor(pickle.loads(start))


class _HostActor:
    def __init__(self, start: ActorStart) -> None:
        os.environ[VARIABLE] = start.secret
        with contextlib.suppress(OSError):  # this machine may not have it
            os.chdir(start.folder)
        self._inbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._lent: queue.SimpleQueue[CodeReply] = queue.SimpleQueue()
        self._couriers: dict[int, PacketSender] = {}
        self._ordering, self._loads = threading.Lock(), 0
        self._early: dict[int, list[Any]] = {}
        self._for_owner: list[Any] = []
        # Ray's own is kept alive, since Ray is running in it.
        self._rays_main, sys.modules["__main__"] = (
            sys.modules["__main__"],
            types.ModuleType("__main__"),
        )
        lending.borrow_from(self._ask, by_home.setdefault(start.incarnation.home, Supplies()))
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)
        self._outbox.put([os.getpid()])
        threading.Thread(
            target=self._run_host, args=(start,), name="anabranch", daemon=True
        ).start()

    def take(self, data: bytes) -> None:
        number, arrivals = pickle.loads(data)
        with self._ordering:
            if not number:
                return self._admit(arrivals)
            self._early[number] = arrivals
            while self._loads + 1 in self._early:
                self._loads += 1
                self._admit(self._early.pop(self._loads))
        return None

    def _admit(self, arrivals: list[Any]) -> None:
        for lent in [arrival for arrival in arrivals if type(arrival) is CodeReply]:
            self._lent.put(lent)
        if arrivals:
            self._inbox.put(arrivals)

    def meet(self, actors: dict[int, Any]) -> None:
        self._inbox.put([_Peer(*peer) for peer in actors.items()])

    def give(self) -> bytes:
        return pickle.dumps(_drain(self._outbox, 2 * HEARTBEAT), 5)

    def _ask(self, name: str | CodeName) -> bytes | str | None:
        self._outbox.put([CodeRequest(name)])
        return self._lent.get().code

    def _run_host(self, start: ActorStart) -> None:
        why = blocker = None
        try:
            store = open_store(start.place, start.incarnation)
            self._run(Runner(start.incarnation, store, start.limits, self._emit, self._wake))
        except Replaced:
            why = "was replaced, and the store refused its commit"
            print(f"anabranch: host-{start.incarnation.host} {why}.", file=sys.stderr, flush=True)
        except StoreError as error:
            why, blocker = f"cannot go on: {error}", str(error)
        except BaseException:
            why = f"failed: {traceback.format_exc()}"
        for courier in self._couriers.values():
            courier.close()
        self._outbox.put([*self._for_owner, Ended(why, blocker)])

    def _run(self, runner: Runner) -> None:
        host, beat_at, new_peers = runner.host, 0.0, set[int]()
        while not runner.stopped:
            for arrival in _drain(self._inbox, min(runner.delay(), HEARTBEAT)):
                if type(arrival) is Packet and runner.trouble is None:  # or it is sent again
                    host.receive(arrival)
                elif type(arrival) is _Peer:
                    if old := self._couriers.get(arrival.host):
                        old.close()
                    self._couriers[arrival.host] = PacketSender(arrival.actor)
                    new_peers.add(arrival.host)
                elif arrival == STOP:
                    runner.stop()
            while new_peers and runner.trouble is None:
                host.reconnected(new_peers.pop())
            runner.step()
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + HEARTBEAT
                self._for_owner.append(Heartbeat(runner.trouble, runner.meters))
            if self._for_owner:
                self._outbox.put(self._for_owner)
                self._for_owner = []

    def _emit(self, output: Packet | Notice) -> None:
        if isinstance(output, Notice) or output.receiver < 0:
            self._for_owner.append(output)
        elif courier := self._couriers.get(output.receiver):
            courier.send(output)

    def _wake(self) -> None:
        self._inbox.put([])


def _drain(lists: "queue.SimpleQueue[list[Any]]", seconds: float) -> list[Any]:
    items: list[Any] = []
    with contextlib.suppress(queue.Empty):
        items += lists.get(timeout=seconds)
        for _ in range(lists.qsize()):
            items += lists.get_nowait()
    return items

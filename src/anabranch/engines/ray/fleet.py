"""Hosts as Ray actors.

Each start makes a new actor, after the store has ended the last one's epoch. So it does no harm if
Ray takes a host for dead that is not.
"""

import contextlib
import os
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.system import logs
from anabranch.base.system.secret import secret
from anabranch.engines.ray import actor
from anabranch.engines.ray.connection import ray_module
from anabranch.engines.ray.engine import Ray
from anabranch.engines.ray.sender import PacketSender
from anabranch.shipping.bundle import entry, make_bundle
from anabranch.shipping.module_sources import packed_modules
from anabranch.shipping.snapshots import SourceSnapshot
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import OUTSIDE_DEATH, OWN_DEATH, Incarnation, Limits, Notice
from anabranch.vats.hosts.loop import STOP, Heartbeat, HostStart
from anabranch.vats.hosts.supervised import (
    TICK,
    CannotStart,
    Ending,
    Supervised,
    Supervisor,
)
from anabranch.vats.hosts.waking import Waking
from anabranch.vats.store.place import StorePlace
from anabranch.vats.supplies import Supplies

_NEXT_CALL_SECONDS = 0.001
"""After an answer, wait this long for the client's next call, so that it can go with the poll."""
_SUSPECT_SECONDS = 60.0
"""For how long a machine that did not answer is the last choice."""


class Actors(Waking, Supervised):
    """Implements `Fleet`. A host's `labels` are what its machine must have."""

    def __init__(
        self,
        on: object,
        labels: Mapping[str, Mapping[str, str]],
        place: StorePlace,
        limits: Limits,
        patience: float,
        supplies: Supplies,
        sources: SourceSnapshot,
    ) -> None:
        Waking.__init__(self)
        Supervised.__init__(self, place, limits, patience, supplies, sources)
        if on != "ray" and not isinstance(on, Ray):
            raise UsageError(f'on= takes "ray" or an engines.Ray, not {on!r:.60}.')
        self.engine = on if isinstance(on, Ray) else Ray()
        self._owns_engine = on == "ray"
        self.engine.connect()
        self.ray, self._labels = ray_module(), labels
        self._lock = threading.RLock()
        self._actors: dict[int, Any] = {}
        self._senders: dict[int, PacketSender] = {}
        self._machines: dict[int, str] = {}
        self._suspected: dict[str, float] = {}
        self._imported, self._modules = len(sys.modules), packed_modules()
        plain_class = actor.actor_class(entry(actor.begin))
        plain_class.poll = self.ray.method(concurrency_group="polling")(plain_class.poll)  # type: ignore[attr-defined]
        self.actor_class = self.ray.remote(num_cpus=0, concurrency_groups={"polling": 1})(
            plain_class
        )
        if not place.is_shared and len(self._alive()) > 1:
            self.close()
            raise UsageError(
                f"{place.home} is a folder, and this Ray has several machines. SQLite cannot be "
                "shared between them, and a lost machine would take the store with it.\nUse a "
                "postgresql:// URL. `anabranch restore FOLDER URL` moves a store there."
            )

    def default_hosts(self) -> int:
        cores = [int(node["Resources"].get("CPU", 0)) for node in self._alive()]
        return max(1, sum(min(4, count) for count in cores))

    def send(self, packet: Packet) -> None:
        if sender := self._senders.get(packet.receiver):
            sender.send(packet)

    def tell(self, host: int, note: object) -> None:
        if sender := self._senders.get(host):
            sender.send(note)

    def refresh(self) -> None:
        """A host has the user's modules that were loaded when it started."""
        if self._imported != len(sys.modules) and not self.engine.private:
            old_modules = self._modules
            self._imported, self._modules = len(sys.modules), packed_modules()
            if self._modules != old_modules:
                for supervisor in self.supervisors:
                    supervisor.code.lacks_modules = True
        super().refresh()

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    def _supervisor(self, host: int) -> Supervisor:
        return _ActorSupervisor(host, self)

    def _alive(self) -> list[dict[str, Any]]:
        return [node for node in self.ray.nodes() if node["Alive"]]

    # What supervisors call

    def choose_machine(self, supervisor: Supervisor) -> dict[str, Any]:
        """Choose the machine with the fewest hosts, preferring one with the last one's labels."""
        needed, own = self._labels.get(supervisor.name, {}), self.ray.get_runtime_context()
        nodes = [node for node in self._alive() if needed.items() <= node["Labels"].items()]
        if not self.place.is_shared:
            nodes = [node for node in nodes if node["NodeID"] == own.get_node_id()]
        if not nodes:
            raise CannotStart(f"no machine of this Ray has the labels {dict(needed)}")
        with self._lock:
            counts = Counter(self._machines.values())

            def rank(node: dict[str, Any]) -> tuple[Any, ...]:
                cores = node["Resources"].get("CPU", 0)
                suspect = self._suspected.get(node["NodeID"], 0) > time.monotonic()
                unlike = not supervisor.labels.items() <= node["Labels"].items()
                load = (counts[node["NodeID"]] + 1) / (cores or 1)
                return suspect, not cores, unlike, load, node["NodeManagerAddress"]

            node = min(nodes, key=rank)
            self._machines[supervisor.host] = node["NodeID"]
        return node

    def suspect(self, host: int) -> None:
        """Make its machine the last choice for a while."""
        self._suspected[self._machines[host]] = time.monotonic() + _SUSPECT_SECONDS

    def is_machine_alive(self, host: int) -> bool:
        try:
            return any(node["NodeID"] == self._machines[host] for node in self._alive())
        except Exception:  # Ray itself is out of reach
            return False

    def connect(self, host: int, handle: Any, sender: PacketSender) -> None:
        with self._lock:
            handle.add_peers.remote(self._actors)
            for other in self._actors.values():
                other.add_peers.remote({host: handle})
            self._actors = self._actors | {host: handle}
            self._senders[host] = sender
        sender.send(logs.levels())
        self.client.reconnected(host)

    def disconnect(self, host: int) -> None:
        with self._lock:
            self._actors = {other: a for other, a in self._actors.items() if other != host}
            self._machines.pop(host, None)
            self._senders.pop(host, None)


class _ActorSupervisor(Supervisor):
    def __init__(self, host: int, fleet: Actors) -> None:
        super().__init__(host, fleet)
        self._fleet, self._killed = fleet, False
        self._send_errors: list[Exception] = []
        self._polled_at = 0.0

    def kill(self) -> None:
        self._ended.set()
        self._killed = True

    def _why_silent(self) -> str:
        return super()._why_silent() if self._is_in_reach() else "its machine may be lost"

    def _is_in_reach(self) -> bool:
        return time.monotonic() < self._polled_at + 2

    def _run_host(self, incarnation: Incarnation) -> Ending:
        fleet, ray = self._fleet, self._fleet.ray
        host_start = HostStart(incarnation, fleet.place, fleet.limits, fleet.sources.for_host())
        start = actor.ActorStart(host_start, secret(), os.getcwd())
        with contextlib.ExitStack() as undo:
            undo.callback(fleet.disconnect, self.host)
            try:
                node = fleet.choose_machine(self)
                affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
                on_node = affinity(node["NodeID"], soft=False)
                bundle = make_bundle(None, private=fleet.engine.private)
                actor_class = fleet.actor_class.options(scheduling_strategy=on_node)
                handle = actor_class.remote(bundle, pickle.dumps(start))
            except CannotStart:
                raise
            except Exception as error:
                raise CannotStart(f"Ray does not answer: {error}") from error
            undo.callback(_kill_actor, ray, handle)
            undo.callback(setattr, self, "pid", None)
            self.machine = node["NodeManagerAddress"]
            self.labels = {k: v for k, v in node["Labels"].items() if not k.startswith("ray.io/")}
            self._begin()
            self._send_errors = []
            sender = PacketSender(handle, numbered=True, on_failure=self._send_errors.append)
            undo.callback(sender.close)
            try:
                fleet.connect(self.host, handle, sender)
                return self._watch(handle, sender)
            except Exception as error:
                lines = str(error).strip().splitlines() or [repr(error)]
                how = f"was lost on {self.machine}: {lines[-1].strip()[:300]}"
                died = isinstance(error, ray.exceptions.ActorDiedError)
                if died and fleet.is_machine_alive(self.host):
                    return Ending(how, OUTSIDE_DEATH)
                fleet.suspect(self.host)
                return Ending(how, 0)

    def _watch(self, handle: Any, sender: PacketSender) -> Ending:
        fleet, ray = self._fleet, self._fleet.ray
        stopping = False
        polled = handle.poll.remote(sender.take_held(0))
        while not self._killed:
            if self._send_errors:
                raise self._send_errors[0]
            if not stopping and self._should_stop_host():
                stopping = True
                sender.send(STOP)
            if self._is_overdue():
                blame = OWN_DEATH if self._is_in_reach() else OUTSIDE_DEATH
                fleet.suspect(self.host)
                return Ending(f"did not answer for {fleet.patience:g} s", blame)
            try:
                arrivals = pickle.loads(ray.get(polled, timeout=TICK))
            except ray.exceptions.GetTimeoutError:
                self._silent += TICK
                continue
            self._polled_at = time.monotonic()
            sender.hold()
            for arrival in arrivals:
                if type(arrival) is actor.Ended:
                    if arrival.blocker is None:
                        return Ending(arrival.why, OUTSIDE_DEATH)
                    self.blocker = arrival.blocker
                    return Ending(arrival.why, 0)  # what it was running is not at fault
                self._handle(arrival, sender)
            fleet.wake()
            polled = handle.poll.remote(sender.take_held(_NEXT_CALL_SECONDS))
        return Ending(None, OUTSIDE_DEATH)

    def _handle(self, arrival: Any, sender: PacketSender) -> None:
        if type(arrival) is Packet:
            self._fleet.client.receive(arrival)
        elif type(arrival) is Heartbeat:
            self.on_heartbeat(arrival)
        elif type(arrival) is Notice:
            self._fleet.notify(arrival)
        elif type(arrival) is actor.CodeRequest:
            sender.send(actor.CodeReply(self.code.answer(arrival.name)))
        elif type(arrival) is actor.ActorStarted:
            self.pid = arrival.pid
            self.started.set()


def _kill_actor(ray: Any, handle: Any) -> None:
    with contextlib.suppress(Exception):
        ray.kill(handle)

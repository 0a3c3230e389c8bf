"""Hosts as Ray actors. Each start is a new actor, started after the store has ended the last one's
epoch, so it does no harm if Ray takes a host for dead that is not."""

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
from anabranch.base.system.secret import secret
from anabranch.engines.ray import actor
from anabranch.engines.ray.engine import Ray
from anabranch.engines.ray.sender import PacketSender
from anabranch.shipping.bundle import entry, make_bundle
from anabranch.shipping.module_sources import packed_modules
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import OUTSIDE_DEATH, OWN_DEATH, Incarnation, Limits, Notice
from anabranch.vats.hosts.supervised import (
    STOP,
    TICK,
    CannotStart,
    Ending,
    Heartbeat,
    Supervised,
    Supervisor,
)
from anabranch.vats.hosts.waking import Waking
from anabranch.vats.store.place import StorePlace
from anabranch.vats.supplies import Supplies

_NEXT_CALL = 0.001
"""After an answer, a call that follows this soon saves a call of Ray's."""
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
    ) -> None:
        Waking.__init__(self)
        Supervised.__init__(self, place, limits, patience, supplies)
        if on != "ray" and not isinstance(on, Ray):
            raise UsageError(f'on= takes "ray" or an engines.Ray, not {on!r:.60}.')
        self.engine, self._owns_engine = on if isinstance(on, Ray) else Ray(), on == "ray"
        self.engine.connect()
        self.ray, self._labels = self.engine._ray, labels
        self._lock = threading.RLock()
        self._actors: dict[int, Any] = {}
        self._couriers: dict[int, PacketSender] = {}
        self._machines: dict[int, str] = {}
        self._suspected: dict[str, float] = {}
        self._imported, self._modules = len(sys.modules), packed_modules()
        made = actor.actor_class(entry(actor.begin))
        made.give = self.ray.method(concurrency_group="giving")(made.give)  # type: ignore[attr-defined]
        self.actor_class = self.ray.remote(num_cpus=0, concurrency_groups={"giving": 1})(made)
        if not place.is_shared and len(self._alive()) > 1:
            self.close()
            raise UsageError(
                f"{place.home} is a folder, and this Ray has several machines. SQLite cannot be "
                "shared between them, and a lost machine would take the store with it.\nUse a "
                "postgresql:// URL. `anabranch restore FOLDER URL` moves a store there."
            )

    def default_hosts(self) -> int:
        return max(1, sum(min(4, int(n["Resources"].get("CPU", 0))) for n in self._alive()))

    def send(self, packet: Packet) -> None:
        if courier := self._couriers.get(packet.receiver):
            courier.send(packet)

    def refresh(self) -> None:
        """A host has the user's modules that were loaded when it started."""
        if self._imported != len(sys.modules) and not self.engine.private:
            self._imported, old, self._modules = len(sys.modules), self._modules, packed_modules()
            for supervisor in self.supervisors if old != self._modules else ():
                supervisor.lender.outdated = True
        super().refresh()

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    def _supervisor(self, host: int) -> Supervisor:
        return _ActorSupervisor(host, self)

    def _alive(self) -> list[dict[str, Any]]:
        return [node for node in self.ray.nodes() if node["Alive"]]

    # What supervisors call

    def choose(self, supervisor: Supervisor) -> dict[str, Any]:
        """Take the machine with the fewest hosts, if it can, one like the last."""
        needed, own = self._labels.get(supervisor.name, {}), self.ray.get_runtime_context()
        nodes = [node for node in self._alive() if needed.items() <= node["Labels"].items()]
        if not self.place.is_shared:
            nodes = [node for node in nodes if node["NodeID"] == own.get_node_id()]
        if not nodes:
            raise CannotStart(f"no machine of this Ray has the labels {dict(needed)}")
        with self._lock:
            counts = Counter(self._machines.values())

            def burden(node: dict[str, Any]) -> tuple[Any, ...]:
                cores = node["Resources"].get("CPU", 0)
                suspect = self._suspected.get(node["NodeID"], 0) > time.monotonic()
                unlike = not supervisor.labels.items() <= node["Labels"].items()
                load = (counts[node["NodeID"]] + 1) / (cores or 1)
                return suspect, not cores, unlike, load, node["NodeManagerAddress"]

            self._machines[supervisor.host] = (node := min(nodes, key=burden))["NodeID"]
        return node

    def suspect(self, host: int) -> None:
        """Make its machine the last choice for a while."""
        self._suspected[self._machines[host]] = time.monotonic() + _SUSPECT_SECONDS

    def is_machine_alive(self, host: int) -> bool:
        try:
            return any(node["NodeID"] == self._machines[host] for node in self._alive())
        except Exception:  # Ray itself is out of reach
            return False

    def connect(self, host: int, handle: Any, courier: PacketSender) -> None:
        with self._lock:
            handle.meet.remote(self._actors)
            for other in self._actors.values():
                other.meet.remote({host: handle})
            self._actors = self._actors | {host: handle}
            self._couriers[host] = courier
        self.client.reconnected(host)

    def disconnect(self, host: int) -> None:
        with self._lock:
            self._actors = {other: a for other, a in self._actors.items() if other != host}
            self._machines.pop(host, None)
            self._couriers.pop(host, None)


class _ActorSupervisor(Supervisor):
    def __init__(self, host: int, fleet: Actors) -> None:
        super().__init__(host, fleet)
        self._fleet, self._killed = fleet, False
        self._broken: list[Exception] = []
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
        start = actor.ActorStart(incarnation, fleet.place, fleet.limits, secret(), os.getcwd())
        with contextlib.ExitStack() as undo:
            undo.callback(fleet.disconnect, self.host)
            try:
                node = fleet.choose(self)
                where = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
                handle = fleet.actor_class.options(
                    scheduling_strategy=where(node["NodeID"], soft=False)
                ).remote(make_bundle(None, private=fleet.engine.private), pickle.dumps(start))
            except CannotStart:
                raise
            except Exception as error:
                raise CannotStart(f"Ray does not answer: {error}") from error
            undo.callback(_end, ray, handle)
            undo.callback(setattr, self, "pid", None)
            self.machine = node["NodeManagerAddress"]
            self.labels = {k: v for k, v in node["Labels"].items() if not k.startswith("ray.io/")}
            self._begin()
            self._broken = []
            undo.callback((courier := PacketSender(handle, self._broken.append)).close)
            try:
                fleet.connect(self.host, handle, courier)
                return self._watch(handle, courier)
            except Exception as error:
                lines = str(error).strip().splitlines() or [repr(error)]
                how = f"was lost on {self.machine}: {lines[-1].strip()[:300]}"
                died = isinstance(error, ray.exceptions.ActorDiedError)
                if died and fleet.is_machine_alive(self.host):
                    return how, OUTSIDE_DEATH
                fleet.suspect(self.host)
                return how, 0

    def _watch(self, handle: Any, courier: PacketSender) -> Ending:
        fleet, ray, stopping = self._fleet, self._fleet.ray, False
        given = handle.give.remote(courier.hand_over(0))
        while not self._killed:
            if self._broken:
                raise self._broken[0]
            if not stopping and (self.lender.retired or self._ended.is_set()):
                stopping = True
                courier.send(STOP)
            if self._is_overdue():
                blame = OWN_DEATH if self._is_in_reach() else OUTSIDE_DEATH
                fleet.suspect(self.host)
                return f"did not answer for {fleet.patience:g} s", blame
            try:
                arrivals = pickle.loads(ray.get(given, timeout=TICK))
            except ray.exceptions.GetTimeoutError:
                self._silent += TICK
                continue
            self._polled_at = time.monotonic()
            courier.hold()
            for arrival in arrivals:
                if type(arrival) is actor.Ended:
                    if arrival.blocker is None:
                        return arrival.why, OUTSIDE_DEATH
                    self.blocker = arrival.blocker
                    return arrival.why, 0  # what it was running is not at fault
                self._handle(arrival, courier)
            fleet.wake()
            given = handle.give.remote(courier.hand_over(_NEXT_CALL))
        return None, OUTSIDE_DEATH

    def _handle(self, arrival: Any, courier: PacketSender) -> None:
        if type(arrival) is Packet:
            self._fleet.client.receive(arrival)
        elif type(arrival) is Heartbeat:
            self.hear(arrival)
        elif type(arrival) is Notice:
            self._fleet.notify(arrival)
        elif type(arrival) is actor.CodeRequest:
            courier.send(actor.CodeReply(self.lender.lend(arrival.name)))
        else:
            self.pid = arrival
            self.started.set()


def _end(ray: Any, handle: Any) -> None:
    with contextlib.suppress(Exception):
        ray.kill(handle)

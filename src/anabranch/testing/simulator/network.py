"""One run of a simulated cluster: its processes, and a network that does its worst."""

import functools
from collections.abc import Callable

from anabranch.testing.simulator.process import SimulatedHost
from anabranch.testing.simulator.world import World
from anabranch.vats.core.client import Client
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import OUTSIDE_DEATH, Limits, Notice
from anabranch.vats.store.tables import Store


class Network:
    def __init__(
        self,
        world: World,
        store: Store,
        client: Client,
        limits: Limits,
        notify: Callable[[Notice], None],
        inspect: Callable[[Host], None],
    ) -> None:
        self.world, self.store, self.client, self.limits = world, store, client, limits
        self.notify, self.inspect = notify, inspect
        self.processes = [
            SimulatedHost(n, self, OUTSIDE_DEATH) for n in range(client.placement.hosts)
        ]
        self.restarts = [0] * len(self.processes)
        self._old: list[SimulatedHost] = []

    def send(self, packet: Packet) -> None:
        """Every packet takes its own time, so they overtake each other even without faults."""
        world = self.world
        if not world.strikes("lost"):
            for _ in range(1 + world.strikes("repeated")):
                typical = 0.05 if world.strikes("delayed") else 0.0005
                world.soon(functools.partial(self._deliver, packet), typical)

    def replace(self, process: SimulatedHost, blame: int) -> None:
        self._old = [old for old in (*self._old, process) if old.alive]
        self.processes[process.number] = SimulatedHost(process.number, self, blame)
        self.restarts[process.number] += 1

    def announce(self, number: int) -> None:
        """Tell the peers of a new host, unless that is lost too."""
        if not self.world.strikes("lost"):
            self.client.reconnected(number)
            for process in self.processes:
                if process.number != number:
                    process.post(lambda host: host.reconnected(number))

    def _deliver(self, packet: Packet) -> None:
        if packet.receiver < 0:
            self.client.receive(packet)
            return
        for process in (self.processes[packet.receiver], *self._old):
            if process.number == packet.receiver and process.alive:
                process.receive(packet)

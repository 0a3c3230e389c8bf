"""Connect a simulated cluster's client and hosts. Packets get lost, repeated and delayed."""

import functools
from collections.abc import Callable
from typing import Protocol

from anabranch.testing.simulator.world import World
from anabranch.vats.core.client import Client
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Packet


class AttachedHost(Protocol):
    number: int
    alive: bool

    def post(self, action: Callable[[Host], None]) -> None:
        """Have the process do this to its host, when it next takes input."""

    def kill(self) -> None: ...


class Network:
    def __init__(self, world: World, client: Client, owner: int) -> None:
        self._world, self.client, self.owner = world, client, owner
        self.processes: dict[int, AttachedHost] = {}
        """The latest process of each host."""
        self.restarts = [0] * client.placement.hosts
        self._replaced: list[AttachedHost] = []
        """Earlier processes that may still be running. They get packets too."""

    def attach(self, process: AttachedHost) -> None:
        if previous := self.processes.get(process.number):
            self._replaced = [old for old in (*self._replaced, previous) if old.alive]
            self.restarts[process.number] += 1
        self.processes[process.number] = process

    def send(self, packet: Packet) -> None:
        """Every packet takes its own time, so they overtake each other even without faults."""
        world = self._world
        if not world.strikes("lost"):
            for _ in range(1 + world.strikes("repeated")):
                typical = 0.05 if world.strikes("delayed") else 0.0005
                world.soon(functools.partial(self._deliver, packet), typical)

    def announce(self, number: int) -> None:
        """Tell the peers of a new host, unless that is lost too."""
        if not self._world.strikes("lost"):
            self.client.reconnected(number)
            for process in self.processes.values():
                if process.number != number:
                    process.post(lambda host: host.reconnected(number))

    def _deliver(self, packet: Packet) -> None:
        if packet.receiver < 0:
            self.client.receive(packet)
            return
        for process in (self.processes[packet.receiver], *self._replaced):
            if process.number == packet.receiver and process.alive:
                process.post(lambda host: host.receive(packet))

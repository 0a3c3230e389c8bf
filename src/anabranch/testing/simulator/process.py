"""A simulated host process. It is the real `Host`, and can die or freeze between any two acts."""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from anabranch.vats.core.effects import perform
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.outcomes import Fatal
from anabranch.vats.core.records import (
    BLAME_LIMIT,
    OUTSIDE_DEATH,
    OWN_DEATH,
    Effect,
    Incarnation,
    Notice,
)
from anabranch.vats.store.tables import Replaced

if TYPE_CHECKING:
    from anabranch.testing.simulator.network import Network

_SLACK = 1e-6
"""More than the rounding of a time since 1970, so that a host never wakes just too early."""


class Crash(Fatal):
    """Raise it in a turn or an effect to kill the simulated host, as `os._exit` would."""


class SimulatedHost:
    def __init__(self, number: int, network: "Network", blame: int) -> None:
        self.number, self._network, self._world = number, network, network.world
        self.alive, self.replaced = True, False
        self.host: Host | None = None
        self._inbox: deque[Callable[[Host], None]] = deque()
        self._acts = self._run_host(blame)
        self._idle, self._turn = False, 0
        self._schedule(self._world.random.expovariate(1 / 0.005))

    def receive(self, packet: Packet) -> None:
        self.post(lambda host: host.receive(packet))

    def post(self, news: Callable[[Host], None]) -> None:
        self._inbox.append(news)
        if self._idle:
            self._idle = False
            self._schedule(None)

    def kill(self, blame: int = OUTSIDE_DEATH) -> None:
        self.alive = False
        self._be_replaced(blame)

    def _be_replaced(self, blame: int) -> None:
        if not self.replaced:
            self.replaced = True
            self._network.replace(self, blame)

    def _schedule(self, seconds: float | None) -> None:
        self._turn += 1
        act = functools.partial(self._act, self._turn)
        self._world.soon(act, 0.0002) if seconds is None else self._world.after(seconds, act)

    def _act(self, turn: int) -> None:
        if turn != self._turn or not self.alive:
            return
        world, self._idle = self._world, False
        if world.strikes("crashed" if self.host else "crashed in recovery"):
            self.kill()
        elif self.host and not self.replaced and world.strikes("suspended"):
            self._be_replaced(OUTSIDE_DEATH)
            self._schedule(world.random.expovariate(1 / 0.02))
        else:
            try:
                self._schedule(next(self._acts))
            except Replaced:
                world.struck["old host refused"] += 1
                self.kill()
            except Crash:
                self.kill(OWN_DEATH)

    def _run_host(self, blame: int) -> Iterator[float | None]:
        """Pauses after each act, for a moment or for the seconds that it gives."""
        network, world, store = self._network, self._world, self._network.store
        claimed = store.claim(self.number, network.client.address, self._fair(blame))
        yield None
        client, salt = network.client, f"{world.random.getrandbits(64):016x}"
        incarnation = Incarnation(
            client.home, self.number, client.placement, client.address, *claimed, salt
        )
        self.host = host = Host(incarnation, store, world.clock, network.limits)
        network.announce(self.number)
        while True:
            while self._inbox:
                self._inbox.popleft()(host)
            if commit := host.work():
                network.inspect(host)
                yield from self._emit(host)
                yield None
                while True:
                    if not world.strikes("commit failed"):
                        store.commit(commit)
                        if not world.strikes("commit in doubt"):
                            break
                    yield None
                yield None
                host.committed()
            yield from self._emit(host)
            if self.replaced and not world.faults:
                raise Replaced
            self._idle = not self._inbox
            yield (host.delay() + _SLACK) if self._idle else None

    def _emit(self, host: Host) -> Iterator[None]:
        for output in host.take_output():
            if isinstance(output, Effect):
                self._world.soon(functools.partial(self._perform, output), 0.005)
            elif isinstance(output, Notice):
                self._network.notify(output)
            else:
                self._network.send(output)
                yield None

    def _perform(self, effect: Effect) -> None:
        if self.alive:
            try:
                finished = perform(effect, self._network.client.home)
            except Crash:
                self.kill(OWN_DEATH)
            else:
                self._world.soon(lambda: self.post(lambda host: host.finish(finished)))

    def _fair(self, blame: int) -> int:
        """The simulator's own crashes come so thick that they could convict the innocent."""
        query = self._network.store.database.query
        [(attempts,)] = query("SELECT attempts FROM hosts WHERE host = ?", self.number)
        [(effects,)] = query("SELECT MAX(blame) FROM effects WHERE host = ?", self.number)
        worst = max([effects or 0, *json.loads(attempts or "[0, {}]")[1].values()])
        return 0 if blame == OUTSIDE_DEATH and worst >= BLAME_LIMIT - 2 * OWN_DEATH - 1 else blame

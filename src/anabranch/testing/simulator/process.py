"""A simulated host process. It is the real `Host`, and can die or freeze between any two steps."""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anabranch.testing.simulator.network import Network
from anabranch.testing.simulator.stand_ins import StandInCall, StandIns
from anabranch.testing.simulator.world import World
from anabranch.vats.core.host import Host
from anabranch.vats.core.outcomes import Fatal
from anabranch.vats.core.performing import perform
from anabranch.vats.core.records import (
    BLAME_LIMIT,
    OUTSIDE_DEATH,
    OWN_DEATH,
    Effect,
    Incarnation,
    Limits,
    Notice,
)
from anabranch.vats.store.tables import Replaced, Store

_SLACK = 1e-6
"""More than the rounding of a time since 1970, so that a host never wakes just too early."""


class Crash(Fatal):
    """Raise it in a turn or an effect to kill the simulated host, as `os._exit` would."""


class SimulatedCluster(NamedTuple):
    """What the hosts of one run share."""

    world: World
    network: Network
    store: Store
    limits: Limits
    before_commit: Callable[[Host], None]
    stand_ins: StandIns


class SimulatedHost:
    """It attaches itself to the network, and starts its successor when it dies or is suspended."""

    def __init__(self, number: int, cluster: SimulatedCluster, blame: int = OUTSIDE_DEATH) -> None:
        self.number, self._cluster = number, cluster
        self._network, self._world = cluster.network, cluster.world
        self.alive, self.replaced = True, False
        self.host: Host | None = None
        self._inbox: deque[Callable[[Host], None]] = deque()
        self._steps = self._run_host(blame)
        self._idle = False
        self._latest_event = 0
        """Scheduling an event cancels the earlier ones."""
        self._network.attach(self)
        self._schedule(self._world.random.expovariate(1 / 0.005))

    def post(self, action: Callable[[Host], None]) -> None:
        self._inbox.append(action)
        if self._idle:
            self._idle = False
            self._schedule(None)

    def kill(self, blame: int = OUTSIDE_DEATH) -> None:
        self.alive = False
        self._start_successor(blame)

    def _start_successor(self, blame: int) -> None:
        if not self.replaced:
            self.replaced = True
            SimulatedHost(self.number, self._cluster, blame)

    def _schedule(self, seconds: float | None) -> None:
        self._latest_event += 1
        step = functools.partial(self._step, self._latest_event)
        if seconds is None:
            self._world.soon(step, 0.0002)
        else:
            self._world.after(seconds, step)

    def _step(self, event: int) -> None:
        if event != self._latest_event or not self.alive:
            return
        world = self._world
        self._idle = False
        if world.strikes("crashed" if self.host else "crashed in recovery"):
            self.kill()
        elif self.host and not self.replaced and world.strikes("suspended"):
            self._start_successor(OUTSIDE_DEATH)
            self._schedule(world.random.expovariate(1 / 0.02))
        else:
            try:
                self._schedule(next(self._steps))
            except Replaced:
                world.struck["old host refused"] += 1
                self.kill()
            except Crash:
                self.kill(OWN_DEATH)

    def _run_host(self, blame: int) -> Iterator[float | None]:
        """Pauses after each step, for a moment or for the seconds that it gives."""
        network, world, store = self._network, self._world, self._cluster.store
        claimed = store.claim(self.number, network.owner, self._capped_blame(blame))
        yield None
        client, salt = network.client, f"{world.random.getrandbits(64):016x}"
        incarnation = Incarnation(
            client.home, self.number, client.placement, network.owner, *claimed, salt
        )
        self.host = host = Host(incarnation, store, world.clock, self._cluster.limits)
        network.announce(self.number)
        while True:
            while self._inbox:
                self._inbox.popleft()(host)
            if commit := host.work():
                self._cluster.before_commit(host)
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
                if commit.dropped_tables or commit.destroyed:
                    store.tidy(idle=False)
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
                self._network.client.driver.notify(output)
            else:
                self._network.send(output)
                yield None

    def _perform(self, effect: Effect) -> None:
        if self.alive:
            call = StandInCall(self._cluster.stand_ins)
            try:
                finished = perform(effect, self._network.client.home, stand_in=call.replace)
            except Crash:
                self.kill(OWN_DEATH)
            else:
                seconds = call.seconds + self._world.random.expovariate(1 / 0.0005)
                self._world.after(seconds, lambda: self.post(lambda host: host.finish(finished)))

    def _capped_blame(self, blame: int) -> int:
        """Stop blaming calls for injected crashes near the limit. These crashes are so frequent
        that a harmless call could otherwise fail with `PoisonError`."""
        query = self._cluster.store.database.query
        [(attempts,)] = query("SELECT attempts FROM hosts WHERE host = ?", self.number)
        [(effects,)] = query("SELECT MAX(blame) FROM effects WHERE host = ?", self.number)
        blame_of_messages = json.loads(attempts or "[0, {}]")[1]
        worst = max([effects or 0, *blame_of_messages.values()])
        is_near_limit = worst >= BLAME_LIMIT - 2 * OWN_DEATH - 1
        return 0 if blame == OUTSIDE_DEATH and is_near_limit else blame

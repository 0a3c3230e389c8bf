"""Drive the simulator's client. Where a real client would wait, this runs the world's events."""

import math
from collections.abc import Callable

from anabranch.base.errors import StuckError
from anabranch.testing.simulator.network import Network
from anabranch.testing.simulator.world import World
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.pending import Pending, awaited_vat, is_settled
from anabranch.vats.core.records import NEVER_DUE, Notice
from anabranch.vats.owner import Owner
from anabranch.vats.store.tables import Store

_QUIET_SECONDS = 0.5
"""With no event for this long, a wait checks whether it is stuck."""
_BUSY_STEPS = 2000
"""It also checks after this many steps, since a job on endless input is never quiet."""


class SimulatedDriver:
    """Implements `Driver`."""

    network: Network
    """The simulator sets a new one whenever it starts the hosts."""

    def __init__(
        self,
        owner: Owner,
        world: World,
        store: Store,
        max_steps: int,
        notify: Callable[[Notice], None],
    ) -> None:
        self._owner, self._world, self._store = owner, world, store
        self._max_steps, self._notify = max_steps, notify
        self._callbacks: list[Callable[[], None]] = []

    def send(self, packet: Packet) -> None:
        self.network.send(packet)

    def notify(self, notice: Notice) -> None:
        self._notify(notice)

    def defer(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def wake(self) -> None:
        """Nothing sleeps."""

    def block(self, ready: Callable[[], object], vat: int, seconds: float | None = None) -> None:
        owner = self._owner
        client = owner.open_client()

        def raise_if_stuck() -> None:
            owner.raise_if_held(vat)
            timers = self._store.database.query(
                "SELECT 1 FROM timers WHERE due < ? LIMIT 1", NEVER_DUE
            )
            waits_for_time = seconds is not None or timers or client.deadline() != math.inf
            if not waits_for_time and self.is_quiet():
                raise StuckError(f"Nothing is left that could resolve it.\n{owner.status()}")

        client.flush()
        until = self._world.ticks + (math.inf if seconds is None else seconds)
        self.run(ready, until, raise_if_stuck)
        if not ready():
            raise owner.timeout_error(seconds or 0)

    async def arrival(self, promise: Pending, seconds: float = math.inf) -> None:
        timeout = None if seconds == math.inf else seconds
        self.block(lambda: is_settled(promise), awaited_vat(promise), timeout)

    def run(
        self,
        ready: Callable[[], object],
        until: float,
        raise_if_stuck: Callable[[], None] = lambda: None,
    ) -> None:
        """Run events and callbacks until `ready()`, or until the clock reaches `until`."""
        world, client = self._world, self.network.client
        for step in range(1, self._max_steps + 1):
            while self._callbacks:
                self._callbacks.pop(0)()
            if ready():
                return
            deadline, event = client.deadline(), world.next_event()
            earliest = min(deadline, event)
            if earliest > world.ticks + _QUIET_SECONDS or not step % _BUSY_STEPS:
                raise_if_stuck()
            if earliest > until:
                world.ticks = max(world.ticks, until)
                return
            if deadline <= event:
                world.ticks = max(world.ticks, deadline)
                client.attend()
            else:
                world.step()
        status = self._owner.status()
        raise StuckError(f"The simulator gave up after {self._max_steps:,} steps.\n{status}")

    def is_quiet(self) -> bool:
        """Is no message, callback or effect left? Later timers do not count."""
        client, store = self.network.client, self._store
        if client.uncommitted() or self._callbacks or store.is_moving(self._world.clock.now()):
            return False
        sent = dict(store.database.query("SELECT host, sent FROM lanes WHERE peer < 0"))
        received = client.received()
        if any(received[host] != count for host, count in sent.items()):
            return False
        return not store.database.query("SELECT 1 FROM effects LIMIT 1")

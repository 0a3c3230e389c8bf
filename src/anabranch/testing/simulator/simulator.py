"""A cluster for tests. Time passes only while the test waits, and a seed repeats a run exactly."""

import itertools
import math
import os
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import StuckError
from anabranch.testing.simulator.aliases import check_aliases
from anabranch.testing.simulator.network import Network
from anabranch.testing.simulator.world import World
from anabranch.vats.core.client import Client
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Packet, Placement, host_name
from anabranch.vats.core.pending import Pending, awaited_vat, is_settled
from anabranch.vats.core.records import Notice
from anabranch.vats.hosts.session import log
from anabranch.vats.owner import Labels, Owner
from anabranch.vats.references import clients
from anabranch.vats.status import HostInfo, Status, read_status
from anabranch.vats.store.sqlite import SQLite
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import Supplies, by_home

_numbers = itertools.count(1)
_LULL = 0.5
"""With no event for this many seconds, a wait asks whether it is in vain."""
_BUSY_STEPS = 2000
"""It also asks after this many, since a job on endless input has no lull."""


class Simulator(Owner):
    """Stands in for `ab.Cluster`, and is its client's driver.

    Without a `seed` it takes `ANABRANCH_SEED`, or a random one. A wait that takes more than
    `max_steps` events fails. Leaving the `with` block calls `drain`, and an error that leaves it
    gains a note of the seed.
    """

    simulated, poll_seconds = True, 0.0

    def __init__(
        self,
        seed: int | None = None,
        *,
        hosts: int = 3,
        faults: bool = True,
        check_aliases: bool = True,
        keep_once: float = 24 * 3600,
        max_steps: int = 1_000_000,
        labels: Labels | None = None,
    ) -> None:
        super().__init__(labels)
        if seed is None:
            seed = int(os.environ.get("ANABRANCH_SEED") or random.SystemRandom().randrange(1 << 32))
        require_count("seed", seed, 0)
        self.seed = seed
        self.log: list[str] = []
        """What the cluster has logged."""
        self._world = World(seed, faults)
        self._limits = self._world.limits(require_seconds("keep_once", keep_once))
        self._check_aliases, self._max_steps = check_aliases, max_steps
        self._home = f"simulator {next(_numbers)}"
        self._store = Store(SQLite(None))
        self._callbacks: list[Callable[[], None]] = []
        self._start(hosts)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.drain()
        except BaseException as failure:
            error = failure
            raise
        finally:
            if error is not None:
                error.add_note(f"To repeat this run: Simulator(seed={self.seed})")
            self.close()

    @property
    def faults(self) -> bool:
        """Set it to stop or start the faults."""
        return self._world.faults

    @faults.setter
    def faults(self, on: bool) -> None:
        self._world.faults = on

    @property
    def struck(self) -> Counter[str]:
        """How often each fault has struck."""
        return self._world.struck

    def advance(self, seconds: float) -> None:
        """Let time pass."""
        self.open_client()
        until = self._world.ticks + require_seconds("seconds", seconds)
        self._client.flush()
        self._run(lambda: False, until, lambda: None)

    def drain(self) -> None:
        """Stop the faults, and run until no message or effect is left. Later timers stay."""
        self.open_client()
        self.faults, before = False, self._world.ticks
        self._client.flush()
        try:
            self._run(self._is_quiet, math.inf, lambda: None)
        except StuckError as error:
            waited = self._world.ticks - before
            raise StuckError(
                f"It did not drain, {waited:,.0f} s after the faults. {error}"
            ) from None

    def crash(self) -> None:
        """Kill every host now. They start again by themselves, with the code as it then is."""
        for process in list(self._network.processes):
            process.kill()

    def restart(self, hosts: int | None = None) -> None:
        """Kill the whole program and start it again. References last, but promises do not."""
        self.open_client().close()
        self._world.forget_events()
        self._start(self._client.placement.hosts if hosts is None else hosts)

    def scale(self, hosts: int) -> None:
        """As `Cluster.scale`, but the hosts get no time for a last commit."""
        client = self.open_client()
        require_count("hosts", hosts, 1)
        progress = self._store.halt(client.address)
        self._store.rescale(client.address, Placement(hosts))
        client.relocate(Placement(hosts), progress)
        self._world.forget_events()
        self._connect()

    def hosts(self) -> list[HostInfo]:
        restarts = enumerate(self._network.restarts)
        return self._labelled(
            [HostInfo(host_name(n), os.getpid(), "simulated", {}, r) for n, r in restarts]
        )

    def status(self) -> Status:
        word = {"pid": os.getpid(), "hosts": list(map(asdict, self.hosts()))}
        return read_status(self._store, self._home, word, self._world.clock.now())

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            del clients[self._home], by_home[self._home]
            self._client.close()
            self._world.forget_events()
            self._store.database.close()

    def _start(self, hosts: int) -> None:
        require_count("hosts", hosts, 1)
        world, placement = self._world, Placement(hosts)
        epoch = self._store.begin_run(placement)
        driver = _SimulatedDriver(self)
        self._client = Client(self._home, epoch, placement, world.clock, self._limits, driver)
        self._connect()
        self._unwritten.clear()
        clients[self._home], by_home[self._home] = self._client, Supplies()

    def _connect(self) -> None:
        client = self._client
        self._network = Network(
            self._world, self._store, client, self._limits, client.driver.notify, self._inspect
        )

    def _inspect(self, host: Host) -> None:
        for vat in host.loaded.touched.values() if self._check_aliases else ():
            check_aliases(vat)

    def _run(self, ready: Callable[[], object], until: float, in_vain: Callable[[], None]) -> None:
        world, client = self._world, self._client
        for step in range(1, self._max_steps + 1):
            while self._callbacks:
                self._callbacks.pop(0)()
            if ready():
                return
            deadline, event = client.deadline(), world.next_event()
            if min(deadline, event) > world.ticks + _LULL or not step % _BUSY_STEPS:
                in_vain()
            if min(deadline, event) > until:
                world.ticks = max(world.ticks, until)
                return
            if deadline <= event:
                world.ticks = max(world.ticks, deadline)
                client.attend()
            else:
                world.step()
        raise StuckError(f"The simulator gave up after {self._max_steps:,} steps.\n{self.status()}")

    def _is_quiet(self) -> bool:
        client = self._client
        if (
            client.uncommitted()
            or self._callbacks
            or self._store.is_moving(self._world.clock.now())
        ):
            return False
        query = self._store.database.query
        sent = dict(query("SELECT host, sent FROM lanes WHERE peer < 0"))
        received = client.received()
        return all(received[host] == n for host, n in sent.items()) and not query(
            "SELECT 1 FROM effects LIMIT 1"
        )


class _SimulatedDriver:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    def send(self, packet: Packet) -> None:
        self._simulator._network.send(packet)

    def notify(self, notice: Notice) -> None:
        if not (notice.once and notice.text in self._simulator.log):
            self._simulator.log.append(notice.text)
            log.log(notice.level, "%s", notice.text)

    def defer(self, callback: Callable[[], None]) -> None:
        self._simulator._callbacks.append(callback)

    def wake(self) -> None:
        """Nothing sleeps."""

    def block(self, ready: Callable[[], object], vat: int, seconds: float | None = None) -> None:
        simulator = self._simulator
        client = simulator.open_client()

        def in_vain() -> None:
            simulator.raise_if_held(vat)
            timers = simulator._store.database.query("SELECT 1 FROM timers LIMIT 1")
            if (
                seconds is None
                and not timers
                and client.deadline() == math.inf
                and simulator._is_quiet()
            ):
                raise StuckError(f"Nothing is left that could resolve it.\n{simulator.status()}")

        client.flush()
        simulator._run(
            ready, simulator._world.ticks + (math.inf if seconds is None else seconds), in_vain
        )
        if not ready():
            raise simulator.timeout_error(seconds or 0)

    async def arrival(self, promise: Pending, seconds: float = math.inf) -> None:
        self.block(
            lambda: is_settled(promise),
            awaited_vat(promise),
            None if seconds == math.inf else seconds,
        )

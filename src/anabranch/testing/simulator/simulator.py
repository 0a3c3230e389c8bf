"""A cluster for tests. Time passes only while the test waits, and a seed repeats a run exactly."""

import contextlib
import itertools
import math
import os
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import StuckError, UsageError
from anabranch.base.sizes import parse_size
from anabranch.testing.simulator.aliases import check_aliases
from anabranch.testing.simulator.driver import SimulatedDriver
from anabranch.testing.simulator.network import Network
from anabranch.testing.simulator.process import SimulatedCluster, SimulatedHost
from anabranch.testing.simulator.stand_ins import StandIns, key_of
from anabranch.testing.simulator.world import World
from anabranch.vats.core.client import Client
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Placement, host_name
from anabranch.vats.core.records import Notice
from anabranch.vats.naming import Names
from anabranch.vats.owner import Labels, Owner
from anabranch.vats.references import clients
from anabranch.vats.status import HostInfo, Status, read_status
from anabranch.vats.store.sqlite import SQLite
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import Supplies, by_home

_numbers = itertools.count(1)


class Simulator(Owner):
    """Stands in for `ab.Cluster`, and is its client's driver.

    Without a `seed` it takes `ANABRANCH_SEED`, or a random one. A wait that takes more than
    `max_steps` events fails. Leaving the `with` block calls `drain`, and an error that leaves it
    gains a note of the seed. `memory` may be tiny, so that a small test has its state in pages.
    """

    simulated, poll_seconds = True, 0.0
    _owner: int
    """The address of the owner's client, which is the test's own until `fail_over`."""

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
        memory: int | str | None = None,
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
        if memory is not None:
            self._limits = replace(self._limits, memory=parse_size("memory", memory))
        self._check_aliases = check_aliases
        self._stand_ins: StandIns = {}
        self._home = f"simulator {next(_numbers)}"
        self._store = Store(SQLite(None))
        self._driver = SimulatedDriver(self, self._world, self._store, max_steps, self._notify)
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
        self._driver.run(lambda: False, until)

    def drain(self) -> None:
        """Stop the faults, and run until no message or effect is left. Later timers stay."""
        self.open_client()
        self.faults = False
        before = self._world.ticks
        self._client.flush()
        try:
            self._driver.run(self._driver.is_quiet, math.inf)
        except StuckError as error:
            waited = self._world.ticks - before
            raise StuckError(
                f"It did not drain, {waited:,.0f} s after the faults. {error}"
            ) from None

    def stand_in(
        self, function: Callable[..., Any], replacement: Callable[..., Any], *, seconds: float = 0
    ) -> None:
        """From now on, run `replacement` for each effect of `function`, under that one's policy.

        It may be any callable, such as a lambda or a mock. Each call takes `seconds` of fake time.
        """
        if not (callable(function) and callable(replacement)):
            raise UsageError("stand_in takes an effect's function, and what to call in its place.")
        self._stand_ins[key_of(function)] = replacement, require_seconds("seconds", seconds)

    def crash(self) -> None:
        """Kill every host now. They start again by themselves, with the code as it then is."""
        for process in list(self._driver.network.processes.values()):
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
        if self._owner != client.address:
            self.fail_over(hosts)
            return
        progress = self._store.halt(client.address)
        self._store.rescale(client.address, Placement(hosts))
        client.relocate(Placement(hosts), progress)
        self._world.forget_events()
        self._start_hosts()

    def fail_over(self, hosts: int | None = None) -> None:
        """Kill the store's owner, and have a standby with the same code take over. The test is an
        attached process from now on, so its calls under way are applied once and answered."""
        client, store = self.open_client(), self._store
        placement = client.placement if hosts is None else Placement(hosts)
        require_count("hosts", placement.hosts, 1)
        if self._owner == client.address:
            store.add_client("", -client.address)
        layout, self._owner = store.layout(), -store.begin_run(placement)
        if store.layout() != layout:
            received = store.moved_lanes(client.address, layout)
            client.relocate(placement, {host: (count, []) for host, count in received.items()})
        self._world.forget_events()
        self._start_hosts()

    def reading(self) -> contextlib.AbstractContextManager[Store]:
        return contextlib.nullcontext(self._store)

    def hosts(self) -> list[HostInfo]:
        restarts = enumerate(self._driver.network.restarts)
        return self._labelled(
            [HostInfo(host_name(n), os.getpid(), "simulated", {}, r) for n, r in restarts]
        )

    def status(self) -> Status:
        info = {"pid": os.getpid(), "hosts": list(map(asdict, self.hosts()))}
        return read_status(self._store, self._home, info, self._world.clock.now())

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
        for client in self._store.clients():
            self._store.remove_client(client)
        epoch = self._store.begin_run(placement)
        self._owner = -epoch
        self._client = Client(self._home, epoch, placement, world.clock, self._limits, self._driver)
        self._start_hosts()
        self._names = Names(self._client, self.reading)
        clients[self._home], by_home[self._home] = self._client, Supplies()

    def _start_hosts(self) -> None:
        network = self._driver.network = Network(self._world, self._client, self._owner)
        cluster = SimulatedCluster(
            self._world, network, self._store, self._limits, self._inspect, self._stand_ins
        )
        for number in range(self._client.placement.hosts):
            SimulatedHost(number, cluster)

    def _notify(self, notice: Notice) -> None:
        if notice.payload is None and not (notice.once and notice.text in self.log):
            self.log.append(notice.text)
        self.notices.notify(notice)

    def _inspect(self, host: Host) -> None:
        if self._check_aliases:
            for vat in host.loaded.touched.values():
                check_aliases(vat)

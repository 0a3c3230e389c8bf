"""What fleets of separate processes share: a thread for each host, which restarts it."""

import contextlib
import logging
import socket
import threading
import time
from typing import NamedTuple

from anabranch.base import retrying
from anabranch.base.errors import StoreError, StoreInUseError
from anabranch.base.system import logs
from anabranch.shipping.snapshots import SourceSnapshot
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import host_name
from anabranch.vats.core.records import OUTSIDE_DEATH, Incarnation, Limits, Notice
from anabranch.vats.hosts.code import HostCode, check_code
from anabranch.vats.hosts.loop import Heartbeat
from anabranch.vats.hosts.runner import Meters, claim
from anabranch.vats.status import HostInfo
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import Supplies

TICK = 0.1
"""The seconds between a supervisor's checks of its host."""
_SLOW_SECONDS = 3.0
_STARTING_SECONDS = 30.0
_MAX_FAILED_STARTS = 5


class Ending(NamedTuple):
    """How an incarnation of a host ended."""

    how: str | None
    """Such as "was suspended". None after a clean stop."""
    blame: int
    """How strongly that points at the work that the host was doing."""


class CannotStart(Exception):
    """There is nowhere for the host to run."""


class Supervised:
    """Implements part of `Fleet`."""

    def __init__(
        self,
        place: StorePlace,
        limits: Limits,
        patience: float,
        supplies: Supplies,
        sources: SourceSnapshot,
    ) -> None:
        self.place, self.limits, self.supplies = place, limits, supplies
        self.patience = patience
        """The seconds of silence after which a host is replaced."""
        self.sources, self._log_levels = sources, logs.levels()
        self.supervisors: list[Supervisor] = []
        self.lost_store: Exception | None = None

    def start(self, client: Client) -> None:
        self.client, self.notify = client, client.driver.notify
        self.supervisors = list(map(self._supervisor, range(client.placement.hosts)))
        for supervisor in self.supervisors:
            supervisor.thread.start()
        for supervisor in self.supervisors:
            supervisor.started.wait()

    def _supervisor(self, host: int) -> "Supervisor":
        raise NotImplementedError

    def step(self, seconds: float) -> None:
        raise NotImplementedError

    def stop(self, seconds: float) -> None:
        try:
            for supervisor in self.supervisors:
                supervisor.stop()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and any(s.is_running for s in self.supervisors):
                self.step(0.005)
            self.step(0)
        finally:
            for supervisor in self.supervisors:
                supervisor.kill()
            for supervisor in self.supervisors:
                if supervisor.is_running:
                    supervisor.thread.join()

    def attach(self, client: int, host: int, connection: socket.socket) -> bool:
        return False

    def check(self, name: str, code: object) -> None:
        check_code(name, code)

    def tell(self, host: int, note: object) -> None:
        """Send a host something that is not part of the protocol."""
        raise NotImplementedError

    def share_log_levels(self) -> None:
        if (levels := logs.levels()) != self._log_levels:
            self._log_levels = levels
            for supervisor in self.supervisors:
                self.tell(supervisor.host, levels)

    def refresh(self) -> None:
        self.share_log_levels()
        if self.sources.update():
            for supervisor in self.supervisors:
                supervisor.code.lacks_modules = True
        for supervisor, code in self._restart_stale():
            while supervisor.code is code and not supervisor.blocker and supervisor.is_running:
                time.sleep(0.01)

    def _restart_stale(self) -> list[tuple["Supervisor", HostCode]]:
        stale = [(s, code) for s in self.supervisors if (code := s.code).is_stale()]
        for supervisor, code in stale:
            supervisor.restart(code)
        return stale

    def has_new_code(self) -> bool:
        self._restart_stale()
        answers = [supervisor.code.has_new_code() for supervisor in self.supervisors]
        return any(answers)  # each is asked, so that each reports its new code only once

    def hosts(self) -> list[HostInfo]:
        return [supervisor.info() for supervisor in self.supervisors]

    def meters(self) -> list[Meters]:
        return [supervisor.meters for supervisor in self.supervisors]

    def blocker(self, host: int) -> str | None:
        supervisors = self.supervisors
        return supervisors[host].blocker if 0 <= host < len(supervisors) else None


class Supervisor:
    """A thread of the owner. It also answers its host's requests for code."""

    def __init__(self, host: int, fleet: Supervised) -> None:
        self.host, self.name = host, host_name(host)
        self.code = HostCode(fleet.supplies)
        self.meters = Meters()
        self.blocker: str | None = None
        """What stops the host until somebody mends it."""
        self.pid: int | None = None
        self.machine = ""
        self.labels: dict[str, str] = {}
        self.started = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"anabranch-{self.name}", daemon=True)
        self._supervised, self._starts = fleet, 0
        self._silent = 0.0
        """Counted in ticks, so that time in which the owner was suspended is left out."""
        self._heard = False
        self._ended = threading.Event()

    @property
    def is_running(self) -> bool:
        return self.thread.is_alive()

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._silent = 0.0
        self._heard = True
        self.blocker, self.meters = heartbeat.trouble, heartbeat.meters

    def info(self) -> HostInfo:
        trouble = self.blocker
        if trouble is None and self._heard and self._silent > _SLOW_SECONDS:
            trouble = f"it has not answered for {self._silent:.0f} s: {self._why_silent()}"
        restarts = max(0, self._starts - 1)
        return HostInfo(self.name, self.pid, self.machine, self.labels, restarts, trouble)

    def stop(self) -> None:
        """Have the host make its last commit and exit."""
        self._ended.set()

    def restart(self, code: HostCode) -> None:
        """Have the host that holds this code stop cleanly, and another start."""
        code.needs_restart = True

    def kill(self) -> None:
        raise NotImplementedError

    def _run_host(self, incarnation: Incarnation) -> Ending:
        """Start the host, and watch it until it ends."""
        raise NotImplementedError

    def _why_silent(self) -> str:
        return "a turn is running long"

    def _begin(self) -> None:
        self.code = HostCode(self._supervised.supplies)
        self._silent = 0.0
        self._starts += 1

    def _should_stop_host(self) -> bool:
        return self.code.needs_restart or self._ended.is_set()

    def _is_overdue(self) -> bool:
        patience = self._supervised.patience
        return self._silent > (patience if self._heard else max(patience, _STARTING_SECONDS))

    def _run(self) -> None:
        blame, pause, failed_starts = OUTSIDE_DEATH, 0.0, 0
        while not self._ended.wait(pause):
            self._heard = False
            try:
                how, blame = self._run_host(self._claim(blame))
            except StoreInUseError as error:
                self._supervised.lost_store, self.blocker = error, str(error)
                self.started.set()
                return
            except (StoreError, OSError, CannotStart) as error:
                how, self.blocker = f"cannot start: {error}", str(error)
            failed_to_start = how and not self._heard and "SIGKILL" not in how
            failed_starts = failed_starts + 1 if failed_to_start else 0
            if failed_starts > _MAX_FAILED_STARTS and not self.blocker:
                self.blocker = f"each time it is started, it {how}"
            self.started.set()
            if how and not self._ended.is_set() and pause < retrying.HOST.longest:
                text = f"{self.name} {how.rstrip('.')}. Starting another."
                self._supervised.notify(Notice(logging.WARNING, text))
            # A host that dies in a turn is replaced at once. One that cannot start is not.
            pause = retrying.HOST.longer(pause) if self.blocker else 0.0

    def _claim(self, blame: int) -> Incarnation:
        fleet, client = self._supervised, self._supervised.client
        with contextlib.closing(fleet.place.open()) as database:
            store, home = Store(database), fleet.place.home
            return claim(store, home, self.host, client.placement, client.address, blame)

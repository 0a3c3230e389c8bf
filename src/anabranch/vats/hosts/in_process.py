"""`hosts=0`: one host in the owner's process. A thread that waits for a promise runs the turns."""

import os
import platform
import socket
import sys
import threading
import time
from collections import deque

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet, host_name
from anabranch.vats.core.records import OUTSIDE_DEATH, Limits, Notice
from anabranch.vats.hosts.runner import Meters, Runner, claim
from anabranch.vats.status import HostInfo
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

_HEAD_START = 0.01
"""For the caller to reach `ab.wait`, so that turns run in its thread, where pdb is."""


class InProcessHost:
    """Implements `Fleet`."""

    lost_store: Exception | None = None

    def __init__(self, place: StorePlace, limits: Limits) -> None:
        self._home, self._limits = place.home, limits
        self._store = Store(place.open("host-0 ", place.grace))
        self._inbox: deque[Packet] = deque()
        self._woken = threading.Event()
        self._runner: Runner | None = None
        self._starts = 0
        self._ready_at = 0.0
        self._definitions = self._count_definitions()

    def default_hosts(self) -> int:
        return 0

    def start(self, client: Client) -> None:
        self._client = client
        self._start_host()

    def send(self, packet: Packet) -> None:
        self._inbox.append(packet)
        self._woken.set()

    def wait_for_work(self, seconds: float) -> None:
        if self._woken.wait(min(seconds, self._ready_at - time.monotonic())):
            time.sleep(_HEAD_START)

    def step(self, seconds: float) -> None:
        self._woken.wait(min(seconds, self._ready_at - time.monotonic()))
        self._woken.clear()
        runner = self._runner or self._start_host()
        try:
            while self._inbox and runner.trouble is None:
                runner.host.receive(self._inbox.popleft())
            runner.step()
            self._ready_at = time.monotonic() + runner.delay()
        except BaseException:  # Ctrl-C, or quitting pdb, in a turn: it is taken as a crash
            runner.close()
            self._runner, self._ready_at = None, time.monotonic() + 1
            raise

    def wake(self) -> None:
        self._woken.set()

    def attach(self, client: int, host: int, connection: socket.socket) -> bool:
        return False

    def check(self, name: str, code: object) -> None:
        """No code is sent anywhere."""

    def refresh(self) -> None:
        """The host shares the program's code."""

    def share_log_levels(self) -> None:
        """The host shares the program's loggers."""

    def has_new_code(self) -> bool:
        before = self._definitions
        self._definitions = self._count_definitions()
        return self._definitions != before

    def hosts(self) -> list[HostInfo]:
        name, restarts = host_name(0), self._starts - 1
        return [HostInfo(name, os.getpid(), platform.node(), {}, restarts, self.blocker(0))]

    def blocker(self, host: int) -> str | None:
        return self._runner.trouble if self._runner else None

    def meters(self) -> list[Meters]:
        return [self._runner.meters if self._runner else Meters()]

    def stop(self, seconds: float) -> None:
        try:
            while (runner := self._runner) and not runner.stopped:
                runner.stop()
                self.step(0.01)
        finally:
            if self._runner:
                self._runner.close()

    def close(self) -> None:
        self._store.database.close()

    def _start_host(self) -> Runner:
        client = self._client
        incarnation = claim(
            self._store, self._home, 0, client.placement, client.address, OUTSIDE_DEATH
        )
        self._runner = Runner(incarnation, self._store, self._limits, self._emit, self.wake)
        self._starts += 1
        client.reconnected(0)
        return self._runner

    def _emit(self, output: Packet | Notice) -> None:
        if isinstance(output, Notice):
            self._client.driver.notify(output)
        else:
            self._client.receive(output)

    def _count_definitions(self) -> int:
        main_globals = list(vars(sys.modules["__main__"]).values())
        return sum(map(callable, main_globals))

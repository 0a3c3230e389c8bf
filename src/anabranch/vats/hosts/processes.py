"""Hosts as processes of this machine, each with a wire to the owner and to every other."""

import contextlib
import functools
import socket
import time

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Life, Limits
from anabranch.vats.hosts import program
from anabranch.vats.hosts.process import PEER, STOP, Beat
from anabranch.vats.hosts.runner import EFFECTS_GRACE, claim
from anabranch.vats.hosts.supervisor import Supervisor
from anabranch.vats.hosts.wires import Poller, Wires
from anabranch.vats.status import HostInfo
from anabranch.vats.store.sqlite import SQLite
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import Supplies

_SPIN = 0.001


class Processes:
    """Implements `Fleet`. The client's lock guards the wires."""

    def __init__(self, home: str, limits: Limits, patience: float, supplies: Supplies) -> None:
        self.supplies = supplies
        self._home, self._limits, self._patience = home, limits, patience
        self._supervisors: list[Supervisor] = []
        self._busy = False
        """Left set if Ctrl-C strikes while the wires are in use, and may have torn a packet."""

    def start(self, client: Client) -> None:
        self._client, self.notify = client, client.driver.notify
        self._wires = Wires(client.address)
        self._dozing, self._wait = Poller(self._wires), Poller(self._wires, _SPIN).wait
        for host in range(client.placement.hosts):
            claim = functools.partial(self._claim, host)
            self._supervisors.append(Supervisor(host, self, claim, self._limits, self._patience))
        for supervisor in self._supervisors:
            supervisor.thread.start()
        for supervisor in self._supervisors:
            supervisor.started.wait()

    def send(self, packet: Packet) -> None:
        was, self._busy = self._busy, True
        self._wires.send(packet)
        self._busy = was

    def tell(self, host: int, word: object) -> None:
        with self._client.lock:
            self._wires.tell(host, word)

    def wake(self) -> None:
        self._wires.wake()

    def doze(self, seconds: float) -> None:
        self._dozing.wait(seconds)

    def step(self, seconds: float) -> None:
        client, notices = self._client, []
        ready = self._wait(seconds)
        with client.lock:
            torn, self._busy = self._busy, True
            for arrival in () if torn else self._wires.read(ready):
                if type(arrival) is Packet:
                    client.receive(arrival)
                elif isinstance(arrival[1], Beat):
                    self._supervisors[arrival[0]].hear(arrival[1])
                else:
                    notices.append(arrival[1])
            for supervisor in self._supervisors if torn else ():
                self._wire_to_owner(supervisor)
            self._busy = False
        for notice in notices:
            self.notify(notice)

    def check(self, name: str, code: object) -> None:
        program.check(name, code)

    def refresh(self) -> None:
        for supervisor, lender in self._retire_stale():
            while supervisor.lender is lender and supervisor.blocker is None:
                time.sleep(0.01)

    def _retire_stale(self) -> list[tuple[Supervisor, program.Lender]]:
        stale = [(s, lender) for s in self._supervisors if (lender := s.lender).is_stale()]
        for _, lender in stale:
            lender.retired = True
        return stale

    def has_new_code(self) -> bool:
        self._retire_stale()
        return any([supervisor.lender.take_arrivals() for supervisor in self._supervisors])  # noqa: C419

    def hosts(self) -> list[HostInfo]:
        return [supervisor.info() for supervisor in self._supervisors]

    def blocker(self, host: int) -> str | None:
        return self._supervisors[host].blocker

    def close(self) -> None:
        try:
            for supervisor in self._supervisors:
                supervisor.stop()
                self.tell(supervisor.host, STOP)
            deadline = time.monotonic() + EFFECTS_GRACE + 2
            while time.monotonic() < deadline and any(
                s.thread.is_alive() for s in self._supervisors
            ):
                self.step(0.005)
            self.step(0)
        finally:
            for supervisor in self._supervisors:
                supervisor.kill()
            for supervisor in self._supervisors:
                if supervisor.thread.is_alive():
                    supervisor.thread.join()
            self._wires.close()

    # What supervisors call

    def connect(self, newcomer: Supervisor, wiring: socket.socket) -> None:
        wiring.setblocking(False)
        with self._client.lock:
            newcomer.wiring = wiring
            self._wire_to_owner(newcomer)
            for other in self._supervisors:
                if other is not newcomer and other.wiring is not None:
                    one, two = socket.socketpair()
                    _hand(newcomer, other.host, one)
                    _hand(other, newcomer.host, two)

    def disconnect(self, supervisor: Supervisor) -> None:
        with self._client.lock:
            supervisor.wiring = None

    def _wire_to_owner(self, supervisor: Supervisor) -> None:
        ours, theirs = socket.socketpair()
        self._wires.attach(supervisor.host, ours)
        _hand(supervisor, self._client.address, theirs)
        self._client.reconnected(supervisor.host)

    def _claim(self, host: int, blame: int) -> Life:
        client = self._client
        with contextlib.closing(SQLite(self._home)) as database:
            return claim(Store(database), self._home, host, client.placement, client.address, blame)


def _hand(supervisor: Supervisor, peer: int, end: socket.socket) -> None:
    """If this fails the host is dead or stuck, and its successor will be wired anew."""
    with end, contextlib.suppress(OSError):
        if supervisor.wiring is not None:
            socket.send_fds(supervisor.wiring, [PEER.pack(peer)], [end.fileno()])

"""Hosts as processes of this machine, each with a wire to the owner and to every other."""

import contextlib
import os
import socket

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet
from anabranch.vats.hosts.process import PEER
from anabranch.vats.hosts.sockets import PeerSockets, Poller
from anabranch.vats.hosts.supervised import Heartbeat, Supervised
from anabranch.vats.hosts.supervisor import ProcessSupervisor

_SPIN = 0.001


class Processes(Supervised):
    """Implements `Fleet`. The client's lock guards the sockets."""

    supervisors: list[ProcessSupervisor]  # type: ignore[assignment]
    _sockets: PeerSockets
    _busy = False
    """Left set if Ctrl-C strikes while the sockets are in use, and may have torn a packet."""

    def default_hosts(self) -> int:
        return min(os.cpu_count() or 1, 4)

    def start(self, client: Client) -> None:
        if not self.supervisors:
            self._sockets = PeerSockets(client.address)
            self._idle_poller, self._wait = Poller(self._sockets), Poller(self._sockets, _SPIN).wait
        super().start(client)

    def _supervisor(self, host: int) -> ProcessSupervisor:
        return ProcessSupervisor(host, self)

    def send(self, packet: Packet) -> None:
        was, self._busy = self._busy, True
        self._sockets.send(packet)
        self._busy = was

    def tell(self, host: int, note: object) -> None:
        with self.client.lock:
            self._sockets.tell(host, note)

    def wake(self) -> None:
        self._sockets.wake()

    def wait_for_work(self, seconds: float) -> None:
        self._idle_poller.wait(seconds)

    def step(self, seconds: float) -> None:
        client, notices = self.client, []
        ready = self._wait(seconds)
        with client.lock:
            torn, self._busy = self._busy, True
            for arrival in () if torn else self._sockets.read(ready):
                if type(arrival) is Packet:
                    client.receive(arrival)
                elif isinstance(arrival[1], Heartbeat):
                    self.supervisors[arrival[0]].hear(arrival[1])
                else:
                    notices.append(arrival[1])
            for supervisor in self.supervisors if torn else ():
                self._wire_to_owner(supervisor)
            self._busy = False
        for notice in notices:
            self.notify(notice)

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        with self.client.lock:
            for supervisor in self.supervisors:
                self._sockets.detach(supervisor.host)

    def close(self) -> None:
        if self.supervisors:
            self._sockets.close()

    # What supervisors call

    def connect(self, newcomer: ProcessSupervisor, wiring: socket.socket) -> None:
        wiring.setblocking(False)
        with self.client.lock:
            newcomer.wiring = wiring
            self._wire_to_owner(newcomer)
            for other in self.supervisors:
                if other is not newcomer and other.wiring is not None:
                    one, two = socket.socketpair()
                    _hand(newcomer, other.host, one)
                    _hand(other, newcomer.host, two)

    def disconnect(self, supervisor: ProcessSupervisor) -> None:
        with self.client.lock:
            supervisor.wiring = None

    def _wire_to_owner(self, supervisor: ProcessSupervisor) -> None:
        ours, theirs = socket.socketpair()
        self._sockets.attach(supervisor.host, ours)
        _hand(supervisor, self.client.address, theirs)
        self.client.reconnected(supervisor.host)


def _hand(supervisor: ProcessSupervisor, peer: int, end: socket.socket) -> None:
    """If this fails the host is dead or stuck, and its successor will be wired anew."""
    with end, contextlib.suppress(OSError):
        if supervisor.wiring is not None:
            socket.send_fds(supervisor.wiring, [PEER.pack(peer)], [end.fileno()])

"""Carry attached clients' packets to and from a host that is on Ray, or in the owner's process."""

import socket
import threading

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet
from anabranch.vats.hosts.fleet import Fleet
from anabranch.vats.hosts.sockets import PeerSockets, Poller


class Relay:
    """For one host. The lock of the owner's client guards it."""

    def __init__(self, host: int, fleet: Fleet, owner: Client) -> None:
        self._fleet, self._lock = fleet, owner.lock
        self._sockets, self._closed = PeerSockets(host), False
        threading.Thread(target=self._run, name="anabranch-relay", daemon=True).start()

    def attach(self, client: int, connection: socket.socket) -> None:
        with self._lock:
            self._sockets.attach(client, connection)

    def send(self, packet: Packet) -> None:
        with self._lock:
            self._sockets.send(packet)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._sockets.wake()

    def _run(self) -> None:
        poller = Poller(self._sockets)
        while True:
            ready = poller.wait(60)
            with self._lock:
                if self._closed:
                    self._sockets.close()
                    return
                for arrival in self._sockets.read(ready):
                    if type(arrival) is Packet:
                        self._fleet.send(arrival)

"""A client's sockets to the hosts, for a fleet of processes and for an attached client."""

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet
from anabranch.vats.hosts.sockets import PeerSockets, Poller

_SPIN_SECONDS = 0.001


class ClientSockets:
    """The part of `ClientTransport` that carries packets. The client's lock guards the sockets."""

    client: Client
    _sockets: PeerSockets
    _busy = False
    """Left set if Ctrl-C arrives while the sockets are in use, and may have cut a packet short."""

    def _open_sockets(self, address: int) -> None:
        self._sockets = PeerSockets(address)
        self._idle_poller = Poller(self._sockets)
        self._wait = Poller(self._sockets, _SPIN_SECONDS).wait

    def send(self, packet: Packet) -> None:
        was_busy, self._busy = self._busy, True
        self._sockets.send(packet)
        self._busy = was_busy

    def wake(self) -> None:
        self._sockets.wake()

    def wait_for_work(self, seconds: float) -> None:
        self._idle_poller.wait(seconds)

    def step(self, seconds: float) -> None:
        client, notes = self.client, []
        ready = self._wait(seconds)
        with client.lock:
            interrupted, self._busy = self._busy, True
            for arrival in () if interrupted else self._sockets.read(ready):
                if type(arrival) is Packet:
                    client.receive(arrival)
                else:
                    notes.append(arrival)
            if interrupted:
                self._replace_sockets()
            self._busy = False
        for host, note in notes:
            self._hear(host, note)

    def _replace_sockets(self) -> None:
        raise NotImplementedError

    def _hear(self, host: int, note: object) -> None:
        """Take what a host has told outside the protocol."""

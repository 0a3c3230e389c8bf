"""What runs in a host's child process: the host loop, over sockets that the owner hands it."""

import os
import socket
import struct
import sys
from typing import Any

from anabranch.base.errors import StoreError, UsageError
from anabranch.base.system import signals
from anabranch.base.system.processes import MessagePipe
from anabranch.shipping.on_demand import PickledCode, RequestedName
from anabranch.shipping.per_worker import close_all
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Incarnation, Notice
from anabranch.vats.hosts.loop import Heartbeat, HostLoop, prepare_process
from anabranch.vats.hosts.sockets import PeerSockets, Poller
from anabranch.vats.store.tables import Replaced

PEER = struct.Struct("<q")
"""The control socket brings the descriptor of each new socket, with this: the peer's address."""
_SPIN_SECONDS = 0.0003


def serve(incoming: str, outgoing: str, control: str) -> None:
    """The pipe carries requests for code, and at the end None or the store's error."""
    pipe = MessagePipe(int(incoming), int(outgoing))
    start, environment = pipe.receive()
    environment.adopt()

    def request_code(name: RequestedName) -> PickledCode:
        pipe.send(name)
        code: PickledCode = pipe.receive()
        return code

    prepare_process(start, request_code)
    sys.breakpointhook = _refuse_breakpoint
    try:
        transport = _SocketTransport(start.incarnation, socket.socket(fileno=int(control)))
        loop = HostLoop(start, transport)
        for number in signals.STOP_SIGNALS:  # systemd signals every process
            signals.handle(number, loop.stop)
        loop.run()
        transport.finish()
        close_all()
        sys.stdout.flush()
        pipe.send(None)
    except StoreError as error:
        pipe.send(error)
    except Replaced:
        pass
    os._exit(1)  # without waiting for threads that users' code started


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    raise UsageError("A host process has no terminal. For pdb, use ab.Cluster(store, hosts=0).")


class _SocketTransport:
    """Implements `Transport`."""

    def __init__(self, incarnation: Incarnation, control: socket.socket) -> None:
        self.new_peers: set[int] = set()
        self._owner = incarnation.client
        control.set_inheritable(False)
        self._control, self._control_descriptor = control, control.fileno()
        self._sockets = PeerSockets(incarnation.host)
        self._sockets.watch(self._control_descriptor)
        self._poller = Poller(self._sockets, _SPIN_SECONDS)

    def receive(self, seconds: float) -> list[Any]:
        ready = self._poller.wait(seconds)
        arrivals = self._sockets.read(ready)
        for descriptor, _ in ready:
            if descriptor == self._control_descriptor:
                self._accept_socket()
        return arrivals

    def send(self, output: Packet | Notice | Heartbeat) -> None:
        if type(output) is Packet:
            self._sockets.send(output)
        else:
            self._sockets.tell(self._owner, output)

    def wake(self) -> None:
        self._sockets.wake()

    def finish(self) -> None:
        self._sockets.finish(self._owner)

    def _accept_socket(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._control, PEER.size, 1)
        if not data:  # the owner has given this process up
            raise Replaced
        [peer] = PEER.unpack(data)
        self._sockets.attach(peer, socket.socket(fileno=descriptors[0]))
        self.new_peers.add(peer)

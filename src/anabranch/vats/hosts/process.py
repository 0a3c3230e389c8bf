"""The main loop of a host process. It answers its supervisor only between groups."""

import gc
import os
import signal
import socket
import struct
import sys
import time
from typing import NamedTuple

from anabranch.base.errors import StoreError, UsageError
from anabranch.base.system.processes import MessagePipe, ProcessEnvironment
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Incarnation, Limits, Notice
from anabranch.vats.hosts import lending
from anabranch.vats.hosts.runner import Runner, open_store
from anabranch.vats.hosts.sockets import PeerSockets, Poller
from anabranch.vats.hosts.supervised import HEARTBEAT, Heartbeat
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Replaced
from anabranch.vats.supplies import CodeName, Supplies, by_home

PEER = struct.Struct("<q")
"""Comes with the descriptor of each new wire."""
_SPIN = 0.0003


class ProcessStart(NamedTuple):
    incarnation: Incarnation
    place: StorePlace
    limits: Limits
    surroundings: ProcessEnvironment


def serve(incoming: str, outgoing: str, wiring: str) -> None:
    channel = MessagePipe(int(incoming), int(outgoing))
    start: ProcessStart = channel.receive()
    start.surroundings.adopt()

    def ask(name: str | CodeName) -> bytes | str | None:
        channel.send(name)
        answer: bytes | str | None = channel.receive()
        return answer

    lending.borrow_from(ask, by_home.setdefault(start.incarnation.home, Supplies()))
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)  # state is large and long-lived, and messages make no cycles
    sys.breakpointhook = _refuse_breakpoint
    try:
        _HostProcess(start, socket.socket(fileno=int(wiring))).run()
        sys.stdout.flush()
        channel.send(None)
    except StoreError as error:
        channel.send(error)
    except Replaced:
        pass
    os._exit(1)  # without waiting for threads that users' code started


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    raise UsageError("A host process has no terminal. For pdb, use ab.Cluster(store, hosts=0).")


class _HostProcess:
    def __init__(self, start: ProcessStart, wiring: socket.socket) -> None:
        self._owner, self._wiring = start.incarnation.client, wiring
        wiring.set_inheritable(False)
        self._sockets = PeerSockets(start.incarnation.host)
        self._sockets.watch(wiring.fileno())
        store = open_store(start.place, start.incarnation)
        self._runner = Runner(
            start.incarnation, store, start.limits, self._emit, self._sockets.wake
        )
        self._deferred: set[int] = set()
        for number in (signal.SIGTERM, signal.SIGINT):  # systemd signals every process
            signal.signal(number, lambda *_: self._runner.stop())

    def run(self) -> None:
        runner, sockets, host = self._runner, self._sockets, self._runner.host
        wait, wiring, beat_at = Poller(sockets, _SPIN).wait, self._wiring.fileno(), 0.0
        while not runner.stopped:
            ready = wait(min(runner.delay(), HEARTBEAT))
            for arrival in sockets.read(ready):
                if type(arrival) is not Packet:
                    runner.stop()
                elif runner.trouble is None:  # otherwise it is lost, and will be sent again
                    host.receive(arrival)
            for descriptor, _ in ready:
                if descriptor == wiring:
                    self._rewire()
            while self._deferred and runner.trouble is None:
                host.reconnected(self._deferred.pop())
            runner.step()
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + HEARTBEAT
                sockets.tell(self._owner, Heartbeat(runner.trouble, runner.meters))
        sockets.finish(self._owner)

    def _rewire(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._wiring, PEER.size, 1)
        if not data:
            raise Replaced
        [peer] = PEER.unpack(data)
        self._sockets.attach(peer, socket.socket(fileno=descriptors[0]))
        self._deferred.add(peer)

    def _emit(self, output: Packet | Notice) -> None:
        if isinstance(output, Notice):
            self._sockets.tell(self._owner, output)
        else:
            self._sockets.send(output)

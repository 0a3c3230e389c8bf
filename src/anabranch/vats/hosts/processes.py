"""Hosts as processes of this machine, each with a socket to the owner and to every other."""

import contextlib
import os
import platform
import socket
from typing import Any

from anabranch.base import plugins
from anabranch.base.errors import StoreError
from anabranch.base.system.processes import Child, ProcessEnvironment
from anabranch.vats.core.client import Client
from anabranch.vats.core.records import OUTSIDE_DEATH, OWN_DEATH, Incarnation
from anabranch.vats.hosts import process
from anabranch.vats.hosts.client_sockets import ClientSockets
from anabranch.vats.hosts.code import HostCode
from anabranch.vats.hosts.loop import HEARTBEAT_SECONDS, STOP, Heartbeat, HostStart
from anabranch.vats.hosts.supervised import TICK, Ending, Supervised, Supervisor

_SUSPENDED_SECONDS = 1.0
_LONGEST_QUIET = 1.0
"""Between an idle host's heartbeats. It is less where the host may not be silent for long."""


class Processes(ClientSockets, Supervised):
    """Implements `Fleet`."""

    supervisors: list["ProcessSupervisor"]  # type: ignore[assignment]

    def default_hosts(self) -> int:
        return min(os.cpu_count() or 1, 4)

    def start(self, client: Client) -> None:
        if not self.supervisors:
            self._open_sockets(client.address)
        super().start(client)

    def _supervisor(self, host: int) -> "ProcessSupervisor":
        return ProcessSupervisor(host, self)

    def tell(self, host: int, note: object) -> None:
        with self.client.lock:
            self._sockets.tell(host, note)

    def attach(self, client: int, host: int, connection: socket.socket) -> bool:
        with self.client.lock:
            _pass_socket(self.supervisors[host], client, connection)
        return True

    def _replace_sockets(self) -> None:
        for supervisor in self.supervisors:
            self._connect_to_owner(supervisor)

    def _hear(self, host: int, note: Any) -> None:
        if isinstance(note, Heartbeat):
            self.supervisors[host].on_heartbeat(note)
        else:
            self.notify(note)

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        with self.client.lock:
            for supervisor in self.supervisors:
                self._sockets.detach(supervisor.host)

    def close(self) -> None:
        if self.supervisors:
            self._sockets.close()

    # What supervisors call

    def connect(self, newcomer: "ProcessSupervisor", control: socket.socket) -> None:
        control.setblocking(False)
        with self.client.lock:
            newcomer.control = control
            self._connect_to_owner(newcomer)
            for other in self.supervisors:
                if other is not newcomer and other.control is not None:
                    one, two = socket.socketpair()
                    _pass_socket(newcomer, other.host, one)
                    _pass_socket(other, newcomer.host, two)

    def disconnect(self, supervisor: "ProcessSupervisor") -> None:
        with self.client.lock:
            supervisor.control = None

    def _connect_to_owner(self, supervisor: "ProcessSupervisor") -> None:
        ours, theirs = socket.socketpair()
        self._sockets.attach(supervisor.host, ours)
        _pass_socket(supervisor, self.client.address, theirs)
        self.client.reconnected(supervisor.host)


class ProcessSupervisor(Supervisor):
    """Replaces one host process when it dies, is suspended or stops answering."""

    def __init__(self, host: int, fleet: Processes) -> None:
        super().__init__(host, fleet)
        self._fleet, self.machine = fleet, platform.node()
        self.control: socket.socket | None = None
        """The socket over which the running host is passed its sockets to peers."""
        self._child: Child | None = None
        self._quiet_seconds = min(max(fleet.patience / 30, HEARTBEAT_SECONDS), _LONGEST_QUIET)

    def restart(self, code: HostCode) -> None:
        if not code.needs_restart:
            super().restart(code)
            self._fleet.tell(self.host, STOP)

    def stop(self) -> None:
        super().stop()
        self._fleet.tell(self.host, STOP)

    def kill(self) -> None:
        self._ended.set()
        if child := self._child:
            child.kill()

    def _run_host(self, incarnation: Incarnation) -> Ending:
        fleet = self._fleet
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = Child(process.__name__, "serve", shared=[theirs.fileno()])
            self._child, self.pid = child, child.pid
            self._begin()
            ending = None
            try:
                with contextlib.suppress(EOFError):
                    modules, quiet = tuple(plugins.host_modules), self._quiet_seconds
                    sources = fleet.sources.for_host()
                    start = HostStart(
                        incarnation, fleet.place, fleet.limits, sources, modules, quiet
                    )
                    child.tell((start, ProcessEnvironment.now()))
                    fleet.connect(self, ours)
                    self.started.set()
                    ending = self._watch(child)
            finally:
                fleet.disconnect(self)
                self._child = self.pid = None
                if ending is None:
                    child.await_exit(1)
                exit_status = child.close()
        if ending:
            return ending
        blame = OUTSIDE_DEATH if "SIGKILL" in exit_status else OWN_DEATH
        return Ending(f"died with {exit_status}", blame)

    def _watch(self, child: Child) -> Ending:
        suspended, tick = 0.0, TICK * self._quiet_seconds / HEARTBEAT_SECONDS
        while True:
            if self._should_stop_host():
                self._fleet.tell(self.host, STOP)
            if child.has_spoken(tick):
                request = child.hear()
                if request is None:  # it has stopped cleanly
                    return Ending(None, OUTSIDE_DEATH)
                if isinstance(request, StoreError):
                    self.blocker = str(request)
                    return Ending(f"cannot go on: {request}", 0)
                child.tell(self.code.answer(request))
                continue
            self._silent += tick
            suspended = suspended + tick if child.suspended else 0.0
            if suspended > _SUSPENDED_SECONDS:
                return Ending("was suspended", OUTSIDE_DEATH)
            if self._is_overdue():
                return Ending(f"did not answer for {self._fleet.patience:g} s", OWN_DEATH)


def _pass_socket(supervisor: ProcessSupervisor, peer: int, end: socket.socket) -> None:
    """If this fails the host is dead or stuck, and its successor will get new sockets."""
    with end, contextlib.suppress(OSError):
        if supervisor.control is not None:
            socket.send_fds(supervisor.control, [process.PEER.pack(peer)], [end.fileno()])

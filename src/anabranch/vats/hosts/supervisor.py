"""Keep one host process alive: replace it when it dies, is suspended or stops answering."""

import contextlib
import platform
import socket
from typing import TYPE_CHECKING

from anabranch.base.errors import StoreError
from anabranch.base.system.processes import Child, ProcessEnvironment
from anabranch.vats.core.records import OUTSIDE_DEATH, OWN_DEATH, Incarnation
from anabranch.vats.hosts import process
from anabranch.vats.hosts.supervised import STOP, TICK, Ending, Supervisor

if TYPE_CHECKING:
    from anabranch.vats.hosts.processes import Processes

_SUSPENDED_SECONDS = 1.0


class ProcessSupervisor(Supervisor):
    def __init__(self, host: int, fleet: "Processes") -> None:
        super().__init__(host, fleet)
        self._fleet, self.machine = fleet, platform.node()
        self.wiring: socket.socket | None = None
        self._child: Child | None = None

    def stop(self) -> None:
        super().stop()
        self._fleet.tell(self.host, STOP)

    def kill(self) -> None:
        self._ended.set()
        if child := self._child:
            child.kill()

    def _run_host(self, incarnation: Incarnation) -> Ending:
        fleet, (ours, theirs) = self._fleet, socket.socketpair()
        with ours:
            with theirs:
                child = Child(process.__name__, "serve", shared=[theirs.fileno()])
            self._child, self.pid = child, child.pid
            self._begin()
            verdict = None
            try:
                with contextlib.suppress(EOFError):
                    child.tell(
                        process.ProcessStart(
                            incarnation, fleet.place, fleet.limits, ProcessEnvironment.now()
                        )
                    )
                    fleet.connect(self, ours)
                    self.started.set()
                    verdict = self._watch(child)
            finally:
                fleet.disconnect(self)
                self._child = self.pid = None
                if verdict is None:
                    child.await_exit(1)
                ending = child.close()
        if verdict:
            return verdict
        return f"died with {ending}", OUTSIDE_DEATH if "SIGKILL" in ending else OWN_DEATH

    def _watch(self, child: Child) -> Ending:
        suspended = 0.0
        while True:
            if self.lender.retired or self._ended.is_set():
                self._fleet.tell(self.host, STOP)
            if child.has_spoken(TICK):
                request = child.hear()
                if request is None:  # it has stopped cleanly
                    return None, OUTSIDE_DEATH
                if isinstance(request, StoreError):
                    self.blocker = str(request)
                    return f"cannot go on: {request}", 0
                child.tell(self.lender.lend(request))
                continue
            self._silent += TICK
            suspended = suspended + TICK if child.suspended else 0.0
            if suspended > _SUSPENDED_SECONDS:
                return "was suspended", OUTSIDE_DEATH
            if self._is_overdue():
                return f"did not answer for {self._fleet.patience:g} s", OWN_DEATH

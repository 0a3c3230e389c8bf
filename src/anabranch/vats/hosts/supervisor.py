"""Keep one host process alive: replace it when it dies, is suspended or stops answering."""

import contextlib
import logging
import platform
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from anabranch.base.errors import StoreError
from anabranch.base.processes import Child, Surroundings
from anabranch.vats.core.messages import host_name
from anabranch.vats.core.records import OUTSIDE_DEATH, OWN_DEATH, Life, Limits, Notice
from anabranch.vats.hosts import process
from anabranch.vats.hosts.program import Lender
from anabranch.vats.status import HostInfo

if TYPE_CHECKING:
    from anabranch.vats.hosts.processes import Processes

_TICK = 0.1
_SUSPENDED_SECONDS = 1.0
_SLOW_SECONDS = 3.0
_STARTING_SECONDS = 30.0
_LONGEST_PAUSE = 5.0


class Supervisor:
    """A thread of the owner. It also answers its host's requests for code."""

    def __init__(
        self,
        host: int,
        fleet: "Processes",
        claim: Callable[[int], Life],
        limits: Limits,
        patience: float,
    ) -> None:
        self.host, self.name = host, host_name(host)
        self.lender = Lender(fleet.supplies)
        self.wiring: socket.socket | None = None
        self.blocker: str | None = None
        self.started = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"anabranch-{self.name}", daemon=True)
        self._fleet, self._claim, self._limits, self._patience = fleet, claim, limits, patience
        self._child: Child | None = None
        self._lives = 0
        self._silent = 0.0
        """Counted in ticks, so that time in which the owner was suspended is left out."""
        self._heard = False
        self._ended = threading.Event()

    def hear(self, beat: process.Beat) -> None:
        self._silent, self._heard, self.blocker = 0.0, True, beat.trouble

    def info(self) -> HostInfo:
        child, trouble = self._child, self.blocker
        if trouble is None and self._silent > _SLOW_SECONDS:
            trouble = f"it has not answered for {self._silent:.0f} s: a turn is running long"
        pid = child.pid if child else None
        return HostInfo(self.name, pid, platform.node(), {}, max(0, self._lives - 1), trouble)

    def stop(self) -> None:
        """Have the host make its last commit and exit."""
        self._ended.set()

    def kill(self) -> None:
        self._ended.set()
        if child := self._child:
            child.kill()

    def _run(self) -> None:
        blame, pause, false_starts = OUTSIDE_DEATH, 0.0, 0
        while not self._ended.wait(pause):
            self._heard = False
            try:
                how, blame = self._live(self._claim(blame))
            except (StoreError, OSError) as error:
                how, self.blocker = f"cannot start: {error}", str(error)
            false_starts = 0 if self._heard or blame != OWN_DEATH else false_starts + 1
            if false_starts > 5:
                self.blocker = f"each time it is started, it {how}"
            self.started.set()
            if how and not self._ended.is_set() and pause < _LONGEST_PAUSE:
                self._fleet.notify(Notice(logging.WARNING, f"{self.name} {how}. Starting another."))
            # A host that dies in a turn is replaced at once. One that cannot start is not.
            pause = min(max(2 * pause, _TICK), _LONGEST_PAUSE) if self.blocker else 0.0

    def _live(self, life: Life) -> tuple[str | None, int]:
        """Run one life. Say how it ended, unless cleanly, and how much that points at its work."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = Child(process.__name__, "serve", shared=[theirs.fileno()])
            self._child, self.lender, self._silent = child, Lender(self._fleet.supplies), 0.0
            self._lives += 1
            verdict = None
            try:
                with contextlib.suppress(EOFError):
                    child.tell(process.Start(life, self._limits, Surroundings.now()))
                    self._fleet.connect(self, ours)
                    self.started.set()
                    verdict = self._watch(child)
            finally:
                self._fleet.disconnect(self)
                self._child = None
                if verdict is None:
                    child.await_exit(1)
                ending = child.close()
        if verdict:
            return verdict
        return f"died with {ending}", OUTSIDE_DEATH if "SIGKILL" in ending else OWN_DEATH

    def _watch(self, child: Child) -> tuple[str | None, int]:
        suspended = 0.0
        while True:
            if self.lender.retired or self._ended.is_set():
                self._fleet.tell(self.host, process.STOP)
            if child.has_spoken(_TICK):
                request = child.hear()
                if request is None:  # it has stopped cleanly
                    return None, OUTSIDE_DEATH
                if isinstance(request, StoreError):
                    self.blocker = str(request)
                    return f"cannot go on: {request}", 0
                child.tell(self.lender.lend(request))
                continue
            self._silent += _TICK
            suspended = suspended + _TICK if child.suspended else 0.0
            if suspended > _SUSPENDED_SECONDS:
                return "was suspended", OUTSIDE_DEATH
            if self._silent > (
                self._patience if self._heard else max(self._patience, _STARTING_SECONDS)
            ):
                return f"did not answer for {self._patience:g} s", OWN_DEATH

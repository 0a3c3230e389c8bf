"""Drive one host against a real store and clock, with threads for its effects."""

import contextlib
import functools
import logging
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from anabranch.base import retrying
from anabranch.base.errors import StoreError
from anabranch.cutting.source import remember_imported
from anabranch.vats.core.host import Host
from anabranch.vats.core.messages import Packet, Placement, host_name
from anabranch.vats.core.performing import Finished, perform
from anabranch.vats.core.records import Clock, Commit, Effect, Incarnation, Limits, Notice
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

CLOCK = Clock(time.time, time.monotonic)
EFFECTS_GRACE = 5.0
"""How long a clean stop waits for effects that are running."""
_READ_TIMEOUT = 10.0
_TIDY_SECONDS = 1.0


def claim(
    store: Store, home: str, host: int, placement: Placement, client: int, blame: int
) -> Incarnation:
    """Take a new epoch for the host, after which the store refuses its earlier incarnations."""
    claimed, salt = store.claim(host, client, blame), os.urandom(8).hex()
    return Incarnation(home, host, placement, client, *claimed, salt)


def open_store(place: StorePlace, incarnation: Incarnation) -> Store:
    return Store(place.open(f"{host_name(incarnation.host)} ", _READ_TIMEOUT))


class Meters(NamedTuple):
    """Counts of one incarnation."""

    commits: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Runner:
    """`emit` takes what the host lets out. `wake` is called by each effect as it ends."""

    def __init__(
        self,
        incarnation: Incarnation,
        store: Store,
        limits: Limits,
        emit: Callable[[Packet | Notice], None],
        wake: Callable[[], None],
    ) -> None:
        self.host = Host(incarnation, store, CLOCK, limits)
        self.trouble: str | None = None
        """Why the store refuses the commit that is waiting. Until it is made, input must wait."""
        self.stopped, self.meters = False, Meters()
        self._store, self._emit, self._wake = store, emit, wake
        self._commit: Commit | None = None
        self._retry_at = 0.0
        self._committed_at = time.monotonic()
        self._tidy_at = self._committed_at + _TIDY_SECONDS
        self._stop_by: float | None = None
        self._launches: queue.SimpleQueue[Effect | None] = queue.SimpleQueue()
        self._threads = 0
        self._modules = 0
        self._finished: deque[Finished] = deque()

    def delay(self) -> float:
        if self._commit is not None:
            return max(0.0, self._retry_at - time.monotonic())
        if self._stop_by is not None:
            return 0.01
        if self._finished:
            return 0.0
        return min(self.host.delay(), max(0.0, self._tidy_at - time.monotonic()))

    def step(self) -> None:
        """Run one group, commit it, and let its output go. Raises `Replaced`."""
        host = self.host
        if self._commit is None:
            while self._finished:
                host.finish(self._finished.popleft())
            if self._stop_by is None:
                self._commit = host.work()
            elif len(host.effects.running) <= len(host.effects.finished) or self._is_late():
                self._commit = host.stop()
        if self._commit is not None and not (self.trouble and time.monotonic() < self._retry_at):
            self._try_commit(self._commit)
        for output in host.take_output():
            if isinstance(output, Effect):
                self._launch(output)
            else:
                self._emit(output)
        if self._modules != len(sys.modules):  # before their files can be edited
            self._modules = len(sys.modules)
            remember_imported()
        if self._commit is None and self._stop_by is None and time.monotonic() >= self._tidy_at:
            self._tidy()

    def _tidy(self) -> None:
        """Every second while there are commits, and until all is tidy after the last."""
        start, has_more = time.monotonic(), False
        idle = start >= self._committed_at + _TIDY_SECONDS
        with contextlib.suppress(StoreError):  # the next commit says what is wrong
            has_more = self._store.tidy(idle=idle)
        if has_more:
            self._tidy_at = start + (time.monotonic() - start) * (1 if idle else 5)
        else:
            self._tidy_at = math.inf if idle else start + _TIDY_SECONDS

    def stop(self) -> None:
        """Take no more turns. A later `step` makes the last commit, and sets `stopped`."""
        self._stop_by = self._stop_by or time.monotonic() + EFFECTS_GRACE

    def close(self) -> None:
        self.stop()
        for _ in range(self._threads):
            self._launches.put(None)

    def _is_late(self) -> bool:
        return self._stop_by is not None and time.monotonic() > self._stop_by

    def _try_commit(self, commit: Commit) -> None:
        start = time.monotonic()
        try:
            self._store.commit(commit)
        except StoreError as error:
            if self.trouble is None:
                text = f"{host_name(commit.host)} cannot commit, and keeps trying: {error}"
                self._emit(Notice(logging.ERROR, text))
            self.trouble = str(error)
            self._retry_at = time.monotonic() + retrying.STORE.longest
            self.stopped = self._stop_by is not None
        else:
            self._commit = self.trouble = None
            self.stopped, self._committed_at = commit.last, start
            self._tidy_at = min(self._tidy_at, start + _TIDY_SECONDS)
            commits, size, seconds = self.meters
            self.meters = Meters(
                commits + 1, size + commit.size, seconds + time.monotonic() - start
            )
            self.host.committed()

    def _launch(self, effect: Effect) -> None:
        self._launches.put(effect)
        if self._threads < self.host.effects.attempts:
            self._threads += 1
            threading.Thread(target=self._perform, name="anabranch-effect", daemon=True).start()

    def _perform(self) -> None:
        while effect := self._launches.get():
            may_linger = functools.partial(self._may_linger, effect.queue)
            self._finished.append(perform(effect, self.host.incarnation.home, may_linger))
            self._wake()

    def _may_linger(self, queue: str) -> bool:
        return self.host.effects.room(queue) > 0 and self._stop_by is None

"""Drive the client with threads.

A thread that waits for a promise does the fleet's I/O itself, which saves a hand-over between
threads on every call. Other waiting threads sleep until it has made progress. When no thread is
waiting, a background thread does the I/O.
"""

import functools
import math
import queue
import threading
import time
from collections.abc import Callable

from anabranch.base.errors import StuckError, UsageError
from anabranch.vats.core.client import Client
from anabranch.vats.core.pending import Pending
from anabranch.vats.core.records import Notice
from anabranch.vats.hosts.fleet import ClientTransport
from anabranch.vats.hosts.notices import Notices, log
from anabranch.vats.hosts.runner import EFFECTS_GRACE

_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.25, 1.0
"""How often a wait checks whether it is stuck: at first, and when it has lasted for a while."""
_CHORE_SECONDS = 0.5
_IDLE_SECONDS = 0.005
STOPPING_SECONDS = EFFECTS_GRACE + 2


class ClientThreads:
    """Implements `Driver`. `stuck(vat)` raises if that vat is stuck."""

    client: Client

    def __init__(
        self,
        fleet: ClientTransport,
        stuck: Callable[[int], None],
        timed_out: Callable[[float], Exception],
        chores: Callable[[], None],
    ) -> None:
        self._fleet, self._chores = fleet, chores
        self._stuck, self._timed_out = stuck, timed_out
        self.send = fleet.send
        self._io_lock = threading.Lock()
        self._progress = threading.Condition(threading.Lock())
        self._waiters = 0
        self._per_thread = threading.local()
        self._waited_at = 0.0
        self._long_waiters: set[int] = set()
        """The threads that have waited for a while. The background thread sleeps meanwhile."""
        self._long_wait_ended = threading.Event()
        self._closed = self._in_callback = self._restarting = False
        self.notices = Notices()
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, name="anabranch-client", daemon=True)
            for target in (self._run_in_background, self._run_callbacks)
        ]

    def start(self, client: Client) -> None:
        self.client = client
        self._fleet.start(client)
        for thread in self._threads:
            thread.start()

    def close(self, seconds: float = STOPPING_SECONDS) -> None:
        """The hosts get this long for their last commits."""
        self._closed = True
        self._long_wait_ended.set()
        self._fleet.wake()
        if self._threads[0].is_alive():
            self._threads[0].join()
        with self._io_lock:
            try:
                self._fleet.stop(seconds)
            finally:
                self.client.close()
                self._callbacks.put(None)
        self._wake_waiters()

    def restart(self, meanwhile: Callable[[], None]) -> None:
        """Stop the hosts, and start those that the client then has."""
        self._restarting = True
        try:
            self._fleet.wake()
            with self._io_lock:
                self._fleet.stop(STOPPING_SECONDS)
                meanwhile()
                self._fleet.start(self.client)
        finally:
            self._restarting = False
            self._wake_waiters()

    def notify(self, notice: Notice) -> None:
        self.notices.notify(notice)

    def defer(self, callback: Callable[[], None]) -> None:
        self._callbacks.put(callback)

    @property
    def calling_back(self) -> bool:
        return self._in_callback or not self._callbacks.empty()

    def block(self, ready: Callable[[], object], vat: int, seconds: float | None = None) -> None:
        self.client.flush()
        start = now = time.monotonic()
        deadline = now + (math.inf if seconds is None else seconds)
        check_at, is_long = now + _CHECK_SECONDS, False
        try:
            while not ready():
                self._waited_at = now
                self._step_or_wait(ready, max(0.0, min(deadline, check_at) - now))
                now = time.monotonic()
                if (now >= check_at or now >= deadline) and not ready():
                    is_long = True
                    self._long_waiters.add(threading.get_ident())
                    pause = max(_CHECK_SECONDS, (now - start) / 4)
                    check_at = now + min(pause, _LONGEST_CHECK_SECONDS)
                    self._check(ready, vat)
                    if now >= deadline and not ready():
                        raise self._timed_out(seconds or 0)
            self._waited_at = now
        finally:
            if is_long:
                self._long_waiters.discard(threading.get_ident())
                self._long_wait_ended.set()

    async def arrival(self, promise: Pending, seconds: float = math.inf) -> None:
        import asyncio

        waits = getattr(self._per_thread, "waits", None)
        if waits is None or waits.loop is not asyncio.get_running_loop():
            from anabranch.vats.hosts.awaiting import AsyncWaits

            check = functools.partial(self._check, lambda: False)
            waits = self._per_thread.waits = AsyncWaits(check, self._timed_out)
        await waits.arrival(promise, seconds)

    def _check(self, ready: Callable[[], object], vat: int) -> None:
        try:
            if self._closed:
                raise UsageError("The cluster is closed.")
            self._stuck(vat)
        except (StuckError, UsageError):
            if not ready():
                raise

    def _step_or_wait(self, ready: Callable[[], object], seconds: float) -> None:
        if not (self._closed or self._restarting) and self._io_lock.acquire(blocking=False):
            try:
                if not ready() and not self._closed:
                    self._step(seconds)
            finally:
                self._io_lock.release()
                if self._waiters:
                    self._wake_waiters()
            return
        with self._progress:
            self._waiters += 1
            try:
                if (self._closed or self._restarting or self._io_lock.locked()) and not ready():
                    self._progress.wait(seconds)
            finally:
                self._waiters -= 1

    def _step(self, seconds: float) -> None:
        client = self.client
        remaining = client.deadline() - time.monotonic()
        if remaining <= 0:
            client.attend()
            seconds = 0
        self._fleet.step(min(seconds, max(0.0, remaining)))

    def _wake_waiters(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def wake(self) -> None:
        if not self._closed:
            self._fleet.wake()

    def _run_in_background(self) -> None:
        chores_at = 0.0
        while not self._closed:
            try:
                if time.monotonic() > chores_at:
                    chores_at = time.monotonic() + _CHORE_SECONDS
                    self._chores()
                if self._is_unattended():
                    remaining = self.client.deadline() - time.monotonic()
                    self._fleet.wait_for_work(max(0.0, min(_CHORE_SECONDS, remaining)))
                if self._is_unattended():
                    self._step_or_wait(lambda: False, 0)
                elif self._long_waiters:
                    self._long_wait_ended.wait(_CHORE_SECONDS)
                    self._long_wait_ended.clear()
                else:
                    time.sleep(_IDLE_SECONDS)
            except BaseException:
                log.exception("The cluster's background thread met an error, and goes on.")
                time.sleep(1)

    def _is_unattended(self) -> bool:
        return not self._io_lock.locked() and time.monotonic() > self._waited_at + _IDLE_SECONDS

    def _run_callbacks(self) -> None:
        while callback := self._callbacks.get():
            self._in_callback = True
            callback()
            self._in_callback = False
            del callback

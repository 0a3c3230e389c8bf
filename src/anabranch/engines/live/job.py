"""A live stream's job, which also owns the opening and closing of its store."""

import contextlib
import signal
import threading
from typing import Any, NoReturn, Self

from anabranch.base.errors import Error, TimedOutError, UsageError
from anabranch.base.system.signals import Handler
from anabranch.engines.live.leases import Lease
from anabranch.flows.job import Job
from anabranch.flows.status.report import JobStatus
from anabranch.vats.core.outcomes import Terminated

_DRAIN_SECONDS = 5.0
_running: set[Lease] = set()


def _exit() -> NoReturn:
    raise Terminated(0)


def catch_sigterm(lease: Lease, on: bool) -> None:
    """While jobs run, SIGTERM unwinds the program, unless it has a handler of its own."""
    (_running.add if on else _running.discard)(lease)
    if threading.current_thread() is threading.main_thread():
        handlers: list[Any] = [signal.SIG_DFL, Handler(_exit, signal.SIG_DFL)]
        old, new = handlers if _running else handlers[::-1]
        if signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)


class LiveJob(Job):
    """Its state can be read until `stop`, also after it has finished."""

    lease: Lease
    _final: JobStatus | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self.close()

    def wait(self, timeout: float | None = None) -> None:
        try:
            if self._final is None:
                super().wait(timeout)
        except TimedOutError:
            raise
        except UsageError:
            if self._final is None:  # otherwise another thread has stopped it
                self.lease.idle = True
                raise
        except Exception:
            self.lease.idle = True
            raise
        except BaseException:
            self.close()
            raise
        self.lease.idle = True

    def stop(self, timeout: float | None = None) -> None:
        """Stop reading, wait for what is in flight, and let go of the store."""
        if self._final is None:
            try:
                super().stop(timeout)
            finally:
                self._release_store()

    def close(self) -> None:
        """`stop`, without waiting long or raising. What is in flight goes on at the next start.

        In a shared cluster the job goes on, since other processes have it too.
        """
        with contextlib.suppress(Exception):
            if not self._cluster.is_shared or self.lease.is_temporary:
                self.stop(_DRAIN_SECONDS if self.status().state in ("running", "finished") else 0)
        self._release_store()

    def delete(self) -> None:
        if self._final is not None:
            raise UsageError("The job has let go of its store. Start it again, and then delete it.")
        status = self.status()
        super().delete()
        self._final = status
        self._release_store()

    def status(self) -> JobStatus:
        return self._with_lags(self._final) if self._final else super().status()

    def _release_store(self) -> None:
        with contextlib.suppress(Error):
            was_open, self._final = self._final is None, self.status()
            if was_open and self.lease.is_temporary:  # nobody could go on from its positions
                self.leave_servers()
        self.lease.release()
        catch_sigterm(self.lease, False)

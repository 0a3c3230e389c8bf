"""A workflow that has been deployed."""

import contextlib
from typing import Any

from anabranch.base.errors import NoSuchVatError, StuckError, TimedOutError, UsageError
from anabranch.flows.controller import Stored
from anabranch.flows.plan import Plan
from anabranch.flows.status import JobStatus, read_job_status
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, Ref


class Job:
    """It runs while its cluster is open, whether or not anybody waits for it."""

    def __init__(
        self, name: str, cluster: Owner, controller: Ref[Any], plan: Plan, stored: Stored
    ) -> None:
        self.name = name
        self._cluster, self._controller = cluster, controller
        self._plan, self._stored = plan, stored
        self._outcome: Any = None

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"

    def wait(self, timeout: float | None = None) -> None:
        """Return once it has finished or been stopped. If it is paused, raise the error."""
        if self._outcome is None:
            self._outcome = self._controller.outcome()
            self._cluster._open_client().endless.add(self._outcome._id)
        try:
            wait_for(self._outcome, timeout)
        except TimedOutError as error:
            if type(error) is TimedOutError and self._outcome._result is None:
                raise TimedOutError(f"The job is still running, after {timeout} s.") from None
            raise

    def stop(self, timeout: float | None = None) -> None:
        """Stop reading, and wait for what is in flight. This is not the end of input: nothing is
        finished, timers stay, and deploying it again goes on from here."""
        wait_for(self._controller.stop(), timeout)

    def delete(self) -> None:
        """Remove the job and all its state from the store. What it has written stays."""
        with contextlib.suppress(Exception):  # a paused job cannot drain, but it is quiet
            self.stop()
        wait_for(self._controller.destroy_workers(), None)
        verbs.wait(verbs.destroy(self._controller))

    def status(self) -> JobStatus:
        """Give the counts of each node, as committed. Print it, or read its fields."""
        placement = self._cluster._open_client().placement
        with self._cluster._read() as store, store.database.snapshot():
            return read_job_status(
                store, placement, self.name, self._controller, self._plan, self._stored
            )


def job_vat_name(job: str) -> str:
    return f"job {job}"


def wait_for(promise: Promise[Any], timeout: float | None) -> None:
    try:
        verbs.wait(promise, timeout)
        return
    except NoSuchVatError:
        raise UsageError("The job was deleted.") from None
    except StuckError as stuck:
        if not isinstance(error := stuck.__cause__, Exception):
            raise
    error.add_note("The job is paused, and nothing is lost. Deploy mended code to go on.")
    raise error

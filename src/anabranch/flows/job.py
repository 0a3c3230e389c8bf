"""A workflow that has been deployed."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from anabranch.base.errors import NoSuchVatError, StuckError, TimedOutError, UsageError
from anabranch.connectors.following import KeepsOnServer
from anabranch.flows.job_state import StateRef
from anabranch.flows.plan import NodePlan
from anabranch.flows.rescaling import plan_rescale
from anabranch.flows.runtime.controller import StoredJob
from anabranch.flows.runtime.pushing import Pushed, Pusher
from anabranch.flows.runtime.supply import supply_name
from anabranch.flows.status.report import JobStatus, read_job_status, vats_of_job
from anabranch.flows.strategy import Strategy
from anabranch.vats import verbs
from anabranch.vats.core.pending import is_settled, mark_observed, set_awaited_vat
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, Ref, home_of, promise_id, vat_of
from anabranch.vats.supplies import by_home

PAUSED = "The job is paused, and nothing is lost. Deploy mended code to go on."


class Job:
    """It runs while its cluster is open, whether or not anybody waits for it."""

    def __init__(
        self,
        name: str,
        cluster: Owner,
        controller: Ref[Any],
        plan: NodePlan,
        stored: StoredJob,
        *,
        pushes: bool = True,
    ) -> None:
        self.name = name
        self._cluster, self.controller = cluster, controller
        self._plan, self._stored = plan, stored
        self._outcome: Any = None
        cluster.later_dependents[vat_of(controller)] = functools.partial(
            vats_of_job, vat_of(controller)
        )
        self._pushers = [
            Pusher(
                spec.source, cluster, stored.refs[reader.number], stored.deployments, spec.has_idle
            )
            for name, spec in plan.items()
            if pushes and isinstance(spec.source, Pushed)
            for reader in stored.layouts[name].readers
        ]

    @property
    def cluster(self) -> Owner:
        return self._cluster

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"

    def wait(self, timeout: float | None = None) -> None:
        """Return once it has finished or been stopped. If it is paused, raise the error."""
        if self._outcome is None:
            self._outcome = self.controller.outcome()
            self.watch(self._outcome)
        try:
            wait_for(self._outcome, timeout)
        except TimedOutError as error:
            if type(error) is TimedOutError and not is_settled(self._outcome):
                raise TimedOutError(f"The job is still running, after {timeout} s.") from None
            raise
        for pusher in self._pushers:
            pusher.stopping.set()

    def stop(self, timeout: float | None = None) -> None:
        """Stop reading, and wait for what is in flight. This is not the end of input: nothing is
        finished, timers stay, and deploying it again goes on from here."""
        self._drain(timeout)

    def rescale(self, step: str, *, workers: int, timeout: float | None = None) -> None:
        """Give a step this many workers while the job runs, and return when its keys have moved.

        It stays so at later starts, until the code asks for other `workers=`. After a time-out or
        a kill, the keys go on moving.
        """
        self._require_open()
        self._cluster.forget_rescale_request(job_vat_name(self.name), step)
        self._rescale(step, workers, timeout)

    def rescale_as_requested(self) -> None:
        """Do what an operator asked for while the store was stopped. If the job is paused, the
        request stays for the next start, since a start cancels a change that has not begun."""
        for step, workers in self._cluster.rescale_requests(job_vat_name(self.name)).items():
            try:
                self._rescale(step, workers, None)
            except Exception as error:
                log = logging.getLogger("anabranch")
                if self.status().state == "paused":
                    log.warning("The job %r is paused, so its rescale waits.", self.name)
                    continue
                log.warning("The job %r cannot be rescaled: %s", self.name, error)
            self._cluster.forget_rescale_request(job_vat_name(self.name), step)

    def _rescale(self, step: str, workers: int, timeout: float | None) -> None:
        if step not in self._plan:
            known = (name for name, layout in self._stored.layouts.items() if layout.workers)
            names = ", ".join(map(repr, known)) or "none"
            raise UsageError(f"The job has no step {step!r}. Those that have workers: {names}.")
        while not self._wait_for_change(self._ask_to_rescale(step, workers), timeout, "It goes on"):
            self._wait_for_change(self.controller.changed(), timeout, "This one has not begun")

    def _wait_for_change(self, promise: Promise[bool], timeout: float | None, what: str) -> bool:
        try:
            return bool(self._wait(promise, timeout))
        except TimedOutError as error:
            if type(error) is TimedOutError and not is_settled(promise):
                text = f"A rescale is still under way, after {timeout} s. {what}."
                raise TimedOutError(text) from None
            raise

    def _require_open(self) -> None:
        if self._cluster.closed:
            raise UsageError(f"The job {self.name!r} has let go of its store. Start it again.")

    def _ask_to_rescale(self, step: str, workers: int) -> Promise[bool]:
        with self._cluster.deploying:
            stored: StoredJob = self._wait(self.controller.stored())
            if stored.deployments != self._stored.deployments and not self._cluster.is_shared:
                raise UsageError("The job has been deployed again. Use the Job that that gave.")
            target = plan_rescale(self._plan[step], workers, stored, self._cluster)
            version = stored.layouts[step].version
            return self.controller.rescale(step, version, stored.next_worker, target)

    def _wait(self, promise: Promise[Any], timeout: float | None = None) -> Any:
        self.watch(promise)
        return wait_for(promise, timeout)

    def state(self, name: str) -> StateRef:
        """Give a read-only reference to a node's state. Its `get(key, default=None)` gives a
        promise of the key's state, as committed. Its `items()` gives each (key, state)."""
        keyed = [n for n, s in self._plan.items() if type(s.strategy).locate is not Strategy.locate]
        if name not in keyed:
            known = ", ".join(map(repr, keyed)) or "none"
            has_workers = name in self._plan and self._plan[name].strategy.roles
            hint = "\nIts strategy has no locate hook." if has_workers else ""
            raise UsageError(f"No node {name!r} keeps state by key. Those that do: {known}.{hint}")
        self._require_open()
        return StateRef(verbs.wait(self.controller.view(name)), self.controller, self._wait)

    def delete(self) -> None:
        """Remove the job and all its state from the store. What it has written stays.

        It drops the job's replication slots first, so their servers must answer.
        """
        with contextlib.suppress(Exception):  # if it cannot drain, it has at least stopped reading
            self._drain(0 if self.status().state in ("paused", "waiting") else None)
        self.leave_servers()
        for step in self._plan:
            self._cluster.forget_rescale_request(job_vat_name(self.name), step)
        wait_for(self.controller.destroy_workers(), None)
        verbs.wait(verbs.destroy(self.controller))
        self._cluster.dependents.pop(vat_of(self.controller), None)
        self._cluster.later_dependents.pop(vat_of(self.controller), None)
        supplies = by_home[home_of(self.controller)]
        for name in [name for name in list(supplies) if name[:1] == supply_name(self.name)]:
            del supplies[name]

    def status(self) -> JobStatus:
        """Give the counts of each node, as committed. Print it, or read its fields."""
        now = self._cluster.open_client().now()
        with self._cluster.reading() as store, store.database.snapshot():
            status = read_job_status(store, self.name, vat_of(self.controller), self._plan, now)
        return self._with_lags(status)

    def _with_lags(self, status: JobStatus) -> JobStatus:
        nodes = dict(status.nodes)
        for name, source, token in self._on_servers():
            if name in nodes:
                nodes[name] = replace(nodes[name], lag=source.server_lag(token))
        return replace(status, nodes=nodes)

    def leave_servers(self) -> None:
        for _, source, token in self._on_servers():
            source.leave_server(token)

    def _on_servers(self) -> Iterator[tuple[str, KeepsOnServer, str]]:
        for name, spec in self._plan.items():
            if isinstance(spec.source, KeepsOnServer):
                yield name, spec.source, self._stored.layouts[name].token

    def _drain(self, timeout: float | None) -> None:
        for pusher in self._pushers:
            pusher.stopping.set()
        self._wait(self.controller.stop(), timeout)
        for spec in self._plan.values():
            if spec.appender:
                spec.appender.close()

    def watch(self, promise: Any) -> None:
        """Mark a promise as the job's: a wait for it raises if the job is paused, and closing the
        cluster does not wait for it."""
        set_awaited_vat(promise, vat_of(self.controller))
        mark_observed(promise)  # after a wait has given up, deleting the job breaks it
        self._cluster.open_client().endless.add(promise_id(promise))


class RehearsedJob:
    """What a script gets for a job while `anabranch check` runs it. Its methods do nothing."""

    def __init__(self, name: str) -> None:
        self.name, self.controller = name, self

    def __enter__(self) -> "RehearsedJob":
        return self

    def __exit__(self, *details: object) -> None:
        return None

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def running_job(cluster: Owner, name: str) -> Job:
    """In the store's owner: give a job that it has deployed."""
    code = by_home[cluster.open_client().home].get(supply_name(name))
    if code is None:
        raise UsageError(f"The job {name!r} has not been deployed since the cluster started.")
    plan = {node: deployed.spec for node, deployed in code.nodes.items()}
    stored = cluster.ask(code.controller, "stored")
    return Job(name, cluster, code.controller, plan, stored, pushes=False)


def job_vat_name(job: str) -> str:
    return f"job {job}"


def wait_for(promise: Promise[Any], timeout: float | None) -> Any:
    try:
        return verbs.wait(promise, timeout)
    except NoSuchVatError:
        raise UsageError("The job was deleted.") from None
    except StuckError as stuck:
        if not isinstance(error := stuck.__cause__, Exception):
            raise
    error.add_note(PAUSED)
    raise error

"""`ab.Operator`: the work behind `anabranch ls`, `show`, `retry` and the commands like them."""

import contextlib
import dataclasses
import difflib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.flows.job import job_vat_name
from anabranch.flows.status.report import read_job_status
from anabranch.flows.strategy import MAX_WORKERS
from anabranch.operating import showing
from anabranch.operating.access import Access, SimulatedAccess, StoreAccess
from anabranch.operating.changing import Changes, rescale_job
from anabranch.operating.listing import Entry, Filter, Listing
from anabranch.programs.runtime.deployment import controller_name
from anabranch.programs.runtime.managing import Deployment
from anabranch.vats.cluster import Cluster
from anabranch.vats.owner import Owner
from anabranch.vats.store.tables import Store

_SKIP_SECONDS = 120.0


class Operator:
    """Looks into a store and acts on it, running or stopped. It needs none of your code.

    Its methods take the same filter: `name` is a name, a pattern with `*` and `?`, or an id; `kind`
    is a class's name, "job" or "service"; `state` is one of those that `ls` gives; `failing` takes
    all that are in trouble; and `error` is text that the reason must have. Those that change
    something give the entries that they act on, and with `dry_run` they do no more than that.
    """

    def __init__(self, store: Owner | str | os.PathLike[str]) -> None:
        self._access: Access
        if isinstance(store, Owner) and not isinstance(store, Cluster):
            self._access = SimulatedAccess(store)
        else:
            self._access = StoreAccess(store)

    def __repr__(self) -> str:
        return f"<Operator of {self._access.home}>"

    @property
    def is_running(self) -> bool:
        return self._access.is_running()

    def ls(
        self, name: str | None = None, *, limit: int | None = None, **filter: Any
    ) -> list[Entry]:
        """Give each entry's `id`, `name`, `kind`, `state` and `why`."""
        with self._reading() as (_, listing):
            return list(itertools.islice(listing.entries(Filter(name, **filter)), limit))

    def show(self, name: str) -> dict[str, Any]:
        """Give its state in short, what it waits for, and its last error."""
        with self._reading() as (store, listing):
            entry = _the_one(listing, name)
            members = listing.members.get(entry.vat)
            return showing.details_of(store, self._access.home, entry, members, self.is_running)

    def dump(self, name: str, part: str | None = None) -> Iterator[dict[str, Any]]:
        """Give all its state as plain data: a record for each field, or for each key of one.

        `part` picks one field, or one step of a job.
        """
        with self._reading() as (store, listing):
            entry = _the_one(listing, name)
            members = listing.members.get(entry.vat)
            yield from showing.records_of(store, self._access.home, entry, members, part)

    def retry(
        self,
        name: str | None = None,
        *,
        call: str | None = None,
        dry_run: bool = False,
        **filter: Any,
    ) -> list[Entry]:
        """Have what is paused, asleep, retrying or hanging try again now.

        A method that has failed is over. With `call`, that method of each failed vat is called.
        """
        if call is not None and (not call.isidentifier() or call.startswith("__")):
            raise UsageError(f"call takes the name of a method, such as pay, not {call!r:.80}.")
        entries, members = self._chosen(name, filter, failing=True)
        failed = [entry for entry in entries if entry.state == "failed"]
        if failed and call is None and len(failed) == len(entries):
            raise UsageError(
                f"{_some(failed)} failed for good, so nothing is waiting to be tried again.\n"
                "To start the work anew, name a method that takes no arguments: --call METHOD, "
                "or call=."
            )
        waiting = [entry for entry in entries if entry.state != "failed"]
        if not dry_run and entries:
            with self._access.changing() as changes:
                changes.retry([vat for x in waiting for vat in members.get(x.vat, [x.vat])])
                if call is not None:
                    changes.call([entry.vat for entry in failed], call)
        return waiting if call is None else entries

    def cancel(
        self, name: str | None = None, *, dry_run: bool = False, **filter: Any
    ) -> list[Entry]:
        """Cancel the waiting methods, effects and timers of vats. Their state stays."""
        entries, members = self._chosen(name, filter)
        vats = [entry for entry in entries if entry.vat not in members and entry.state != "idle"]
        if not vats and any(entry.vat in members for entry in entries):
            raise UsageError("cancel is for vats. A job or a service is stopped by its program.")
        if not dry_run and vats:
            with self._access.changing() as changes:
                changes.cancel([entry.vat for entry in vats])
        return vats

    def skip(self, name: str | None = None, *, dry_run: bool = False, **filter: Any) -> list[Entry]:
        """Take out the record that has paused a job, and go on. `show` lists it afterwards."""
        entries, members = self._chosen(name, filter)
        jobs = [
            entry
            for entry in entries
            if (entry.kind, entry.state) == ("job", "paused") and entry.vat in members
        ]
        if not jobs and Filter(name).is_one_name:
            raise UsageError(
                f"skip is for a job that is paused, and {entries[0].label} is a "
                f"{entries[0].kind} that is {entries[0].state}."
            )
        if not dry_run and jobs:
            with self._access.changing() as changes:
                for job in jobs:
                    _skip(changes, job, members[job.vat])
        return jobs

    def rescale(
        self,
        name: str | None = None,
        step: str | None = None,
        *,
        workers: int,
        dry_run: bool = False,
        **filter: Any,
    ) -> list[Entry]:
        """Give a job's step, or a service, this many workers."""
        require_count("workers", workers, 1, MAX_WORKERS)
        entries, members = self._chosen(name, filter)
        chosen = [entry for entry in entries if entry.vat in members]
        if not chosen:
            raise UsageError("rescale is for a step of a job, or for a service.")
        with self._reading() as (store, _):
            for entry in chosen:
                _require_step(store, entry, step)
                if entry.state == "paused" and self.is_running:
                    raise UsageError(
                        f"{entry.label} is paused, so its keys cannot move. Nothing was changed.\n"
                        "Retry it or skip its bad record, and then rescale it."
                    )
        if not dry_run:
            with self._access.changing() as changes:
                for entry in chosen:
                    _rescale(changes, entry, step or "", workers)
        return chosen

    def _chosen(
        self, name: str | None, filter: dict[str, Any], *, failing: bool = False
    ) -> tuple[list[Entry], dict[int, list[int]]]:
        if (wanted := Filter(name, **filter)) in (Filter(), Filter(error="")):
            raise UsageError(
                "Say which: give a name, a pattern such as '*', or a filter such as --failing."
            )
        with self._reading() as (_, listing):
            if wanted.is_one_name:
                _the_one(listing, str(name))
            wanted = dataclasses.replace(wanted, failing=True) if failing else wanted
            return list(listing.entries(wanted)), listing.members

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[Store, Listing]]:
        with self._access.reading() as store:
            yield store, Listing(store, is_running=self.is_running, now=self._access.now())


def _the_one(listing: Listing, name: str) -> Entry:
    found = list(itertools.islice(listing.entries(Filter(name)), 2))
    if len(found) == 1:
        return found[0]
    if found:
        ids = " and ".join(f"the {entry.kind} with the id {entry.id}" for entry in found)
        raise UsageError(f"{name!r} fits more than one, such as {ids}. Give an id.")
    names = [
        entry.name for entry in itertools.islice(listing.entries(Filter()), 2000) if entry.name
    ]
    hint = next((f" Did you mean {x!r}?" for x in difflib.get_close_matches(name, names, 1)), "")
    raise UsageError(f"The store has no vat, job or service {name!r}.{hint} See anabranch ls.")


def _some(entries: list[Entry]) -> str:
    more = f" and {len(entries) - 1:,} more have" if len(entries) > 1 else " has"
    return f"{entries[0].label}{more}"


def _skip(changes: Changes, job: Entry, vats: list[int]) -> None:
    """In a running store, wait to see that it has worked."""
    store, before = changes.store, showing.count_skipped(changes.store, job.vat)
    paused = [vat for vat in vats if (hold := store.hold(vat)) and hold.state == "paused"][:1]
    changes.ask_to_skip(paused)
    deadline = changes.now() + _SKIP_SECONDS
    while changes.cluster is not None and changes.now() < deadline:
        is_paused = any(map(store.hold, paused))
        if showing.count_skipped(store, job.vat) > before:
            return
        if is_paused:
            changes.withdraw_skip(paused)
            raise UsageError(
                f"Nothing was skipped, and the job {job.label} is still paused. skip cannot take "
                "out an error that is not one record's, such as a timer's, or a sink's that cannot "
                "be written at all.\nMend the cause, and retry."
            )
        changes.let_run(0.05)


def _require_step(store: Store, entry: Entry, step: str | None) -> None:
    if entry.kind == "service":
        if step is not None:
            raise UsageError(f"{entry.label} is a service, which has no steps.")
        return
    nodes = read_job_status(store, str(entry.name), entry.vat, {}, 0).nodes
    steps = [name for name, node in nodes.items() if node.workers and node.before]
    if step not in steps:
        choices = ", ".join(map(repr, steps)) or "it has none"
        raise UsageError(f"Name a step of {entry.label} that has workers: {choices}.")


def _rescale(changes: Changes, entry: Entry, step: str, workers: int) -> None:
    name, is_job = str(entry.name), entry.kind == "job"
    if changes.cluster is None:
        changes.rescale_later((job_vat_name if is_job else controller_name)(name), step, workers)
    elif is_job:
        changes.cluster.at_owner(rescale_job, name, step, workers)
    else:
        Deployment(changes.cluster, name).rescale(workers=workers)

"""Number the workers that a strategy asks for, and choose a host for each."""

from collections.abc import Mapping
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.flows.context import Deploying, Worker
from anabranch.flows.layout import NewWorker
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.strategy import MAX_WORKERS
from anabranch.vats.core.messages import Placement, host_name
from anabranch.vats.status import HostInfo


class WorkerPlacer:
    """Numbers a job's workers, and gives each a slot. Slots in a row lie on hosts in a row."""

    def __init__(self, hosts: list[HostInfo], placement: Placement, number: int) -> None:
        self.hosts, self._placement, self.number = hosts, placement, number
        self._slots: dict[Worker, int] = {}
        self._next = number

    def keep(self, worker: Worker, slot: int) -> None:
        """Go on as though this worker, which exists, had just been placed."""
        self._slots[worker], self._next = slot, slot + 1

    def place(
        self,
        role: str,
        state: Any = None,
        host: str | None = None,
        label: str | None = None,
        near: Worker | None = None,
        away_from: Worker | None = None,
    ) -> NewWorker:
        peer_of = self._placement.peer_of
        for other in (near, away_from):
            if other is not None and other not in self._slots:
                raise UsageError(f"near and away_from take a worker from ctx.spawn, not {other!r}.")
        slots = list(range(self._next, self._next + len(self.hosts)))
        if host is not None or near is not None:
            slots = [self._slots[near] if near else self._placement.slot_on(host)]
        if label is not None and not self._placement.lenient:
            fitting = {h.name for h in self.hosts if label in _spellings(h.labels)}
            # The host's own slot, so that the worker stays there when hosts are added.
            if not (slots := [peer_of(s) for s in slots if host_name(peer_of(s)) in fitting]):
                raise UsageError(f"No host that it may use has the label {label!r}.")
        if away_from is not None:
            slots = [s for s in slots if peer_of(s) != peer_of(self._slots[away_from])] or slots
        if host is None and near is None:
            self._next = slots[0] + 1
        worker, self.number = Worker(self.number, role), self.number + 1
        self._slots[worker] = slots[0]
        return NewWorker(worker, slots[0], state)


def _spellings(labels: dict[str, str]) -> set[str]:
    return {*labels, *(f"{name}={value}" for name, value in labels.items())}


class DeployContext(Deploying):
    def __init__(
        self, spec: NodeSpec, count: int, placer: WorkerPlacer, existing: Mapping[Worker, int] = {}
    ) -> None:
        """`spawn` gives the `existing` workers, which come with their slots, before new ones."""
        self.all_workers: list[Worker] = []
        self._existing = dict(existing)
        self.operation = spec.operation
        self.workers = count
        self.hosts = placer.hosts
        self.new_workers: list[NewWorker] = []
        self._spec, self._placer = spec, placer

    def spawn(
        self,
        state: Any = None,
        role: str | None = None,
        *,
        host: str | None = None,
        label: str | None = None,
        near: Worker | None = None,
        away_from: Worker | None = None,
    ) -> Worker:
        roles = self._spec.strategy.roles
        if (role := role or next(iter(roles), None)) not in roles:
            raise UsageError(f"{role!r} is not one of the strategy's roles, {roles}.")
        if len(self.all_workers) >= 4 * MAX_WORKERS:
            raise UsageError(f"A node can have at most {4 * MAX_WORKERS:,} workers.")
        if worker := next((old for old in self._existing if old.role == role), None):
            self._placer.keep(worker, self._existing.pop(worker))
        else:
            new = self._placer.place(str(role), state, host, label, near, away_from)
            self.new_workers.append(new)
            worker = new.worker
        self.all_workers.append(worker)
        return worker

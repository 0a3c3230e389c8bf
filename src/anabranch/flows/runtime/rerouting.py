"""The controller's part in changing a node's workers, or their key groups, while the job runs.

One change is under way at a time. It is a chain of messages, so a kill only delays it.

1. *Begin.* Joining workers are spawned, and each worker learns which of its groups will leave.
2. *Catch up.* All that was in flight gets done. Workers keep track of what they emit after that.
3. *Move.* Workers hand over keys, a batch each in a step. See `moving.py`.
4. *Switch.* Senders take the new route. Each first waits for what it sent by the old one.
5. *End.* Workers stop passing records on, and those that leave retire.

Begin, each step and end take their turns with the rounds of watermarks. So no watermark goes round
while a key is between two workers.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from anabranch.base.stored import HasOldFields
from anabranch.flows.context import Worker
from anabranch.flows.layout import Layout, NewWorker
from anabranch.flows.runtime.supply import Route
from anabranch.flows.runtime.worker import WorkerVat
from anabranch.flows.status.counters import Decision, with_decision
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.references import Promise, Ref

Refs = list[Ref[Any]]
_BEGIN, _MOVE, _END = "begin", "move", "end"


class Target(NamedTuple):
    """What a node is to become."""

    deployment: bytes
    count: int  # type: ignore[assignment]
    workers: list[Worker]
    joining: list[NewWorker]


@dataclass
class Change:
    node: str
    target: Target
    why: str
    done: Promise[bool]
    resolver: Ref[Any]
    next_round: str | None = _BEGIN
    """What it will do in its next round. None while it waits for something else."""
    has_begun: bool = False


class Rerouting(HasOldFields):
    _change: Change | None = None
    _versions = 0
    _decisions: Sequence[Decision] = ()
    _rerouted_roles: Mapping[str, list[Refs]] = MappingProxyType({})
    """For each node whose workers have changed during this run: its workers now, by role."""

    # `JobController` has these
    _job: str
    _layouts: Dict[str, Layout]
    _refs: Dict[int, Ref[Any]]
    _views: dict[str, Ref[Any]]
    _next_worker: int
    _deployments: int
    _open: frozenset[str]

    def rescale(self, node: str, version: int, next_worker: int, target: Target | None) -> Any:
        """Answer with True when it is done. False means that it was planned on outdated facts."""
        if next_worker != self._next_worker or not self._may_change(node, version):
            return False
        if target is None:
            return True
        self._next_worker += len(target.joining)
        why = f"Went from {self._layouts[node].count} to {target.count} workers, as was asked."
        return self._plan_change(node, target, why)

    def reroute(self, node: str, version: int, deployment: bytes, why: str) -> None:
        if node in self._open and self._is_steady() and self._may_change(node, version):
            layout = self._layouts[node]
            self._plan_change(node, Target(deployment, layout.count, [*layout.workers], []), why)

    def changed(self) -> Promise[bool] | None:
        """Answer when the change that is under way, if any, has ended."""
        return self._change.done if self._change else None

    def _may_change(self, node: str, version: int) -> bool:
        is_current = node in self._layouts and self._layouts[node].version == version
        return is_current and self._change is None

    def _plan_change(self, node: str, target: Target, why: str) -> Promise[bool]:
        self._change = change = Change(node, target, why, *verbs.promise())
        self._start_round()
        return change.done

    def _change_under_way(self) -> Promise[bool] | None:
        return self._change.done if self._change and self._change.has_begun else None

    def _cancel_planned_change(self) -> None:
        if self._change is not None and not self._change.has_begun:
            self._close_change(False)

    def _close_change(self, is_done: bool) -> None:
        assert self._change is not None
        self._change.resolver.resolve(is_done)
        self._change = None

    def _round_of_change(self, *, may_begin: bool) -> Promise[Any] | None:
        """Start the change's next round, if it has one."""
        change = self._change
        if change is None or change.next_round is None or not (change.has_begun or may_begin):
            return None
        if change.node not in self._layouts:  # it has been dropped
            self._close_change(False)
            return None
        step, change.next_round = change.next_round, None
        if step == _BEGIN:
            return verbs.when(self._begin_change(change), self._catch_up)
        workers = self._find(self._layouts[change.node].all_workers)
        if step == _MOVE:
            return verbs.when(verbs.gather(ref.move_some() for ref in workers), self._moved_some)
        return verbs.when(verbs.gather(ref.end_move() for ref in workers), self._let_leave)

    def _begin_change(self, change: Change) -> Promise[Any]:
        node, target, change.has_begun = change.node, change.target, True
        routes = {n: self._route(n) for n, layout in self._layouts.items() if layout.version}
        for worker, slot, state in target.joining:
            born = self._job, node, worker, state, routes, self._deployments
            self._refs[worker.number] = verbs.spawn(WorkerVat, *born, host=slot)
        generation = self._route(node).generation
        joining = tuple(new.worker for new in target.joining)
        self._lay_out(node, joining=joining, version=self._new_version(), generation=generation)
        self._start_workers(node, self._find(joining))
        route, workers = self._route(node), self._find(self._layouts[node].all_workers)
        return verbs.gather(ref.begin_move(route, target.deployment) for ref in workers)

    def _catch_up(self, results: object) -> None:
        caught_up = verbs.gather(ref.catch_up() for ref in self._all_vats())
        verbs.when(caught_up, functools.partial(self._ask_for_round, _MOVE))

    def _ask_for_round(self, step: str, results: object) -> None:
        assert self._change is not None
        self._change.next_round = step
        self._start_round()

    def _moved_some(self, finished: list[Any]) -> None:
        if all(finished):
            self._switch(self._new_version())
        else:
            self._ask_for_round(_MOVE, None)

    def _switch(self, version: int) -> None:
        assert self._change is not None
        if (node := self._change.node) not in self._layouts:
            self._ask_for_round(_END, None)
            return
        route = Route.of(self._layout_after(version), self._refs)
        switched = [ref.switch(node, route) for ref in self._all_vats()]
        if node in self._views:
            switched.append(self._views[node].switch(verbs.export(self), route))
        told = functools.partial(self._switched, version, self._deployments, node in self._views)
        verbs.when(verbs.gather(switched), told)

    def _switched(self, version: int, deployment: int, had_view: bool, results: object) -> None:
        assert self._change is not None
        node = self._change.node
        if (deployment, had_view) != (self._deployments, node in self._views):
            self._switch(version)  # there may be new vats to tell
            return
        if node in self._layouts:
            self._layouts[node] = self._layout_after(version)
        self._ask_for_round(_END, None)

    def _layout_after(self, version: int) -> Layout:
        assert self._change is not None
        layout, target = self._layouts[self._change.node], self._change.target
        return replace(
            layout,
            workers=list(target.workers),
            joining=(),
            leaving=tuple(worker for worker in layout.workers if worker not in target.workers),
            deployment=target.deployment,
            count=target.count,
            version=version,
            generation=layout.generation if target.workers == layout.workers else -1 - version,
        )

    def _let_leave(self, results: object) -> Promise[Any]:
        """From here on, no other call of the controller waits for the workers that leave."""
        assert self._change is not None
        node, retired = self._change.node, []
        if node in self._layouts:
            layout = self._layouts[node]
            self._lay_out(node, leaving=())
            for worker in layout.leaving:
                frozen = self._refs[worker.number].freeze()
                leave = functools.partial(self._leave, node, worker, not layout.stateless)
                retired.append(verbs.when(frozen, leave))
        return verbs.when(verbs.gather(retired), self._end_change)

    def _leave(self, node: str, worker: Worker, has_state: bool, result: object) -> Promise[Any]:
        self.expect(node, worker.number, math.inf)
        retired = self._refs[worker.number].retire(has_state)
        return verbs.when(retired, functools.partial(self._destroy_retired, worker))

    def _end_change(self, results: object) -> None:
        assert self._change is not None
        node, why = self._change.node, self._change.why
        self._decisions = with_decision(self._decisions, node, why, verbs.now())
        self._close_change(True)

    def _lay_out(self, node: str, **changes: Any) -> None:
        self._layouts[node] = layout = replace(self._layouts[node], **changes)
        self._rerouted_roles = {**self._rerouted_roles, node: self._roles(layout)}

    def _route(self, node: str) -> Route:
        return Route.of(self._layouts[node], self._refs)

    def _new_version(self) -> int:
        self._versions += 1
        return self._versions

    def _all_vats(self) -> Refs:
        layouts = self._layouts.values()
        return self._find([worker for x in layouts for worker in (*x.all_workers, *x.readers)])

    def _roles(self, layout: Layout) -> list[Refs]:
        return [self._find([w for w in layout.all_workers if w.role == r]) for r in layout.roles]

    def _find(self, workers: Sequence[Worker]) -> Refs:
        return [self._refs[worker.number] for worker in workers]

    # `JobController` has these too

    def expect(self, node: str, worker: int, watermark: float) -> None:
        raise NotImplementedError

    def _is_steady(self) -> bool:
        raise NotImplementedError

    def _start_round(self) -> None:
        raise NotImplementedError

    def _start_workers(self, node: str, workers: Refs) -> None:
        raise NotImplementedError

    def _destroy_retired(self, worker: Worker, answer: list[Any]) -> None:
        raise NotImplementedError

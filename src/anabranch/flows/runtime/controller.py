"""The vat that stands for a job: it spawns the workers, and takes them through each run.

A run is one graph of promises. The readers answer when all that they read is done. Then each node,
after those that lead to it, freezes its timers and finishes its roles one by one. Last, the
sinks publish what they hold. A run that was halted goes the same way, but finishes nothing.
Meanwhile watermarks go round (`rounds.py`), and workers may change (`rerouting.py`).
"""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from anabranch.flows.context import Worker
from anabranch.flows.layout import READER, Layout, NewWorker
from anabranch.flows.runtime.helping import Helper
from anabranch.flows.runtime.reader import ReaderVat
from anabranch.flows.runtime.rerouting import Refs
from anabranch.flows.runtime.rounds import Rounds, TimedNode, call_all
from anabranch.flows.runtime.views import StateView
from anabranch.flows.runtime.watermarks import (
    Watermarks,
    times_in,
)
from anabranch.flows.runtime.worker import WorkerVat
from anabranch.flows.status.counters import NodeCounts
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.references import Promise, Ref, vat_of
from anabranch.vats.scope import thread

_MOST_HELPERS = 4


class StoredJob(NamedTuple):
    layouts: dict[str, Layout]
    refs: dict[int, Ref[Any]]
    next_worker: int
    deployments: int
    views: Sequence[Ref[Any]] = ()


class JobController(Rounds):
    _pauses_on_failure = True
    _helpers: Sequence[Ref[Any]] = ()
    _steady_run = -1
    """Equals the run's number once the run before has drained."""
    _open: frozenset[str] = frozenset()
    """The nodes that this run has yet to close."""
    _finishing: frozenset[str] = frozenset()

    def __init__(self, job: str) -> None:
        self._job, self._state = job, "stopped"
        self._layouts: Dict[str, Layout] = Dict()
        self._refs: Dict[int, Ref[Any]] = Dict()
        self._next_worker = self._deployments = self._run_number = 0
        self._readers: Refs = []
        self._retiring: list[tuple[Worker, bool]] = []
        self._retired: NodeCounts = {}
        self._finished_at: dict[str, int] = {}
        """How many records had been read when each node last finished."""
        self._run: Promise[Any] | None = None
        self._marks, self._timed = Watermarks(), dict[str, TimedNode]()
        self._round: Promise[Any] | None = None
        self._satisfied: set[str] = set()
        self._had_enough: dict[str, str | None] = {}
        self._views: dict[str, Ref[Any]] = {}

    def stored(self) -> StoredJob:
        layouts, views = dict(self._layouts), list(self._views.values())
        return StoredJob(layouts, dict(self._refs), self._next_worker, self._deployments, views)

    def apply(
        self,
        layouts: dict[str, Layout],
        new_workers: dict[str, list[NewWorker]],
        next_worker: int,
        same_workers: Collection[str] = (),
    ) -> StoredJob:
        """Take new layouts. Workers that are not in them retire before the next run.

        The nodes in `same_workers` keep those that they have now, which a change may have altered.
        """
        self._cancel_planned_change()
        for node, layout in layouts.items():
            if node in same_workers:
                layouts[node] = layout.routed_as(self._layouts[node])
            elif self._versions:  # it must be newer than any route that a vat still has
                layout.version = self._new_version()
        for node, own_workers in new_workers.items():
            for worker, slot, state in own_workers:
                cls = ReaderVat if worker in layouts[node].readers else WorkerVat
                self._refs[worker.number] = verbs.spawn(
                    cls, self._job, node, worker, state, host=slot
                )
        for node, old in self._layouts.items():
            if old.counted_by and node in self._had_enough:
                self._warn_of_lifted_limit(node, old, layouts.get(node))
            kept = (*layouts[node].all_workers, *layouts[node].readers) if node in layouts else ()
            moves = node in layouts and not old.stateless
            self._retiring += [
                (w, moves and w.role != READER)
                for w in (*old.all_workers, *old.readers)
                if w not in kept
            ]
        self._layouts = Dict(layouts)
        self._run_number += 1
        self._finished_at = {n: at for n, at in self._finished_at.items() if n in layouts}
        self._next_worker, self._deployments = next_worker, self._deployments + 1
        return self.stored()

    def _warn_of_lifted_limit(self, node: str, old: Layout, new: Layout | None) -> None:
        if new is None or new.shape != old.shape:
            del self._had_enough[node]
            text = (
                f"The job {self._job!r} had reached its limit {node!r}, which has now changed or "
                "gone. Records that it read beyond the old limit are not read again."
            )
            thread.scope.notify(logging.WARNING, text)

    def start(self) -> None:
        """Begin a run, once the last has drained."""
        self._state = "running"
        self._after_current_run(self._begin)

    def stop(self) -> Promise[Any]:
        return self._after_current_run(self._stopped)

    def outcome(self) -> Promise[Any] | None:
        return self._run

    def destroy_workers(self) -> Promise[Any]:
        self._timed, self._steady_run = {}, -1
        vats = [*self._refs.values(), *self._views.values(), *self._helpers]
        return verbs.gather(map(verbs.destroy, vats))

    def helpers(self) -> Sequence[Ref[Any]]:
        """Give a helper on each of a few hosts. They are made when a reader first wants them."""
        count = min(thread.scope.placement.hosts, _MOST_HELPERS)
        slots = range(len(self._helpers), count)
        self._helpers = [*self._helpers, *(verbs.spawn(Helper, self._job, host=n) for n in slots)]
        return self._helpers[:count]

    def view(self, node: str) -> Ref[Any]:
        if node not in self._views:
            route = self._route(node) if node in self._layouts else None
            self._views[node] = verbs.spawn(StateView, self._job, node, route)
        return self._views[node]

    def enough(self, node: str) -> None:
        """It holds in later runs too, while the node keeps its shape."""
        if node in self._layouts:
            self._had_enough[node] = self._layouts[node].shape
        pending = [node]
        for name in pending:
            if name not in self._satisfied and name in self._layouts:
                self._satisfied.add(name)
                pending += self._layouts[name].before
                for reader in self._find(self._layouts[name].readers):
                    reader.end()

    def _after_current_run(self, callback: Any) -> Promise[Any]:
        self._run_number += 1
        for reader in self._readers:
            reader.halt()
        self._readers, self._timed = [], {}
        change = self._change_under_way() if self._retiring else None
        before = verbs.gather([self._run, self._round, change])
        drained = verbs.when(before, self._retire, self._retire)
        self._run = verbs.when(drained, functools.partial(callback, self._run_number))
        return self._run

    def _stopped(self, run_number: int, result: object) -> None:
        if run_number == self._run_number and self._state == "running":
            self._state = "stopped"
        if run_number == self._run_number:
            self._steady_run, self._finishing = run_number, frozenset()
            self._start_round()

    def _retire(self, result: object) -> Promise[Any] | None:
        """One at a time, from the last, so that state has moved before more is sent its way."""
        if not self._retiring:
            return None
        worker, moves = self._retiring.pop()
        answer = self._refs[worker.number].retire(moves)
        return verbs.when(answer, functools.partial(self._remove_retired, worker))

    def _remove_retired(self, worker: Worker, answer: list[Any]) -> Promise[Any] | None:
        self._destroy_retired(worker, answer)
        return self._retire(None)

    def _destroy_retired(self, worker: Worker, answer: list[Any]) -> None:
        self._retired = dict(Counter(self._retired) + Counter(answer[0]))
        verbs.destroy(self._refs.pop(worker.number))

    def _begin(self, run_number: int, result: object) -> Promise[Any] | None:
        if run_number != self._run_number:
            return None
        layouts, self._satisfied = dict(self._layouts), set()
        self._readers = [ref for x in layouts.values() for ref in self._find(x.readers)]
        self._steady_run, self._rerouted_roles = run_number, {}
        self._open, self._finishing = frozenset(layouts), frozenset()
        self._begin_time(layouts)
        for node, shape in list(self._had_enough.items()):
            if node in layouts and layouts[node].shape == shape:
                self.enough(node)
        for node, layout in layouts.items():
            self._start_workers(node, self._find(layout.all_workers))
            for ref in self._combining_senders(node):
                ref.raise_ceiling(node, self._deployments, self._marks.reached[node][0])
        done: dict[str, Promise[Any]] = {}
        loaded: dict[str, Promise[Any]] = {}
        awaited = {name for x in layouts.values() for name, endless in x.waits_for if endless}
        for node, layout in layouts.items():
            before = [done[other] for other in layout.before]
            if layout.readers:
                ready = verbs.gather(
                    (loaded if endless else done)[n] for n, endless in layout.waits_for
                )
                before.append(
                    verbs.when(ready, functools.partial(self._ask, run_number, node, "read"))
                )
                if node in awaited:
                    ask = functools.partial(self._ask, run_number, node, "loaded")
                    loaded[node] = verbs.when(ready, ask)
            done[node] = verbs.when(
                verbs.gather(before), functools.partial(self._close, node, self._roles(layout))
            )
        if self._change is not None:
            self._start_round()
        return verbs.when(verbs.gather(done.values()), functools.partial(self._end, run_number))

    def _start_workers(self, node: str, workers: Refs) -> None:
        for ref in workers if node in self._open else ():
            ref.start(self._marks.reached.get(node, (NEVER,))[0], self._goes_by_clock(node))

    def _ask(self, run_number: int, node: str, what: str, totals: list[int | None]) -> Any:
        if run_number != self._run_number or None in totals:
            return None
        readers = self._find(self._layouts[node].readers)
        answers = [getattr(reader, what)() for reader in readers]
        for reader in readers if node in self._satisfied else ():
            reader.end()
        return verbs.when(verbs.gather(answers), _total)

    def _close(self, node: str, roles: list[Refs], totals: list[int | None]) -> Promise[Any]:
        """Give the count of records that led here, or None if the run was halted."""
        total = _total(totals)
        self._timed.pop(node, None)
        self._marks.closing(node)
        self._open -= {node}
        # A job that is deployed again with no new input must not emit its results again.
        finishes = total is not None and total != self._finished_at.get(node)
        if total is not None and finishes:
            self._finished_at[node] = total
            self._finishing |= {node}
        quiet = verbs.gather([self._round, self._change_under_way() if finishes else None])
        chain = verbs.when(quiet, functools.partial(self._close_workers, node, roles, finishes))
        return verbs.when(chain, functools.partial(self._closed, node, total))

    def _close_workers(
        self, node: str, roles: list[Refs], finishes: bool, result: object
    ) -> Promise[Any]:
        chain = _freeze(roles := self._rerouted_roles.get(node, roles), None)
        if finishes and node in self._marks.reached:
            chain = verbs.when(chain, functools.partial(self._flush, node, roles))
        for refs in roles if finishes else ():
            chain = verbs.when(chain, functools.partial(call_all, refs, "finish", ()))
        return chain

    def _closed(self, node: str, total: int | None, result: object) -> int | None:
        self._finishing -= {node}
        if total is not None:
            self._note_emitted(node, times_in(result))
            self._marks.ended(node)
            self._advance()
        return total

    def _is_steady(self) -> bool:
        """No run is draining, and no node is finishing."""
        return self._steady_run == self._run_number and not self._finishing

    def _end(self, run_number: int, totals: list[int | None]) -> Promise[Any]:
        published = call_all(list(self._refs.values()), "publish", (), None)
        return verbs.when(published, functools.partial(self._published, run_number, totals))

    def _published(self, run_number: int, totals: list[int | None], result: object) -> None:
        if None not in totals and run_number == self._run_number:
            self._state = "finished"

    def _summarise(self) -> Any:
        marks = {node: (mark, "", 0.0) for node, (mark, _) in self._marks.reached.items()}
        for node, timed in self._timed.items():
            target = self._marks.target(timed.stampers, 0)  # at time 0, no node's output is quiet
            marks[node] = max(target.low, marks[node][0]), target.holder, target.since
        vats = {number: vat_of(ref) for number, ref in dict.items(self._refs)}
        outline = {
            node: (x.shown, x.before, [(w.role, vats[w.number]) for w in x.all_workers])
            for node, x in dict.items(self._layouts)
        }
        return self._state, self._retired, marks, outline, list(vats.values()), *self._decisions


def _freeze(roles: list[Refs], result: object) -> Promise[Any]:
    return call_all([ref for refs in roles for ref in refs], "freeze", (), None)


def _total(totals: list[int | None]) -> int | None:
    return None if None in totals else sum(filter(None, totals))

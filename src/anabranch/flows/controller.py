"""The vat that stands for a job: it spawns the workers, and takes them through each run.

A run is one graph of promises. The readers answer when all that they read is done. Then each node,
after those that lead to it, freezes its timers and finishes its roles one by one. A run that was
halted goes the same way, but finishes nothing.
"""

import functools
from collections import Counter
from typing import Any, NamedTuple

from anabranch.flows.layout import READER, Birth, Layout
from anabranch.flows.reader import ReaderVat
from anabranch.flows.strategy import Worker
from anabranch.flows.tally import Counts
from anabranch.flows.worker import WorkerVat
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.references import Promise, Ref

Refs = list[Ref[Any]]


class Stored(NamedTuple):
    layouts: dict[str, Layout]
    refs: dict[int, Ref[Any]]
    next_worker: int
    deployments: int


class Controller:
    _never_gives_up = True

    def __init__(self, job: str) -> None:
        self._job, self._state = job, "stopped"
        self._layouts: Dict[str, Layout] = Dict()
        self._refs: Dict[int, Ref[Any]] = Dict()
        self._next_worker = self._deployments = self._ticket = 0
        self._readers: Refs = []
        self._retiring: list[tuple[Worker, bool]] = []
        self._retired: Counts = {}
        self._finished_at: dict[str, int] = {}
        """How many records had been read when each node last finished."""
        self._run: Promise[Any] | None = None

    def stored(self) -> Stored:
        return Stored(dict(self._layouts), dict(self._refs), self._next_worker, self._deployments)

    def apply(
        self, layouts: dict[str, Layout], births: dict[str, list[Birth]], next_worker: int
    ) -> Stored:
        """Take new layouts. Workers that are not in them retire before the next run."""
        for node, born in births.items():
            for worker, slot, state in born:
                cls = ReaderVat if worker in layouts[node].readers else WorkerVat
                self._refs[worker.number] = verbs.spawn(
                    cls, self._job, node, worker, state, host=slot
                )
        for node, old in self._layouts.items():
            kept = (*layouts[node].workers, *layouts[node].readers) if node in layouts else ()
            moves = node in layouts and not old.stateless
            self._retiring += [
                (w, moves and w.role != READER)
                for w in (*old.workers, *old.readers)
                if w not in kept
            ]
        self._layouts = Dict(layouts)
        self._ticket += 1
        self._finished_at = {n: at for n, at in self._finished_at.items() if n in layouts}
        self._next_worker, self._deployments = next_worker, self._deployments + 1
        return self.stored()

    def start(self) -> None:
        """Begin a run, once the last has drained."""
        self._state = "running"
        self._follow(self._begin)

    def stop(self) -> Promise[Any]:
        return self._follow(self._stopped)

    def outcome(self) -> Promise[Any] | None:
        return self._run

    def destroy_workers(self) -> Promise[Any]:
        return verbs.gather(map(verbs.destroy, self._refs.values()))

    def _follow(self, step: Any) -> Promise[Any]:
        self._ticket += 1
        for reader in self._readers:
            reader.halt()
        self._readers = []
        drained = verbs.when(verbs.gather([self._run]), self._retire, self._retire)
        self._run = verbs.when(drained, functools.partial(step, self._ticket))
        return self._run

    def _stopped(self, ticket: int, result: object) -> None:
        if ticket == self._ticket and self._state == "running":
            self._state = "stopped"

    def _retire(self, result: object) -> Promise[Any] | None:
        """One at a time, from the last, so that state has moved before more is sent its way."""
        if not self._retiring:
            return None
        worker, moves = self._retiring.pop()
        answer = self._refs[worker.number].retire(moves)
        return verbs.when(answer, functools.partial(self._bury, worker))

    def _bury(self, worker: Worker, answer: list[Any]) -> Promise[Any] | None:
        self._retired = dict(Counter(self._retired) + Counter(answer[0]))
        verbs.destroy(self._refs.pop(worker.number))
        return self._retire(None)

    def _begin(self, ticket: int, result: object) -> Promise[Any] | None:
        if ticket != self._ticket:
            return None
        layouts, done = dict(self._layouts), dict[str, Promise[Any]]()
        self._readers = [ref for x in layouts.values() for ref in self._find(x.readers)]
        for layout in layouts.values():
            for ref in self._find(layout.workers):
                ref.start()
        for node, layout in layouts.items():
            reads = [ref.read() for ref in self._find(layout.readers)]
            roles = [self._find([w for w in layout.workers if w.role == r]) for r in layout.roles]
            before = verbs.gather([*reads, *(done[other] for other in layout.before)])
            done[node] = verbs.when(before, functools.partial(self._close, node, roles))
        return verbs.when(verbs.gather(done.values()), functools.partial(self._end, ticket))

    def _close(self, node: str, roles: list[Refs], totals: list[int | None]) -> Promise[Any]:
        """Give the count of records that led here, or None if the run was halted."""
        total = None if None in totals else sum(filter(None, totals))
        chain = verbs.gather(ref.freeze() for refs in roles for ref in refs)
        # A job that is deployed again with no new input must not emit its results again.
        if total is not None and total != self._finished_at.get(node):
            self._finished_at[node] = total
            for refs in roles:
                chain = verbs.when(chain, functools.partial(_finish, refs))
        return verbs.when(chain, functools.partial(_give, total))

    def _end(self, ticket: int, totals: list[int | None]) -> None:
        if None not in totals and ticket == self._ticket:
            self._state = "finished"

    def _find(self, workers: list[Worker]) -> Refs:
        return [self._refs[worker.number] for worker in workers]

    def _summarise(self) -> Any:
        return self._state, self._retired


def _finish(refs: Refs, result: object) -> Promise[Any]:
    return verbs.gather(ref.finish() for ref in refs)


def _give(total: int | None, result: object) -> int | None:
    return total

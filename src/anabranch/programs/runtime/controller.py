"""The vat that stands for a service. It passes on the calls of vats and streams, holds them back
while the workers drain and their state moves, and has the coordinator of its transactions."""

from functools import partial
from typing import Any, NamedTuple

from anabranch.base.errors import UnknownMethodError
from anabranch.base.stored import HasOldFields
from anabranch.programs.runtime.batches import (
    WorkerCalls,
    calls_in,
    divide,
    merge_outcomes,
    send_call,
)
from anabranch.programs.runtime.loading import LoadedProgram, RouteStamp, supply_name
from anabranch.programs.runtime.transactions.coordinator import Coordinator
from anabranch.programs.runtime.worker import ProgramWorker
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import AnswerLater
from anabranch.vats.references import Promise, Ref, address_of, vat_of
from anabranch.vats.supplies import supplied

# The kinds of request. Those that wait during a deployment are stored with these texts.
_CALL, _FEED = "_call", "_feed"


class StoredService(NamedTuple):
    workers: list[int]
    fields: dict[str, str]
    transactions: dict[str, Any] | None = None


class ServiceEntry(HasOldFields):
    """What a reference to the service leads to. It has the program's methods, and no others."""

    def __init__(self, controller: "ServiceController") -> None:
        self._controller = controller

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._controller._admit(_CALL, name, args, kwargs)  # noqa: SLF001


class ServiceController(HasOldFields):
    _coordinator: Coordinator | None = None
    """It is made for the first transaction."""

    def __init__(self, service: str) -> None:
        self._service = service
        self._entry = verbs.export(ServiceEntry(self))
        self._workers: list[Ref[Any]] = []
        self._fields: dict[str, str] = {}
        self._turn = self._closings = 0
        self._waiting: List[tuple[str, tuple[Any, ...], Ref[Any]]] = List()
        """(kind, arguments, resolver) of the requests that came while it was closed."""
        self._settled: Promise[Any] | None = None
        self._closed = True

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        return self._admit(_CALL, name, args, kwargs)

    def entry(self) -> Ref[Any]:
        return self._entry

    def open_gates(self) -> None:
        if self._coordinator:
            self._coordinator.open_gates()

    def delete(self) -> Promise[None]:
        self._closed = True
        if self._coordinator:
            self._coordinator.abandon()
        for worker in self._workers:
            verbs.destroy(worker)
        return verbs.destroy(verbs.export(self))

    def feed(self, name: str, stamp: RouteStamp, parts: list[WorkerCalls], wanted: bool) -> Any:
        """Answer with the outcomes of each part."""
        return self._admit(_FEED, name, stamp, parts, wanted)

    def close(self) -> Promise[Any]:
        """Take no more calls, and answer when those that were taken are done."""
        self._closed, self._closings = True, self._closings + 1
        return verbs.when(verbs.gather([self._settled]), self._drain)

    def open(self) -> None:
        self._closed = False
        for kind, arguments, resolver in self._waiting:
            try:
                answer = self._dispatch(kind, arguments)
            except UnknownMethodError as error:
                resolver.reject(error)
                continue
            if isinstance(answer, AnswerLater):
                vat, number = address_of(resolver)
                answer.keep(vat, -number)
            else:
                verbs.when(answer, resolver.resolve, resolver.reject)
        self._waiting.clear()

    def settle(self, count: int, fields: dict[str, str]) -> Promise[Any]:
        """Bring the workers to this number, with these fields, and open again."""
        closed = self.close()
        self._settled = verbs.when(closed, partial(self._grow, count, fields))
        return verbs.when(self._settled, partial(self._reopen, self._closings))

    def _drain(self, result: object) -> Promise[Any]:
        if self._coordinator and self._coordinator.is_active:
            return verbs.when(self._coordinator.idle(), self._drain)
        return verbs.gather(worker.idle() for worker in self._workers)

    def _grow(self, count: int, fields: dict[str, str], result: object) -> Promise[Any]:
        old = self._workers[:]
        self._workers += [
            verbs.spawn(ProgramWorker, self._service, n, host=n) for n in range(len(old), count)
        ]
        # The old workers make the first keys of a new field themselves.
        peers, known = self._workers[:count], list(fields) if old else []
        self._fields = fields
        ready = verbs.gather(worker.set_up(peers, known) for worker in self._workers)
        return verbs.when(ready, partial(self._move, old if len(old) != count else [], count))

    def _move(self, old: list[Ref[Any]], count: int, result: object) -> Promise[Any]:
        moved = verbs.gather(worker.move(self._workers[:count]) for worker in old)
        return verbs.when(moved, partial(self._shrink, count))

    def _shrink(self, count: int, result: object) -> None:
        while len(self._workers) > count:
            verbs.destroy(self._workers.pop())

    def _reopen(self, closing: int, result: object) -> tuple[Ref[Any], list[Ref[Any]]]:
        if closing == self._closings:
            self.open()
        return self._entry, self._workers

    def _admit(self, kind: str, *arguments: Any) -> Promise[Any] | AnswerLater:
        """Pass a request on to the workers, or keep it until the service is open."""
        if not self._closed:
            return self._dispatch(kind, arguments)
        done, resolver = verbs.promise()
        self._waiting.append((kind, arguments, resolver))
        return done

    def _dispatch(self, kind: str, arguments: tuple[Any, ...]) -> Promise[Any] | AnswerLater:
        if kind == _CALL:
            return self._route_call(*arguments)
        return self._route_batch(*arguments)

    def _router(self) -> LoadedProgram:
        router: LoadedProgram = supplied(supply_name(self._service)).router
        return router

    def _transactions(self) -> Coordinator:
        self._coordinator = self._coordinator or Coordinator(self._service, self._workers)
        return self._coordinator

    def _route_call(self, name: str, args: Any, kwargs: Any) -> Promise[Any] | AnswerLater:
        router, coordinator = self._router(), self._coordinator
        if name in router.graph.guarded and (
            (coordinator and coordinator.is_active) or router[name].is_atomic
        ):
            return self._transactions().add_call(name, args, kwargs)
        self._turn += 1
        return send_call(router, self._workers, self._turn, name, args, kwargs)

    def _route_batch(
        self, name: str, stamp: RouteStamp, parts: list[WorkerCalls], wanted: bool
    ) -> Promise[Any]:
        """The sender has routed the calls, so as a rule they pass through unread."""
        count = len(self._workers)
        if self._router()[name].is_atomic:
            return verbs.gather(self._transactions().add_batch(name, x, wanted) for _, x in parts)
        if self._router()[name].routed(stamp, count):
            return verbs.gather(
                self._workers[n].feed(name, stamp, data, wanted) for n, data in parts
            )
        answers = []
        for _, data in parts:
            workers, stamp, own = divide(self._router(), name, calls_in(data), count, 0)
            sent = verbs.gather(
                self._workers[n].feed(name, stamp, calls, wanted) for n, calls in own
            )
            answers.append(verbs.when(sent, partial(merge_outcomes, workers)))
        return verbs.gather(answers)

    def _log_source(self) -> str:
        return f"service {self._service!r}"

    def _span_name(self, method: str, arguments: bytes) -> str:
        return f"{self._service}.{method}"

    def _summarise(self) -> Any:
        transactions = self._coordinator and self._coordinator.summary()
        return [vat_of(worker) for worker in self._workers], self._fields, transactions

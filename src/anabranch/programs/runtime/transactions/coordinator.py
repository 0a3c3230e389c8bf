"""The queue of a service's transactions, and of the calls that must keep their order among them.

It goes on in steps, one at a time: close the gates, fetch, run a batch, or pass a call on to the
workers. A step that fails is taken again with one call, which then fails alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from anabranch.base.errors import NoSuchVatError, PoisonError, TransactionLimitError
from anabranch.base.stored import MissingCode
from anabranch.programs.runtime.batches import answer_batch, part_of, send_call
from anabranch.programs.runtime.loading import ProgramCode, supply_name
from anabranch.programs.runtime.transactions.counts import TransactionCounts
from anabranch.programs.runtime.transactions.entries import too_much
from anabranch.programs.runtime.transactions.planning import Planner
from anabranch.programs.runtime.transactions.running import BatchRun, arguments_of, to_queue
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.messages import DONE, Outcome
from anabranch.vats.core.outcomes import AnswerLater, broken
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Promise, Ref, ping
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

MAX_FETCHES = 1000
"""The most rounds of fetching that one transaction may need."""
_BATCH = 2000
"""The most calls that one step takes from the queue."""
_LOADED = 16
"""After a batch of this many calls, the service counts as under load."""
_OPEN_GATES = ""
"""Stands in the queue in place of a method's name, for a request to open the gates."""
_NOT_YET_QUIET = -1
"""In place of a version: the gates are closed, but calls may still be under way."""
Reply = tuple[int, int] | tuple[int, bool, Ref[Any] | None]
"""Where a call's answer goes. For a single call: (asker, promise). For a call from a stream: (its
number in its batch, whether its result is wanted, the batch's resolver if it is the last call)."""


class Coordinator:
    def __init__(self, service: str, workers: list[Ref[Any]]) -> None:
        self._service, self._workers = service, workers
        self._queue: List[tuple[str, Any, Reply]] = List()
        self._done = 0
        """How many calls have left the queue."""
        self._batches: List[tuple[str, bytes, bool, Ref[Any]]] = List()
        """From streams. They enter the queue bit by bit, so that other calls do not wait long."""
        self._taken, self._room = 0, 16
        """How many calls of the first batch have entered, and how many may enter together."""
        self._streamed_until = 0
        """The number of the call after the last that came from a stream."""
        self._answers: list[Any] = []
        self._closed_for: int | None = None
        """The version of the program for which all gates are closed."""
        self._closing_since: float | None = None
        self._unconfirmed: set[int] = set()
        """The workers that may not have got all their writes yet."""
        self._first_is_declined = False
        self._clock = 0
        """Gives the order in which keys were inserted, as the workers' clocks do."""
        self._is_stepping, self._last_batch = False, 0
        self._fetches = 0
        """How often the first call has stalled."""
        self._has_lost_copies = False
        """Whether the copies were lost while the first call waited. That may happen again, so each
        fetch then asks for all that the call has needed so far, and the call still gets further."""
        self._careful_until = 0
        """Calls before this number are run one to a turn."""
        self._idle_waiters: list[Ref[Any]] = []
        self._counts = TransactionCounts()
        self._planner: Planner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planner": None}

    @property
    def is_active(self) -> bool:
        """While this is false, a call that is not atomic can go straight to its worker."""
        return self._is_stepping or self._closed_for is not None

    def summary(self) -> dict[str, Any]:
        waits = {"queued": len(self._queue), "closing_since": self._closing_since}
        return self._counts.summary() | waits

    # Requests

    def add_call(self, name: str, args: Any, kwargs: Any) -> AnswerLater:
        return AnswerLater(partial(self._add, name, to_queue(name, args, kwargs)))

    def add_batch(self, name: str, calls: bytes, wanted: bool) -> Promise[Any]:
        done, resolver = verbs.promise()
        self._batches.append((name, calls, wanted, resolver))
        self._wake()
        return done

    def open_gates(self) -> None:
        """Open the gates once the calls that are now in the queue have run."""
        if self.is_active:
            self._add(_OPEN_GATES, (), 0, 0)

    def idle(self) -> Promise[None]:
        """Answer when nothing is left to run, and the gates are open."""
        done, resolver = verbs.promise()
        self._idle_waiters.append(resolver)
        self._wake()
        return done

    def abandon(self) -> None:
        gone = broken(NoSuchVatError(f"The service {self._service!r} was deleted."), thread.scope)
        for _, _, reply in self._queue:
            if len(reply) == 2:
                thread.scope.host.answer(*reply, gone)
        self._queue.clear()
        self._batches.clear()

    def _add(self, name: str, arguments: Any, asker: int, promise: int) -> None:
        self._queue.append((name, arguments, (asker, promise)))
        self._wake()

    def _wake(self) -> None:
        """Under load it waits for the next commit, since larger batches cost less."""
        if not self._is_stepping:
            is_loaded = self._last_batch >= _LOADED
            self._then(
                thread.scope.sleep(0) if is_loaded else thread.scope.resolved(None), self._step
            )

    # Steps

    def _then(self, promise: Promise[Any], step: Callable[[Any], None]) -> None:
        self._is_stepping = True
        verbs.when(verbs.when(promise, step), None, self._step_failed)

    def _step(self, result: object) -> None:
        self._go_on(may_run=True)

    def _closed(self, version: int, clocks: list[int]) -> None:
        self._closed_for, self._closing_since = version, None
        self._clock = max(self._clock, *clocks)
        self._go_on(may_run=True)

    def _confirmed(self, result: object) -> None:
        self._unconfirmed.clear()
        self._go_on(may_run=True)

    def _fetched(self, version: int, wholes: list[str], keys: int, answers: list[Any]) -> None:
        self._has_lost_copies |= self._planner is None
        planner = self._current_planner()
        if version != planner.code.graph.version:
            self._go_on(may_run=True)
        elif (field := planner.absorb(answers, wholes, keys)) is not None:
            self._fail_first(too_much(f"{self._queue[0][0]} reads all of self.{field}"))
            self._go_on(may_run=False)
        else:
            self._run(self._next_calls()[: max(1, planner.planned - self._done)])

    def _step_failed(self, error: Exception) -> None:
        """The step has changed nothing but the copies."""
        self._planner = self._closing_since = None
        if len(self._queue) and (self._is_careful or isinstance(error, PoisonError)):
            self._fail_first(error)
        else:
            self._careful_until = self._done + min(len(self._queue), _BATCH)
        self._then(thread.scope.resolved(None), self._step)

    @property
    def _is_careful(self) -> bool:
        return self._done < self._careful_until

    def _current_planner(self) -> Planner:
        code: ProgramCode = supplied(supply_name(self._service))
        if self._planner is None or self._planner.code is not code:
            self._planner = Planner(code, thread.scope)
        return self._planner

    def _go_on(self, *, may_run: bool) -> None:
        self._take_from_streams()
        if self._unconfirmed and self._needs_open_gates():
            # A call from a gate that opens early could reach another worker before its writes do.
            pings = verbs.gather(ping(self._workers[n]) for n in sorted(self._unconfirmed))
            self._then(pings, self._confirmed)
            return
        for _ in range(_BATCH):
            if not (len(self._queue) and self._needs_open_gates()):
                break
            self._pass_on_first()
        if not len(self._queue) and not len(self._batches):
            self._is_stepping = False
            if self._idle_waiters:
                self._open_gates_now()
            while self._idle_waiters:
                self._idle_waiters.pop().resolve()
            return
        planner, calls = self._current_planner(), self._next_calls()
        if calls and self._closed_for != (version := planner.code.graph.version):
            planner.forget()
            self._closed_for = _NOT_YET_QUIET
            self._closing_since, controller = verbs.now(), verbs.export(thread.scope.root)
            quiet = verbs.gather(worker.close_gate(version, controller) for worker in self._workers)
            self._then(quiet, partial(self._closed, version))
            return
        planner.look_at(calls, self._done)
        if not self._fetch():
            if calls and may_run:
                self._run(calls)
            else:
                self._then(thread.scope.resolved(None), self._step)

    def _needs_open_gates(self) -> bool:
        if not len(self._queue):
            return bool(self._idle_waiters) and not len(self._batches)
        return self._first_is_declined or not self._runs_here(self._queue[0][0])

    def _next_calls(self) -> list[Any]:
        """Give the first calls of the queue, as far as they can be run here."""
        limits = thread.scope.host.limits
        if thread.scope.host.is_suspect and not self._is_careful:  # it has died in this step
            self._careful_until = self._done + min(len(self._queue), _BATCH)
        calls: list[Any] = self._queue[
            : 1 if self._is_careful else min(_BATCH, limits.slice_records)
        ]
        others = {name for name in {call[0] for call in calls} if not self._runs_here(name)}
        if others:
            return calls[: next(n for n, call in enumerate(calls) if call[0] in others)]
        return calls

    def _runs_here(self, name: str) -> bool:
        program = self._current_planner().program
        if name not in program.graph.guarded:
            return False
        method, gates_are_closed = program[name], self._closed_for is not None
        return method.is_atomic or (gates_are_closed and method.is_keyed and not method.is_cut)

    def _fetch(self) -> bool:
        planner = self._current_planner()
        requests = planner.take_requests(len(self._workers))
        if not requests:
            return False
        parts = [part for own in requests.values() for part in own]
        wholes = list(dict.fromkeys(field for field, _, (_, _, whole) in parts if whole))
        keys = sum(len(keys) for _, _, (keys, _, _) in parts)
        answers = verbs.gather(
            self._workers[worker].read_entries(own, planner.extra_bytes)
            for worker, own in requests.items()
        )
        self._then(answers, partial(self._fetched, planner.code.graph.version, wholes, keys))
        return True

    def _run(self, calls: list[Any]) -> None:
        vat: Vat = thread.scope
        planner = self._current_planner()
        batch = BatchRun(planner.program, planner.copies, vat, self._now())
        batch.run(calls, self._fetches)
        self._commit(batch, calls)
        ran = self._last_batch = len(batch.outcomes)
        self._room = min(_BATCH, 2 * ran if batch.is_full else max(self._room, 4 * ran))
        self._first_is_declined = batch.is_declined
        if not batch.is_stalled:
            planner.forget_if_large()
        elif self._fetches >= MAX_FETCHES:
            self._fail_first(_too_many_fetches(calls[ran][0]))
        else:
            self._fetches += 1
            self._counts.reruns += 1 + planner.run_ahead(calls[ran:], self._done)
            before = planner.copies
            if self._fetches == 1:
                planner.forget_if_large()
            again = self._has_lost_copies or planner.copies is not before
            planner.need(batch.wanted(calls[ran][0], again=again))
            planner.look_at(self._next_calls(), self._done)
            if self._fetch():
                return
        self._go_on(may_run=False)

    def _now(self) -> int:
        return max(self._clock, int(verbs.now() * 1e9))

    def _commit(self, batch: BatchRun, calls: list[Any]) -> None:
        """All writes are pickled before anything is sent, since only that can fail."""
        vat, counts = thread.scope, self._counts
        writes = self._current_planner().take_writes(len(self._workers))
        packed = {n: vat.pack(own, "A transaction's writes", "keys") for n, own in writes.items()}
        self._clock = batch.clock
        for worker, data in packed.items():
            self._workers[worker].write_entries(self._clock, data)
        self._unconfirmed.update(packed)
        for send in batch.sends:
            send()
        self._answer(calls, batch.outcomes)
        counts.committed += batch.committed
        counts.failed += batch.failed
        if batch.conflicts:
            counts.conflicts += batch.conflicts
            counts.add_conflicts(batch.conflict_keys)

    # Leaving the queue

    def _answer(self, calls: list[Any], outcomes: list[Outcome]) -> None:
        vat = thread.scope
        for (_, _, reply), outcome in zip(calls, outcomes, strict=False):
            if len(reply) == 2:
                vat.host.answer(*reply, outcome)
                continue
            if reply[1] or not outcome[0]:
                value = None if outcome is DONE else vat.loads(outcome[1])
                self._answers += [reply[0], [(0, outcome[0], value)]]
            if reply[2] is not None:
                self._answer_batch(reply[2])
        self._remove(len(outcomes))

    def _answer_batch(self, resolver: Ref[Any]) -> None:
        answers, self._answers = self._answers, []
        answer_batch(resolver, answers)

    def _remove(self, count: int) -> None:
        if count:
            del self._queue[:count]
            self._done, self._fetches = self._done + count, 0
            self._has_lost_copies = self._first_is_declined = False

    def _fail_first(self, error: Exception) -> None:
        self._counts.failed += 1
        self._answer(self._queue[:1], [broken(error, thread.scope)])

    def _pass_on_first(self) -> None:
        """The gates are closed again only after the call has reached its worker."""
        self._open_gates_now()
        name, arguments, reply = self._queue[0]
        try:
            if name == _OPEN_GATES:
                pass
            elif len(reply) == 2:
                program, call = self._current_planner().program, arguments_of(arguments)
                answer = send_call(program, self._workers, self._done, name, *call)
                thread.scope.forward(answer, *reply)
            else:  # the method was atomic when the stream called it
                part = part_of(name, [arguments_of(arguments)[0]])
                self._answers += [reply[0], self._workers[0].feed(name, None, part, reply[1])]
                if reply[2] is not None:
                    self._answer_batch(reply[2])
        except MissingCode:
            raise
        except Exception as error:
            self._answer(self._queue[:1], [broken(error, thread.scope)])
        else:
            self._remove(1)

    def _open_gates_now(self) -> None:
        if self._closed_for is not None:
            self._closed_for = None
            for worker in self._workers:
                worker.open_gate(self._clock)

    def _take_from_streams(self) -> None:
        room = self._room if self._streamed_until <= self._done else 0
        while len(self._batches) and room > 0:
            name, data, wanted, resolver = self._batches[0]
            try:
                calls = self._current_planner().calls_in(data)
                end = min(len(calls), self._taken + room)
                arguments = [to_queue(name, args, {}) for args in calls[self._taken : end]]
            except MissingCode:
                raise
            except Exception as error:
                resolver.reject(error)
                if self._taken:  # the outcomes of its earlier calls must not go to the next batch
                    self._answers = []
                calls, end, arguments = [], 0, []
            else:
                if not len(calls):
                    answer_batch(resolver, [])
            self._queue.extend(
                (name, own, (number, wanted, resolver if number == len(calls) - 1 else None))
                for number, own in enumerate(arguments, self._taken)
            )
            self._streamed_until = self._done + len(self._queue)
            room, self._taken = room - len(arguments), end
            if end == len(calls):
                self._taken = 0
                del self._batches[0]


def _too_many_fetches(name: str) -> TransactionLimitError:
    return TransactionLimitError(
        f"{name} follows a chain of more than {MAX_FETCHES:,} keys, each of which comes from the "
        "one before. Nothing was changed.\n"
        "Split it into several calls, or keep the chain under one key."
    )

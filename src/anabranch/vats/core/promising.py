"""A vat's side of its promises: make them, send the calls behind them, and pass outcomes on."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from anabranch.base.errors import TimedOutError
from anabranch.base.stored import PREFIX
from anabranch.vats.core import messages as m
from anabranch.vats.core import promises as p
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.heap import Heap
from anabranch.vats.core.messages import DONE, Outcome
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import broken, error_of, joined, not_a_reference
from anabranch.vats.core.paging import VatPages
from anabranch.vats.core.records import NEVER_DUE, LastError, Notice, OnceRow, VatRow
from anabranch.vats.core.tracing import error_in
from anabranch.vats.references import Promise, Ref, address_of, caller_for, promise_id
from anabranch.vats.scope import Scope


class Promising(Scope):
    """The base of `Vat`."""

    in_turn = True
    trace = ""
    """During a turn that is traced."""
    turn_error: Outcome | None = None

    def __init__(self, id: int, row: VatRow, context: HostContext) -> None:
        super().__init__(context.home)
        self.id, self.name, self.class_name = id, row.name, row.class_name
        self.heap = Heap(functools.partial(VatPages, id, context))
        self.promises = p.Promises(self, context.store.promises(id) if row.born else ())
        self._context, self.has_failed = context, row.has_failed
        self._calls: list[tuple[int, int, int, tuple[Any, ...], float | None]] = []
        """(promise, kind, target, details, due), to send when the turn ends."""

    def __str__(self) -> str:
        return m.describe_vat(self.id, self.name, self.class_name)

    @property
    def host(self) -> HostContext:
        return self._context

    def now(self) -> float:
        return self._context.clock.now()

    def notify(self, level: int, text: str) -> None:
        """Have the owner log a line, once the turn is committed."""
        self._context.notices.append(Notice(level, text))

    def end_turn(self) -> None:
        """Send the turn's calls. Only now is it known which of their promises were kept."""
        for promise, kind, target, details, due in self._calls:
            if kind == m.ADD_EFFECT:
                self._context.send((kind, target, 0, 0, details))
                continue
            # A timer dies with its vat, which must then know whom to tell.
            address = self.promises.address(promise, self.id, may_forward=due is None)
            message = (kind, target, *address, *details)
            if due is None:
                self._context.send(message)
            else:
                self._context.group.timers[self.id, promise] = due, message
        self._calls.clear()

    def note_error(self, method: str, outcome: Outcome, *, failed: bool) -> None:
        """Keep it as the vat's last error, for operators."""
        self.turn_error, errors = outcome, self._context.group.errors
        is_hidden = not failed and self.id in errors and errors[self.id].failed
        if not (is_hidden or self.class_name.startswith(PREFIX)):
            errors[self.id] = LastError(self.now(), method, failed, outcome[1])
            self.has_failed |= failed

    def note_unobserved(self, outcome: Outcome) -> None:
        """A method that raised before its first await has noted its error, but not as a failure."""
        known = self._context.group.errors.get(self.id)
        if not (known and known.failed) and not vars(error_of(outcome, self)).get("_is_expected"):
            method = known.method if known and known.failure == outcome[1] else ""
            self.note_error(method, outcome, failed=True)

    def note_recovery(self, method: str) -> None:
        group = self._context.group
        if self.has_failed:
            group.recovered[self.id, method] = None
        if (error := group.errors.get(self.id)) and method in (error.method, ""):
            group.errors[self.id] = error._replace(failed=False)

    def clear_failure(self) -> None:
        """An operator has dealt with it, whichever method has failed."""
        self.note_recovery("")

    @contextlib.contextmanager
    def span(self, name: str, parent: str, start: float | None = None) -> Iterator[None]:
        """Trace the block. Jobs and services go on for ever, so what they send is not traced."""
        trace, start = self._context.new_trace(parent), start or self.now()
        outer, self.turn_error = self.trace, None
        self.trace = "" if self.class_name.startswith(PREFIX) else trace
        try:
            yield
        finally:
            self.trace, error = outer, error_in(self.turn_error)
            self._context.add_span(name, parent, start, str(self), trace=trace, error=error)

    def fulfilled(self, result: object, name: str) -> Outcome:
        return True, self.pack(result, f"The result of {name}()", "result")

    def settle(self, promise: int, outcome: Outcome) -> None:
        """The first outcome counts."""
        record = self.promises.edit(promise)
        if record is not None and record.outcome is None:
            record.outcome, listeners, record.listeners = outcome, record.listeners, []
            if record.source is not None:
                self._leave_source(promise, record)
            for listener in listeners:
                self._tell(listener, outcome)

    def _leave_source(self, promise: int, record: p.Record) -> None:
        source, record.source = record.source, None
        if source and source[0] == p.FIRST:  # one of them may last, and be used again and again
            for part in source[1]:
                self.promises.unlisten(part, (p.RACE, promise))

    def set_source(self, promise: int, source: p.Source | None) -> None:
        if record := self.promises.edit(promise):
            record.source = source

    def listen(self, promise: Promise[Any], listener: p.Listener) -> None:
        caller_for(promise)
        if outcome := self.promises.listen(promise_id(promise), listener):
            self._tell(listener, outcome)

    def forward(self, answer: Promise[Any], asker: int, promise: int) -> None:
        self.listen(answer, (p.FORWARD, asker, promise))

    def _tell(self, listener: p.Listener, outcome: Outcome) -> None:
        context = self._context
        match listener:
            case p.FORWARD, asker, promise:
                context.answer(asker, promise, outcome)
            case p.AWAIT, method:
                context.send((m.CONTINUE, self.id, 0, 0, method, outcome, None))
            case p.OBSERVE, promise, callbacks, pins:
                self._calls.append((promise, m.CALLBACK, self.id, (callbacks, pins, outcome), None))
            case p.PIPE, promise, name, arguments, once:
                target = unpack(outcome[1], self) if outcome[0] else None
                if isinstance(target, Ref):
                    vat, number = address_of(target)
                    details = (number, name, arguments, once)
                    self.set_source(promise, (p.CALLED, vat))
                    self._calls.append((promise, m.CALL, vat, details, None))
                else:
                    error = not_a_reference(name, target)
                    context.answer(self.id, promise, broken(error, self) if outcome[0] else outcome)
            case p.PART, promise, index:
                if whole := self.promises.add_part(promise, index, outcome):
                    context.answer(self.id, promise, whole)
            case p.RACE, promise:
                context.group.timers[self.id, promise] = None
                context.answer(self.id, promise, outcome)
            case p.REMEMBER, key, fingerprint:
                context.group.once[self.id, key] = OnceRow(self.now(), fingerprint, 0, outcome)

    def new_promise(self, source: p.Source | None = None, *, forgettable: bool = False) -> int:
        self.promises.add(number := self.heap.take_numbers(), forgettable).source = source
        return number

    def _ask(self, kind: int, target: int, *details: Any) -> Promise[Any]:
        promise = self.new_promise((p.CALLED, target))
        self._calls.append((promise, kind, target, details, None))
        return self.promises.handle(promise)

    def _on_expire(self, promise: int, watched: int, seconds: float) -> None:
        self.promises.unlisten(watched, (p.RACE, promise))
        self.settle(promise, broken(TimedOutError(m.timed_out(seconds)), self))

    # What the vat's code can ask for

    def promise(self) -> tuple[Promise[Any], Ref[Any]]:
        number = self.new_promise(forgettable=True)
        return self.promises.handle(number), Ref(self.home, self.id, -number)

    def resolved(self, value: Any) -> Promise[Any]:
        outcome = True, self.pack(value, "A value given to ab.gather", "value")
        self.settle(number := self.new_promise(), outcome)
        return self.promises.handle(number)

    def gather(self, promises: list[Promise[Any]]) -> Promise[list[Any]]:
        number = self.heap.take_numbers(1 + len(promises))
        record = self.promises.add(number)
        record.parts = record.missing = len(promises)
        record.outcome = None if promises else joined([])
        for index, promise in enumerate(promises):
            self.listen(promise, (p.PART, number, index))
        return self.promises.handle(number)

    def timeout(self, promise: Promise[Any], seconds: float) -> Promise[Any]:
        number = self.new_promise()
        expiry = (m.EXPIRE, self.id, 0, 0, number, promise_id(promise), seconds)
        self._context.group.timers[self.id, number] = self.now() + seconds, expiry
        self.listen(promise, (p.RACE, number))
        return self.promises.handle(number)

    def first(self, promises: list[Promise[Any]]) -> Promise[Any]:
        number = self.new_promise((p.FIRST, list(map(promise_id, promises))))
        for promise in promises:
            self.listen(promise, (p.RACE, number))
        return self.promises.handle(number)

    def sleep(self, seconds: float) -> Promise[None]:
        number = self.new_promise((p.TIMER, []), forgettable=True)
        due = min(self.now() + seconds, NEVER_DUE / 2)
        self._context.group.timers[self.id, number] = due, (m.SETTLE, self.id, 0, 0, number, DONE)
        return self.promises.handle(number)

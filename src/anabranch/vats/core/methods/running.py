"""Start a vat's `async def` methods, go on with them, hold them and cancel them."""

import contextvars
import logging
from types import CoroutineType
from typing import Any

from anabranch.base.errors import CancelledError, Error, StoreError, UsageError
from anabranch.base.stored import MissingCode
from anabranch.vats.core import messages as m
from anabranch.vats.core import promises as p
from anabranch.vats.core.heap import Seen
from anabranch.vats.core.messages import DONE, Outcome
from anabranch.vats.core.methods import frames as framing
from anabranch.vats.core.methods.frames import Frame
from anabranch.vats.core.methods.functions import OUTSIDE_WORK, package_of, take_apart
from anabranch.vats.core.methods.tools import Labelled, Ready, Suspension
from anabranch.vats.core.methods.waiting import Changing, Notes, Unsaved, WaitingMethods, is_method
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import (
    PASS_THROUGH,
    StoreAway,
    Undo,
    broken,
    cancelled,
    error_of,
    summary,
)
from anabranch.vats.core.records import NEVER_DUE, MethodRow
from anabranch.vats.references import Promise, caller_for, promise_id

MAX_DEPTH = 200
"""How deeply async helpers may await each other."""


class Methods(WaitingMethods):
    def start(self, coroutine: Any) -> Promise[Any]:
        """Run it up to its first await. Give the promise of its result."""
        frame = self._enter(coroutine)
        number = self._vat.new_promise(tuple(Notes(trace=self._vat.trace)))
        self._vat.note_recovery(frame.function.shown.rpartition(".")[2])
        self._run(number, [frame], None, [])
        return self._vat.promises.handle(number)

    def go_on(self, number: int, outcome: Outcome, trouble: str | None) -> None:
        """Hand a method the outcome of its await. With `trouble`, hold it instead."""
        notes = self._notes(number)
        if trouble is not None:
            self._hold(number, outcome, trouble)
        elif notes.trace:
            row = self._row_as_it_waits(number)
            with self._vat.span(f"{row.name}: await {row.label}", notes.trace, row.since):
                self._go_on(number, notes, outcome)
        else:
            self._go_on(number, notes, outcome)

    def drop_if_held(self, number: int) -> bool:
        """End a method that cannot go on, without running any more of it."""
        vat, record = self._vat, self._vat.promises.pending(number)
        if not (record and is_method(record) and self._row_as_it_waits(number).trouble):
            return False
        vat.heap.unpin(self._notes(number).pins)
        self.sharing.pop(number, None)
        self._unsaved.pop(number, None)
        self._forget(number)
        vat.host.group.timers[vat.id, number] = None
        vat.settle(number, cancelled(vat))
        return True

    def _row_as_it_waits(self, number: int) -> MethodRow:
        unsaved = self._unsaved.get(number)
        return unsaved.row(b"") if unsaved else self._row(number)

    def _go_on(self, number: int, notes: Notes, outcome: Outcome) -> None:
        vat = self._vat
        errors, value = list[BaseException](), None
        try:
            if (given := notes.error or outcome)[0]:
                value = unpack(given[1], vat)
            else:
                errors.append(error_of(given, vat))
        except MissingCode as error:
            self._hold(number, outcome, str(error))
            return
        except Exception as error:
            errors.append(error)
        try:
            if number in self._unsaved:
                frames = self._unsaved.pop(number).frames
            else:
                frames = self._take_frames(number, notes, self._row(number))
        except (Exception, Undo) as error:
            if type(error) is StoreError:
                raise StoreAway from error
            self._hold(number, outcome, explained(error))
            return
        if notes.error:
            self._note(number, error=None)
        self._run(number, frames, value, errors)

    def cancel(self, number: int) -> bool:
        """Cancel a method, and say if that took effect at once. If its await already has an
        outcome, the method gets that outcome, and its next await raises."""
        if self._notes(number).is_cleaning_up or self._interrupt(number, None):
            return True
        self._note(number, is_cancelled=True)
        return False

    def refuse_copies(self, changing: Changing, entries: Seen) -> None:
        if not entries and not any(views for _, _, views in changing.values()):
            return
        for number, error in self.copy_errors(changing, entries).items():
            self._note(number, error=(outcome := broken(error, self._vat)))
            self._interrupt(number, outcome)
        self._vat.end_turn()

    def _interrupt(self, number: int, error: Outcome | None) -> bool:
        """End its await with the error, or as cancelled. Give False if that has already ended."""
        vat = self._vat
        for awaited, listener in vat.promises.feeding(0, number):
            record = vat.promises.pending(awaited)
            is_own_task = record and len(record.listeners) == 1 and is_method(record)
            if error is None and is_own_task:  # it cleans up first, and its outcome counts
                return self.cancel(awaited)
            vat.promises.unlisten(awaited, listener)
            vat.stop_if_unwanted(awaited)
            vat.host.send((m.CONTINUE, vat.id, 0, 0, number, error or cancelled(vat), None))
            return True
        return False

    def _enter(self, coroutine: Any) -> Frame:
        function, arguments = take_apart(coroutine, package_of(self._vat.class_name))
        return Frame(function, 0, arguments)

    def _run(
        self, number: int, frames: list[Frame], value: Any, errors: list[BaseException]
    ) -> None:
        """Go on until it waits or ends. The innermost frame gets the value, or the error."""
        name, context = frames[0].function.shown, contextvars.copy_context()
        has_waited = frames[0].number > 0
        while frames:
            function, at, variables = frames.pop()
            first = variables.get(function.code.first_parameter)
            try:
                value = context.run(function.code.enter, first, at, variables, value, errors)
                continue
            except Suspension as suspension:
                at, awaited, variables = suspension.args
                frames.append(framing.frame_at(function, at, variables))
            except PASS_THROUGH:
                raise
            except BaseException as error:
                errors.append(_without_our_frames(error))
                continue
            try:
                if (ready := self._await(number, frames, awaited, context)) is None:
                    return
                value = ready.value
            except (Error, RuntimeError, TypeError) as error:
                errors.append(error.with_traceback(None))
        self._end(number, name.rpartition(".")[2], value, errors, has_waited)

    def _await(
        self, number: int, frames: list[Frame], awaited: Any, context: contextvars.Context
    ) -> Ready | None:
        """Give None if it must wait."""
        vat, frame = self._vat, frames[-1]
        if type(awaited) is Labelled:
            if awaited.label != frame.label:
                raise awaited.misplaced()
            awaited = awaited.awaited
        if type(awaited) is Ready:
            return awaited
        if type(awaited) is CoroutineType:
            inner = self._enter(awaited)
            if len(frames) >= MAX_DEPTH:
                raise RecursionError(f"Over {MAX_DEPTH} async calls await each other. Use a loop.")
            frames.append(inner)
            return Ready()
        if not isinstance(awaited, Promise):
            raise _not_awaitable(frame, awaited)
        caller_for(awaited)
        try:
            framing.check(frames, vat.heap, context)
        except Error:
            vat.stop_if_unwanted(promise_id(awaited))
            raise
        vat.listen(awaited, (p.AWAIT, number))
        self._unsaved[number] = Unsaved(frames, vat.now())
        notes, is_cleaning_up = self._notes(number), _is_handling_cancel(frames)
        if notes.is_cancelled and (is_cleaning_up or self._interrupt(number, None)):
            self._note(number, is_cancelled=False)
        if notes.is_cleaning_up != is_cleaning_up:
            self._note(number, is_cleaning_up=is_cleaning_up)
        return None

    def _is_observed_in_vat(self, number: int) -> bool:
        """Will other code of the vat hear how the method has ended?"""
        record = self._vat.promises.pending(number)
        return (
            any(x[0] not in (p.FORWARD, p.REMEMBER) for x in record.listeners) if record else False
        )

    def _end(
        self, number: int, name: str, value: Any, errors: list[BaseException], has_waited: bool
    ) -> None:
        vat, note = self._vat, f"In {name}() of {self._vat}"
        self._forget(number)
        vat.set_source(number, None)
        if errors:
            is_cancelled, outcome = (
                isinstance(errors[-1], CancelledError),
                broken(errors.pop(), vat, note),
            )
            if not is_cancelled:
                vat.note_error(
                    name, outcome, failed=has_waited and not self._is_observed_in_vat(number)
                )
            vat.settle(number, outcome)
            return
        try:
            if type(value) is CoroutineType:
                value = self.start(value)
            if isinstance(value, Promise):
                vat.listen(value, (p.FORWARD, vat.id, number))
            else:
                vat.settle(number, DONE if value is None else vat.fulfilled(value, name))
        except Error as error:
            vat.settle(number, broken(error, vat, note))

    def _hold(self, number: int, outcome: Outcome, why: str) -> None:
        """A timer that is never due keeps the outcome, until resuming makes it due."""
        vat, unsaved = self._vat, self._unsaved.get(number)
        row = self._row_as_it_waits(number)
        trouble = f"it waits at {row.label} ({row.place}), and cannot go on: {why}"
        if unsaved:
            self._unsaved[number] = unsaved._replace(trouble=trouble)
        else:
            self._write(number, row._replace(trouble=trouble))
        message = m.CONTINUE, vat.id, 0, 0, number, outcome, None
        vat.host.group.timers[vat.id, number] = NEVER_DUE, message
        text = (
            f"{row.name} of {vat} is asleep: {trouble}\nNothing is lost. It tries again at "
            "cluster.resume(), and when the cluster next starts."
        )
        vat.notify(logging.WARNING, text)
        self._tell_callers(number, text)

    def _tell_callers(self, number: int, text: str) -> None:
        """Tell clients that the method is on hold, so that `ab.wait` does not wait for ever."""
        vat, record = self._vat, self._vat.promises.pending(number)
        for listener in record.listeners if record else ():
            if listener[:2] == (p.FORWARD, vat.id):
                self._tell_callers(listener[2], text)
            elif listener[0] == p.FORWARD and listener[1] < 0:
                vat.host.send((m.HELD, listener[1], 0, 0, listener[2], text))


def _is_handling_cancel(frames: list[Frame]) -> bool:
    for function, number, variables in frames:
        for reason in function.code.points[number - 1].reasons:
            if isinstance(variables[reason][1], CancelledError):
                return True
    return False


def _without_our_frames(error: BaseException) -> BaseException:
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)


def _not_awaitable(frame: Frame, thing: object) -> Exception:
    where = f"{frame.place}: {frame.function.shown} awaits a {type(thing).__qualname__}"
    if not hasattr(thing, "__await__"):
        return TypeError(f"{where}, which is not a promise or the call of an async function.")
    return UsageError(
        f"{where}, which needs an event loop, and a vat has none.\nUse ab.sleep, ab.gather or "
        f"ab.Lock, and no async generator. {OUTSIDE_WORK}"
    )


def explained(error: BaseException) -> str:
    if isinstance(error, Undo) and error.__cause__:
        return f"{error}: {summary(error.__cause__)}"
    is_ours = isinstance(error, Error | MissingCode | Undo)
    return str(error) if is_ours else f"its variables cannot be unpickled: {summary(error)}"

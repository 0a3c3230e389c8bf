"""Cancel a vat's promise, and then the work that only that promise was waiting for.

A callback is never skipped: it hears of the cancelling as of any error. So code that knows nothing
of `ab.cancel` keeps its own rules.
"""

from typing import Any

from anabranch.base.stored import PREFIX
from anabranch.vats.core import messages as m
from anabranch.vats.core import promises as p
from anabranch.vats.core.outcomes import cancelled
from anabranch.vats.core.promising import Promising
from anabranch.vats.references import Promise, promise_id


class Cancelling(Promising):
    """A base of `Vat`."""

    def cancel(self, promise: Promise[Any]) -> Promise[None]:
        self._cancel(promise_id(promise), asks_itself=True)
        return self.resolved(None)

    def shield(self, promise: Promise[Any]) -> Promise[Any]:
        number = self.new_promise((p.SHIELD, promise_id(promise)))
        self.listen(promise, (p.FORWARD, self.id, number))
        return self.promises.handle(number)

    def stop_if_unwanted(self, number: int) -> None:
        """Cancel the work behind a promise that nothing waits for."""
        record = self.promises.pending(number)
        if record and not record.listeners and _is_work(record):
            self._cancel(number, asks_itself=True)

    def _interrupt(self, method: int) -> None:
        raise NotImplementedError

    def _on_cancel(self, asker: int, promise: int, caller: int, call: int) -> None:
        if not self.class_name.startswith(PREFIX):  # the calls of jobs and services must all end
            for number, listener in self.promises.feeding(caller, call):
                self._withdraw(number, listener, asks_itself=caller == self.id)
        self._context.answer(asker, promise, m.DONE)

    def _cancel(self, number: int, *, asks_itself: bool) -> None:
        """A promise whose work cannot be found breaks only if this vat itself is asking."""
        if (record := self.promises.pending(number)) is None:
            return
        kind, *details = record.source or (None,)
        if kind == p.METHOD:
            self._interrupt(number)
        elif kind is not None and self._drop_unsent(number):
            self._break(number, record)
        elif kind == p.SHIELD:
            self.promises.unlisten(details[0], (p.FORWARD, self.id, number))
            if shielded := self.promises.pending(details[0]):
                shielded.observed = False  # so that its error is logged
            self.settle(number, cancelled(self))
        elif kind == p.CALLED:
            self._context.send((m.CANCEL, details[0], 0, 0, self.id, number))
        elif kind in (p.TIMER, p.EFFECT):
            self._break(number, record)
        else:
            feeding = [*self.promises.feeding(self.id, number), *self.promises.feeding(0, number)]
            joins = [(part, x) for part, x in feeding if x[0] in (p.PART, p.RACE)]
            if joins or (asks_itself and not feeding):
                self._break_join(number, record, joins)
            else:
                for part, listener in feeding:
                    self._withdraw(part, listener, asks_itself=asks_itself)

    def _break_join(
        self, number: int, record: p.Record, parts: list[tuple[int, p.Listener]]
    ) -> None:
        self.promises.add_part(number, 0, cancelled(self))  # drops the values that it has gathered
        self._break(number, record)
        for part, listener in parts:
            self.promises.unlisten(part, listener)
            self.stop_if_unwanted(part)

    def _withdraw(self, number: int, listener: p.Listener, *, asks_itself: bool) -> None:
        """One listener no longer wants a promise."""
        if (record := self.promises.pending(number)) is None:
            return
        is_once = any(other[0] == p.REMEMBER for other in record.listeners)
        if is_once or (len(record.listeners) == 1 and _is_work(record)):
            self._cancel(number, asks_itself=asks_itself)
        else:
            self.promises.unlisten(number, listener)
            self._tell(listener, cancelled(self))

    def _drop_unsent(self, number: int) -> bool:
        before, self._calls = len(self._calls), [x for x in self._calls if x[0] != number]
        return len(self._calls) < before

    def _break(self, number: int, record: p.Record) -> None:
        """A promise of store format 1 has no source, so any may have a timer or an effect."""
        group, key = self._context.group, (self.id, number)
        match record.source:
            case p.TIMER, pins:
                self.heap.unpin(pins)
            case p.EFFECT, int(slot):
                self._context.send((m.DROP_EFFECT, m.queue_address(slot), 0, 0, *key))
            case (p.EFFECT, None) | None:
                group.effects[key] = None
        group.timers[key] = None
        self.settle(number, cancelled(self))


def _is_work(record: p.Record) -> bool:
    """Is there work to stop? A promise that only waits for its resolver has none."""
    return not (record.forgettable and record.source is None)

"""A vat's promises, and who waits for each.

A promise is a row of plain data, apart from the vat's state, so it costs nothing until it changes.
The row goes when nothing waits for it and the vat's state holds no handle to it.
"""

import operator
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.outcomes import joined
from anabranch.vats.references import Promise

Listener = tuple[Any, ...]
FORWARD = 0  # asker, promise
PIPE = 1  # the call's promise, method, arguments, once
OBSERVE = 2  # the callback's promise, callbacks, pinned objects
PART = 3  # the gathering promise, index
RACE = 4  # the time-out's promise
REMEMBER = 5  # the key and the fingerprint of a call that is made once
KEEP = 6  # a value that a gathering promise has received
AWAIT = 7  # a waiting method's promise

Source = tuple[Any, ...]
"""What will settle a promise, where that is not another promise."""
CALLED = 0  # the vat
TIMER = 1  # pinned objects
EFFECT = 2  # the slot of its queue, or None if it runs on the vat's host
METHOD = 3  # see `methods.waiting.Notes`
FIRST = 4  # the promises
SHIELD = 5  # the promise


class Record:
    __slots__ = ("forgettable", "listeners", "missing", "observed", "outcome", "parts", "source")

    def __init__(self, forgettable: bool = False) -> None:
        self.outcome: Outcome | None = None
        self.listeners: list[Listener] = []
        self.observed = False
        self.forgettable = forgettable
        """It goes once nothing waits for it: it has a resolver, or is only a sleep."""
        self.source: Source | None = None
        """Store format 1 did not have it."""
        self.parts = self.missing = 0
        """Of a gathering promise. Its values are kept under the numbers after its own."""


def _fed_by(listener: Listener) -> tuple[int, int]:
    if listener[0] == FORWARD:
        return listener[1], listener[2]
    return 0, 0 if listener[0] in (REMEMBER, KEEP) else listener[1]


_fields = operator.attrgetter(*Record.__slots__)


class Handle(Promise[Any]):
    """A promise as the vat's code holds it."""

    __slots__ = ("_dropped",)

    def __init__(self, caller: Any, id: int, dropped: list[int]) -> None:
        self._caller, self._id, self._dropped = caller, id, dropped

    def __del__(self) -> None:
        self._dropped.append(self._id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and (self._id, self._caller) == (other._id, other._caller)

    def __hash__(self) -> int:
        return self._id


class Promises:
    def __init__(self, caller: object, rows: Iterable[tuple[int, bytes]]) -> None:
        self._caller = caller
        self._records: dict[int, Record] = {}
        for number, data in rows:
            self._records[number] = record = Record()
            for name, value in zip(Record.__slots__, pickle.loads(data), strict=False):
                setattr(record, name, value)
        self._stored = set(self._records)
        self._changed: set[int] = set()
        self._handles: dict[int, int] = {}
        self._dropped: list[int] = []
        self._maybe_unused = set(self._records)
        self._feeding: dict[tuple[int, int], list[int]] | None = None
        """The promises that have a listener for each (asker, promise). It lasts until a sweep."""

    def __contains__(self, number: int) -> bool:
        return number in self._records

    def add(self, number: int, forgettable: bool = False) -> Record:
        self._records[number] = record = Record(forgettable)
        self._changed.add(number)
        return record

    def handle(self, number: int) -> Handle:
        self._handles[number] = self._handles.get(number, 0) + 1
        return Handle(self._caller, number, self._dropped)

    def edit(self, number: int) -> Record | None:
        """Give the record to change, unless the promise is forgotten."""
        record = self._records.get(number)
        if record is not None:
            self._changed.add(number)
        return record

    def listen(self, number: int, listener: Listener) -> Outcome | None:
        """Give the outcome if there is one. Otherwise the listener waits for it."""
        record = self._records[number]
        if record.outcome is None:
            record.listeners.append(listener)
            if self._feeding is not None:
                self._feeding.setdefault(_fed_by(listener), []).append(number)
        record.observed = True
        self._changed.add(number)
        return record.outcome

    def pending(self, number: int) -> Record | None:
        record = self._records.get(number)
        return record if record is not None and record.outcome is None else None

    def with_source(self, kind: int) -> Iterator[tuple[int, Source]]:
        for number, record in self._records.items():
            if record.source and record.source[0] == kind:
                yield number, record.source

    def callbacks(self) -> list[bytes]:
        """Give those that wait for a promise, pickled."""
        records = self._records.values()
        return [x[2] for record in records for x in record.listeners if x[0] == OBSERVE]

    def outermost_work(self) -> list[int]:
        """Give the methods, effects and timers that none of the vat's methods is waiting for."""
        return [
            number
            for number, record in self._records.items()
            if record.source and record.source[0] in (METHOD, EFFECT, TIMER)
            if not self.is_awaited(number)
        ]

    def is_awaited(self, number: int) -> bool:
        """Directly, or as a part of another promise."""
        listeners = self._records[number].listeners if number in self._records else []
        wholes = (x[1] for x in listeners if x[0] in (PART, RACE))
        return any(x[0] == AWAIT for x in listeners) or any(map(self.is_awaited, wholes))

    def feeding(self, asker: int, promise: int) -> list[tuple[int, Listener]]:
        """Give the promises that this one waits for, each with its listener. With an `asker` of 0,
        give those whose outcome is not simply forwarded."""
        if self._feeding is None:
            self._feeding = {}
            for number, record in self._records.items():
                for listener in record.listeners:
                    self._feeding.setdefault(_fed_by(listener), []).append(number)
        return [
            (number, listener)
            for number in dict.fromkeys(self._feeding.get((asker, promise), ()))
            if (waiting := self.pending(number))
            for listener in waiting.listeners
            if _fed_by(listener) == (asker, promise)
        ]

    def unlisten(self, number: int, listener: Listener) -> None:
        record = self.pending(number)
        if record is not None and listener in record.listeners:
            record.listeners.remove(listener)
            self._changed.add(number)

    def add_part(self, number: int, index: int, outcome: Outcome) -> Outcome | None:
        """Give a gathering promise's outcome, if this part decides it."""
        record = self.edit(number)
        if record is None or not record.parts:
            return None
        if outcome[0]:
            part = self.add(number + 1 + index)
            part.outcome, part.listeners = outcome, [(KEEP,)]
            record.missing -= 1
            if record.missing:
                return None
        parts = [self.remove(number + 1 + n) for n in range(record.parts)]
        record.parts = 0
        return joined([x.outcome[1] for x in parts if x and x.outcome]) if outcome[0] else outcome

    def remove(self, number: int) -> Record | None:
        if number in self._stored:
            self._changed.add(number)
        else:
            self._changed.discard(number)
        return self._records.pop(number, None)

    def address(self, number: int, own: int, may_forward: bool) -> tuple[int, int]:
        """Say where the answer to a call should go: nowhere, straight on, or to this vat."""
        self._count_handles()
        listeners = self._records[number].listeners
        if number not in self._handles:
            if not listeners:
                self.remove(number)
                return 0, 0
            if may_forward and len(listeners) == 1 and listeners[0][0] == FORWARD:
                self.remove(number)
                return listeners[0][1], listeners[0][2]
        return own, number

    def owed(self) -> Iterator[tuple[int, int]]:
        """Give the (asker, promise) of each answer that this vat has yet to give."""
        for record in self._records.values():
            yield from ((x[1], x[2]) for x in record.listeners if x[0] == FORWARD)

    def sweep(self) -> tuple[list[Outcome], list[int]]:
        """Forget what nothing can ask about again. Give the errors that nothing observed, and the
        sleeps that nothing waits for."""
        self._count_handles()
        errors, sleeps, self._feeding = [], [], None
        for number in sorted(self._maybe_unused | self._changed):
            record = self._records.get(number)
            if record is None or record.listeners or number in self._handles:
                continue
            if record.outcome or record.forgettable:
                self.remove(number)
                if record.outcome and not (record.outcome[0] or record.observed):
                    errors.append(record.outcome)
                elif not record.outcome and record.source:
                    sleeps.append(number)
        self._maybe_unused.clear()
        return errors, sleeps

    @property
    def unsaved(self) -> bool:
        return bool(self._changed or self._dropped or self._maybe_unused)

    def take_rows(self) -> Iterator[tuple[int, bool, bytes | None]]:
        for number in sorted(self._changed):
            if record := self._records.get(number):
                self._stored.add(number)
                yield number, record.outcome is None, pickle.dumps(_fields(record), 5)
            else:
                self._stored.discard(number)
                yield number, False, None
        self._changed.clear()

    def _count_handles(self) -> None:
        while self._dropped:
            number = self._dropped.pop()
            self._handles[number] -= 1
            if not self._handles[number]:
                del self._handles[number]
                self._maybe_unused.add(number)

"""Save a vat's waiting methods, and keep what their variables share with the rest of its state.

A method's frames are a row of their own, so waiting costs a commit nothing. An object that the
vat's attributes or another method also reach is pinned in the vat's heap instead, and so stays one
object. An entry of a container cannot be pinned, so holding one across an await is an error.
"""

import datetime
import functools
import logging
import sys
import types
import uuid
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from anabranch.base.errors import StateError
from anabranch.base.sizes import KB
from anabranch.base.usercode import is_users
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.core import promises as p
from anabranch.vats.core.cancelling import Cancelling
from anabranch.vats.core.heap import ROOT, Seen
from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.methods.frames import (
    Frame,
    FramePickler,
    SharingPickler,
    cannot_save,
    load_frames,
)
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.records import MethodRow, Notice

Parts = dict[int, Any]
"""Objects that may change, by their `id`."""
_LARGE = 128 * KB
_NO_STATE_OF_THEIR_OWN = (
    *(tuple, frozenset, uuid.UUID, datetime.tzinfo, BaseException),
    *(types.BuiltinFunctionType, types.MethodType, types.ModuleType, types.TracebackType),
)


class Notes(NamedTuple):
    """What a method's promise has as its source."""

    kind: int = p.METHOD
    pins: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()
    """Those of the pins that are parts of plain state."""
    is_cancelled: bool = False
    """Then its next await raises."""
    is_cleaning_up: bool = False
    """It is handling `CancelledError`, which another must not cut short."""
    error: Outcome | None = None
    """What its await raises, whatever the outcome."""


class Waiting:
    """The base of `Methods`. A method is known by the number of its promise."""

    def __init__(self, vat: Cancelling) -> None:
        self._vat = vat
        self._unsaved: dict[int, tuple[list[Frame], float]] = {}
        """The frames of those that have run since the last commit, and when they began to wait."""
        self._rows: dict[int, MethodRow] = {}

    @property
    def are_unsaved(self) -> bool:
        return bool(self._unsaved)

    @functools.cached_property
    def sharing(self) -> dict[int, tuple[int, ...]]:
        """For each method that shares plain objects: their numbers."""
        notes = ((n, Notes(*source)) for n, source in self._vat.promises.with_source(p.METHOD))
        return {number: own.shared for number, own in notes if own.shared}

    def _notes(self, number: int) -> Notes:
        record = self._vat.promises.pending(number)
        if record is None or record.source is None:
            # Only a host that has been replaced can load a vat that is newer than its message.
            raise Undo("another host has run the same method")
        return Notes(*record.source)

    def _note(self, number: int, **changes: Any) -> None:
        if (new := (old := self._notes(number))._replace(**changes)) != old:
            self._vat.set_source(number, tuple(new))

    def _row(self, number: int) -> MethodRow:
        row = self._rows.get(number) or self._vat.host.store.method(self._vat.id, number)
        if row is None:
            raise Undo("a method that was waiting is missing from the store")
        self._rows[number] = row
        return row

    def _write(self, number: int, row: MethodRow) -> None:
        self._rows[number] = self._vat.host.group.methods[self._vat.id, number] = row

    def _take_frames(self, number: int, notes: Notes, row: MethodRow) -> list[Frame]:
        frames = load_frames(row.frames, self._vat.heap, notes.pins)
        if notes.pins:
            self._vat.heap.unpin(notes.pins)
            self._note(number, pins=(), shared=())
            self.sharing.pop(number, None)
        return frames

    def _forget(self, number: int) -> None:
        if self._rows.pop(number, None):
            self._vat.host.group.methods[self._vat.id, number] = None

    # At a commit

    def save(self) -> dict[int, tuple[list[Frame], Parts]]:
        """Give the frames that hold objects which may change, for `refuse_entries`."""
        heap, unsaved, self._unsaved = self._vat.heap, self._unsaved, {}
        pickled = {number: self._pickle(frames, ()) for number, (frames, _) in unsaved.items()}
        changing = {n: (unsaved[n][0], parts) for n, (_, _, parts) in pickled.items() if parts}
        state: Seen = {}
        if changing:
            heap.dump_objects(state)
        holders = Counter(part for _, parts in changing.values() for part in parts)
        for number, (frames, since) in unsaved.items():
            data, pins, parts = pickled[number]
            shared = {part for part in parts if part in state or holders[part] > 1}
            if shared:
                first_pins, (data, pins, _) = pins, self._pickle(frames, shared)
                heap.unpin(first_pins)
                self.sharing[number] = tuple(n for n in pins if id(heap.find(n)) in shared)
            if pins:
                self._note(number, pins=tuple(pins), shared=self.sharing.get(number, ()))
            if len(data) > _LARGE:
                self._warn_of_size(frames[0])
            name, inner = frames[0].function.shown, frames[-1]
            self._write(number, MethodRow(name, inner.label, inner.place, since, "", data))
        return changing

    def _pickle(
        self, frames: list[Frame], shared: Collection[int]
    ) -> tuple[bytes, list[int], Parts]:
        heap, kept = self._vat.heap, dict[int, int]()

        def keep(thing: object) -> int:
            if id(thing) not in kept:
                kept[id(thing)] = heap.pin(thing)
            return kept[id(thing)]

        pickler = SharingPickler(heap, keep, shared) if shared else FramePickler(heap, keep)
        data = pickler.dump_frames(frames)
        values = [v for frame in frames for v in frame.variables.values() if id(v) not in kept]
        parts = self._parts_of(values) if not shared and any(map(_may_be_shared, values)) else {}
        return data, [number for number in kept.values() if number != ROOT], parts

    def _parts_of(self, thing: object) -> Parts:
        """Give the objects in it that may change, up to those that the vat knows by number."""
        numbered = {id(thing)}

        def skip(part: object) -> int:
            numbered.add(id(part))
            return 0

        (pickler := FramePickler(self._vat.heap, skip)).dump(thing)
        return {
            key: part
            for key, (_, part) in pickler.memo.copy().items()
            if is_mutable(part) and key not in numbered
            if not isinstance(part, _NO_STATE_OF_THEIR_OWN)
        }

    def _warn_of_size(self, frame: Frame) -> None:
        text = (
            f"The variables of {frame.function.shown} are large, and are saved whole at every "
            "await. Keep the data in ab.List or ab.Dict, which save only what changed."
        )
        self._vat.host.notices.append(Notice(logging.WARNING, text, once=True))

    def entry_errors(
        self, changing: dict[int, tuple[list[Frame], Parts]], entries: Seen
    ) -> dict[int, StateError]:
        """Give an error for each method that holds part of an entry which the commit saves."""
        errors, heap = {}, self._vat.heap
        for number, (frames, parts) in changing.items():
            if self._meets(parts, entries):
                frame, name = next(
                    (frame, name)
                    for frame in frames
                    for name, value in frame.variables.items()
                    if self._meets(self._parts_of([value]), entries)
                )
                errors[number] = cannot_save(frame, name, _ENTRY)

        @functools.cache
        def is_in_entry(pin: int) -> bool:
            thing = heap.find(
                pin
            )  # an entry refers to an instance by its number, but copies a list
            inside = [thing] if type(thing) in (list, dict, set, bytearray) else []
            return self._meets(self._parts_of(inside), entries)

        for number, pins in self.sharing.items():
            if number not in errors and any(map(is_in_entry, pins)):
                row = self._row(number)
                errors[number] = StateError(
                    f"{row.place}: {row.name} holds an object across this await that cannot be "
                    f"saved: {_ENTRY}"
                )
        return errors

    def _meets(self, parts: Parts, entries: Seen) -> bool:
        common = [part for key, part in parts.items() if key in entries]
        attributes = {id(getattr(part, "__dict__", None)) for part in common}
        return any(_can_change(part) for part in common if id(part) not in attributes)


_ENTRY = (
    "it is, or holds part of, an entry of an ab.Dict or an ab.List, and after a restart it would "
    "be a copy.\nKeep the key, and look the entry up again after the await, or use copy.deepcopy."
)


def _may_be_shared(value: object) -> bool:
    return is_mutable(value) and type(value) is not _RANGE_ITERATOR


_RANGE_ITERATOR = type(iter(range(0)))


def _can_change(thing: object) -> bool:
    """A library's hashable object counts as immutable, and so does a frozen one of the user's."""
    cls = type(thing)
    if cls.__hash__ is None:
        return True
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_users_class = cls.__module__ == "__main__" or (file is not None and is_users(file))
    return is_users_class and (
        cls.__hash__ is object.__hash__ or cls.__setattr__ is object.__setattr__
    )

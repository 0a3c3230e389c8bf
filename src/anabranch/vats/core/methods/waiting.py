"""Save a vat's waiting methods, and keep what their variables share with the rest of its state.

A method's frames are a row of their own, so waiting costs a commit nothing. An object that the
vat's attributes or another method also reach is pinned in the vat's heap instead, and so stays one
object. An entry of a container cannot be pinned, so holding one across an await is an error.
"""

import functools
import logging
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from anabranch.base.errors import StateError
from anabranch.base.sizes import KB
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
from anabranch.vats.core.methods.sharing import (
    Parts,
    Views,
    can_change_both,
    parts_met_by,
    parts_of,
)
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.records import MethodRow, Notice

Changing = dict[int, tuple[list[Frame], Parts, Seen]]
"""For each method whose variables hold objects that may change: those, and the views among them."""
_LARGE = 128 * KB
_ENTRY = (
    "it is, or holds part of, an entry of an ab.Dict or an ab.List, and after a restart it would "
    "be a copy.\nKeep the key, and look the entry up again after the await, or use copy.deepcopy."
)
_VIEW = (
    "it is a view of the vat's state, and after a restart it would be a copy.\nTake the view again "
    "after the await, or make a copy."
)


def is_method(record: p.Record) -> bool:
    return record.source is not None and record.source[0] == p.METHOD


class Notes(NamedTuple):
    """What a method's promise has as its source."""

    kind: int = p.METHOD
    pins: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()
    """Those of the pins that are parts of plain state."""
    is_cancelled: bool = False
    """If set, its next await raises `CancelledError`."""
    is_cleaning_up: bool = False
    """It is handling `CancelledError`, which another must not cut short."""
    error: Outcome | None = None
    """What its await raises, whatever the outcome."""
    trace: str = ""


class Unsaved(NamedTuple):
    frames: list[Frame]
    since: float
    trouble: str = ""

    def row(self, data: bytes) -> MethodRow:
        name, inner = self.frames[0].function.shown, self.frames[-1]
        return MethodRow(name, inner.label, inner.place, self.since, self.trouble, data)


class WaitingMethods:
    """The base of `Methods`. A method is known by the number of its promise."""

    def __init__(self, vat: Cancelling) -> None:
        self._vat = vat
        self._unsaved: dict[int, Unsaved] = {}
        """Those that have run since the last commit."""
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

    def try_to_load(self, number: int) -> None:
        """Raise what would keep the method from going on in the running code."""
        load_frames(self._row(number).frames, self._vat.heap, self._notes(number).pins)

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

    def save(self) -> Changing:
        heap, unsaved, self._unsaved = self._vat.heap, self._unsaved, {}
        pickled = {number: self._pickle(own.frames, ()) for number, own in unsaved.items()}
        holders = Counter(part for _, _, parts in pickled.values() for part in parts)
        state: Seen = {}
        changing: Changing = {}
        if holders:
            heap.dump_objects(state)
        views = Views(state)
        for number, own in unsaved.items():
            data, pins, parts = pickled[number]
            if shared := {part for part in parts if part in state or holders[part] > 1}:
                first_pins, (data, pins, _) = pins, self._pickle(own.frames, shared)
                heap.unpin(first_pins)
                self.sharing[number] = tuple(n for n in pins if id(heap.find(n)) in shared)
            if parts:
                changing[number] = own.frames, parts, views.among(parts, map(heap.find, pins))
            if pins:
                self._note(number, pins=tuple(pins), shared=self.sharing.get(number, ()))
            if len(data) > _LARGE:
                self._warn_of_size(own.frames[0])
            self._write(number, own.row(data))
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
        parts = {} if shared else parts_met_by(pickler)
        return data, [number for number in kept.values() if number != ROOT], parts

    def _warn_of_size(self, frame: Frame) -> None:
        text = (
            f"The variables of {frame.function.shown} are large, and are saved whole at every "
            "await. Keep the data in ab.List or ab.Dict, which save only what changed."
        )
        self._vat.host.notices.append(Notice(logging.WARNING, text, once=True))

    def copy_errors(self, changing: Changing, entries: Seen) -> dict[int, StateError]:
        """Give an error for each method that holds a view, or part of an entry, which the commit
        saves apart from it."""
        errors, heap = {}, self._vat.heap
        for number, (frames, parts, views) in changing.items():
            for why, seen in ((_VIEW, views), (_ENTRY, entries)):
                if seen and can_change_both(parts, seen):
                    frame, name = next(
                        (frame, name)
                        for frame in frames
                        for name, value in frame.variables.items()
                        if can_change_both(parts_of([value], heap), seen)
                    )
                    errors[number] = cannot_save(frame, name, why)

        @functools.cache
        def is_in_entry(pin: int) -> bool:
            """An entry refers to an instance by its number, but copies a list."""
            thing = heap.find(pin)
            is_copied = type(thing) in (list, dict, set, bytearray)
            return is_copied and can_change_both(parts_of([thing], heap), entries)

        for number, pins in self.sharing.items() if entries else ():
            if number not in errors and any(map(is_in_entry, pins)):
                row = self._row(number)
                errors[number] = StateError(
                    f"{row.place}: {row.name} holds an object across this await that cannot be "
                    f"saved: {_ENTRY}"
                )
        return errors

"""Put what a vat's turns changed into the group, or say what cannot be saved.

A class with a method `_summarise` has its result saved too: built-in data that can be read from the
store without the vat or its code.
"""

import logging
import pickle
from typing import Any

from anabranch.base.errors import NoSuchVatError, StateError
from anabranch.base.sizes import KB, MB, format_size
from anabranch.vats.containers.large.mapping import entries_of, note_counts
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.heap import ROOT, Seen
from anabranch.vats.core.names import class_name
from anabranch.vats.core.outcomes import error_of, unobserved
from anabranch.vats.core.paging import VatPages
from anabranch.vats.core.records import Notice
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Promise
from anabranch.vats.scope import why_unpicklable

LARGE = 128 * KB
MAX_SAVE = 900 * MB
"""SQLite and PostgreSQL both refuse a value of 1 GB."""
_INSTEAD = {dict: "ab.Dict", list: "ab.List", set: "ab.Set"}


def save(vat: Vat, context: HostContext) -> None:
    """Raises `StateError`. The vat must be the thread's scope."""
    heap, group = vat.heap, context.group
    for large in heap.large_containers() if heap.large else ():
        entries_of(large).drop_table_if_outdated()
        note_counts(large)
    try:
        variables = vat.methods.save() if vat.has_unsaved_methods else {}
        objects, start = heap.dump_objects(), context.clock.ticks()
        may_copy = variables or (heap.changed and len(heap.objects) > 1 and vat.methods.sharing)
        entries: Seen | None = {} if may_copy else None
        changes = heap.dump_changes(entries) if heap.changed else b""
        if entries is not None:
            vat.methods.refuse_copies(variables, entries)
    except Exception as error:
        raise StateError(
            f"The state of {vat} cannot be saved: {_why(vat, error)}.\n"
            "The call was undone. Keep only what pickles: data, references, and classes and "
            "functions that have a name."
        ) from None
    if max(len(objects), len(changes)) > MAX_SAVE:
        raise StateError(
            f"One commit of {vat} would be above {format_size(MAX_SAVE)}. The call was undone.\n"
            "Keep large state in ab.Dict or ab.List, and fill it over several calls."
        )
    if heap.containers or vat.journal.size or vat.journal.compacting:
        flushing = vat.flush is not None and not vat.flush.is_done
        vat.journal.append(changes, context.clock.ticks() - start, group, flushing=flushing)
    if heap.large or heap.tables:
        if len(changes) > max(MB, context.limits.memory or MAX_SAVE):
            _refuse_large_values(vat, VatPages(vat.id, context))
        tables = {entries_of(large).table.number for large in heap.large_containers()} - {0}
        group.dropped_tables += [(vat.id, table) for table in heap.tables - tables]
        heap.tables = tables
    state = pickle.dumps((vat.journal.rows, heap.dump(objects)), 5)
    if state != vat.state:
        if len(state) > LARGE >= len(vat.state):
            context.notices.append(_too_large(vat))
        vat.state, vat.class_name = state, class_name(type(heap.objects[ROOT]))
        summarise = getattr(type(heap.objects[ROOT]), "_summarise", None)
        summary = summarise and pickle.dumps(summarise(heap.objects[ROOT]), 5)
        group.saved.append((vat.id, vat.class_name, summary, state))
    if vat.promises.unsaved:
        outcomes, sleeps = vat.promises.sweep()
        for number in sleeps:
            group.timers[vat.id, number] = None
        for outcome in outcomes:
            vat.note_unobserved(outcome)
        errors = [error_of(outcome, vat) for outcome in outcomes]
        if getattr(type(heap.objects[ROOT]), "_pauses_on_failure", False):  # a job is being deleted
            errors = [error for error in errors if not isinstance(error, NoSuchVatError)]
        context.notices += map(unobserved, errors)
        group.promises += [(vat.id, *row) for row in vat.promises.take_rows()]


def _refuse_large_values(vat: Vat, pages: VatPages) -> None:
    for large in vat.heap.large_containers():
        for key, value in dict.items(entries_of(large).recent):
            if (size := _size(value, (Container, Promise), vat.root) or 0) > pages.largest_value:
                raise StateError(
                    f"{pages.too_large(vat)}: that of the key {key!r:.80} takes "
                    f"{format_size(size)}. The call was undone.\n"
                    "Raise memory=, or spread the value over more keys."
                )


def _why(vat: Vat, error: Exception) -> str:
    if isinstance(error, StateError):
        return str(error)
    places = [("self" if n == ROOT else type(x).__name__, x) for n, x in vat.heap.objects.items()]
    reasons = (
        why_unpicklable(thing, error, name, fine=(Promise,))
        for name, thing in places
        if _fails(thing)
    )
    return next(reasons, str(error))


def _fails(thing: object) -> bool:
    return _size(thing, ignore=(Promise,)) is None


def _size(thing: object, ignore: tuple[type, ...], root: object = None) -> int | None:
    class Measure(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            return (int, ()) if isinstance(part, ignore) or part is root else NotImplemented

    class Tally:
        size = 0

        def write(self, data: Any) -> None:
            self.size += memoryview(data).nbytes

    try:
        Measure(tally := Tally(), 5).dump(thing)
    except Exception:
        return None
    return tally.size


def _too_large(vat: Vat) -> Notice:
    """The text leaves out the vat and the size, so that a class is warned about once."""
    root = vat.heap.objects[ROOT]
    names = [*getattr(root, "__dict__", ()), *getattr(type(root), "__slots__", ())]
    sizes = {n: _size(getattr(root, n, None), (Container, Promise), root) or 0 for n in names}
    name = max(sizes, key=sizes.__getitem__, default="")
    if sizes.get(name, 0) > LARGE // 4:
        value, what = getattr(root, name), f"{type(root).__qualname__}.{name} is large, and is"
        kinds = (instead for kind, instead in _INSTEAD.items() if isinstance(value, kind))
        advice = f"Use {next(kinds, 'ab.Dict, ab.List, ab.Set or ab.Matrix')}"
    else:
        what = f"What {type(root).__qualname__} exports, or has callbacks on, is large, and is"
        advice = "Export few objects, give callbacks a key, and keep the data in ab.Dict"
    text = f"{what} saved whole at every commit. {advice}, which saves only what changed."
    return Notice(logging.WARNING, text, once=True)

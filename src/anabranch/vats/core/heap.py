"""Pickle a vat's objects: plain ones whole and together, containers by their changes.

Wherever a container, a promise or a numbered object occurs, it is pickled as its number, so it is
one object again after a restart.
"""

import enum
import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import StateError, UsageError
from anabranch.base.stored import MissingCode
from anabranch.vats.containers import LargeDict, tracking
from anabranch.vats.containers.large.entries import Entries
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.containers.large.segments import Pages
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.names import FindingUnpickler, class_name
from anabranch.vats.references import Promise, caller_of, promise_id
from anabranch.vats.scope import Pickler, thread

ROOT = 0
_SPECIAL = (BaseException, enum.Enum, *stored.PICKLED_BY_NAME)
BOUND_METHODS = (types.MethodType, types.BuiltinMethodType)
Seen = dict[int, tuple[int, Any]]
"""Pickle's memo: by the `id` of each object that was pickled, a number and the object."""


def note_seen(pickler: pickle.Pickler, seen: Seen | None) -> None:
    if seen is not None:
        seen.update(pickler.memo.copy())


class Heap:
    """Its methods run with the vat as the thread's scope."""

    def __init__(self, pages: Callable[[], Pages]) -> None:
        self.objects: dict[int, Any] = {}
        """The root, what is exported, and what pending callbacks need."""
        self.exported: set[int] = set()
        self.versions: dict[str, int] = {}
        """The `state_version` that each class had when it was saved, where that is not 0."""
        self.containers: dict[int, weakref.ref[Container]] = {}
        self.large: set[int] = set()
        """The numbers of those that are a `LargeDict`."""
        self.tables: set[int] = set()
        """The tables of pages that the store has for those."""
        self._make_pages = pages
        self.changed: set[int] = set()
        self._unsaved: set[int] = set()
        self._counter = 0
        self.numbers: dict[int, int] = {}
        """The number of each numbered object, by its `id`."""
        self._pins: dict[int, int] = {}
        self._cited: set[int] = set()
        """Objects that a container's entry refers to. They stay for as long as it does."""
        self._loose: dict[int, weakref.ref[Any]] = {}
        self._loading: list[Container] = []

    @functools.cached_property
    def pages(self) -> Pages:
        return self._make_pages()

    def take_numbers(self, count: int = 1) -> int:
        """Give the first of some numbers that nothing in this vat has had."""
        self._counter += count
        return self._counter - count + 1

    def set_root(self, root: object) -> None:
        self.objects[ROOT], self.numbers[id(root)] = root, ROOT

    def number_of(self, thing: object) -> int | None:
        number = self.numbers.get(id(thing))
        return number if number is not None and self.find(number) is thing else None

    def find(self, number: int) -> Any:
        return self._loose[number]() if number in self._loose else self.objects.get(number)

    def pin(self, thing: object) -> int:
        """Keep an object, under a number, until `unpin`."""
        number = self.number_of(thing)
        if number is None:
            number = self.numbers[id(thing)] = self.take_numbers()
        if number != ROOT:
            self._loose.pop(number, None)
            self.objects[number] = thing
            self._pins[number] = self._pins.get(number, 0) + 1
        return number

    def has_pinned(self, numbers: Iterable[int]) -> bool:
        return all(map(self._pins.__contains__, numbers))

    def unpin(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._pins[number] -= 1
            if not self._pins[number]:
                del self._pins[number]
                self._let_go(number)

    def pack_callback(self, callback: object) -> tuple[bytes, list[int]]:
        """Copy a callback's data, but pin the objects whose methods it calls. Give the pins too."""
        pickler = _CallbackPickler(self)
        try:
            pickler.dump(callback)
        except BaseException:
            self.unpin(pickler.pins)
            raise
        return pickler.file.getvalue(), pickler.pins

    def dump_objects(self, seen: Seen | None = None) -> bytes:
        objects = self.objects
        if self._loose:
            objects = {**objects, **self._sweep_loose()}
        pickler = _ObjectPickler(self)
        pickler.dump(objects)
        note_seen(pickler, seen)
        return pickler.file.getvalue()

    def dump_changes(self, seen: Seen | None = None) -> bytes:
        """Give all that changed in containers as one blob. Pickling it may adopt more of them."""
        pickler = EntryPickler(self)
        for large in self.large_containers() if self.large and self.pages.has_budget else ():
            self._dump_recent(entries_of(large), pickler, seen)
        while self.changed:
            numbers = sorted(self.changed)
            self.changed.clear()
            pickler.dump([(c, self._take_change(c)) for c in self.live(numbers)])
            note_seen(pickler, seen)
            pickler.clear_memo()
        return pickler.file.getvalue()

    def _dump_recent(self, entries: Entries, pickler: Pickler, seen: Seen | None) -> None:
        """Pickle a `LargeDict`'s recent entries separately, so that their size is known."""
        adoption, start = tracking.adoption_of(entries.recent), pickler.file.tell()
        if adoption is not None and adoption[0] in self.changed:
            self.changed.remove(adoption[0])
            pickler.dump([(entries.recent, self._take_change(entries.recent))])
            note_seen(pickler, seen)
            pickler.clear_memo()
            entries.note_saved(pickler.file.tell() - start)

    def dump(self, objects: bytes) -> tuple[Any, ...]:
        numbers = self._counter, self._pins, [*self.exported], [*self._cited]
        return *numbers, self.versions, objects, *sorted(self.tables)

    def load(self, state: tuple[Any, ...], changes: Iterable[bytes]) -> dict[str, type]:
        """Give the classes that were met, by their stored names."""
        self._counter, self._pins, exported, cited, self.versions, objects, *tables = state
        self.tables = set(tables)
        self.exported, self._cited = set(exported), set(cited)
        classes: dict[str, type] = {}
        self.objects = FindingUnpickler(io.BytesIO(objects), classes).load()
        self.numbers = {id(thing): number for number, thing in self.objects.items()}
        for blob in changes:
            file = io.BytesIO(blob)
            while file.tell() < len(blob):
                for container, change in FindingUnpickler(file, classes).load():
                    tracking.apply_change(container, change)
        for number in self.objects.keys() - self._pins.keys() - {ROOT}:
            self._let_go(number)
        self._loading.clear()
        return classes

    def live(self, numbers: Iterable[int] | None = None) -> list[Container]:
        """Give those of the containers that still exist, and forget the others."""
        found = []
        for number in list(self.containers if numbers is None else numbers):
            if number in self.containers and (container := self.containers[number]()) is not None:
                found.append(container)
            else:
                self.containers.pop(number, None)
        return found

    def large_containers(self) -> list[LargeDict[Any, Any]]:
        found: list[Any] = self.live(self.large)
        if len(found) < len(self.large):
            self.large &= self.containers.keys()
        return found

    def forget_saved(self) -> None:
        """Have the next save write every container whole."""
        for container in self.live():
            tracking.adopt(container, 0, None)
        self.containers.clear()
        self.changed.clear()
        self.versions = {}

    def number_for(self, container: Container) -> int:
        """Give a container's number. One that is new is adopted, and saved whole."""
        kind, adoption = type(container).__name__, tracking.adoption_of(container)
        if getattr(container, "__dict__", None):
            raise StateError(f"a {kind} has attributes, but a container saves only its entries")
        if adoption is None:
            self._adopt(container, number := self.take_numbers())
            self._unsaved.add(number)
            self.changed.add(number)
            return number
        if adoption[1] is not self.changed:
            raise StateError(f"a {kind} is shared with another vat, through a global or a class")
        return adoption[0]

    def container(self, cls: type[Container], number: int) -> Container:
        """While loading: give the container of this number, which is empty until its changes."""
        container = self.containers[number]() if number in self.containers else None
        if container is None:
            self._adopt(container := cls.__new__(cls), number)
            self._loading.append(container)
        return container

    def cite(self, thing: object) -> int | None:
        """For an entry that refers to a numbered object: keep the object, and give its number."""
        number = self.number_of(thing)
        if number is not None:
            self._cited.add(number)
        return number

    def _take_change(self, container: Container) -> Any:
        adoption = tracking.adoption_of(container)
        assert adoption is not None
        is_new = adoption[0] in self._unsaved
        self._unsaved.discard(adoption[0])
        return tracking.take_change(container, whole=is_new)

    def _adopt(self, container: Container, number: int) -> None:
        tracking.adopt(container, number, self.changed)
        self.containers[number] = weakref.ref(container)
        if isinstance(container, LargeDict):
            self.large.add(number)
            entries_of(container).attach(self.pages)

    def _let_go(self, number: int) -> None:
        thing = self.objects[number]
        if number not in self._cited:
            del self.objects[number], self.numbers[id(thing)]
        elif type(thing).__weakrefoffset__:
            self._loose[number] = weakref.ref(self.objects.pop(number))

    def _sweep_loose(self) -> dict[int, Any]:
        alive = {n: thing for n, ref in self._loose.items() if (thing := ref()) is not None}
        if dead := self._loose.keys() - alive.keys():
            self._cited -= dead
            self._loose = {number: self._loose[number] for number in alive}
            self.numbers = {id(thing): n for n, thing in (self.objects | alive).items()}
        return alive


class _ObjectPickler(Pickler):
    def __init__(self, heap: Heap) -> None:
        super().__init__()
        self.heap = heap

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type):
            version = getattr(thing, "state_version", 0)
            if version and type(version) is int:
                self.heap.versions[class_name(thing)] = version
            return super().reducer_override(thing)
        if isinstance(thing, Container):
            return _container, (type(thing), self.heap.number_for(thing))
        if isinstance(thing, Promise) and caller_of(thing) is thread.scope:
            return _promise, (promise_id(thing),)
        if isinstance(thing, _SPECIAL):
            return super().reducer_override(thing)
        return NotImplemented


class EntryPickler(_ObjectPickler):
    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in self.heap.numbers and not isinstance(thing, Container | Promise):
            number = self.heap.cite(thing)
            if number is not None:
                return _object, (number,)
        return super().reducer_override(thing)


class _CallbackPickler(Pickler):
    def __init__(self, heap: Heap) -> None:
        super().__init__()
        self._heap = heap
        self.pins: list[int] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, BOUND_METHODS):
            owner = thing.__self__
            if owner is not None and not isinstance(owner, type | types.ModuleType):
                self._check_owner(owner, thing.__name__)
                cls: Any = type(owner)
                name = stored.name_of_method(cls, name_of_method(thing))
                return _method, (self._pin(owner), name)
        elif isinstance(thing, Container | Promise) or self._heap.number_of(thing) is not None:
            return _object, (self._pin(thing),)
        return super().reducer_override(thing)

    def _check_owner(self, owner: object, method: str) -> None:
        """Pickle never asks about these types, so an entry could not refer to one by number."""
        if type(owner) in (list, dict, set, bytearray):
            attributes = (getattr(thing, "__dict__", {}) for thing in self._heap.objects.values())
            if not any(value is owner for held in attributes for value in held.values()):
                raise UsageError(
                    f"{type(owner).__name__}.{method} can be a callback only for an attribute, "
                    f"as in self.items.{method}.\nUse a method of your class that looks it up."
                )

    def _pin(self, thing: object) -> int:
        number = self._heap.pin(thing)
        if number != ROOT:
            self.pins.append(number)
        return number


def name_of_method(method: Any) -> str:
    """A mangled or decorated method is not found under its `__name__`."""
    owner = method.__self__
    if getattr(owner, method.__name__, None) == method:
        return str(method.__name__)
    for cls in type(owner).__mro__:
        for name, function in vars(cls).items():
            if function is method.__func__:
                return name
    raise pickle.PicklingError(f"{method.__name__} is not a method of {type(owner).__name__}")


def _container(cls: type[Container], number: int) -> Container:
    heap: Heap = thread.scope.heap
    return heap.container(cls, number)


def _object(number: int) -> Any:
    return thread.scope.heap.find(number)


def _method(number: int, name: str) -> Any:
    owner = _object(number)
    if name.startswith(stored.PREFIX) or not hasattr(owner, name):
        name = stored.method_named(type(owner), name)
    if not hasattr(owner, name):
        raise MissingCode(
            f"A callback is waiting for {type(owner).__qualname__}.{name}, which no longer exists. "
            f"Keep its old name too: `{name} = new_name` in the class."
        )
    return getattr(owner, name)


def _promise(number: int) -> Any:
    return thread.scope.promises.handle(number)

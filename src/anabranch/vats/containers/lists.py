"""A list that saves only what changed, as a log of splices.

It is not a subclass of `list`, because C code such as `heapq` would then change it unnoticed.
"""

import functools
import operator
import reprlib
import sys
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import Any, Self, SupportsIndex, TypeVar

from anabranch.base.keys import PLAIN
from anabranch.vats.containers.tracking import SLOTS, Container, is_mutable

T = TypeVar("T")
_END = sys.maxsize


class _Log:
    __slots__ = ("marked", "splices")

    def __init__(self) -> None:
        self.splices: list[tuple[int, int, list[Any]]] | None = []
        """Each replaces `[start:stop]`. None once saving the whole list is cheaper."""
        self.marked: set[int] = set()
        """The indices that are logged since the items last moved."""


@functools.total_ordering
class List(Container, MutableSequence[T]):
    """Behaves as a `list`. Reading a mutable item marks it, so `items[i].append(x)` is saved."""

    __slots__ = (*SLOTS, "__weakref__", "_items")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, items: Iterable[T] = (), /) -> None:
        self.extend(items)

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self._items

    def __iter__(self) -> Iterator[T]:
        return (self._read(index, item) for index, item in enumerate(self._items))

    def __getitem__(self, index: Any) -> Any:
        found = self._items[index]
        place = range(len(self._items))[index]
        if isinstance(place, range):
            return list(map(self._read, place, found))
        return self._read(place, found)

    def __setitem__(self, index: Any, value: Any) -> None:
        size = len(self._items)
        if isinstance(index, slice):
            self._items[index] = value = list(value)
            self._note_slice(range(size)[index], value)
        else:
            self._items[index] = value
            place = range(size)[index]
            self._note(place, place + 1, [value])

    def __delitem__(self, index: Any) -> None:
        size = len(self._items)
        del self._items[index]
        place = range(size)[index]
        self._note_slice(place if isinstance(place, range) else range(place, place + 1), [])

    def __eq__(self, other: object) -> bool:
        return self._items == (other._items if isinstance(other, List) else other)

    def __lt__(self, other: "list[T] | List[T]") -> bool:
        return self._items < (other._items if isinstance(other, List) else other)

    def __add__(self, other: "list[T] | List[T]") -> list[T]:
        return [*self, *other] if isinstance(other, list | List) else NotImplemented

    def __radd__(self, other: list[T]) -> list[T]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> list[T]:
        return list(self) * times

    __rmul__ = __mul__

    def __imul__(self, times: SupportsIndex) -> Self:
        self[:] = self._items * times
        return self

    @reprlib.recursive_repr("[...]")
    def __repr__(self) -> str:
        return repr(self._items)

    def append(self, value: T) -> None:
        self._items.append(value)
        self._note(_END, _END, [value])

    def extend(self, values: Iterable[T]) -> None:
        added: list[T] = []
        try:
            added.extend(values)
        finally:
            self._items += added
            self._note(_END, _END, added)

    def insert(self, index: SupportsIndex, value: T) -> None:
        self[operator.index(index) : index] = [value]

    def pop(self, index: SupportsIndex = -1) -> T:
        if not self._items:
            raise IndexError("pop from empty list")
        value = self._items[index]
        del self[index]
        return value

    def clear(self) -> None:
        del self[:]

    def index(self, value: Any, start: int = 0, stop: int = _END) -> int:
        return self._items.index(value, start, stop)

    def count(self, value: Any) -> int:
        return self._items.count(value)

    def reverse(self) -> None:
        self._items.reverse()
        self._note_all()

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        self._note_all()  # first, since a failed sort has moved items
        self._items.sort(key=key, reverse=reverse)

    def copy(self) -> Self:
        copied = type(self).__new__(type(self))
        copied.extend(self)
        return copied

    def _read(self, index: int, item: T) -> T:
        if type(item) not in PLAIN and is_mutable(item):
            log = self._log or self._open_log()
            if index not in log.marked:
                self._note(index, index + 1, [item])
                log.marked.add(index)
        return item

    def _note(self, start: int, stop: int, items: list[T]) -> None:
        log = self._log or self._open_log()
        splices = log.splices
        if splices is None:
            return
        if start == _END and splices and splices[-1][0] == _END:
            splices[-1][2].extend(items)
        elif len(splices) > len(self._items):
            log.splices = None
        else:
            splices.append((start, stop, items))
            if start != _END and stop - start != len(items):
                log.marked.clear()

    def _note_slice(self, place: range, items: list[T]) -> None:
        if place.step == 1:
            self._note(place.start, max(place.start, place.stop), items)
        else:
            self._note_all()

    def _note_all(self) -> None:
        (self._log or self._open_log()).splices = None

    def _start(self) -> None:
        self._items: list[T] = []

    _new_log = staticmethod(_Log)

    def _change(self, log: _Log) -> Any:
        return [(0, _END, self._items[:])] if log.splices is None else log.splices

    def _apply(self, change: Any) -> None:
        for start, stop, items in change:
            self._items[start:stop] = items

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        return (self._items[:],)

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        return [(_END, _END, *columns)]


def unmarked(items: "list[T] | List[T]") -> list[T]:
    """Give the items as a built-in list, for quick reading. Change neither it nor an item."""
    return items if isinstance(items, list) else items._items  # noqa: SLF001

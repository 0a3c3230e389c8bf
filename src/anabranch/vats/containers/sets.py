"""A set that saves only the members that came and went."""

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Self, TypeVar

from anabranch.base.keys import PLAIN
from anabranch.vats.containers.tracking import SLOTS, Container, KeyLog, as_key, restored

T = TypeVar("T")


class Set(Container, set[T]):
    """A `set`. Operators that make a new set, such as `|`, give a built-in one."""

    __slots__ = SLOTS
    __len__ = set.__len__

    def __init__(self, members: Iterable[T] = (), /) -> None:
        self.update(members)

    def __contains__(self, member: object) -> bool:
        return set.__contains__(self, member if type(member) in PLAIN else _sought(member))

    def __repr__(self) -> str:
        return repr(set(self))

    def add(self, member: T, /) -> None:
        member = as_key(member)
        if not set.__contains__(self, member):
            set.add(self, member)
            (self._log or self._open_log()).touched[member] = None

    def discard(self, member: object, /) -> None:
        member = _sought(member)
        if set.__contains__(self, member):
            set.discard(self, member)
            (self._log or self._open_log()).remove(member)

    def remove(self, member: T, /) -> None:
        if member not in self:
            raise KeyError(member)
        self.discard(member)

    def pop(self) -> T:
        member = set.pop(self)
        (self._log or self._open_log()).remove(member)
        return member

    def clear(self) -> None:
        set.clear(self)
        (self._log or self._open_log()).clear()

    def copy(self) -> Self:
        copied = type(self).__new__(type(self))
        set.update(copied, self)
        return copied

    def update(self, *others: Iterable[T]) -> None:
        given: set[T] = set()
        try:
            given.update(*others)
        finally:
            new = set(restored(given)).difference(self)
            set.update(self, new)
            if new and self._changed is not None:
                (self._log or self._open_log()).touched.update(dict.fromkeys(new))

    def difference_update(self, *others: Iterable[Any]) -> None:
        for other in others:
            for member in list(other):
                self.discard(member)

    def intersection_update(self, *others: Iterable[Any]) -> None:
        for other in others:
            self.difference_update(self.difference(restored(list(other))))

    def symmetric_difference_update(self, other: Iterable[T], /) -> None:
        given = set(restored(list(other)))
        shared = self.intersection(given)
        self.difference_update(shared)
        self.update(given - shared)

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._in_place(self.update, other)

    def __iand__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._in_place(self.intersection_update, other)

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._in_place(self.difference_update, other)

    def __ixor__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._in_place(self.symmetric_difference_update, other)

    def _in_place(self, update: Any, other: object) -> Any:
        if not isinstance(other, AbstractSet):
            return NotImplemented
        update(other)
        return self

    _new_log = staticmethod(KeyLog)

    def _change(self, log: KeyLog) -> Any:
        return log.cleared, list(log.removed), list(log.touched)

    def _apply(self, change: Any) -> None:
        cleared, removed, added = change
        if cleared:
            set.clear(self)
        set.difference_update(self, restored(removed))
        set.update(self, restored(added))

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        return (list(self),)

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        return False, [], *columns


def _sought(member: Any) -> Any:
    return as_key(frozenset(member) if isinstance(member, set) else member)

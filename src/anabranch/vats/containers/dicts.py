"""A dict that saves only the entries that changed."""

import operator
from collections.abc import Callable, Collection, ItemsView, Iterator, Sequence, ValuesView
from itertools import chain, repeat
from typing import Any, Self, TypeVar

from anabranch.base.keys import PLAIN
from anabranch.vats.containers.tracking import (
    SLOTS,
    Container,
    KeyLog,
    as_key,
    is_mutable,
    restored,
)

K = TypeVar("K")
V = TypeVar("V")
_ABSENT: Any = object()
_get, _set = dict.__getitem__, dict.__setitem__


class Dict(Container, dict[K, V]):
    """A `dict`. Reading a mutable value marks its entry, so `d[k].append(x)` is saved."""

    __slots__ = (*SLOTS, "__weakref__")
    __len__ = dict.__len__

    def __init__(self, /, *args: Any, **kwargs: V) -> None:
        self.update(*args, **kwargs)

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key if type(key) in PLAIN else as_key(key))

    def __getitem__(self, key: K) -> V:
        if type(key) not in PLAIN:
            key = as_key(key)
        value: V = _get(self, key)
        if type(value) not in PLAIN and is_mutable(value) and dict.__contains__(self, key):
            (self._log or self._open_log()).touched[key] = None
        return value

    def __setitem__(self, key: K, value: V) -> None:
        if type(key) not in PLAIN:
            key = as_key(key)
        _set(self, key, value)
        (self._log or self._open_log()).touched[key] = None

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[K]:
        # Overriding this makes dict(d) and {**d} read through __getitem__.
        return dict.__iter__(self)

    def __or__(self, other: Any) -> Any:
        return type(self)(dict(self) | other) if isinstance(other, dict) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return other | dict(self) if isinstance(other, dict) else NotImplemented

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def get(self, key: K, default: Any = None, /) -> Any:
        if type(key) not in PLAIN:
            key = as_key(key)
        value = dict.get(self, key, _ABSENT)
        if value is _ABSENT:
            return default
        if type(value) not in PLAIN and is_mutable(value):
            (self._log or self._open_log()).touched[key] = None
        return value

    def setdefault(self, key: K, default: Any = None, /) -> Any:
        value = self.get(key, _ABSENT)
        if value is _ABSENT:
            self[key] = value = default
        return value

    def pop(self, key: K, default: Any = _ABSENT, /) -> Any:
        key = as_key(key)
        value = dict.pop(self, key, _ABSENT)
        if value is not _ABSENT:
            (self._log or self._open_log()).remove(key)
            return value
        if default is _ABSENT:
            raise KeyError(key)
        return default

    def popitem(self) -> tuple[K, V]:
        item = dict.popitem(self)
        (self._log or self._open_log()).remove(item[0])
        return item

    def clear(self) -> None:
        dict.clear(self)
        (self._log or self._open_log()).clear()

    def update(self, /, *args: Any, **kwargs: V) -> None:
        given: dict[Any, V] = {}
        try:
            given.update(*args, **kwargs)
        finally:
            self._take(given)

    def _take(self, given: dict[Any, V]) -> None:
        keys = restored(given)
        dict.update(self, given if keys is given else zip(keys, given.values(), strict=True))
        if self._changed is not None:
            (self._log or self._open_log()).touched.update(dict.fromkeys(keys))

    def edit(self, keys: list[K]) -> tuple[list[K], Callable[..., Any], Callable[[K, V], None]]:
        """For a hot loop: mark these entries at once, and give their keys, a `get` and a `put`.

        Those two are the built-in's own. Use them only in this turn, on the keys given back. Keys
        that they add may change places with other new ones at a restart.
        """
        keys = restored(keys)
        (self._log or self._open_log()).edited.append(keys)
        return keys, super().get, super().__setitem__

    def copy(self) -> Self:
        copied = type(self).__new__(type(self))
        copied.update(self)
        return copied

    def values(self) -> ValuesView[V]:  # type: ignore[override]
        return _DictValues(self)

    def items(self) -> ItemsView[K, V]:  # type: ignore[override]
        return _DictItems(self)

    _new_log = staticmethod(KeyLog)

    def _change(self, log: KeyLog) -> Any:
        if len(log.touched) + sum(map(len, log.edited)) > len(self):
            return True, [], *self._snapshot()  # all of it, in order, is quicker than look-ups
        keys = list(dict.fromkeys(chain(log.touched, *log.edited)) if log.edited else log.touched)
        values = list(map(super().get, keys, repeat(_ABSENT)))
        if any(map(operator.is_, values, repeat(_ABSENT))):  # marked by `edit`, and not there
            keys = list(filter(super().__contains__, keys))
            values = list(map(super().get, keys))
        return log.cleared, list(log.removed), keys, values

    def _apply(self, change: Any) -> None:
        cleared, removed, keys, values = change
        if cleared:
            dict.clear(self)
        for key in restored(removed):
            dict.pop(self, key, None)
        dict.update(self, zip(restored(keys), values, strict=True))

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        return list(dict.keys(self)), list(dict.values(self))

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        return False, [], *columns


def remove_all(entries: Dict[K, Any], keys: Collection[K]) -> None:
    """For a hot loop: delete these keys, which are there, and are as `as_key` gives them."""
    if keys:
        log = entries._log or entries._open_log()  # noqa: SLF001
        for key in keys:
            dict.__delitem__(entries, key)
            log.touched.pop(key, None)
        log.removed.update(keys)


class _DictValues(ValuesView[V]):
    __slots__ = ()
    _mapping: Any

    def __reversed__(self) -> Iterator[V]:
        return map(self._mapping.__getitem__, reversed(self._mapping))

    def __repr__(self) -> str:
        return repr(dict.values(self._mapping))


class _DictItems(ItemsView[K, V]):
    __slots__ = ()
    _mapping: Any

    def __reversed__(self) -> Iterator[tuple[K, V]]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))

    def __repr__(self) -> str:
        return repr(dict.items(self._mapping))

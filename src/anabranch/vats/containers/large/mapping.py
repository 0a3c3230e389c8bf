"""A mapping whose entries stay in the store until they are used."""

from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
    ValuesView,
)
from itertools import repeat
from typing import Any, Self, TypeVar

from anabranch.base.keys import PLAIN, stable_hash, stable_hashes
from anabranch.vats.containers import dicts
from anabranch.vats.containers.dicts import Dict
from anabranch.vats.containers.large.entries import Entries
from anabranch.vats.containers.large.positions import END
from anabranch.vats.containers.tracking import (
    SLOTS,
    Container,
    as_key,
    empty_container,
    is_mutable,
    restored,
)

K = TypeVar("K")
V = TypeVar("V")
_ABSENT: Any = object()


class LargeDict(Container, MutableMapping[K, V]):
    """A mapping for more entries than memory takes. Its keys have no order.

    As in `ab.Dict`, reading a mutable value marks its entry, so `d[k].append(x)` is saved.
    """

    __slots__ = (*SLOTS, "__weakref__", "_entries", "_saved_counts")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, /, *args: Any, **kwargs: V) -> None:
        self.update(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        entries = self._entries
        if key in entries.recent:
            return True
        entries.fetch([key := as_key(key)])
        return key in entries.cache

    def __getitem__(self, key: K) -> V:
        value: V = self.get(key, _ABSENT)
        if value is _ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        entries = self._entries
        if key not in entries.recent:
            if type(key) not in PLAIN:
                stable_hash(key := as_key(key))
            entries.make_recent([key])
        entries.recent[key] = value

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[K]:
        for keys in self._batches():
            yield from keys

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} entries>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in a message has all the entries, and none of the pages."""
        values_of = self._entries.values_of
        items = (
            item for keys in self._batches() for item in zip(keys, values_of(keys), strict=True)
        )
        return empty_container, (type(self),), None, None, items

    def get(self, key: K, default: Any = None, /) -> Any:
        entries = self._entries
        value = entries.recent.get(key, _ABSENT)
        if value is not _ABSENT or not entries.older:
            return default if value is _ABSENT else value
        entries.fetch([key := as_key(key)])
        value = entries.cache.get(key, _ABSENT)
        if value is not _ABSENT and _can_change(value):
            entries.make_recent([key])
        return default if value is _ABSENT else value

    def pop(self, key: K, default: Any = _ABSENT, /) -> Any:
        entries = self._entries
        entries.make_recent([key := as_key(key)])
        value = entries.recent.pop(key, _ABSENT)
        if value is not _ABSENT:
            entries.note_removed([key])
        elif default is _ABSENT:
            raise KeyError(key)
        return default if value is _ABSENT else value

    def clear(self) -> None:
        self._entries.clear()

    def update(self, /, *args: Any, **kwargs: V) -> None:
        given: dict[Any, V] = dict(*args, **kwargs)
        stable_hashes(keys := restored(list(given)))
        self._entries.make_recent(keys)
        self._entries.recent.update(given)

    def copy(self) -> Self:
        copied = type(self).__new__(type(self))
        copied.update(self.items())
        return copied

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def items(self) -> ItemsView[K, V]:
        return _Items(self)

    def fetch(self, keys: Iterable[K]) -> None:
        """Load these entries together, which is much faster than one by one."""
        self._entries.fetch(restored(list(keys)))

    def edit(self, keys: list[K]) -> tuple[list[K], Callable[..., Any], Callable[[K, V], None]]:
        """As `ab.Dict.edit`. It loads the entries together."""
        edited = self._entries.recent.edit(keys)
        self._entries.make_recent(edited[0])
        return edited

    def next_keys(self, cursor: int | None = None) -> tuple[list[K], int | None]:
        """For a pass over many turns: give some keys, and the cursor for the next call, which is
        None at the end. A key that is there all along comes once."""
        keys, end = self._entries.keys_between(cursor or 0, END, self._entries.batch_size())
        return list(keys), None if end == END else end

    def _batches(self) -> Iterator[list[K]]:
        if not self._entries.older:
            yield list(self._entries.recent)
            return
        keys, cursor = self.next_keys()
        yield keys
        while cursor is not None:
            keys, cursor = self.next_keys(cursor)
            yield keys

    def _fetched_items(self) -> Iterator[tuple[K, V]]:
        for keys in self._batches():
            self._entries.fetch(keys)
            for key in keys:
                if (value := self.get(key, _ABSENT)) is not _ABSENT:
                    yield key, value
                self._entries.cache.pop(key, None)

    def _start(self) -> None:
        self._entries, self._saved_counts = Entries(), None

    _new_log = staticmethod(object)

    def _change(self, log: Any) -> Any:
        return self._entries.header()

    def _apply(self, change: Any) -> None:
        self._entries.set_header(change)
        self._saved_counts = change[-1]

    def _saved_size(self) -> int:
        return 1

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        return ([self._entries.header()],)

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        return columns[0][0]


class _Items(ItemsView[K, V]):
    __slots__ = ()
    _mapping: Any

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return self._mapping._fetched_items()  # type: ignore[no-any-return]  # noqa: SLF001


class _Values(ValuesView[V]):
    __slots__ = ()
    _mapping: Any

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping.items())


def _can_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change, value))
    return is_mutable(value) or isinstance(value, Container)


# The rest of anabranch reaches into it with these.


def entries_of(large: LargeDict[Any, Any]) -> Entries:
    return large._entries  # noqa: SLF001


def note_counts(large: LargeDict[Any, Any]) -> None:
    """Before a commit: have its header saved, if that has changed."""
    counts = entries_of(large).header()[-1]
    if counts != large._saved_counts:  # noqa: SLF001
        large._saved_counts = counts  # noqa: SLF001
        large._open_log()  # noqa: SLF001


def as_large(mapping: Any) -> Any:
    """Give a `LargeDict` in place of an `ab.Dict`, without copying. Leave anything else."""
    if type(mapping) is not Dict:
        return mapping
    large = LargeDict[Any, Any]()
    entries_of(large).recent = mapping
    return large


def look_at(mapping: Any, keys: list[Any], default: Any) -> list[Any]:
    """Give values of a dict or a `LargeDict` without marking them. They must not be changed."""
    keys, defaults = restored(keys), [default] * len(keys)
    if not isinstance(mapping, dict):
        entries = entries_of(mapping)
        entries.fetch(keys)
        mapping, defaults = entries.recent, list(map(entries.cache.get, keys, defaults))
    return list(map(dict.get, repeat(mapping), keys, defaults))


def remove_all(mapping: Any, keys: Collection[Any]) -> None:
    """Delete keys that `edit` has given, and that are there, from an `ab.Dict` or a `LargeDict`."""
    if isinstance(mapping, dict):
        dicts.remove_all(mapping, keys)  # type: ignore[arg-type]
    else:
        dicts.remove_all(entries_of(mapping).recent, keys)
        entries_of(mapping).note_removed(keys)

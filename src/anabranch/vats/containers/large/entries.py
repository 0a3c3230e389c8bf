"""A `LargeDict`'s entries: the recent ones in an `ab.Dict`, over older ones in a table of pages.

An entry joins the recent ones before it can change, so the vat's log saves it as it saves any
other. Between turns, a *flush* passes over the positions, and moves recent entries to the table.
"""

from collections.abc import Collection, Iterable
from itertools import chain, compress, filterfalse
from typing import Any

from anabranch.base.sizes import weigh
from anabranch.vats.containers.dicts import Dict, remove_all
from anabranch.vats.containers.large.positions import END, PositionIndex, first_of, positions_of
from anabranch.vats.containers.large.segments import DELETED, Pages, Rows
from anabranch.vats.containers.large.table import Table
from anabranch.vats.containers.sets import Set

MOST_AT_ONCE = 5000
_FEW_DELETED = 16
_FIRST_BATCH = 16
"""Under a budget, batches start small, until the size of their entries is known."""


class Entries:
    """Keys that are given to it must be as `as_key` gives them."""

    def __init__(self) -> None:
        self.recent: Dict[Any, Any] = Dict()
        self.deleted: Set[Any] = Set()
        """Keys whose entries in the table, if they have any, no longer count."""
        self.table = Table()
        self.older = 0
        """How many entries are only in the table."""
        self.cache: dict[Any, Any] = {}
        """Some of those, unchanged. It is not saved."""
        self.groups = 1
        self._index: PositionIndex | None = None
        self._bytes_per_key = self._keys_used = 0
        """Under a budget: what each key that was used has lately added to a commit."""

    def __len__(self) -> int:
        return len(self.recent) + self.older

    def header(self) -> tuple[Any, ...]:
        """Give what is saved. Its containers save their own entries."""
        table = self.table
        counts = self.older, self.groups, table.number, table.entries, table.size
        return self.recent, self.deleted, table.shards, counts

    def set_header(self, header: tuple[Any, ...]) -> None:
        table = self.table
        self.recent, self.deleted, table.shards, counts = header
        self.older, self.groups, table.number, table.entries, table.size = counts

    def attach(self, pages: Pages) -> None:
        self.table.pages = pages
        if pages.has_budget:
            self._bytes_per_key = pages.sizes.batch // _FIRST_BATCH + 1

    def note_saved(self, size: int) -> None:
        """Hear how many bytes the changes of `recent` have taken in a commit."""
        if self._keys_used:  # it falls slowly, since large values may be rare
            self._bytes_per_key = max(size // self._keys_used, self._bytes_per_key * 3 // 4, 1)
            self._keys_used = 0

    def set_groups(self, groups: int) -> None:
        """Only while it has no pages, since their order depends on it."""
        self.groups, self._index = groups, None

    def end_pass(self) -> None:
        self._index = None

    # Reading and changing

    def fetch(self, keys: Iterable[Any]) -> None:
        """Bring into the cache those of the keys that are only in the table."""
        if self.older > len(self.cache):
            self.cache.update(self._read(keys))

    def make_recent(self, keys: Collection[Any]) -> None:
        """After this, `recent` alone has the truth about these keys, and may be changed."""
        if self._bytes_per_key:
            self._keys_used += len(keys)
            self.table.pages.expect(len(keys) * self._bytes_per_key)
        if not self.older and self._index is None:
            return
        missing = list(filterfalse(dict.keys(self.recent).__contains__, keys))
        self._note_added(missing)
        if missing and self.older:
            cache = self.cache
            found = self._read(missing) if self.older > len(cache) else {}
            if cache:
                found.update({key: cache.pop(key) for key in missing if key in cache})
            if found:
                self.recent.update(found)
                self.older -= len(found)

    def add_new(self, items: list[tuple[Any, Any]]) -> None:
        """Add entries whose keys it is known not to have, without looking for them."""
        self._note_added([key for key, _ in items])
        self.recent.update(items)

    def note_removed(self, keys: Collection[Any]) -> None:
        """Hear that these keys have been deleted from `recent`."""
        if self.table.number:
            self.deleted.update(keys)

    def values_of(self, keys: list[Any]) -> list[Any]:
        """Give the values of keys that are there, to look at. Nothing is marked or kept."""
        recent, cache = self.recent, self.cache
        read = self._read(keys) if self.older > len(cache) else {}
        return [
            read[key] if key in read else cache[key] if key in cache else dict.get(recent, key)
            for key in keys
        ]

    def clear(self) -> None:
        self.recent.clear()
        self._clear_table()
        self._index = None

    def _clear_table(self) -> None:
        self.deleted.clear()
        self.table.clear()
        self.older, self.cache = 0, {}

    def _read(self, keys: Iterable[Any]) -> dict[Any, Any]:
        wanted = list(self._only_in_table(filterfalse(self.cache.__contains__, keys)))
        return self.table.find(wanted, positions_of(wanted, self.groups)) if wanted else {}

    def _only_in_table(self, keys: Iterable[Any]) -> dict[Any, None]:
        keys = filterfalse(dict.keys(self.recent).__contains__, keys)
        if self.deleted:
            keys = filterfalse(super(Set, self.deleted).__contains__, keys)
        return dict.fromkeys(keys)

    # Passing over the keys, in the order of their positions

    def batch_size(self) -> int:
        """Say how many entries to load at once."""
        table = self.table
        if not hasattr(table, "pages"):
            return MOST_AT_ONCE
        newest = [
            value for value, _ in zip(reversed(dict.values(self.recent)), range(3), strict=False)
        ]
        size = max(weigh(newest, sample=8) // 3, 3 * table.size // max(1, table.entries), 1)
        size = max(size, 2 * self._bytes_per_key)
        return max(1, min(MOST_AT_ONCE, table.pages.sizes.batch // size))

    def keys_between(self, start: int, stop: int, count: int) -> tuple[dict[Any, int], int]:
        """Give up to about `count` keys from `start` on, each with its position, and the position
        to go on from. There may be none, although there are later ones."""
        found, stop = self._in_memory_between(start, stop, count)
        found = {key: at for key, at in found.items() if dict.__contains__(self.recent, key)}
        if self.older:
            in_table, stop = self.table.keys_between(start, stop, count)
            found = {key: position for key, position in found.items() if position < stop}
            found.update((key, in_table[key]) for key in self._only_in_table(in_table))
        found, stop = first_of(found, count, stop)
        if stop == END:
            self._index = None
        return found, stop

    def _in_memory_between(self, start: int, stop: int, count: int) -> tuple[dict[Any, int], int]:
        recent, deleted = dict.keys(self.recent), self.deleted
        if self._index is None:
            self._index = PositionIndex(chain(recent, deleted), self.groups)
        is_there: Any = (lambda k: k in recent or k in deleted) if deleted else recent.__contains__
        return self._index.between(start, stop, count, is_there)

    def _note_added(self, keys: list[Any]) -> None:
        if self._index is not None:
            self._index.added += keys
            noted = self._index.size + len(self._index.added)
            if noted > 4 * (len(self.recent) + len(self.deleted) + MOST_AT_ONCE):
                self._index = None  # most of its keys are gone, or the pass was given up

    # Flushing

    def drop_table_if_outdated(self) -> None:
        if self.table.number and not self.older:
            self._clear_table()

    def has_many_deleted(self) -> bool:
        return len(self.deleted) > max(_FEW_DELETED, self.table.entries // 8)

    def flush(self, start: int, *, values: bool, cached: bool) -> tuple[int, int, int]:
        """Write one shard's deletions from `start` on, and with `values` its recent entries, which
        stay in memory if `cached`. Give where to go on, the bytes written, and how many could not
        be."""
        table, recent = self.table, self.recent
        shard, stop = table.shard_at(start)
        positions, stop = self._in_memory_between(start, stop, 2 * self.batch_size())
        if stop == END:
            self._index = None
        keys = list(filter(dict.keys(recent).__contains__, positions)) if values else []
        live = list(map(super(Dict, recent).get, keys))
        pickled = table.pages.pickle_values(live)
        written: dict[Any, Any] = dict(
            compress(zip(keys, pickled.values, strict=True), pickled.values)
        )
        deleted = self.deleted.intersection(positions)
        row_keys = [key for key in positions if key in written or key in deleted]
        rows = Rows(
            row_keys,
            list(map(positions.__getitem__, row_keys)),
            [written.get(key, DELETED) for key in row_keys],
        )
        size = table.write(shard, rows, pickled.versions)
        if cached and not pickled.has_containers:
            self.cache.update(compress(zip(keys, live, strict=True), pickled.values))
        remove_all(recent, written)
        self.deleted.difference_update(deleted)
        self.older += len(written)
        return stop, size, len(keys) - len(written)

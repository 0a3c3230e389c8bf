"""The entries of a `LargeDict` that are in pages.

Positions are cut into shards of a few MB, each with its own short list of segments, newest first.
So a merge is small enough for one commit, however large the table is.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, pairwise
from typing import Any

from anabranch.vats.containers.dicts import Dict
from anabranch.vats.containers.large.positions import END
from anabranch.vats.containers.large.segments import (
    DELETED,
    MASKS,
    Head,
    Pages,
    Rows,
    Segment,
    Versions,
    read_rows,
    size_of,
    write_segment,
)
from anabranch.vats.containers.tracking import restored

_MOST_SEGMENTS = 8
_KEYS_AT_ONCE = 1024
Sought = tuple[Any, int, Iterator[Head]]
"""A key, its position, and the heads that have yet to be asked."""


class Table:
    pages: Pages
    """Set once a vat has saved the container."""

    def __init__(self) -> None:
        self.number = 0
        """The store knows its segments by this. It is 0 while there are none."""
        self.shards: Dict[int, tuple[Segment, ...]] = Dict()
        """By their first positions."""
        self.entries = self.size = 0
        """Totals over all segments, outdated entries included."""
        self.heads_weight = 0
        self._heads: dict[int, list[Head]] = {}
        self._starts: list[int] = []

    def clear(self) -> None:
        """The vat deletes the pages of a table whose number has gone."""
        self.number = self.entries = self.size = 0
        self.shards.clear()
        self._starts = []
        self.forget_heads()

    def forget_heads(self) -> None:
        self._heads, self.heads_weight = {}, 0

    def shard_at(self, position: int) -> tuple[int, int]:
        """Give where it starts and stops."""
        starts = self._sorted_starts()
        index = bisect_right(starts, position)
        return starts[index - 1], starts[index] if index < len(starts) else END

    # Reading

    def find(self, keys: list[Any], positions: list[int]) -> dict[Any, Any]:
        """Give the values of those keys that have one."""
        found: dict[Any, Any] = {}
        starts = self._sorted_starts()
        for first in range(0, len(keys), _KEYS_AT_ONCE):
            part = slice(first, first + _KEYS_AT_ONCE)
            sought: list[Sought] = []
            for key, position in zip(keys[part], positions[part], strict=True):
                start = starts[bisect_right(starts, position) - 1]
                sought.append((key, position, iter(self._heads.get(start) or self._open(start))))
            while sought:
                sought = self._look_once(sought, found)
        return found

    def _look_once(self, sought: list[Sought], found: dict[Any, Any]) -> list[Sought]:
        """Look for each key in the next segment that may have it. Give those that it had not."""
        by_page: dict[int, list[Sought]] = defaultdict(list)
        versions: dict[int, Versions] = {}
        for wanted in sought:
            _, position, heads = wanted
            mask = MASKS[position >> 8 & 4095]
            for head in heads:
                if head.bloom[position % head.words] & mask == mask:
                    number = head.first_page + bisect_right(head.starts, position, 1) - 1
                    by_page[number].append(wanted)
                    versions[number] = head.versions
                    break
        missed: list[Sought] = []
        pickles: dict[Versions, dict[Any, bytes]] = defaultdict(dict)
        for number, data in self.pages.read(by_page).items():
            keys, _, values = self.pages.loads(data)
            for wanted in by_page[number]:
                key = wanted[0]
                if key not in keys and key not in (keys := restored(keys)):
                    missed.append(wanted)
                elif value := values[keys.index(key)]:
                    pickles[versions[number]][key] = value
        for own_versions, own in pickles.items():
            values = self.pages.load_values(list(own.values()), own_versions)
            found.update(zip(own, values, strict=True))
        return missed

    def keys_between(self, start: int, stop: int, count: int) -> tuple[dict[Any, int], int]:
        """Look at about `count` entries. Give the position of each key, and where it stopped."""
        found: dict[Any, int] = {}
        while count > 0 and start < stop:
            shard, end = self.shard_at(start)
            heads, end = self._open(shard), min(end, stop)
            for head, segment in zip(heads, self._segments(shard), strict=True):
                later = head.index_of(start) + 1 + count * len(head.starts) // segment.entries
                end = min(end, head.starts[later]) if later < len(head.starts) else end
            for head in reversed(heads):
                rows = read_rows(head.pages_between(start, end), self.pages)
                rows = rows.cut(*(bisect_left(rows.positions, at) for at in (start, end)))
                found.update(zip(rows.keys, rows.positions, strict=True))
                for key, value in zip(rows.keys, rows.values, strict=True):
                    if value == DELETED:
                        del found[key]
                count -= len(rows.keys)
            start = end
        return found, start

    # Writing

    def write(self, shard: int, rows: Rows, versions: Versions) -> int:
        """Add rows of one shard, in the order of their positions. Give the bytes that it took."""
        heads, segments = self._open(shard), self._segments(shard)
        if DELETED in rows.values:
            placed = enumerate(zip(rows.positions, rows.values, strict=True))
            rows = rows.at(
                [n for n, (at, value) in placed if value or any(h.may_have(at) for h in heads)]
            )
        if not rows.keys:
            return 0
        count = _count_to_merge(rows, segments)
        is_whole = count == len(segments)
        if count:
            rows, versions = self._merged(heads[:count], rows, versions, is_whole)
        for old in segments[:count]:
            self.pages.delete(old.first, old.last)
            self.entries, self.size = self.entries - old.entries, self.size - old.size
        self._remove(shard)
        written = sum(old.size for old in segments[:count])
        for start, part in self._split(shard, rows) if is_whole else [(shard, rows)]:
            segment, head = write_segment(part, versions, self.number, self.pages)
            self.number = self.number or segment.first
            self.entries, self.size = self.entries + segment.entries, self.size + segment.size
            self._put(start, (segment, *segments[count:]), [head, *heads[count:]])
            written += segment.size
        return written

    def _merged(
        self, heads: list[Head], newest: Rows, versions: Versions, is_whole: bool
    ) -> tuple[Rows, Versions]:
        rows, classes = Rows([], [], []), dict(versions)
        for head in reversed(heads):
            own, own_versions = read_rows(head.pages_between(0, END), self.pages), head.versions
            if self.pages.is_outdated(own_versions):
                own, own_versions = self._migrated(own, own_versions)
            rows.extend(own)
            classes.update(own_versions)
        rows.extend(newest)
        latest = list(dict(zip(rows.keys, range(len(rows.keys)), strict=True)).values())
        if is_whole:
            latest = list(compress(latest, map(rows.values.__getitem__, latest)))
        latest.sort(key=rows.positions.__getitem__)
        return rows.at(latest), tuple(sorted(classes.items()))

    def _migrated(self, rows: Rows, versions: Versions) -> tuple[Rows, Versions]:
        values = self.pages.load_values(list(filter(None, rows.values)), versions)
        pickled = self.pages.pickle_values(values)
        if None in pickled.values:
            raise ValueError("migrate has left a value that cannot be written to a page")
        new: Iterator[Any] = iter(pickled.values)
        return rows._replace(values=[old and next(new) for old in rows.values]), pickled.versions

    def _split(self, shard: int, rows: Rows) -> list[tuple[int, Rows]]:
        """Cut all that a shard has into shards of even size."""
        if not rows.keys:
            return []
        count, positions = size_of(rows, self.pages) // self.pages.sizes.shard + 1, rows.positions
        starts = (positions[n * len(positions) // count] for n in range(count))
        cuts = sorted({len(positions), *(bisect_left(positions, start) for start in starts)})
        return [(rows.positions[a] if a else shard, rows.cut(a, b)) for a, b in pairwise(cuts)]

    # Shards. The range of one that is removed goes to the one before. One always starts at 0.

    def _sorted_starts(self) -> list[int]:
        if not self._starts:
            self._starts = sorted({0, *self.shards})
        return self._starts

    def _segments(self, shard: int) -> tuple[Segment, ...]:
        return dict.get(self.shards, shard, ())

    def _open(self, shard: int) -> list[Head]:
        if shard not in self._heads:
            segments = self._segments(shard)
            found = self.pages.read([segment.first for segment in segments])
            self._keep_heads(shard, [Head(segment, found[segment.first]) for segment in segments])
        return self._heads[shard]

    def _keep_heads(self, shard: int, heads: list[Head]) -> None:
        while self._heads and self.heads_weight > self.pages.sizes.heads:
            self._drop_heads(next(iter(self._heads)))
        self._heads[shard] = heads
        self.heads_weight += sum(head.weight for head in heads)

    def _drop_heads(self, shard: int) -> None:
        self.heads_weight -= sum(head.weight for head in self._heads.pop(shard, ()))

    def _remove(self, shard: int) -> None:
        self._drop_heads(shard)
        self.shards.pop(shard, None)
        if shard:
            self._sorted_starts().remove(shard)

    def _put(self, shard: int, segments: tuple[Segment, ...], heads: list[Head]) -> None:
        if shard:
            insort(self._sorted_starts(), shard)
        self.shards[shard] = segments
        self._keep_heads(shard, heads)


def _count_to_merge(rows: Rows, segments: tuple[Segment, ...]) -> int:
    """Say how many of the newest segments to write again, together with the new rows."""
    if not segments:
        return 0
    *newer, oldest = segments
    entries = len(rows.keys) + sum(segment.entries for segment in newer)
    size = sum(map(len, rows.values)) + sum(segment.size for segment in newer)
    deleted = rows.values.count(DELETED) + sum(segment.deleted for segment in newer)
    if entries >= oldest.entries or size >= oldest.size or 4 * deleted >= oldest.entries:
        return len(segments)
    if len(segments) < _MOST_SEGMENTS:
        return 0
    count, entries = 1, len(rows.keys) + newer[0].entries
    while count < len(newer) and newer[count].entries <= entries:
        count, entries = count + 1, entries + newer[count].entries
    return count

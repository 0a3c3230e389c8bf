"""A segment: entries in the order of their positions, in pages that never change.

Its first page is its head, with a Bloom filter and the first position of each other page. So
finding a key reads one page, and most keys that it lacks read none. Each other page holds keys,
their positions, and a pickle for each value. Keys of one position share a page.
"""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate, chain, pairwise, repeat
from operator import add
from typing import Any, NamedTuple, Protocol

from anabranch.base.keys import PLAIN, stable_hash
from anabranch.vats.containers.tracking import restored

DELETED = b""
"""In place of a value's pickle: older segments may have the key, but it is gone."""
Versions = tuple[tuple[str, int], ...]
"""The name and the `state_version` of each class in some values."""

_SIMPLE = PLAIN | {float}
_KEYS_PER_WORD = 5
_ENTRY_BYTES = 14
"""What a page spends on an entry besides its key and its value."""
_MOST_ENTRIES = 64
"""The most entries in one page. It is small, since a look-up unpickles all the page's keys."""
MASKS = [
    sum({1 << (hashed >> 6 * bit & 63) for bit in range(5)})
    for hashed in map(stable_hash, range(4096))
]
"""A key sets the bits `MASKS[position >> 8 & 4095]` of the filter's word `position % words`."""


class Sizes(NamedTuple):
    """In bytes."""

    page: int
    shard: int
    heads: float
    """How much of a table's heads may stay in memory."""
    batch: int
    """How much one batch of keys should load."""


class Pickled(NamedTuple):
    values: list[bytes | None]
    """None for a value that has to stay in memory."""
    versions: Versions
    has_containers: bool


class Pages(Protocol):
    """One vat's pages. Writes are part of the commit that is being built, and reads see them."""

    sizes: Sizes
    has_budget: bool

    def expect(self, size: int) -> None:
        """Hear that a turn is about to add about this many bytes to the commit."""

    def read(self, numbers: Collection[int]) -> dict[int, bytes]: ...

    def write(self, table: int, pages: list[bytes]) -> int:
        """Give the number of the first. With a `table` of 0, that also becomes the table's."""

    def delete(self, first: int, last: int) -> None: ...

    def dumps(self, page: object) -> bytes: ...

    def loads(self, data: bytes) -> Any: ...

    def pickle_values(self, values: list[Any]) -> Pickled: ...

    def load_values(self, pickles: list[bytes], versions: Versions) -> list[Any]:
        """Objects of an earlier `state_version` are migrated."""

    def is_outdated(self, versions: Versions) -> bool: ...


class Segment(NamedTuple):
    first: int
    last: int
    """The numbers of its pages."""
    entries: int
    deleted: int
    size: int


class Rows(NamedTuple):
    """Entries, as columns."""

    keys: list[Any]
    positions: list[int]
    values: list[bytes]

    def at(self, indexes: list[int]) -> "Rows":
        return Rows._make(list(map(column.__getitem__, indexes)) for column in self)

    def cut(self, start: int, stop: int) -> "Rows":
        return Rows._make(column[start:stop] for column in self)

    def extend(self, other: "Rows") -> None:
        self.keys.extend(other.keys)
        self.positions.extend(other.positions)
        self.values.extend(other.values)


class Head:
    __slots__ = ("bloom", "first_page", "starts", "versions", "weight", "words")

    def __init__(self, segment: Segment, data: bytes) -> None:
        self.versions, starts, bloom = pickle.loads(data)
        self.starts, self.bloom = array("q", starts), array("Q", bloom)
        self.words, self.weight = len(self.bloom), len(data) + 400
        self.first_page = segment.first + 1

    def may_have(self, position: int) -> bool:
        mask = MASKS[position >> 8 & 4095]
        return bool(self.bloom[position % self.words] & mask == mask)

    def index_of(self, position: int) -> int:
        """Count the pages before the one where this position would be."""
        return bisect_right(self.starts, position, 1) - 1

    def pages_between(self, start: int, stop: int) -> range:
        first = self.first_page
        return range(first + self.index_of(start), first + self.index_of(stop - 1) + 1)


def _extra_bytes(rows: Rows, pages: Pages) -> int:
    """Estimate what each entry takes besides its value."""
    sample = rows.keys[:: len(rows.keys) // 32 + 1]
    return len(pages.dumps(sample)) // len(sample) + _ENTRY_BYTES


def size_of(rows: Rows, pages: Pages) -> int:
    return sum(map(len, rows.values)) + len(rows.keys) * _extra_bytes(rows, pages)


def _page_cuts(rows: Rows, pages: Pages) -> list[int]:
    """Give the index at which each page starts, and the end."""
    sizes = map(add, map(len, rows.values), repeat(_extra_bytes(rows, pages)))
    totals, cuts, size = list(accumulate(sizes, initial=0)), [0], pages.sizes.page
    positions, count = rows.positions, len(rows.positions)
    while (start := cuts[-1]) < count:
        most = min(start + _MOST_ENTRIES, count)
        stop = bisect_right(totals, totals[start] + size, start + 2, most + 1) - 1
        while stop < count and positions[stop] == positions[stop - 1]:
            stop += 1
        cuts.append(stop)
    return cuts


def write_segment(rows: Rows, versions: Versions, table: int, pages: Pages) -> tuple[Segment, Head]:
    keys, positions, values = rows
    cuts = _page_cuts(rows, pages)
    words = len(keys) // _KEYS_PER_WORD | 1
    bloom = [0] * words
    for position in positions:
        bloom[position % words] |= MASKS[position >> 8 & 4095]
    starts = array("q", map(positions.__getitem__, cuts[:-1]))
    written = [pickle.dumps((versions, starts.tobytes(), array("Q", bloom).tobytes()), 5)]
    packed = array("q", positions).tobytes()
    dumps: Any = pickle.dumps if are_plain(keys) else pages.dumps
    for start, stop in pairwise(cuts):
        written.append(dumps((keys[start:stop], packed[8 * start : 8 * stop], values[start:stop])))
    first, size = pages.write(table, written), sum(map(len, written))
    segment = Segment(first, first + len(written) - 1, len(keys), values.count(DELETED), size)
    return segment, Head(segment, written[0])


def read_rows(numbers: range, pages: Pages) -> Rows:
    keys, positions, values = list[Any](), array("q"), list[bytes]()
    found = pages.read(numbers)
    for number in numbers:
        own_keys, own_positions, own_values = pages.loads(found[number])
        keys += own_keys
        positions.frombytes(own_positions)
        values += own_values
    return Rows(restored(keys), positions.tolist(), values)


def are_plain(values: list[Any]) -> bool:
    """Are they built-in values, or flat tuples and lists of those? Any pickler will do for them."""
    kinds = set(map(type, values))
    if kinds <= {tuple, list}:
        kinds = set(map(type, chain.from_iterable(values)))
    return kinds <= _SIMPLE

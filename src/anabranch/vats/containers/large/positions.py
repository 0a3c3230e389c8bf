"""Put keys in an order that is the same in every process, with each key group in one stretch.

A key's group is its stable hash modulo the number of groups. Changing this strands saved state.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from anabranch.base.errors import UnroutableKeyError
from anabranch.base.keys import fingerprint, stable_hash, stable_hashes

_BITS = 53
END = 1 << _BITS
"""All positions are below it."""
_BUCKET_KEYS = 64


def group_width(groups: int) -> int:
    return END >> (groups - 1).bit_length()


def positions_of(keys: list[Any], groups: int) -> list[int]:
    try:
        codes = stable_hashes(keys)
    except UnroutableKeyError:  # a strategy may give a timer any key
        codes = list(map(_any_hash, keys))
    width = group_width(groups)
    shift = 65 - width.bit_length()
    return [code % groups * width + (code >> shift) for code in codes]


def _any_hash(key: Any) -> int:
    try:
        return stable_hash(key)
    except UnroutableKeyError:
        return fingerprint(key)


def first_of(positions: dict[Any, int], count: int, stop: int) -> tuple[dict[Any, int], int]:
    """Give about `count` keys with the least positions, in order, and the position after them."""
    keys = sorted(positions, key=positions.__getitem__)
    while count < len(keys) and positions[keys[count]] == positions[keys[count - 1]]:
        count += 1
    end = positions[keys[count]] if count < len(keys) else stop
    return {key: positions[key] for key in keys[:count]}, end


class PositionIndex:
    """Finds keys that are in memory by their position. It lasts for one pass over a table."""

    def __init__(self, keys: Iterable[Any], groups: int) -> None:
        self.added = list(keys)
        """Keys that have yet to be filed. They may repeat, or be gone again."""
        self.size = 0
        """How many have been filed."""
        self._groups = groups
        self._shift = _BITS - (len(self.added) // _BUCKET_KEYS).bit_length()
        self._keys: dict[int, list[Any]] = defaultdict(list)
        self._positions: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def between(
        self, start: int, stop: int, count: int, is_there: Callable[[Any], bool]
    ) -> tuple[dict[Any, int], int]:
        """As `first_of`, for the keys from `start` on."""
        self._file_added()
        found: dict[Any, int] = {}
        for number in range(start >> self._shift, ((stop - 1) >> self._shift) + 1):
            if len(found) >= count:
                return first_of(found, count, number << self._shift)
            if keys := self._keys.get(number):
                placed = compress(
                    zip(keys, self._positions[number], strict=True), map(is_there, keys)
                )
                if number << self._shift < start or (number + 1) << self._shift > stop:
                    found.update(pair for pair in placed if start <= pair[1] < stop)
                else:
                    found.update(placed)
        return first_of(found, count, stop)

    def _file_added(self) -> None:
        filed_keys, filed_positions, shift = self._keys, self._positions, self._shift
        while self.added:
            self.size += len(keys := self.added[-50_000:])
            del self.added[-50_000:]
            for key, position in zip(keys, positions_of(keys, self._groups), strict=True):
                filed_keys[number := position >> shift].append(key)
                filed_positions[number].append(position)

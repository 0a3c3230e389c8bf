"""The coordinator's copies of entries, and the writes to them that the workers have yet to get.

They are not saved. Every turn sends its writes on, so copies that are lost can be fetched again.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.base.errors import TransactionLimitError
from anabranch.base.keys import PLAIN
from anabranch.base.sizes import MB, format_size
from anabranch.programs.elements import Partitioned

MAX_KEYS, MAX_BYTES = 250_000, 24 * MB
"""The most keys and bytes that one transaction may use."""
UNCHANGING = PLAIN | {float}
"""The types of the pieces that are kept as they are. Others are `Pickled`."""
ABSENT: Any = ...
"""In place of a piece: the field has no such key."""
_BYTES_OF_A_SLOT = 64


class Pickled(bytes):
    """A piece of which each run gets a copy of its own, so that a failed one leaves no trace."""


class Unreadable(str):
    """In place of a piece: why no transaction can use it."""


class Wanted(NamedTuple):
    """What to fetch of one field."""

    keys: list[Any]
    count: bool = False  # type: ignore[assignment]
    whole: bool = False


Writes = tuple[dict[Any, Any], dict[Any, tuple[int, bool]]]
"""Pieces by key. Then, where the order of keys is kept: when each new key was inserted, and whether
it is surely new. A key that was assigned without being read may have been there before."""


def size_of(things: Iterable[Any]) -> int:
    return sum(map(sys.getsizeof, things))


def too_much(what: str) -> TransactionLimitError:
    return TransactionLimitError(
        f"{what}, and one transaction can use at most {MAX_KEYS:,} keys and "
        f"{format_size(MAX_BYTES)}. Nothing was changed.\nSplit it into several calls, or keep a "
        "running total in a field in place of reading everything."
    )


class FieldCopies:
    def __init__(self, element: Partitioned) -> None:
        self.element = element
        self.keeps_order = element.ordered and element.has_order
        self.pieces: dict[Any, Any] = {}
        self.is_whole = False
        """Then `pieces` has all keys of the field, in their order, and no others."""
        self.count: int | None = None
        self.bytes = 0
        self.written: dict[Any, Any] = {}
        self.inserted: dict[Any, tuple[int, bool]] = {}

    def has(self, key: Any) -> bool:
        return self.is_whole or key in self.pieces

    def add(self, keys: list[Any], pieces: list[Any]) -> None:
        if not self.is_whole:
            self.pieces.update(zip(keys, pieces, strict=True))
            self.bytes += size_of(keys) + size_of(pieces) + _BYTES_OF_A_SLOT * len(keys)

    def set_whole(self, keys: list[Any], pieces: list[Any]) -> None:
        self.pieces, self.bytes, self.is_whole = {}, 0, False
        self.add(keys, pieces)
        self.is_whole = True

    def write(self, changes: dict[Any, Any], new: dict[Any, bool], clock: int) -> int:
        """`new` has the keys that go to the end of the order, or may. Give the clock after them."""
        pieces = self.pieces
        for key, is_surely_new in new.items():
            pieces.pop(key, None)
            self.bytes += sys.getsizeof(key) + _BYTES_OF_A_SLOT
            if self.keeps_order:
                self.inserted[key] = (clock := clock + 1), is_surely_new
        for key, piece in changes.items():
            if type(piece) is not int:
                self.bytes += sys.getsizeof(piece) - sys.getsizeof(pieces.get(key))
            pieces[key] = piece
            if piece is ABSENT:
                self.inserted.pop(key, None)
                if self.is_whole:
                    del pieces[key]
        self.written.update(changes)
        return clock

    def take_writes(self) -> Writes:
        writes = self.written, self.inserted
        self.written, self.inserted = {}, {}
        return writes

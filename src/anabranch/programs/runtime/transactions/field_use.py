"""What an attempt has read and written of one field."""

import operator
import sys
from typing import Any

from anabranch.base.errors import AliasError, TransactionLimitError
from anabranch.base.keys import PLAIN, stable_hash
from anabranch.base.sizes import format_size
from anabranch.programs.runtime.guards import parts_of
from anabranch.programs.runtime.transactions.attempt import Attempt
from anabranch.programs.runtime.transactions.entries import (
    ABSENT,
    MAX_BYTES,
    MAX_KEYS,
    UNCHANGING,
    FieldCopies,
    Pickled,
    Unreadable,
    Wanted,
    size_of,
    too_much,
)
from anabranch.vats.containers.tracking import as_key

_UNKNOWN: Any = object()
"""In place of a piece: the key has not been fetched."""


class FieldUse:
    """Implements `FieldAccess`."""

    def __init__(self, copies: FieldCopies, attempt: Attempt) -> None:
        self.copies, self._element, self._attempt = copies, copies.element, attempt
        self._assigns_unread = self._element.has_order
        self.begin()

    def begin(self) -> None:
        self.before: dict[Any, Any] = {}
        """The copy that each key had when it was first used."""
        self._held = self._element.joined(())
        self._removed: list[Any] = []
        self._missing: list[Any] = []
        self.is_whole = self._wants_whole = self._wants_count = False
        self.bytes = 0

    def at(self, key: Any) -> Any:
        if key not in self.before and not self.is_whole:
            self._load(key)
        return self._held

    def to_assign(self, key: Any) -> Any:
        if key not in self.before and not self.is_whole:
            if self._assigns_unread and not self.copies.has(routable(key)):
                self.before[key] = _UNKNOWN
                self._check_size(sys.getsizeof(key))
            else:
                self._load(key)
        return self._held

    def to_remove(self, key: Any) -> Any:
        held = self.at(key)
        self._removed.append(key)
        return held

    def _load(self, key: Any) -> None:
        copies, stored_key = self.copies, key if type(key) in PLAIN else routable(key)
        piece = copies.pieces.get(stored_key, _UNKNOWN)
        if piece is _UNKNOWN:
            if not copies.is_whole:
                self._missing.append(stored_key)
                self._attempt.miss()
            piece = ABSENT
        self._check_size(sys.getsizeof(piece) + sys.getsizeof(key))
        if piece is not ABSENT:
            opened = piece if type(piece) in UNCHANGING else self._opened(key, piece)
            self._element.absorb(self._held, key, opened)
        self.before[key] = piece

    def _check_size(self, more: int) -> None:
        self.bytes += more
        if self.bytes > MAX_BYTES or len(self.before) > MAX_KEYS:
            self._attempt.refuse(too_much(f"It uses too much of self.{self._element.name}"))

    def _opened(self, key: Any, piece: Any) -> Any:
        if type(piece) is Unreadable:
            place = f"self.{self._element.name}[{key!r:.60}]"
            text = f"A transaction cannot use {place}. Nothing was changed.\n{piece}"
            self._attempt.refuse(TransactionLimitError(text))
        return self._attempt.loads(piece) if type(piece) is Pickled else piece

    def count(self) -> int:
        if self.is_whole:
            return len(self._held)
        copies, self._wants_count = self.copies, True
        self._missing += [as_key(key) for key, old in self.before.items() if old is _UNKNOWN]
        if copies.count is None and copies.is_whole and self._element.has_order:
            copies.count = len(copies.pieces)
        if copies.count is None or self._missing:
            self._attempt.miss()
        return copies.count + self._growth()

    def _growth(self) -> int:
        old = [(key, piece) for key, piece in self.before.items() if piece is not ABSENT]
        if self._element.has_order:
            return len(self._held) - len(old)
        return len(self._held) - len(self._element.joined((k, self._opened(k, p)) for k, p in old))

    def whole(self) -> Any:
        if self.is_whole:
            return self._held
        self._wants_whole = True
        if not self.copies.is_whole:
            self._attempt.miss()
        stored = pieces = self.copies.pieces
        self.bytes = 0
        self._check_size(size_of(stored) + size_of(stored.values()))
        if not UNCHANGING.issuperset(map(type, stored.values())):
            pieces = {key: self._opened(key, piece) for key, piece in stored.items()}
        if self.before:
            pieces, own = dict(pieces), self._element.by_key(self._held)
            for key in (*self._removed, *(key for key in self.before if key not in own)):
                pieces.pop(key, None)
            pieces.update(own)
        self._held = self._element.joined(pieces.items())
        self.before, self.is_whole = stored, True
        return self._held

    def wanted(self, *, again: bool) -> Wanted:
        """Give what it has missed. With `again`, give what it has found too."""
        copies = self.copies
        found = [] if self.is_whole or not again else list(map(as_key, self.before))
        count = self._wants_count and (again or copies.count is None)
        whole = self._wants_whole and (again or not copies.is_whole)
        return Wanted([*found, *self._missing], count, whole)

    def changes(self) -> tuple[dict[Any, Any], dict[Any, bool]]:
        """Give the arguments of `FieldCopies.write`. Raises if a piece cannot be kept."""
        before, after = self.before, self._element.by_key(self._held)
        if self.is_whole and _are_identical(before, after):
            return {}, {}
        moved = self._moved(after) if self.is_whole else self._removed and set(self._removed)
        changes: dict[Any, Any] = {}
        new: dict[Any, bool] = {}
        for key, piece in after.items():
            old = before.get(key, ABSENT if self.copies.is_whole else _UNKNOWN)
            if piece is old and key not in moved:
                continue
            if type(piece) is not int:
                piece = self._to_keep(key, piece, old)
            stored_key = key if type(key) in PLAIN else routable(key)
            if old is ABSENT or old is _UNKNOWN or key in moved:
                new[stored_key] = old is not _UNKNOWN or key in moved
                self.bytes += sys.getsizeof(key)
            elif piece is old:
                continue
            changes[stored_key] = piece
            self.bytes += max(0, sys.getsizeof(piece) - sys.getsizeof(old))
        if self._removed or self.is_whole or not self._assigns_unread:
            gone = (key for key, old in before.items() if old is not ABSENT and key not in after)
            changes.update(dict.fromkeys(map(as_key, gone), ABSENT))
        return changes, new

    def _moved(self, after: dict[Any, Any]) -> set[Any]:
        """Give the keys that follow the longest start that is still in the old order."""
        if not self.copies.keeps_order:
            return set()
        old_order, keys = iter(self.before), iter(after)
        for key in keys:
            if key not in old_order:  # this uses the iterator up as far as the key
                return {key, *keys}
        return set()

    def _to_keep(self, key: Any, piece: Any, old: Any) -> Any:
        attempt = self._attempt
        if type(piece) not in UNCHANGING:
            name = f"self.{self._element.name}[{key!r:.60}]"
            piece = Pickled(attempt.pack(piece, "A value that the transaction wrote", name))
            if type(old) is Pickled and piece == old:
                return old
            attempt.loads(piece)  # a worker must not be the first to find that it cannot
        if sys.getsizeof(piece) > attempt.largest_value:
            raise TransactionLimitError(
                f"self.{self._element.name}[{key!r:.60}] would be larger than memory= allows for "
                f"one value, {format_size(attempt.largest_value)}. Nothing was changed."
            )
        return piece

    def count_after(self) -> int | None:
        """Give what the field's count becomes, if that is known."""
        if self.copies.count is None:
            return None
        if self.is_whole:
            return len(self._held)
        is_known = not any(old is _UNKNOWN for old in self.before.values())
        return self.copies.count + self._growth() if is_known else None

    def objects(self) -> list[tuple[Any, Any]]:
        """Give the (key, piece) that can be changed in place."""
        pieces = self._element.by_key(self._held) if self._element.holds_objects else {}
        return [item for item in pieces.items() if type(item[1]) not in UNCHANGING]


def routable(key: Any) -> Any:
    """Give the key as it is stored, or raise if it cannot be one."""
    if type(key) not in PLAIN:
        stable_hash(key := as_key(key))
    return key


def _are_identical(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return (
        len(one) == len(other)
        and all(map(operator.is_, one.values(), other.values()))
        and all(map(operator.is_, one, other))
    )


def refuse_shared_values(uses: list[FieldUse], deep: set[str]) -> None:
    """One object under two keys would become two, and a later change would reach only one."""
    owners: dict[int, tuple[str, Any]] = {}
    objects = [(use.copies.element.name, *item) for use in uses for item in use.objects()]
    for field, key, piece in objects if len(objects) > 1 else ():
        for part in parts_of(piece):
            other = owners.setdefault(id(part), (field, key))
            if other != (field, key) and deep & {field, other[0]}:
                raise AliasError(
                    f"One {type(part).__name__} would lie both in self.{other[0]}[{other[1]!r:.40}]"
                    f" and in self.{field}[{key!r:.40}], and the program changes such values in "
                    "place. Nothing was changed.\nStore a copy, or move it with pop."
                )

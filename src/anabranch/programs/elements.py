"""State elements: how each kind of field is kept, so that a commit saves only what changed.

A partitioned field lies in a `LargeDict` of pieces. A task *borrows* an object of the field's own
type that holds just its keys, so the user's code meets exactly the type that it declared.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse, repeat
from typing import Any

from anabranch.base.keys import PLAIN
from anabranch.programs.fields import Field
from anabranch.vats.containers import Dict, LargeDict, Matrix, Set
from anabranch.vats.containers.large.mapping import as_large, entries_of, look_at
from anabranch.vats.containers.tracking import is_mutable, restored

_ABSENT: Any = object()
_BUDGET_PER_CELL = 16 * 110
"""A cell takes about 110 bytes, and a matrix in memory gets a 16th of the budget."""
KeyedPieces = Iterable[tuple[Any, Any]]


class Element:
    """A partial field, and the base class of partitioned ones."""

    keyed: tuple[str, ...] = ()
    """The methods whose first argument is the key."""
    ordered = False
    """Whether the program reads it whole, so that the order of its keys must be kept."""

    def __init__(self, field: Field[Any], sample: Any) -> None:
        self.name, self.partitioned = field.name, field.partitioned
        self.factory, self.merge = field.factory, field.merge
        self.kind = type(sample).__name__
        self.holds_objects = not isinstance(sample, Matrix | set | Counter) or not self.partitioned
        self.holds_objects &= not isinstance(sample, int | float)
        """Whether reading it can give an object that could be changed in place."""
        self.is_matrix = isinstance(sample, Matrix)

    def __str__(self) -> str:
        return f"{'partitioned' if self.partitioned else 'partial'} {self.kind}"


class Partitioned(Element):
    """A partitioned field of a user's own type. Subclasses handle the built-in types."""

    has_order = False
    """Whether its type keeps keys in the order of insertion, as a dict does."""

    def __init__(self, field: Field[Any], sample: Any) -> None:
        super().__init__(field, sample)
        self.keyed = tuple(getattr(sample, "keyed_methods", self.keyed))

    def split(self, whole: Any) -> KeyedPieces:
        return dict(whole.split_by_key()).items()

    def joined(self, pieces: KeyedPieces) -> Any:
        whole = self.factory()
        for key, piece in pieces:
            whole.absorb(key, piece)
        return whole

    def absorb(self, whole: Any, key: Any, piece: Any) -> None:
        whole.absorb(key, piece)

    def piece_of(self, whole: Any, key: Any, default: Any) -> Any:
        pieces = whole.split_by_key()
        return (pieces if type(pieces) is dict else dict(pieces)).get(key, default)

    def new_shard(self) -> Any:
        return LargeDict()

    def paged(self, shard: Any, budget: int | None) -> Any:
        """Give the shard, as a `LargeDict` if it should now be one. Store format 1 had a `Dict`."""
        return as_large(shard)

    def count(self, shard: Any) -> int:
        return len(self.joined(self.pieces(shard)) if type(self) is Partitioned else shard)

    def pieces(self, shard: Any, keys: list[Any] | None = None) -> list[tuple[Any, Any]]:
        """Give (key, piece) for these keys, or for all. The pieces must not be changed."""
        keys = list(shard) if keys is None else keys
        return list(zip(keys, entries_of(shard).values_of(keys), strict=True))

    def look_up(self, shard: Any, keys: list[Any], default: Any) -> list[Any]:
        """Give the piece of each key, which need not be there. They must not be changed."""
        return look_at(shard, keys, default)

    def next_keys(self, shard: Any, cursor: int | None) -> tuple[list[Any], int | None]:
        return shard.next_keys(cursor)  # type: ignore[no-any-return]

    def put(self, shard: Any, pieces: KeyedPieces) -> None:
        """Each piece replaces what its key had."""
        shard.update(pieces)

    def remove(self, shard: Any, keys: Iterable[Any]) -> None:
        entries_of(shard).make_recent(keys := restored(list(keys)))
        for key in keys:
            shard.pop(key, None)

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        (entries := entries_of(shard)).make_recent(keys)
        held: Any = super(Dict, entries.recent)  # reads that mark nothing
        present = list(filter(held.__contains__, keys))
        return self.joined(zip(present, map(held.get, present), strict=True))

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        """Save the changes to what was borrowed. If `ordered`, give the keys that were inserted."""
        pieces = self.by_key(borrowed)
        recent = entries_of(shard).recent
        held: Any = super(Dict, recent)
        self.remove(shard, list(filter(held.__contains__, filterfalse(pieces.__contains__, keys))))
        changed = map(operator.is_not, map(held.get, pieces, repeat(_ABSENT)), pieces.values())
        if not PLAIN.issuperset(map(type, pieces.values())):
            changed = map(operator.or_, changed, map(is_mutable, pieces.values()))
        flags = list(changed)
        to_save = pieces if all(flags) else dict(compress(pieces.items(), flags))
        recent._take(to_save)  # noqa: SLF001
        return []

    def borrow_to_write(self, shard: Any, keys: list[Any]) -> Any:
        """Like `borrow`, but all of the keys may be saved, changed or not."""
        return self.borrow(shard, restored(keys))

    def by_key(self, whole: Any) -> dict[Any, Any]:
        return dict(self.split(whole))


class _UntrackedShard(Dict[Any, Any]):
    """The class of a shard's recent entries while they are lent in place, to a batch whose keys are
    already marked as changed. Copying them out and back would cost more than the calls do."""

    __slots__ = ()
    __contains__, __getitem__ = dict.__contains__, dict.__getitem__
    __setitem__, __delitem__ = dict.__setitem__, dict.__delitem__
    get, pop, setdefault = dict.get, dict.pop, dict.setdefault  # type: ignore[assignment]


def is_lent_in_place(borrowed: Any) -> bool:
    return type(borrowed) is _UntrackedShard


class _PartitionedMapping(Partitioned):
    keyed, has_order = ("get", "pop", "setdefault"), True

    def __init__(self, field: Field[Any], sample: Any) -> None:
        super().__init__(field, sample)
        self._empty = sample.copy()
        self._empty.clear()
        self._is_plain = type(sample) is dict

    def split(self, whole: Any) -> KeyedPieces:
        return dict.items(whole)

    def by_key(self, whole: Any) -> dict[Any, Any]:
        return whole if type(whole) is dict else super().by_key(whole)

    def joined(self, pieces: KeyedPieces) -> Any:
        dict.update(whole := self._empty.copy(), pieces)
        return whole

    def absorb(self, whole: Any, key: Any, piece: Any) -> None:
        dict.__setitem__(whole, key, piece)

    def piece_of(self, whole: Any, key: Any, default: Any) -> Any:
        return dict.get(whole, key, default)

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        borrowed = super().borrow(shard, keys)
        if self.ordered:  # what comes after this mark was inserted
            dict.__setitem__(borrowed, _ABSENT, None)
        return borrowed

    def borrow_to_write(self, shard: Any, keys: list[Any]) -> Any:
        marked = shard.edit(keys)[0]
        if self.ordered or not self._is_plain or marked is not keys:
            return self.borrow(shard, marked)
        (recent := entries_of(shard).recent).__class__ = _UntrackedShard
        return recent

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        if is_lent_in_place(borrowed):
            gone = list(filterfalse(borrowed.__contains__, keys))
            borrowed.__class__ = Dict
            for key in gone:
                (borrowed._log or borrowed._open_log()).remove(key)  # noqa: SLF001
            entries_of(shard).note_removed(gone)
            return []
        order = list(borrowed) if self.ordered else []
        dict.pop(borrowed, _ABSENT, None)
        super().give_back(shard, keys, borrowed)
        if not order:
            return []
        mark = next(n for n, key in enumerate(order) if key is _ABSENT)
        return order[mark + 1 :]


class _PartitionedSet(Partitioned):
    keyed = ("add", "discard", "remove")

    def split(self, whole: Any) -> KeyedPieces:
        return dict.fromkeys(whole).items()

    def joined(self, pieces: KeyedPieces) -> Any:
        return {key for key, _ in pieces}

    def absorb(self, whole: Any, key: Any, piece: Any) -> None:
        whole.add(key)

    def piece_of(self, whole: Any, key: Any, default: Any) -> Any:
        return None if key in whole else default


class _PartitionedMatrix(Partitioned):
    """A Matrix saves by cells, so tasks use the shard itself. One that outgrows its part of the
    budget becomes a `LargeDict` of rows, as other shards are."""

    keyed = ("row",)

    def split(self, whole: Any) -> KeyedPieces:
        return [(index, whole.row(index)) for index in whole.rows()]

    def joined(self, pieces: KeyedPieces) -> Any:
        self.put(whole := Matrix(), pieces)
        return whole

    def absorb(self, whole: Any, key: Any, piece: Any) -> None:
        self.put(whole, [(key, piece)])

    def piece_of(self, whole: Any, key: Any, default: Any) -> Any:
        return whole.row(key) or default

    def new_shard(self) -> Any:
        return Matrix()

    def paged(self, shard: Any, budget: int | None) -> Any:
        if type(shard) is Matrix and budget is not None and len(shard) * _BUDGET_PER_CELL > budget:
            return LargeDict(self.split(shard))
        return shard

    def count(self, shard: Any) -> int:
        if type(shard) is Matrix:
            return len(shard)
        total, cursor = 0, None
        while True:
            keys, cursor = shard.next_keys(cursor)
            total += sum(len(row) for _, row in self.pieces(shard, keys))
            if cursor is None:
                return total

    def pieces(self, shard: Any, keys: list[Any] | None = None) -> list[tuple[Any, Any]]:
        if type(shard) is not Matrix:
            return super().pieces(shard, keys)
        return [(index, shard.row(index)) for index in (shard.rows() if keys is None else keys)]

    def look_up(self, shard: Any, keys: list[Any], default: Any) -> list[Any]:
        if type(shard) is not Matrix:
            return super().look_up(shard, keys, default)
        return [self.piece_of(shard, key, default) for key in keys]

    def next_keys(self, shard: Any, cursor: int | None) -> tuple[list[Any], int | None]:
        return (shard.rows(), None) if type(shard) is Matrix else super().next_keys(shard, cursor)

    def put(self, shard: Any, pieces: KeyedPieces) -> None:
        if type(shard) is not Matrix:
            super().put(shard, pieces)
            return
        for index, row in pieces:
            for column, value in (dict.fromkeys(shard.row(index), 0) | row).items():
                shard[index, column] = value

    def remove(self, shard: Any, keys: Iterable[Any]) -> None:
        if type(shard) is Matrix:
            self.put(shard, [(index, {}) for index in keys])
        else:
            super().remove(shard, keys)

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        return shard if type(shard) is Matrix else super().borrow(shard, list(dict.fromkeys(keys)))

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        return [] if borrowed is shard else super().give_back(shard, keys, borrowed)


_PARTITIONED: dict[type, type[Partitioned]] = {
    **dict.fromkeys([dict, Counter, defaultdict, Dict], _PartitionedMapping),
    **dict.fromkeys([set, Set], _PartitionedSet),
    Matrix: _PartitionedMatrix,
}


def element_of(field: Field[Any]) -> Element | str:
    """Give the element, or why there can be none."""
    sample = field.factory()
    if not field.partitioned:
        return Element(field, sample)
    if type(sample) in _PARTITIONED:
        return _PARTITIONED[type(sample)](field, sample)
    if not all(hasattr(sample, name) for name in ("keyed_methods", "split_by_key", "absorb")):
        return (
            f"A {type(sample).__name__} cannot be split by key.\nUse a dict, or declare it with "
            "ab.partial, or give your type keyed_methods, split_by_key() and absorb(key, piece)."
        )
    if dict(sample.split_by_key()):
        return "A partitioned field of your own type must start empty.\nFill it in a method."
    return Partitioned(field, sample)


class CounterReplica(Dict[Any, Any], Counter[Any]):
    """A replica of a Counter."""

    __or__, __ror__, __ior__ = Counter.__or__, dict.__ror__, Counter.__ior__

    def __delitem__(self, key: Any) -> None:
        self.pop(key, None)

    def update(self, counted: Any = None, /, **more: Any) -> None:
        for key, count in (*Counter(counted).items(), *more.items()):
            self[key] += count

    def copy(self) -> Any:
        return Counter(dict(self))

    def __repr__(self) -> str:
        return repr(self.copy())


class DefaultDictReplica(Dict[Any, Any]):
    """A replica of a defaultdict. Its factory is code, so it is set anew at each start."""

    __slots__ = ("default_factory",)
    default_factory: Any

    def __missing__(self, key: Any) -> Any:
        if getattr(self, "default_factory", None) is None:
            raise KeyError(key)
        self[key] = value = self.default_factory()
        return value

    def copy(self) -> Any:
        return defaultdict(getattr(self, "default_factory", None), self)


_TRACKED: Mapping[type, Any] = {
    dict: Dict,
    set: Set,
    Counter: CounterReplica,
    defaultdict: DefaultDictReplica,
}


def tracked(replica: Any) -> Any:
    """Give a replica in the form that saves by changes, if there is one."""
    if (kind := _TRACKED.get(type(replica))) is None:
        return replica
    if kind is Set:
        return Set(replica)
    Dict.update(kept := kind(), replica)
    if kind is DefaultDictReplica:
        kept.default_factory = replica.default_factory
    return kept


def untracked(value: Any) -> Any:
    """Undo `tracked`, for a value that leaves its worker. The result may share its entries."""
    if type(value) in (CounterReplica, DefaultDictReplica):
        return value.copy()
    return dict(value) if type(value) is Dict else set(value) if type(value) is Set else value

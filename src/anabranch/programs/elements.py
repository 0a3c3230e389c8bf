"""State elements: how each kind of field is kept, so that a commit saves only what changed.

A partitioned field lies in a `Dict` of pieces. A task *borrows* an object of the field's own type
that holds just its keys, so the user's code meets exactly the type that it declared.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse, repeat
from typing import Any

from anabranch.base.keys import PLAIN
from anabranch.programs.fields import Field
from anabranch.vats.containers import Dict, Matrix, Set
from anabranch.vats.containers.tracking import is_mutable, restored

_ABSENT: Any = object()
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
        self.is_matrix = isinstance(sample, Matrix)

    def __str__(self) -> str:
        return f"{'partitioned' if self.partitioned else 'partial'} {self.kind}"


class Partitioned(Element):
    """A partitioned field of a user's own type. Subclasses handle the built-in types."""

    has_order = False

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

    def new_shard(self) -> Any:
        return Dict()

    def pieces(self, shard: Any) -> list[tuple[Any, Any]]:
        return list(dict.items(shard))

    def put(self, shard: Any, pieces: KeyedPieces) -> None:
        shard.update(pieces)

    def remove(self, shard: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            shard.pop(key, None)

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        held: Any = super(Dict, shard)  # reads that mark nothing
        present = list(filter(held.__contains__, keys))
        return self.joined(zip(present, map(held.get, present), strict=True))

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        """Give the keys that were inserted, if the element is `ordered`."""
        pieces = self.by_key(borrowed)
        held: Any = super(Dict, shard)
        self.remove(shard, list(filter(held.__contains__, filterfalse(pieces.__contains__, keys))))
        changed = map(operator.is_not, map(held.get, pieces, repeat(_ABSENT)), pieces.values())
        if not PLAIN.issuperset(map(type, pieces.values())):
            changed = map(operator.or_, changed, map(is_mutable, pieces.values()))
        flags = list(changed)
        to_save = pieces if all(flags) else dict(compress(pieces.items(), flags))
        shard._take(to_save)  # noqa: SLF001
        return []

    def borrow_to_write(self, shard: Any, keys: list[Any]) -> Any:
        """Like `borrow`, but all of the keys may be saved, changed or not."""
        return self.borrow(shard, restored(keys))

    def by_key(self, whole: Any) -> dict[Any, Any]:
        return dict(self.split(whole))


class _UntrackedShard(Dict[Any, Any]):
    """What a shard is during a batch whose keys are already marked: copying them out and back
    would cost more than the calls do."""

    __slots__ = ()
    __contains__, __getitem__ = dict.__contains__, dict.__getitem__
    __setitem__, __delitem__ = dict.__setitem__, dict.__delitem__
    get, pop, setdefault = dict.get, dict.pop, dict.setdefault  # type: ignore[assignment]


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

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        borrowed = super().borrow(shard, keys)
        if self.ordered:  # what comes after this mark was inserted
            dict.__setitem__(borrowed, _ABSENT, None)
        return borrowed

    def borrow_to_write(self, shard: Any, keys: list[Any]) -> Any:
        marked = shard.edit(keys)[0]
        if self.ordered or not self._is_plain or marked is not keys:
            return self.borrow(shard, marked)
        shard.__class__ = _UntrackedShard
        return shard

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        if borrowed is shard:
            gone = list(filterfalse(shard.__contains__, keys))
            shard.__class__ = Dict
            for key in gone:
                (shard._log or shard._open_log()).remove(key)  # noqa: SLF001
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


class _PartitionedMatrix(Partitioned):
    """A Matrix saves by cells, so tasks use the shard itself."""

    keyed = ("row",)

    def split(self, whole: Any) -> KeyedPieces:
        return [(index, whole.row(index)) for index in whole.rows()]

    def joined(self, pieces: KeyedPieces) -> Any:
        self.put(whole := Matrix(), pieces)
        return whole

    def new_shard(self) -> Any:
        return Matrix()

    def pieces(self, shard: Any) -> list[tuple[Any, Any]]:
        return list(self.split(shard))

    def put(self, shard: Any, pieces: KeyedPieces) -> None:
        for index, row in pieces:
            for column, value in row.items():
                shard[index, column] = value

    def remove(self, shard: Any, keys: Iterable[Any]) -> None:
        self.put(shard, [(index, dict.fromkeys(shard.row(index), 0)) for index in keys])

    def borrow(self, shard: Any, keys: list[Any]) -> Any:
        return shard

    def give_back(self, shard: Any, keys: list[Any], borrowed: Any) -> list[Any]:
        return []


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
    """The reverse, for a value that leaves its worker. It may share its entries."""
    if type(value) in (CounterReplica, DefaultDictReplica):
        return value.copy()
    return dict(value) if type(value) is Dict else set(value) if type(value) is Set else value

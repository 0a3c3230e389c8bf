"""The standard collectors, known to users as `anabranch.collectors`.

Where one takes `value`, it collects `value(record)` instead of the record.
"""

import collections
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.shipping.bindings import freeze
from anabranch.streams.collecting import reductions
from anabranch.streams.collecting.collector import (
    ByKeyCollector,
    Collector,
    check_collector,
    optional,
)
from anabranch.streams.collecting.reductions import Nothing

__all__ = [
    "all_of",
    "count",
    "fold",
    "frequencies",
    "group_by",
    "max",
    "mean",
    "min",
    "quantile",
    "sample",
    "sum",
    "to_dict",
    "to_list",
    "to_set",
    "top",
]

T = TypeVar("T")
K = TypeVar("K")
V = TypeVar("V")
R = TypeVar("R")
S = TypeVar("S")


def count() -> Collector[object, int]:
    """The number of records."""
    return reductions.Count("count")


@overload
def to_list() -> Collector[T, list[T]]: ...
@overload
def to_list(value: Callable[[T], V]) -> Collector[T, list[V]]: ...
def to_list(value: Callable[[T], Any] | None = None) -> Collector[T, list[Any]]:
    """The records, in order."""
    return reductions.ToList("to_list", optional(value, "value"))


@overload
def to_set() -> Collector[T, set[T]]: ...
@overload
def to_set(value: Callable[[T], V]) -> Collector[T, set[V]]: ...
def to_set(value: Callable[[T], Any] | None = None) -> Collector[T, set[Any]]:
    """The distinct records."""
    return reductions.ToSet("to_set", optional(value, "value"))


@overload
def sum() -> Collector[T, T]: ...
@overload
def sum(value: Callable[[T], V]) -> Collector[T, V]: ...
def sum(value: Callable[[T], Any] | None = None) -> Collector[T, Any]:
    """The total, which is 0 for no records."""
    return reductions.Sum("sum", optional(value, "value"))


def mean(value: Callable[[T], Any] | None = None, *, default: Any = Nothing) -> Collector[T, float]:
    """The arithmetic mean. With no records it is `default`, or an `ab.EmptyError`."""
    return reductions.Mean("mean", optional(value, "value"), default)


def min(key: Callable[[T], Any] | None = None, *, default: Any = Nothing) -> Collector[T, T]:
    """The first record with the least key. With no records: `default`, or an `ab.EmptyError`."""
    return reductions.Extreme("min", optional(key, "key"), default)


def max(key: Callable[[T], Any] | None = None, *, default: Any = Nothing) -> Collector[T, T]:
    """The first record with the greatest key. With none: `default`, or an `ab.EmptyError`."""
    return reductions.Extreme("max", optional(key, "key"), default)


def top(k: int, key: Callable[[T], Any] | None = None) -> Collector[T, list[T]]:
    """The k records with the greatest keys, greatest first; of equal ones, the earlier."""
    require_count("k", k, 0)
    return reductions.Top("top", int(k), optional(key, "key"))


@overload
def quantile(
    q: float, value: Callable[[T], Any] | None = None, *, default: Any = Nothing
) -> Collector[T, float]: ...
@overload
def quantile(
    q: Sequence[float], value: Callable[[T], Any] | None = None, *, default: Any = Nothing
) -> Collector[T, list[float]]: ...
def quantile(
    q: float | Sequence[float], value: Callable[[T], Any] | None = None, *, default: Any = Nothing
) -> Collector[T, Any]:
    """The exact quantile, or a list of them, interpolated as NumPy does by default.

    It keeps every value of a group in one worker's memory.
    """
    return reductions.Quantile(q, optional(value, "value"), default)


def sample(k: int, *, seed: int | str | None = None) -> Collector[T, list[T]]:
    """A uniform sample of k records without replacement, or all if there are fewer.

    With a seed, the same input in the same partitions gives the same sample on every engine.
    """
    require_count("k", k, 0)
    return reductions.Sample(int(k), seed)


@overload
def fold(
    initial: Callable[[], S] | S, accumulator: Callable[[S, T], S], combiner: Callable[[S, S], S]
) -> Collector[T, S]: ...
@overload
def fold(
    initial: Callable[[], S] | S,
    accumulator: Callable[[S, T], S],
    combiner: Callable[[S, S], S],
    finisher: Callable[[S], R],
) -> Collector[T, R]: ...
def fold(
    initial: Any,
    accumulator: Callable[[Any, T], Any],
    combiner: Callable[[Any, Any], Any],
    finisher: Callable[[Any], Any] | None = None,
) -> Collector[T, Any]:
    """Like `ab.Collector`, for an accumulator that returns the next state.

    `initial` is a factory, or a value that is copied for each use. It must be neutral for the
    combiner, since each task starts from it.
    """
    return reductions.Fold(
        freeze(initial) if callable(initial) else initial,
        freeze(accumulator, "The accumulator"),
        freeze(combiner, "The combiner"),
        optional(finisher, "The finisher"),
    )


@overload
def all_of(a: Collector[T, R], b: Collector[T, S], /) -> Collector[T, tuple[R, S]]: ...
@overload
def all_of(
    a: Collector[T, R], b: Collector[T, S], c: Collector[T, V], /
) -> Collector[T, tuple[R, S, V]]: ...
@overload
def all_of(first: Collector[T, Any], /, *rest: Collector[T, Any]) -> Collector[T, Any]: ...
@overload
def all_of(**named: Collector[T, Any]) -> Collector[T, dict[str, Any]]: ...
def all_of(*parts: Collector[T, Any], **named: Collector[T, Any]) -> Collector[T, Any]:
    """Several collectors in one pass: a tuple of their results, or a dict if they are named."""
    if bool(parts) == bool(named):
        raise UsageError("all_of takes one or more collectors, either all named or all unnamed.")
    pack = partial(_named, list(named)) if named else tuple
    checked = [check_collector(part) for part in parts or named.values()]
    return reductions.AllOf(checked, list(named), pack)


def _named(names: list[str], results: list[Any]) -> dict[str, Any]:
    return dict(zip(names, results, strict=True))


@overload
def group_by(key: Callable[[T], K]) -> ByKeyCollector[T, K, list[T]]: ...
@overload
def group_by(key: Callable[[T], K], collector: Collector[T, R]) -> ByKeyCollector[T, K, R]: ...
def group_by(
    key: Callable[[T], K], collector: Collector[T, Any] | None = None
) -> ByKeyCollector[T, K, Any]:
    """A dict from each key to what `collector` makes of its records: by default, their list."""
    downstream: Collector[T, Any] = to_list() if collector is None else collector
    return ByKeyCollector.of("group_by", freeze(key, "The key"), downstream)


def to_dict(
    key: Callable[[T], K], value: Callable[[T], V], merge: Callable[[V, V], V] | None = None
) -> ByKeyCollector[T, K, V]:
    """A dict of `key(record): value(record)`.

    The values of one key are merged in order by `merge`, which must be associative. Without it
    the last one wins, as in a dict comprehension.
    """
    values = reductions.Reduce("to_dict", freeze(value, "value"), optional(merge, "merge"))
    return ByKeyCollector.of("to_dict", freeze(key, "The key"), values)


def frequencies() -> ByKeyCollector[T, T, int]:
    """A dict from each distinct record to how often it occurs."""
    collector: ByKeyCollector[T, T, int] = ByKeyCollector.of("frequencies", None, count())
    collector.add_all = getattr(collections, "_count_elements", None)  # Counter's loop, in C
    return collector

"""Split a batch between workers. These are the tools of a strategy's `deliver` hook."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anabranch.base.errors import UnroutableKeyError
from anabranch.base.keys import stable_hash, stable_hashes
from anabranch.flows.context import Context
from anabranch.flows.groups import KeyGroups

W = TypeVar("W")


def scatter(
    batch: Sequence[Any], key: Callable[[Any], Any], workers: Sequence[W]
) -> list[tuple[W, list[Any]]]:
    """Split a batch by the stable hash of each record's key. Give the parts that are not empty."""
    count = len(workers)
    parts: list[list[Any]] = [[] for _ in workers]
    slots = parts
    if isinstance(workers, KeyGroups) and workers.owners is not None:
        count, slots = workers.groups, list(map(parts.__getitem__, workers.owners))
    for record, code in zip(batch, hashes_of(batch, keys_of(batch, key)), strict=True):
        slots[code % count].append(record)
    return [(worker, part) for worker, part in zip(workers, parts, strict=True) if part]


def deal(batch: Sequence[Any], workers: Sequence[W], ctx: Context) -> list[tuple[W, list[Any]]]:
    """Split a batch round robin, going on from where this sender last left off with them."""
    count, mark = len(workers), ("dealt", repr(workers[0]), len(workers))
    start = ctx.local.get(mark, ctx.worker.number)
    ctx.local[mark] = (start + len(batch)) % count
    parts = (list(batch[n::count]) for n in range(min(count, len(batch))))
    return [(workers[(start + n) % count], part) for n, part in enumerate(parts)]


def keys_of(batch: Sequence[Any], key: Callable[[Any], Any]) -> list[Any]:
    """`map`, with the record at fault in a variable `record`, where an error's note finds it."""
    keys: list[Any] = []
    try:
        keys.extend(map(key, batch))
    finally:
        record = batch[len(keys)] if len(keys) < len(batch) else None
    if len(keys) < len(batch):
        raise RuntimeError(f"The function raised StopIteration, for {record!r:.200}.")
    return keys


def hashes_of(batch: Sequence[Any], keys: list[Any]) -> list[int]:
    """`stable_hashes`. If it fails, the loop puts the record at fault in `record`, as above."""
    try:
        return stable_hashes(keys)
    except UnroutableKeyError:
        for record, key in zip(batch, keys, strict=True):  # noqa: B007
            stable_hash(key)
        raise

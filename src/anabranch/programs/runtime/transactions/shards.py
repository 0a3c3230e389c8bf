"""What a worker does for the coordinator: give copies of its entries, and take the writes."""

import sys
from typing import Any, NamedTuple

from anabranch.base.errors import Error
from anabranch.base.sizes import format_size
from anabranch.programs.elements import Partitioned
from anabranch.programs.runtime.executor import Executor, WorkerShare
from anabranch.programs.runtime.transactions.entries import (
    ABSENT,
    MAX_BYTES,
    MAX_KEYS,
    UNCHANGING,
    Pickled,
    Unreadable,
    Writes,
    size_of,
)
from anabranch.vats.containers.large.mapping import look_at
from anabranch.vats.containers.tracking import restored
from anabranch.vats.scope import thread

_KEYS_AT_ONCE = 1000


class Fetched(NamedTuple):
    """A worker's answer for one field."""

    field: str
    keys: list[Any]
    """Those that were asked for, or only the first of them if they take too many bytes."""
    pieces: list[Any]
    count: int | None  # type: ignore[assignment]
    whole: list[tuple[int, Any, Any]] | None
    """(when it was inserted, key, piece). None if it was not asked for, or is too large."""


def read(executor: Executor, share: WorkerShare, parts: list[Any], extra_bytes: int) -> list[Any]:
    """`parts` are (field, whether the next transaction needs it, `Wanted`), the needed ones first.
    The others are read until the answer has `extra_bytes`."""
    answers, size = [], 0
    for field, is_needed, (keys, count, whole) in parts:
        element, shard = executor.partitioned(field), share.fields[field]
        pieces: list[Any] = []
        limit = MAX_BYTES if is_needed else extra_bytes
        while len(pieces) < len(keys) and size <= limit:
            some = keys[len(pieces) : len(pieces) + _KEYS_AT_ONCE]
            for piece in element.look_up(shard, some, _NOT_THERE):
                if size <= limit:
                    pieces.append(piece := _to_travel(piece))
                    size += sys.getsizeof(piece)
        entries = _whole(executor, element, shard) if whole else None
        counted = element.count(shard) if count else None
        answers.append(tuple(Fetched(field, keys[: len(pieces)], pieces, counted, entries)))
    return answers


_NOT_THERE = object()


def _whole(executor: Executor, element: Partitioned, shard: Any) -> list[Any] | None:
    entries: list[Any] = []
    cursor, size = None, 0
    while len(entries) <= MAX_KEYS and size <= MAX_BYTES:
        keys, cursor = element.next_keys(shard, cursor)
        found = [(n, key, _to_travel(piece)) for n, key, piece in executor.entries(element, keys)]
        size += size_of(keys) + size_of(piece for _, _, piece in found)
        entries += found
        if cursor is None and size <= MAX_BYTES:
            return entries
    return None


def _to_travel(piece: Any) -> Any:
    if piece is _NOT_THERE:
        return ABSENT
    if type(piece) not in UNCHANGING:
        try:
            piece = Pickled(thread.scope.pack(piece, "It", "value"))
        except Error as error:
            return Unreadable(error)
    if (size := sys.getsizeof(piece)) > MAX_BYTES:
        return Unreadable(
            f"It takes {format_size(size)}, and the limit is {format_size(MAX_BYTES)}."
        )
    return piece


def write(executor: Executor, share: WorkerShare, fields: dict[str, Writes]) -> None:
    for field, (pieces, inserted) in fields.items():
        element, shard = executor.partitioned(field), share.fields[field]
        pieces = dict(zip(restored(list(pieces)), pieces.values(), strict=True))
        gone = [key for key, piece in pieces.items() if piece is ABSENT]
        if field in share.orders:
            there = look_at(shard, list(inserted), _NOT_THERE)
            share.orders[field].update(
                (key, when)
                for (key, (when, is_new)), old in zip(inserted.items(), there, strict=True)
                if is_new or old is _NOT_THERE
            )
            for key in gone:
                share.orders[field].pop(key, None)
        element.remove(shard, gone)
        element.put(shard, [(k, opened(p)) for k, p in pieces.items() if p is not ABSENT])
        executor.page(element)


def opened(piece: Any) -> Any:
    return thread.scope.loads(piece) if type(piece) is Pickled else piece

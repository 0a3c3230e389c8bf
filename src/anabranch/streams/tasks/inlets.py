"""The ways a stage can begin. Each inlet gives a task's partitions, as (identity, batches).

After a shuffle a partition is a bucket of keys. One that is too large for the memory budget is
split again by further bits of the hash; one key that is too large is read from disk as needed.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from anabranch.base.chunks import chunked
from anabranch.base.errors import ReadError
from anabranch.base.keys import canonical_all, stable_hashes
from anabranch.connectors.source import BATCH, Source, SourceBatch
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.plan import How
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame
from anabranch.streams.tasks.outlets import scatter
from anabranch.streams.tasks.spool import Spool

Inputs = Sequence[Iterable[Frame]]
Partitions = Iterator[tuple[Any, Iterable[SourceBatch | ReadError]]]

_SPLIT_BITS, _FIRST_SPLIT_BIT = 4, 16
_MERGED_AT_ONCE = 32


def from_source(
    source: Source[Any], context: TaskContext, _: Inputs, partitions: list[tuple[Any, Any]]
) -> Partitions:
    for identity, partition in partitions:
        yield identity, source.batches(partition)


def from_blocks(
    context: TaskContext, inputs: Inputs, start: int = 0, stop: int | None = None
) -> Partitions:
    """The records of kept blocks, or those from `start` up to `stop`."""
    for tag, batches in groupby(sliced(context.codec, chain(*inputs), start, stop), itemgetter(0)):
        yield tag, (SourceBatch(records) for _, records in batches)


def sliced(
    codec: Any, frames: Iterable[Frame], start: int, stop: int | None
) -> Iterator[tuple[Any, list[Any]]]:
    position = 0
    for frame in frames:
        if position + frame.rows > start:
            end = None if stop is None else stop - position
            yield frame.tag, codec.loads(frame.payload)[max(0, start - position) : end]
        position += frame.rows
        if stop is not None and position >= stop:
            return


def combined(collector: Collector[Any, Any], context: TaskContext, inputs: Inputs) -> Partitions:
    """The one result of a collector."""
    payloads = (context.codec.loads(frame.payload) for frame in chain(*inputs))
    yield 0, [SourceBatch([combine(collector, payloads)])]


def combine(collector: Collector[Any, Any], payloads: Iterator[Any]) -> Any:
    if isinstance(collector, ByKeyCollector):
        return dict(collector.results(_merged(collector, payloads)))
    (state,) = next(payloads, None) or (collector.start(),)
    for (later,) in payloads:
        state = collector.combine(state, later)
    return collector.finish(state)


def _merged(collector: ByKeyCollector[Any, Any, Any], payloads: Iterable[Any]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for keys, states in payloads:
        collector.merge(table, keys, states)
    return table


def grouped(
    collector: ByKeyCollector[Any, Any, Any], context: TaskContext, inputs: Inputs
) -> Partitions:
    """(key, result) for each key."""
    for identity, (side,) in _buckets(context, [inputs]):
        table = _merged(collector, side.payloads())
        yield identity, _batched(collector.results(table))
        table.clear()


def keyed(context: TaskContext, inputs: Inputs) -> Partitions:
    """(key, record) for each record, each key's in source order."""
    for identity, (side,) in _buckets(context, [inputs]):
        yield identity, _batched(side.pairs())


def keyed_by_time(context: TaskContext, inputs: Inputs) -> Iterator[tuple[Any, Iterator[Any]]]:
    """For each bucket, (key, timed record) in the order of time, and at a tie in source order."""
    with context.spool(1 / 4, chain(*inputs)) as spool:
        for bucket in sorted(spool.weights):
            yield bucket, _sort(spool.frames(bucket), False, context, lambda pair: pair[1][0])


def joined(how: How, context: TaskContext, inputs: Inputs, left_inputs: int) -> Partitions:
    """(left, right) for each match, with None for the other side of a record kept without one."""
    for identity, (left, right) in _buckets(context, [inputs[:left_inputs], inputs[left_inputs:]]):
        yield identity, _batched(_join(left, right, how, context))


def in_order(reverse: bool, context: TaskContext, inputs: Inputs) -> Partitions:
    """The records of each range of sort keys, sorted stably."""
    with context.spool(1 / 4, chain(*inputs)) as spool:
        for bucket in sorted(spool.weights):
            pairs = _sort(spool.frames(bucket), reverse, context, itemgetter(0))
            yield bucket, _batched(map(itemgetter(1), pairs))


def _batched(records: Iterator[Any]) -> Iterator[SourceBatch]:
    return map(SourceBatch, chunked(records, BATCH, first=BATCH))


class _Side(NamedTuple):
    """One bucket of one input of a shuffle. It can be read more than once."""

    context: TaskContext
    spool: Spool
    tag: int

    @property
    def weight(self) -> int:
        return self.spool.weights.get(self.tag, 0)

    def payloads(self) -> Iterator[Any]:
        return map(
            self.context.codec.loads, map(attrgetter("payload"), self.spool.frames(self.tag))
        )

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(
            zip(canonical_all(keys), values, strict=True) for keys, values in self.payloads()
        )

    def split(self, shift: int) -> Iterator[Frame]:
        mask = (1 << _SPLIT_BITS) - 1
        for frame in self.spool.frames(self.tag):
            keys, values = self.context.codec.loads(frame.payload)
            buckets = (h >> shift & mask for h in stable_hashes(keys))
            yield from scatter(self.context, buckets, keys, values, frame.weight)

    def has_one_hash(self) -> bool:
        seen: set[int] = set()
        for keys, _ in self.payloads():
            seen.update(stable_hashes(keys))
            if len(seen) > 1:
                return False
        return True


def _buckets(context: TaskContext, sides: list[Inputs]) -> Iterator[tuple[Any, list[_Side]]]:
    """Give buckets whose last side, the one that is held in memory, fits the budget if it can."""
    return _fitting(context, (), [chain(*side) for side in sides], _FIRST_SPLIT_BIT)


def _fitting(
    context: TaskContext, within: tuple[int, ...], frames: Sequence[Iterable[Frame]], shift: int
) -> Iterator[tuple[Any, list[_Side]]]:
    with contextlib.ExitStack() as stack:
        share = 1 / (16 if within else 4) / len(frames)
        spools = [stack.enter_context(context.spool(share, side)) for side in frames]
        for tag in sorted({tag for spool in spools for tag in spool.weights}):
            sides = [_Side(context, spool, tag) for spool in spools]
            if sides[-1].weight <= context.share(1 / 3) or shift >= 64 or sides[-1].has_one_hash():
                yield (*within, tag) if within else tag, sides
            else:
                parts = [side.split(shift) for side in sides]
                yield from _fitting(context, (*within, tag), parts, shift + _SPLIT_BITS)


class _OnDisk:
    """The records of one key that do not fit in memory."""

    def __init__(self, side: _Side, key: Any) -> None:
        self._side, self._key = side, {key}

    def __iter__(self) -> Iterator[Any]:
        return (record for key, record in self._side.pairs() if key in self._key)


def _join(left: _Side, right: _Side, how: How, context: TaskContext) -> Iterator[tuple[Any, Any]]:
    table: dict[Any, Any] = {}
    if right.weight > context.share(1 / 3):
        table = {key: _OnDisk(right, key) for key in {key for key, _ in right.pairs()}}
    else:
        for key, record in right.pairs():
            if key in table:
                table[key].append(record)
            else:
                table[key] = [record]
    keep_left = how in ("left", "outer")
    unmatched = dict(table) if how in ("right", "outer") else {}
    for key, record in left.pairs():
        if key in table:
            if unmatched:
                unmatched.pop(key, None)
            for other in table[key]:
                yield record, other
        elif keep_left:
            yield record, None
    for others in unmatched.values():
        for other in others:
            yield None, other


def _sort(
    frames: Iterable[Frame], reverse: bool, context: TaskContext, by: Callable[[Any], Any]
) -> Iterator[tuple[Any, Any]]:
    """Sort runs that fit the budget, and merge them from disk if there is more than one."""
    capacity = context.share(1 / 3)
    with context.spool(1 / 16) as spool:
        runs: list[int] = []

        def save(pairs: Iterator[Any], each: int) -> int:
            tag, size = len(spool.weights), max(1, int(capacity / _MERGED_AT_ONCE / (each + 1)))
            while chunk := list(islice(pairs, size)):
                spool.add(context.frame(tag, len(chunk), 0, chunk))
            return tag

        def merge(tags: list[int]) -> Iterator[Any]:
            loaded = (
                chain.from_iterable(context.codec.loads(f.payload) for f in spool.frames(tag))
                for tag in tags
            )
            return heapq.merge(*loaded, key=by, reverse=reverse)

        run: list[tuple[Any, Any]] = []
        weight = each = 0
        for frame in frames:
            if weight > capacity:
                run.sort(key=by, reverse=reverse)
                each = weight // len(run)
                runs.append(save(iter(run), each))
                run, weight = [], 0
            run += zip(*context.codec.loads(frame.payload), strict=True)
            weight += frame.weight
        run.sort(key=by, reverse=reverse)
        if not runs:
            yield from run
            return
        runs.append(save(iter(run), each))
        run = []
        while len(runs) > _MERGED_AT_ONCE:
            starts = range(0, len(runs), _MERGED_AT_ONCE)
            runs = [save(merge(runs[start : start + _MERGED_AT_ONCE]), each) for start in starts]
        yield from merge(runs)

"""The ways a stage can begin. Each inlet gives a task's partitions, as (identity, batches).

After a shuffle a partition is a bucket of keys. One key that is too large for the memory budget is
read from disk as needed.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from anabranch.base.chunks import chunked
from anabranch.base.errors import ReadError
from anabranch.connectors.source import BATCH, Source, SourceBatch, batch_of
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.plan import How
from anabranch.streams.tasks.buckets import Side, buckets_of
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame

Inputs = Sequence[Iterable[Frame]]
Partitions = Iterator[tuple[Any, Iterable[SourceBatch | ReadError]]]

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
        yield tag, (batch_of(records) for _, records in batches)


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
        return dict(collector.results(merged(collector, payloads)))
    (state,) = next(payloads, None) or (collector.start(),)
    for (later,) in payloads:
        state = collector.combine(state, later)
    return collector.finish(state)


def merged(collector: ByKeyCollector[Any, Any, Any], payloads: Iterable[Any]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for keys, states in payloads:
        collector.merge(table, keys, states)
    return table


def grouped(
    collector: ByKeyCollector[Any, Any, Any], context: TaskContext, inputs: Inputs
) -> Partitions:
    """(key, result) for each key."""
    for identity, (side,) in buckets_of(context, [inputs]):
        table = merged(collector, side.payloads())
        yield identity, batched(collector.results(table))
        table.clear()


def keyed(context: TaskContext, inputs: Inputs) -> Partitions:
    """(key, record) for each record, each key's in source order."""
    for identity, (side,) in buckets_of(context, [inputs]):
        yield identity, batched(side.pairs())


def keyed_by_time(context: TaskContext, inputs: Inputs) -> Iterator[tuple[Any, Iterator[Any]]]:
    """For each bucket, (key, timed record) in the order of time, and at a tie in source order."""
    with context.spool(1 / 4, chain(*inputs)) as spool:
        for bucket in sorted(spool.weights):
            yield (
                bucket,
                sorted_pairs(spool.frames(bucket), False, context, lambda pair: pair[1][0]),
            )


def joined(how: How, context: TaskContext, inputs: Inputs, left_inputs: int) -> Partitions:
    """(left, right) for each match, with None for the other side of a record kept without one."""
    for identity, (left, right) in buckets_of(
        context, [inputs[:left_inputs], inputs[left_inputs:]]
    ):
        yield identity, batched(joined_pairs(left, right, how, context))


def in_order(reverse: bool, context: TaskContext, inputs: Inputs) -> Partitions:
    """The records of each range of sort keys, sorted stably."""
    with context.spool(1 / 4, chain(*inputs)) as spool:
        for bucket in sorted(spool.weights):
            pairs = sorted_pairs(spool.frames(bucket), reverse, context, itemgetter(0))
            yield bucket, batched(map(itemgetter(1), pairs))


def batched(records: Iterator[Any]) -> Iterator[SourceBatch]:
    return map(SourceBatch, chunked(records, BATCH, first=BATCH))


class _OnDisk:
    """The records of one key that do not fit in memory."""

    def __init__(self, side: Side, key: Any) -> None:
        self._side, self._key = side, {key}

    def __iter__(self) -> Iterator[Any]:
        return (record for key, record in self._side.pairs() if key in self._key)


def joined_pairs(
    left: Side, right: Side, how: How, context: TaskContext
) -> Iterator[tuple[Any, Any]]:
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


def sorted_pairs(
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

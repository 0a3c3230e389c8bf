"""The inlets that give columns. Where a bucket does not suit that, they do as `inlets.py` does."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.columns import joining, keys
from anabranch.columns.functions.expressions import Untranslatable
from anabranch.columns.groups import Reducing
from anabranch.columns.library import Declined, is_usable
from anabranch.columns.making import from_values
from anabranch.columns.records import ROWS, Columns, as_columns, joined
from anabranch.columns.unused_fields import first_origin
from anabranch.columns.values import Selection
from anabranch.connectors.column_reader import Wanted
from anabranch.connectors.source import Source, SourceBatch, batch_of
from anabranch.streams.collecting.collector import ByKeyCollector
from anabranch.streams.collecting.in_columns import ColumnCollector
from anabranch.streams.plan import How, RecordStep
from anabranch.streams.tasks import inlets
from anabranch.streams.tasks.buckets import Side, buckets_of
from anabranch.streams.tasks.column_steps import translate_step
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.inlets import Inputs, Partitions

_SourceBatches = Iterable[SourceBatch | ReadError]


def from_source(
    source: Source[Any],
    fields: list[str] | None,
    filters: Sequence[RecordStep],
    stage: int,
    context: TaskContext,
    _: Inputs,
    partitions: list[tuple[Any, Any]],
) -> Partitions:
    reader = source.column_reader()
    try:
        tests = list(map(translate_step, filters))
    except Untranslatable:  # a module may differ between the client and a worker
        reader = None
    if not (reader and is_usable()) or reader.obstacle(fields):
        yield from inlets.from_source(source, context, (), partitions)
        return
    for number, partition in partitions:
        yield number, reader.batches(partition, Wanted(fields, tests, first_origin(stage, number)))


def _batches(records: Columns) -> Iterator[SourceBatch]:
    return (batch_of(records[start : start + ROWS]) for start in range(0, len(records), ROWS))


def _are_columns(payloads: list[Any]) -> bool:
    return all(isinstance(values, Columns) for _, values in payloads)


def grouped(
    collector: ByKeyCollector[Any, Any, Any], context: TaskContext, inputs: Inputs
) -> Partitions:
    """A payload in columns is (keys, table)."""
    in_columns = ColumnCollector(collector)

    def results(side: Side) -> _SourceBatches:
        reducing = Reducing(in_columns.parts)
        try:
            for _, table in side.payloads():
                if not isinstance(table, Columns):
                    raise Declined
                reducing.add(table, is_reduced=True)
            return _batches(in_columns.results(reducing.take()))
        except (Declined, ArithmeticError):
            payloads = (
                p if type(p[1]) is list else in_columns.in_python(p[1]) for p in side.payloads()
            )
            return inlets.batched(collector.results(inlets.merged(collector, payloads)))

    for identity, (side,) in buckets_of(context, [inputs]):
        yield identity, results(side)


def joined_sides(how: How, context: TaskContext, inputs: Inputs, left_inputs: int) -> Partitions:
    room = context.share(1 / 3)
    for identity, (left, right) in buckets_of(
        context, [inputs[:left_inputs], inputs[left_inputs:]]
    ):
        if right.weight > room or not is_usable():
            yield identity, inlets.batched(inlets.joined_pairs(left, right, how, context))
            continue
        others = next(_gathered(right, room), None)
        keeps = how in ("left", "outer"), how in ("right", "outer")
        yield identity, map(batch_of, joining.pairs(_gathered(left, room), others, *keeps))


def _gathered(side: Side, room: float) -> Iterator[joining.Keyed]:
    """Join the side's frames, as many at a time as weigh just over `room`."""
    some: list[joining.Keyed] = []
    weight = 0
    for frame in chain(side.spool.frames(side.tag), [None]):
        if frame is not None:
            key, records = side.context.codec.loads(frame.payload)
            key = Columns(from_values(key), len(key)) if type(key) is list else key
            some.append((key, as_columns(records)))
            weight += frame.weight
        if some and (frame is None or weight > room):
            yield joined([key for key, _ in some]), joined([records for _, records in some])
            some, weight = [], 0


def in_order(reverse: bool, context: TaskContext, inputs: Inputs) -> Partitions:
    def sorted_columns(side: Side) -> _SourceBatches:
        if side.weight > context.share(1) or not _are_columns(payloads := list(side.payloads())):
            raise Declined
        order = keys.sorted_rows(joined([key for key, _ in payloads]).value, reverse)
        return _batches(joined([records for _, records in payloads]).selected(Selection(order)))

    with context.spool(1 / 4, chain(*inputs)) as spool:
        for bucket in sorted(spool.weights):
            try:
                batches = sorted_columns(Side(context, spool, bucket))
            except Declined:
                pairs = inlets.sorted_pairs(spool.frames(bucket), reverse, context, itemgetter(0))
                batches = inlets.batched(map(itemgetter(1), pairs))
            yield bucket, batches

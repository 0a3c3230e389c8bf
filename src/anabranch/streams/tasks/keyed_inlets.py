"""The inlets that run a `KeyLogic` over each bucket of a shuffle."""

import time
from collections.abc import Iterator
from typing import Any

from anabranch.base.chunks import chunked
from anabranch.base.keys import PLAIN, canonical
from anabranch.connectors.source import BATCH, SourceBatch
from anabranch.streams.plan import Divert, Label
from anabranch.streams.tasks import inlets
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.time.keyed_logic import Held, KeyLogic, Output
from anabranch.streams.time.processing import Processing


def in_time_order(
    logic: KeyLogic,
    label: Label,
    on_error: Divert | None,
    context: TaskContext,
    inputs: inlets.Inputs,
    newest: float,
) -> inlets.Partitions:
    def batches(pairs: Iterator[tuple[Any, Any]]) -> Iterator[SourceBatch]:
        states: dict[Any, Held | None] = {}
        out = _output(context, label, on_error)
        with context.blaming(label):
            for key, timed in pairs:
                key = key if type(key) in PLAIN else canonical(key)
                states[key] = logic.take(states.get(key), key, timed, out)
                if len(out.records) >= BATCH:
                    yield _emptied(out)
            yield from _ending(logic, states, newest, out)

    for identity, pairs in inlets.keyed_by_time(context, inputs):
        yield identity, batches(pairs)


def by_the_clock(
    logic: Processing,
    label: Label,
    on_error: Divert | None,
    context: TaskContext,
    inputs: inlets.Inputs,
    newest: float,
) -> inlets.Partitions:
    """The clock stands still during a task, so timers fire only at the end."""

    def batches(keyed: Any) -> Iterator[SourceBatch]:
        states: dict[Any, Any] = {}
        out, now = _output(context, label, on_error), time.time()
        with context.blaming(label):
            for batch in keyed:
                for pairs in chunked(iter(batch.records), BATCH // 16):
                    logic.take_by_clock(pairs, states.get, states.__setitem__, now, out)
                    if len(out.records) >= BATCH:
                        yield _emptied(out)
            yield from _ending(logic, states, newest, out)

    for identity, keyed in inlets.keyed(context, inputs):
        yield identity, batches(keyed)


def _ending(
    logic: KeyLogic, states: dict[Any, Held | None], newest: float, out: Output
) -> Iterator[SourceBatch]:
    for key, held in states.items():
        if held is not None:
            logic.end(held, key, newest, out)
        if len(out.records) >= BATCH:
            yield _emptied(out)
    yield _emptied(out)


def _output(context: TaskContext, label: Label, on_error: Divert | None) -> Output:
    def failed(error: Exception, record: Any) -> None:
        if on_error is None:
            context.blame_record(error, label, record, None)
            raise error
        context.divert(on_error, label, error, record, None)

    return Output(failed)


def _emptied(out: Output) -> SourceBatch:
    batch = SourceBatch(out.records[:])
    out.records.clear()
    return batch

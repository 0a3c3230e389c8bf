"""Run a plan to its end: in the client, in a collector, in a sink or in an engine's blocks."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any, TypeVar

from anabranch.base.extras import import_extra
from anabranch.base.sizes import MB
from anabranch.connectors.sink import Sink, check_sink
from anabranch.shipping.bindings import bind_late_names
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.engine import Engine
from anabranch.streams.plan import CollectStep, Label, Plan
from anabranch.streams.planning.planner import (
    Flow,
    accumulated,
    collected,
    delivered,
    flow_of,
    writing,
)
from anabranch.streams.planning.stages import Input, Stage, StageEnd, explain, in_running_order
from anabranch.streams.planning.whole_plans import plan_engine
from anabranch.streams.running.job import BatchJob
from anabranch.streams.tasks import outlets
from anabranch.streams.tasks.inlets import combine

R = TypeVar("R")

_ONE_TASK_COMBINES = 256 * MB


def describe(plan: Plan, label: Label, collector: Collector[Any, Any] | None) -> str:
    from anabranch.streams.planning.columns import plan_columns

    if collector and plan_engine(plan):
        plan, collector = plan.then(CollectStep(label, collector, whole=True)), None
    flow = flow_of(plan)
    last = _collecting(flow, label, collector) if collector else delivered(flow, label)
    bind_late_names()
    stages = in_running_order(last)
    return explain(stages, plan_columns(stages, to_explain=True))


def lists(
    plan: Plan, label: Label, default: Engine | None = None
) -> Generator[list[Any], None, None]:
    stages = delivered(flow_of(plan, default), label)
    with BatchJob(stages, show_progress=False) as job:  # the caller's loop may be printing
        try:
            for _, records in job.batches(stages, paced=True):
                yield records
        except GeneratorExit:  # the caller has seen enough, which is no failure
            job.commit()
            raise
        job.commit()


def iterate(plan: Plan, label: Label) -> Iterator[Any]:
    with contextlib.closing(lists(plan, label)) as batches:
        for records in batches:
            yield from records


def to_list(plan: Plan, label: Label) -> list[Any]:
    return _all_records(delivered(flow_of(plan).require_end(label), label))


def to_arrow(plan: Plan, label: Label, columns: list[str] | None, schema: Any) -> Any:
    from anabranch.connectors.arrow.frames import table_of_records

    import_extra("pyarrow", "parquet")  # before the job runs
    is_as_read = not (plan.steps or plan.on_error or columns or schema)
    reader = plan.source.column_reader() if is_as_read else None
    if reader and (table := reader.whole_table()) is not None:
        return table
    stages = delivered(flow_of(plan).require_end(label), label)
    with BatchJob(stages) as job:
        batches = (records for _, records in job.batches_as_sent(stages, paced=False))
        table = table_of_records(batches, columns, schema)
        job.commit()
    return table


def _all_records(stages: list[Stage]) -> list[Any]:
    everything: list[Any] = []
    with BatchJob(stages) as job:
        for _, records in job.batches(stages, paced=False):
            everything += records
        job.commit()
    return everything


def _collecting(flow: Flow, label: Label, collector: Collector[Any, Any]) -> list[Stage]:
    if collector.light:
        return accumulated(flow, label, collector, to_client=True)
    # One bucket keeps the keys in the order they were first seen, and saves hashing them.
    buckets = 1 if flow.size <= _ONE_TASK_COMBINES else None
    return delivered(collected(flow, label, collector, buckets), label)


def _result(collector: Collector[Any, Any], records: list[Any]) -> Any:
    """The records are (key, result) pairs, or the one result of a collector that has no keys."""
    return collector.settled(dict(records)) if isinstance(collector, ByKeyCollector) else records[0]


def collect(plan: Plan, label: Label, collector: Collector[Any, Any]) -> Any:
    if plan_engine(plan):
        return _result(
            collector, to_list(plan.then(CollectStep(label, collector, whole=True)), label)
        )
    stages = _collecting(flow_of(plan), label, collector)
    if not collector.light:
        return _result(collector, _all_records(stages))
    with BatchJob(stages) as job:
        payloads = chain.from_iterable(result.payloads() for result in job.results(stages))
        try:
            combined = combine(collector, payloads)
        except (TypeError, ValueError, ArithmeticError) as error:
            error.add_note(f"In the step {label}")
            raise
        job.commit()
    return combined


def write(plan: Plan, label: Label, sink: Sink[Any]) -> None:
    if (engine := plan_engine(plan)) and engine.write(plan, sink):
        return
    stages, perform = writing(flow_of(plan), label, check_sink(sink))
    with BatchJob(stages) as job:
        perform(job, output := job.output(sink))
        job.commit(output)


def export(plan: Plan, label: Label, engine: Engine, adopt: Callable[[list[Input]], R]) -> R:
    """Leave the records on `engine` as blocks, which `adopt` must take before the job ends."""
    stages = (
        flow_of(plan, engine)
        .require_end(label)
        .on(engine)
        .end(StageEnd(label, label.text, outlets.Keep))
    )
    with BatchJob(stages) as job:
        adopted = adopt([block for result in job.results(stages) for block in result.block()])
        job.commit()
    return adopted

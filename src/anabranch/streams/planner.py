"""Cut a plan into stages, at shuffles and at changes of engine.

The side of a shuffle that receives is the inlet of the next stage, so it is fused with the steps
that follow it.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.connectors.source import BATCH
from anabranch.streams import inlets, outlets, plan
from anabranch.streams.collection import Stored
from anabranch.streams.collector import ByKeyCollector, Collector
from anabranch.streams.engine import Engine
from anabranch.streams.exchanges import Gather, Limited, Positioned, Ranged, Shuffle, Skipped
from anabranch.streams.feeds import SourceFeed
from anabranch.streams.handoff import ThroughClient, ThroughFiles, negotiate
from anabranch.streams.plan import Label, Plan, RecordStep
from anabranch.streams.reductions import First
from anabranch.streams.registry import resolve
from anabranch.streams.stages import End, Feed, Stage


class Pipe(NamedTuple):
    """A stage that has no end yet."""

    engine: Engine
    feed: Feed
    steps: tuple[RecordStep, ...] = ()

    def on(self, engine: Engine) -> "Pipe":
        """Continue on `engine`, with a stage on this one only if there is work for it."""
        if engine is self.engine:
            return self
        if not self.steps and isinstance(self.feed, SourceFeed) and _can_read(engine, self.feed):
            return Pipe(engine, self.feed)
        if not self.steps and isinstance(self.feed, ThroughClient | ThroughFiles):
            (earlier,) = self.feed.upstream
            return Pipe(earlier.engine, earlier.feed, earlier.steps).on(engine)
        label, route = self.feed.label, negotiate(self.engine, engine)
        if route.through_client:
            end = End(label, f"send to {engine}", outlets.Deliver)
            return Pipe(engine, ThroughClient(label, [Stage(*self, end)], route))
        end = End(label, f"write for {engine}", outlets.Save)
        return Pipe(engine, ThroughFiles(label, [Stage(*self, end)], route))


def _can_read(engine: Engine, feed: SourceFeed) -> bool:
    source = feed.source
    return (
        source.readable_by(engine) if isinstance(source, Stored) else engine.reaches(source.scope)
    )


class Flow(NamedTuple):
    """Where planning stands: concatenated pipes, all on one engine."""

    engine: Engine
    pipes: list[Pipe]

    @classmethod
    def of(cls, engine: Engine, feed: Feed, *steps: RecordStep) -> "Flow":
        return cls(engine, [Pipe(engine, feed, steps)])

    @property
    def size(self) -> int:
        return sum(pipe.feed.size for pipe in self.pipes)

    def on(self, engine: Engine) -> "Flow":
        return Flow(engine, [pipe.on(engine) for pipe in self.pipes])

    def then(self, step: RecordStep) -> "Flow":
        return Flow(self.engine, [p._replace(steps=(*p.steps, step)) for p in self.pipes])

    def end(self, end: End) -> list[Stage]:
        return [Stage(*pipe, end, branch) for branch, pipe in enumerate(self.pipes)]


def flow_of(whole: Plan) -> Flow:
    try:
        return _flow(whole, None)
    except RecursionError:
        raise UsageError(
            "This stream nests too many joins or concats inside each other (the limit is about "
            "300).\nCall .persist() on the inner stream now and then."
        ) from None


def _flow(whole: Plan, inherited: Engine | None) -> Flow:
    """A stream that names no engine takes that of the stream it is joined or added to."""
    source, steps = whole.source, whole.steps
    stored = source if isinstance(source, Stored) else None
    if steps and isinstance(steps[0], plan.WithEngine):
        engine = resolve(steps[0].engine)
    else:
        engine = resolve((stored and stored.engine) or inherited)
    feed = SourceFeed(whole.label, source, whole.on_error)
    reader = engine if _can_read(engine, feed) else resolve((stored and stored.holder) or "inline")
    flow = Flow.of(reader, feed).on(engine)
    for step in steps:
        flow = _after(flow, step)
    return flow


def _after(flow: Flow, step: plan.Step) -> Flow:
    label, engine = step.label, flow.engine
    match step:
        case plan.StatefulMap():
            shuffle = Shuffle(
                label, "records by key", inlets.keyed, [_by_key(flow, label, step.key)]
            )
            return Flow.of(engine, shuffle, step)
        case RecordStep():
            return flow.then(step)
        case plan.WithEngine():
            return flow.on(resolve(step.engine))
        case plan.Concat():
            return Flow(engine, flow.pipes + _flow(step.other, engine).on(engine).pipes)
        case plan.Collect():
            return collected(flow, label, step.collector)
        case plan.Distinct():
            firsts = ByKeyCollector[Any, Any, Any].of("distinct", step.key, First("distinct"))
            return collected(flow, label, firsts).then(
                plan.Map(Label("", label.line), itemgetter(1))
            )
        case plan.Join():
            right = _flow(step.other, engine).on(engine)
            sides = [_by_key(flow, label, step.left_key), _by_key(right, label, step.right_key)]
            inlet = partial(inlets.joined, step.how)
            return Flow.of(engine, Shuffle(label, f"{step.how} join", inlet, sides))
        case plan.Sorted():
            return _sorted(flow, step)
        case plan.Repartition():
            kept = Positioned(label, "records", flow.end(End(label, "count", outlets.Keep)))
            end = End(label, "shuffle by position", outlets.ScatterByPosition)
            sides = [Flow.of(engine, kept).end(end)]
            shuffle = Shuffle(
                label, label.text, inlets.from_blocks, sides, buckets=step.count, task_each=True
            )
            return Flow.of(engine, shuffle)
        case plan.Limit():
            end = End(label, f"keep at most {step.count}", outlets.Keep)
            return Flow.of(engine, Limited(label, flow.end(end), step.count))
        case plan.Skip():
            stages = flow.end(End(label, "count", outlets.Keep))
            return Flow.of(engine, Skipped(label, stages, step.count))
    raise AssertionError(step)


def outlet_with(outlet: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    return partial(_outlet, outlet, arguments)


def _outlet(outlet: Any, fixed: tuple[Any, ...], context: Any, label: Label, *rest: Any) -> Any:
    return outlet(context, label, *fixed, *rest)


def _by_key(flow: Flow, label: Label, key: plan.Function) -> list[Stage]:
    return flow.end(End(label, "shuffle by key", outlet_with(outlets.ScatterByKey, key)))


def _sorted(flow: Flow, step: plan.Sorted) -> Flow:
    label = step.label
    sampled = flow.end(End(label, "sample sort keys", outlet_with(outlets.KeepAndSample, step.key)))
    end = End(label, "shuffle by range", outlet_with(outlets.ScatterByRange, step.reverse))
    scattered = Flow.of(flow.engine, Ranged(label, "records", sampled)).end(end)
    inlet = partial(inlets.in_order, step.reverse)
    return Flow.of(flow.engine, Shuffle(label, label.text, inlet, [scattered]))


def accumulated(
    flow: Flow, label: Label, collector: Collector[Any, Any], *, to_client: bool
) -> list[Stage]:
    """End the flow with the partial results of a collector."""
    then = "send to the client" if to_client else "shuffle"
    description = f"partial {collector.name} -> {then}"
    if isinstance(collector, ByKeyCollector):
        return flow.end(
            End(label, description, outlet_with(outlets.AccumulateByKey, collector), True)
        )
    if collector.batch:
        flow = flow.then(plan.MapBatches(Label("", label.line), _as_one_record, size=BATCH))
    return flow.end(End(label, description, outlet_with(outlets.Accumulate, collector, to_client)))


def _as_one_record(records: list[Any]) -> list[Any]:
    return [records]


def collected(
    flow: Flow, label: Label, collector: Collector[Any, Any], buckets: int | None = None
) -> Flow:
    """Continue with (key, result) pairs, or with the one result of a collector that has no keys."""
    stages = accumulated(flow, label, collector, to_client=False)
    description = f"combine {collector.name}"
    if isinstance(collector, ByKeyCollector):
        inlet = partial(inlets.grouped, collector)
        return Flow.of(flow.engine, Shuffle(label, description, inlet, [stages], buckets=buckets))
    inlet = partial(inlets.combined, collector)
    return Flow.of(flow.engine, Gather(label, description, inlet, stages))

"""Cut a plan into stages, at shuffles and at changes of engine.

The side of a shuffle that receives is the inlet of the next stage, so it is fused with the steps
that follow it.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Sink, divert_of
from anabranch.connectors.source import BATCH
from anabranch.streams import plan
from anabranch.streams.calls import in_client
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.collecting.reductions import First
from anabranch.streams.engine import Chooser, Engine, Situation
from anabranch.streams.plan import Label, Plan, RecordStep
from anabranch.streams.planning.exchanges import (
    GatherExchange,
    LimitExchange,
    PositionExchange,
    RangeExchange,
    ShuffleExchange,
    SkipExchange,
)
from anabranch.streams.planning.feeds import SourceFeed
from anabranch.streams.planning.handoff import ThroughClient, ThroughFiles, negotiate
from anabranch.streams.planning.lowering import divert_checks, lowered
from anabranch.streams.planning.pieces import EngineSource
from anabranch.streams.planning.stages import Feed, OutletWith, Stage, StageEnd, StageRunner
from anabranch.streams.planning.tee import Branch, Fork, own_copy
from anabranch.streams.planning.whole_plans import PlanEngine, PlanSegment, QueryFeed, segments
from anabranch.streams.registry import resolve, resolve_choice
from anabranch.streams.sink_output import SinkOutput
from anabranch.streams.tasks import inlets, outlets
from anabranch.streams.time.carrying import key_of_timed, with_carried_time


class OpenStage(NamedTuple):
    """A stage that has no end yet. A flow calls these its pipes."""

    engine: Engine
    feed: Feed
    steps: tuple[RecordStep, ...] = ()
    reason: str = ""

    def end(self, end: StageEnd, branch: int | None = None) -> Stage:
        return Stage(self.engine, self.feed, self.steps, end, branch, self.reason)

    def before_handoff(self) -> "OpenStage":
        """If this would only receive from another engine, give the pipe that would send."""
        if self.steps or not isinstance(self.feed, ThroughClient | ThroughFiles):
            return self
        (sender,) = self.feed.upstream
        return OpenStage(sender.engine, sender.feed, sender.steps, sender.reason)

    def route(self, engine: Engine) -> Literal["none", "storage", "client"]:
        pipe = self.before_handoff()
        if engine is pipe.engine or (not pipe.steps and pipe.feed.readable_by(engine)):
            return "none"
        return "client" if negotiate(pipe.engine, engine).through_client else "storage"

    def on(self, engine: Engine) -> "OpenStage":
        """Continue on `engine`, with a stage on this one only if there is work for it."""
        if engine is self.engine:
            return self
        pipe = self.before_handoff()
        if pipe.route(engine) == "none":
            return pipe if engine is pipe.engine else OpenStage(engine, pipe.feed)
        label, route = pipe.feed.label, negotiate(pipe.engine, engine)
        if route.through_client:
            sender = pipe.end(StageEnd(label, f"send to {engine}", outlets.Deliver))
            return OpenStage(engine, ThroughClient(label, [sender], route))
        sender = pipe.end(StageEnd(label, f"write for {engine}", outlets.Save))
        return OpenStage(engine, ThroughFiles(label, [sender], route))


class Flow(NamedTuple):
    """The state of planning: an open stage for each concatenated stream, and the next engine."""

    engine: Engine
    pipes: list[OpenStage]

    @classmethod
    def of(cls, engine: Engine, feed: Feed, *steps: RecordStep) -> "Flow":
        return cls(engine, [OpenStage(engine, feed, steps)])

    @property
    def size(self) -> int:
        return sum(pipe.feed.size for pipe in self.pipes)

    def require_end(self, label: Label) -> "Flow":
        if any(pipe.feed.endless for pipe in self.pipes):
            raise UsageError(
                f"{label} waits for the end of an input that has none.\nLoop over the stream, "
                "write it to a sink, or take a part of it with .limit(count)."
            )
        return self

    def on(self, engine: Engine) -> "Flow":
        return Flow(engine, [pipe.on(engine) for pipe in self.pipes])

    def chosen_by(self, chooser: Chooser) -> "Flow":
        def route(engine: Engine) -> Literal["none", "storage", "client"]:
            routes = (pipe.route(engine) for pipe in self.pipes)
            return max(routes, key=("none", "storage", "client").index)

        engine, reason = chooser.choose(Situation(self.size, route))
        return Flow(engine, [pipe.on(engine)._replace(reason=reason) for pipe in self.pipes])

    def short_circuited(self, can_end_it: Callable[[Engine], bool]) -> "Flow":
        """Before a terminal: leave out stages that would only pass records on."""
        pipes = []
        for pipe in self.pipes:
            sender = pipe.before_handoff()
            pipes.append(sender if can_end_it(sender.engine) else pipe)
        return Flow(self.engine, pipes)

    def then(self, step: RecordStep) -> "Flow":
        return Flow(self.engine, [p._replace(steps=(*p.steps, step)) for p in self.pipes])

    def end(self, end: StageEnd) -> list[Stage]:
        several = len(self.pipes) > 1
        return [pipe.end(end, n if several else None) for n, pipe in enumerate(self.pipes)]


def flow_of(whole: Plan, default: Engine | None = None) -> Flow:
    try:
        return _flow(with_carried_time(whole), default)
    except RecursionError:
        raise UsageError(
            "This stream nests too many joins or concats inside each other (the limit is about "
            "300).\nCall .persist() on the inner stream now and then."
        ) from None


def _flow(whole: Plan, inherited: Engine | None) -> Flow:
    """A stream that names no engine takes that of the stream it is joined or added to."""
    taken = [s for s in segments(whole, inherited) if isinstance(s.engine, PlanEngine)]
    done = taken[-1].stop if taken else 0
    flow = _queried(whole, taken[-1], inherited) if taken else _read(whole, inherited)
    chooser = None
    for step in whole.steps[done:]:
        if isinstance(step, plan.WithEngineStep):
            where = resolve_choice(step.engine)
            chooser = where if isinstance(where, Chooser) else None
            flow = flow.chosen_by(where) if isinstance(where, Chooser) else flow.on(where)
            if taken and step.timed and step is whole.steps[done]:
                flow = flow.then(step.watching_time())
            continue
        if chooser and not any(pipe.steps or pipe.reason for pipe in flow.pipes):
            flow = flow.chosen_by(chooser)
        flow = reduce(_after, [*divert_checks(step), step], flow)
    return flow


def _read(whole: Plan, inherited: Engine | None) -> Flow:
    source = whole.source
    held = source if isinstance(source, EngineSource) else None
    feed = held.feed(whole.label) if held else SourceFeed(whole.label, source, whole.on_error)
    # The source starts where it can certainly be read, and moves at once if it can do so for free.
    flow = Flow.of(resolve((held and held.holder) or "inline"), feed)
    if whole.steps and isinstance(whole.steps[0], plan.WithEngineStep):
        return flow
    return flow.on(resolve((held and held.engine) or inherited))


def _queried(whole: Plan, segment: PlanSegment, inherited: Engine | None) -> Flow:
    """The plan up to there goes to its engine, and the records come back in the client."""
    engine, rest = segment.engine, whole.steps[segment.stop :]
    assert isinstance(engine, PlanEngine)
    query = engine.query(whole._replace(steps=whole.steps[: segment.stop]), inherited)
    flow = Flow(engine, [OpenStage(resolve("inline"), QueryFeed(whole.label, query))])
    if rest or inherited not in (None, engine):
        flow.require_end(rest[0].label if rest else whole.label)
    return flow


def writing(flow: Flow, label: Label, sink: Sink[Any]) -> tuple[list[Stage], Any]:
    """Give the stages that write, and `perform(job, output)`, which runs them."""
    in_tasks = flow.engine.reaches(sink.scope)
    end = StageEnd(
        label, f"write to {sink}", OutletWith(outlets.Write, sink), on_error=divert_of(sink)
    )
    reaching = flow.short_circuited(lambda engine: engine.reaches(sink.scope))
    stages = reaching.end(end) if in_tasks else delivered(flow, label)

    def perform(job: StageRunner, output: SinkOutput) -> None:
        if in_tasks:
            for result in job.results(stages, (output.ticket,)):
                output.receipts += result.summary
        else:
            for _, records in job.batches(stages, paced=True):
                output.write(records)

    return stages, perform


def delivered(flow: Flow, label: Label) -> list[Stage]:
    end = StageEnd(label, "send to the client", outlets.Deliver)
    return flow.short_circuited(lambda _: True).end(end)


def _teed(flow: Flow, step: plan.TeeStep) -> Flow:
    fork = Fork(step.label, flow.end(StageEnd(step.label, "keep for two branches", outlets.Keep)))
    steps = step.branch.steps
    if steps and flow.engine.in_process:  # nothing is pickled, so both would get the same objects
        steps = (plan.MapStep(Label("", step.label.line), own_copy), *steps)
    branch = _flow(step.branch._replace(source=Branch(fork, flow.engine), steps=steps), flow.engine)
    stages, perform = writing(branch, step.label, step.sink)
    fork.attach(stages, lambda job: perform(job, job.side_output(step.sink)))
    return Flow.of(flow.engine, fork)


def _after(flow: Flow, step: plan.Step) -> Flow:
    label, engine = step.label, flow.engine
    if plain := lowered(step):
        return reduce(_after, plain, flow)
    match step:
        case plan.CallStep():
            return reduce(Flow.then, in_client(step), flow.on(resolve("inline"))).on(engine)
        case plan.TeeStep():
            return _teed(flow, step)
        case plan.StatefulMapStep(timed=True) | plan.ProcessStep() | plan.TimedJoinStep():
            return _in_time(flow, step)
        case plan.WatchTimeStep():
            from anabranch.streams.planning.in_time import diverting_ahead

            return flow.then(diverting_ahead(step))
        case plan.MapAsyncStep():
            from anabranch.streams.planning.async_feed import AsyncFeed, result_step

            feed = AsyncFeed(step, delivered(flow, label))
            return Flow.of(resolve("inline"), feed, result_step(step)).on(engine)
        case plan.StatefulMapStep():
            shuffle = ShuffleExchange(
                label, "records by key", inlets.keyed, [_by_key(flow, label, step.key)]
            )
            return Flow.of(engine, shuffle, step)
        case RecordStep():
            return flow.then(step)
        case plan.ConcatStep():
            return Flow(engine, flow.pipes + _flow(step.other, engine).on(engine).pipes)
        case plan.CollectStep():
            return collected(flow, label, step.collector)
        case plan.DistinctStep():
            firsts = ByKeyCollector[Any, Any, Any].of("distinct", step.key, First("distinct"))
            return collected(flow, label, firsts).then(
                plan.MapStep(Label("", label.line), itemgetter(1))
            )
        case plan.JoinStep():
            right = _flow(step.other, engine).on(engine)
            sides = [_by_key(flow, label, step.left_key), _by_key(right, label, step.right_key)]
            inlet = partial(inlets.joined, step.how)
            return Flow.of(engine, ShuffleExchange(label, f"{step.how} join", inlet, sides))
        case plan.SortedStep():
            return _sorted(flow, step)
        case plan.RepartitionStep():
            kept = PositionExchange(
                label, "records", flow.end(StageEnd(label, "count", outlets.Keep))
            )
            end = StageEnd(label, "shuffle by position", outlets.ScatterByPosition)
            sides = [Flow.of(engine, kept).end(end)]
            shuffle = ShuffleExchange(
                label, label.text, inlets.from_blocks, sides, buckets=step.count, task_each=True
            )
            return Flow.of(engine, shuffle)
        case plan.LimitStep():
            end = StageEnd(label, f"keep at most {step.count}", outlets.Keep)
            return Flow.of(engine, LimitExchange(label, flow.end(end), step.count))
        case plan.SkipStep():
            stages = flow.end(StageEnd(label, "count", outlets.Keep))
            return Flow.of(engine, SkipExchange(label, stages, step.count))
    raise AssertionError(step)


def _in_time(
    flow: Flow, step: plan.StatefulMapStep | plan.ProcessStep | plan.TimedJoinStep
) -> Flow:
    from anabranch.streams.planning import in_time  # so that other jobs need not import it

    if isinstance(step, plan.TimedJoinStep):
        right = _flow(step.other, flow.engine).on(flow.engine).then(in_time.marking_side(step, 1))
        flow = Flow(flow.engine, flow.then(in_time.marking_side(step, 0)).pipes + right.pipes)
        key: plan.Function = partial(in_time.key_of_sides, (step.left_key, step.right_key))
    else:
        key = step.key
    senders = _by_key(flow, step.label, key_of_timed(key) if step.timed else key)
    return Flow.of(flow.engine, in_time.KeyLogicExchange(step, senders))


def _by_key(flow: Flow, label: Label, key: plan.Function) -> list[Stage]:
    return flow.end(StageEnd(label, "shuffle by key", OutletWith(outlets.ScatterByKey, key)))


def _sorted(flow: Flow, step: plan.SortedStep) -> Flow:
    label = step.label
    sampled = flow.end(
        StageEnd(label, "sample sort keys", OutletWith(outlets.KeepAndSample, step.key))
    )
    end = StageEnd(label, "shuffle by range", OutletWith(outlets.ScatterByRange, step.reverse))
    scattered = Flow.of(flow.engine, RangeExchange(label, "records", sampled)).end(end)
    inlet = partial(inlets.in_order, step.reverse)
    return Flow.of(flow.engine, ShuffleExchange(label, label.text, inlet, [scattered]))


def accumulated(
    flow: Flow, label: Label, collector: Collector[Any, Any], *, to_client: bool
) -> list[Stage]:
    """End the flow with the partial results of a collector."""
    then = "send to the client" if to_client else "shuffle"
    description = f"partial {collector.name} -> {then}"
    if isinstance(collector, ByKeyCollector):
        return flow.end(
            StageEnd(label, description, OutletWith(outlets.AccumulateByKey, collector), True)
        )
    if collector.batch:
        flow = flow.then(plan.MapBatchesStep(Label("", label.line), _as_one_record, size=BATCH))
    return flow.end(
        StageEnd(label, description, OutletWith(outlets.Accumulate, collector, to_client))
    )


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
        return Flow.of(
            flow.engine, ShuffleExchange(label, description, inlet, [stages], buckets=buckets)
        )
    inlet = partial(inlets.combined, collector)
    return Flow.of(flow.engine, GatherExchange(label, description, inlet, stages))

"""Turn a plan into a workflow. Per-record steps are fused, and each stateful step is a node."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.connectors.items import Items
from anabranch.connectors.source import Source
from anabranch.engines.live import counting, joining, keyed, timed_steps, whole
from anabranch.engines.live.building import CompiledPart, NodeBuilder
from anabranch.engines.live.calling import MapAsync
from anabranch.engines.live.chain import EarlyLimit
from anabranch.engines.live.diverting import Unreadable
from anabranch.engines.live.history import History
from anabranch.engines.live.identity import KINDS
from anabranch.engines.live.running import Running
from anabranch.engines.live.vat_calls import DivertingCall, TimedCall
from anabranch.flows.operation import Identity, Operation
from anabranch.flows.runtime.pushing import Pushed
from anabranch.flows.strategy import Single
from anabranch.strategies import Keyed, RepartitionedOutput
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label, Plan, RecordStep
from anabranch.streams.planning.pieces import EngineSource
from anabranch.streams.planning.screening import by_time_and_key
from anabranch.streams.planning.whole_plans import segments
from anabranch.streams.running import terminals
from anabranch.streams.time.carrying import with_carried_time

_ADD_A_WINDOW = "Add a window first: .window(ab.tumbling(seconds=60), time=...)"
_CALLS_IN_A_BATCH = 4000
"""Each batch of calls takes several promises, so these are larger than others."""


class Compiler(NodeBuilder):
    def __init__(self, engine: Engine, name: str, readers: int | None, history: History) -> None:
        super().__init__(name)
        self._history, self._engine, self._readers = history, engine, readers
        self.reached_limits: list[str] = []
        """The `limit` nodes that had already ended their sources under store format 1."""
        self._limits = 0

    def compile(self, whole_plan: Plan, inherited: Engine | None = None) -> CompiledPart:
        whole_plan = with_carried_time(whole_plan)
        cut, readers = self._batch_steps(whole_plan, inherited), self._readers
        for segment in segments(whole_plan, inherited):
            if segment.engine == self._engine:  # perhaps another object, with its own readers=
                readers = getattr(segment.engine, "readers", readers)
        part = self._source(whole_plan._replace(steps=whole_plan.steps[:cut]), inherited, readers)
        rest = whole_plan.steps[cut:]
        if cut and rest and rest[0].timed:  # the times were read in the batch stage
            assert isinstance(rest[0], plan.WithEngineStep)
            rest = (rest[0].watching_time(), *rest)
        return self._follow(part, rest)

    # Sources

    def _batch_steps(self, whole_plan: Plan, inherited: Engine | None) -> int:
        """Count the steps that run on other engines first. Those that name no engine do so only
        as far as their input is bounded, and has no time."""
        cut = 0
        for engine, named, start, stop in segments(whole_plan, inherited):
            if engine is not self._engine and not self._is_merged(engine, whole_plan):
                while not named and stop > start and _must_be_live(whole_plan, stop):
                    stop -= 1
                cut = stop if stop > start else cut
        only_converts = cut == 1 and isinstance(whole_plan.steps[0], plan.IntoStep)
        return 0 if only_converts else cut

    def _is_merged(self, engine: object, whole_plan: Plan) -> bool:
        """Do the steps on another engine object belong to this job? They do if it is equal.

        Format 1 ran them apart, as a batch stage, and counted the records that came out. A job
        that has such a count must go on in that way.
        """
        source = whole_plan.name or self.flow.next_name("source")
        return engine == self._engine and not self._history.was_pushed_in_format_1(source)

    def _source(self, head: Plan, inherited: Engine | None, readers: int | None) -> CompiledPart:
        source, on_error = head.source, head.on_error
        if head.steps or not _is_for_hosts(source):
            source, on_error = _pushed(head, inherited), None
        is_for_one_host = readers == 1
        scanned = source is head.source and not source.polled
        readers = readers if scanned or source.spreads else None
        node = self.flow.source(source, name=head.name, readers=readers)
        self.flow.specs[node.name].line = head.label.line
        if not is_for_one_host and type(source).text_batches is not Source.text_batches:
            self.text_sources.append(node.name)
        if on_error is not None:
            entries = self.node(Unreadable(head.label), head.label, [node["unreadable"]])
            self.divert(on_error, head.label).append(entries)
        single = readers == 1 or (readers is None and not source.spreads)
        stored = self._history.layouts.get(node.name)
        if stored is not None and stored.readers:  # their number cannot change
            single = len(stored.readers) == 1
        endless = source.endless is not False
        return CompiledPart((node,), (node.name,), endless, single, single)

    def _after(self, first: CompiledPart, then: CompiledPart) -> None:
        """Have the sources of `then` start only when `first` has ended."""
        for name in then.sources:
            self.flow.specs[name].after += tuple(node.name for node in first.ends)

    # Steps

    def _follow(self, part: CompiledPart, steps: Sequence[plan.Step]) -> CompiledPart:
        for step in steps:
            self.functions += [(step.label, f) for f in vars(step).values() if callable(f)]
            part = part._replace(steps=(*part.steps, *by_time_and_key(step)))
            part = self._step(part, step)
        return part

    def _step(self, part: CompiledPart, step: plan.Step) -> CompiledPart:
        label = step.label
        match step:
            case plan.WithEngineStep():
                if part.in_branch:
                    raise UsageError(f"{label}: a branch of a live job stays on the live engine.")
                return part
            case plan.WatchTimeStep():
                return timed_steps.watch_time(self, step, part)
            case plan.WindowedStep() | plan.ProcessStep():
                return timed_steps.keyed_step(self, step, part)
            case plan.StatefulMapStep() if step.timed or step.clock.time:
                return timed_steps.keyed_step(self, step, part)
            case plan.StatefulMapStep():
                kind = keyed.StatefulMap if step.ttl is None else keyed.ExpiringMap
                return self.stateful(kind(step), step, part)
            case RecordStep():
                if isinstance(step, plan.MapBatchesStep) and not part.steps:
                    for node in part.ends:
                        self.flow.specs[node.name].unit = step.size
                return part._replace(steps=(*part.steps, step))
            case plan.CallStep():
                for name in () if part.in_branch else part.sources:
                    self.flow.specs[name].batch_size = _CALLS_IN_A_BATCH
                return self.stateful((TimedCall if step.timed else DivertingCall)(step), step, part)
            case plan.MapAsyncStep():
                return self._map_async(part, step)
            case plan.RunningStep():
                return self.stateful(Running(step), step, part)
            case plan.CollectStep():
                advice = f"{_ADD_A_WINDOW}.group_by(...). Or use running(key, collector)."
                return self._collect(_bounded(part, label, advice), step)
            case plan.DistinctStep():
                return self.stateful(keyed.Distinct(step.key), step, part)
            case plan.SortedStep():
                advice = f"{_ADD_A_WINDOW}.collect_to_stream(c.to_list()), and sort each list."
                return self.stateful(whole.Sort(step), step, _bounded(part, label, advice))
            case plan.RepartitionStep():
                return self._repartition(part, step)
            case plan.SkipStep():
                return self._skip(part, step)
            case plan.LimitStep():
                return self._limit(part, step)
            case plan.ConcatStep():
                return self._concat(part, step)
            case plan.JoinStep():
                return self._join(part, step, self.fused(self.compile(step.other, self._engine)))
            case plan.TeeStep():
                part = self.fused(part)
                branch = self._follow(part._replace(in_branch=True), step.branch.steps)
                self.write(branch, step.sink, label, step.name, "tee")
                return part
        raise AssertionError(step)

    def _concat(self, part: CompiledPart, step: plan.ConcatStep) -> CompiledPart:
        if step.in_turn:
            _bounded(part, step.label, "Put the stream that ends first, or use union.")
        first = self.fused(part)
        then = self.fused(self.compile(step.other, self._engine))
        if step.in_turn:
            self._after(first, then)
        return CompiledPart(
            first.ends + then.ends,
            first.sources + then.sources,
            first.endless or then.endless,
            single=False,
            in_branch=part.in_branch,
            late=then.late or first.late,
        )

    def _map_async(self, part: CompiledPart, step: plan.MapAsyncStep) -> CompiledPart:
        for source in map(self.flow.specs.__getitem__, part.sources):
            source.least_in_flight = max(source.least_in_flight, 4 * step.concurrency)
        called = self.stateful(MapAsync(step), step, part)
        self.flow.specs[called.ends[0].name].keeps_order = part.single
        return called

    def _collect(self, part: CompiledPart, step: plan.CollectStep) -> CompiledPart:
        collector = step.collector
        if isinstance(collector, ByKeyCollector) and not step.whole:
            return self.stateful(keyed.GroupBy(collector.key, collector.downstream), step, part)
        states = self.fused(part, step.label, collector=collector)
        return self.stateful(whole.Collect(collector), replace(step, strategy=None), states)

    def _repartition(self, part: CompiledPart, step: plan.RepartitionStep) -> CompiledPart:
        """On endless input it deals records out as they come. On bounded input it waits for all."""
        dealing = self._history.node(self.flow.next_name("identity"), part.sources)
        waiting = self._history.node(self.flow.next_name("repartition"), part.sources)
        was_dealing = dealing is not None and dealing.strategy == "RepartitionedOutput"
        if waiting is None and (part.endless or was_dealing):
            step = replace(step, strategy=RepartitionedOutput(step.count))
            return self.stateful(Identity(), step, part)
        return self.stateful(whole.Repartition(step.count, part.endless), step, part)

    def _skip(self, part: CompiledPart, step: plan.SkipStep) -> CompiledPart:
        skip, name = counting.Skip(step.count), step.name or self.flow.next_name("skip")
        skip.first_count = min(step.count, self._history.skipped_in_format_1(name))
        return self._counted(skip, step, self._as_in_format_1(part, step.label))

    def _limit(self, part: CompiledPart, step: plan.LimitStep) -> CompiledPart:
        name = step.name or self.flow.next_name("limit")
        limit = counting.Limit(step.count, ends_sources=not part.in_branch)
        limit.first_count = self._history.passed_in_format_1(self._limits)
        self._limits += 1
        if limit.ends_sources and 0 < step.count <= limit.first_count:
            self.reached_limits.append(name)
        part = self._as_in_format_1(part, step.label)
        if part.steps:
            early = EarlyLimit(name, step.count, limit.ends_sources)
            part = self.fused(part, step.label, limit=early)
        part = self._counted(limit, step, part)
        self.flow.specs[name].ends_sources = limit.ends_sources
        return part._replace(endless=part.endless and part.in_branch)

    def _counted(self, operation: Operation, step: plan.Step, part: CompiledPart) -> CompiledPart:
        name = step.name or self.flow.next_name(KINDS[type(operation)])
        stored = self._history.layouts.get(name)
        own_worker = not part.in_reader or bool(stored and stored.counted_by and stored.workers)
        strategy = counting.Counting(own_worker)
        counted = self.stateful(operation, replace(step, strategy=strategy), part)
        spec = self.flow.specs[name]
        spec.counted_by = "a worker of its own" if own_worker else "its source's reader"
        spec.keeps_order = part.single
        return counted

    def _as_in_format_1(self, part: CompiledPart, label: Label) -> CompiledPart:
        """Format 1 led several workers' records through one node before `skip` or `limit`. A job
        that has that node keeps it, since records may be on their way to it."""
        stored = self._history.node(self.flow.next_name("identity"), part.sources)
        if stored is None or stored.strategy != "Single":
            return part
        senders = self._senders([node.name for node in part.ends])
        if part.single and senders != self._history.senders(stored.before):
            return part  # the node belongs to a later step
        node = self.node(Identity(), label, self.fused(part).ends, strategy=Single())
        return part._replace(ends=(node,), steps=(), single=True)

    def _senders(self, names: list[str]) -> set[str]:
        """Give the nearest sources and nodes with workers, from these nodes upwards."""
        found = set()
        for name in names:
            spec = self.flow.specs[name]
            before = [link.source for link in self.flow.links if link.target == name]
            found |= {name} if spec.source or spec.strategy.roles else self._senders(before)
        return found

    def _join(self, left: CompiledPart, step: plan.JoinStep, right: CompiledPart) -> CompiledPart:
        if isinstance(step, plan.TimedJoinStep):
            return timed_steps.join(self, step, left, right)
        operation: Operation
        keyed_by_default = step.strategy is None or type(step.strategy) is Keyed
        name = step.name or self.flow.next_name("join")
        stored = self._history.node(name, left.sources + right.sources)
        kept_both_sides = stored is not None and stored.shape != joining.TableJoin.shape
        has_table = isinstance(step, plan.LookupStep) or (step.timed and not step.right_is_timed)
        if has_table and not isinstance(step, plan.LookupStep):
            advice = "Its pairs need a time, so call .with_time(...) on it too, or use lookup."
            _bounded(right, step.label, advice)
        if isinstance(step, plan.LookupStep):
            operation = joining.Lookup(step)
        elif step.how == "inner" and (right.endless or kept_both_sides or not keyed_by_default):
            operation = joining.FullJoin(step.left_key, step.right_key)
            if not has_table:
                return self.stateful(operation, step, left, right)
        else:
            advice = "Bound it in time, with within=60, or use lookup."
            operation = joining.TableJoin(step)
            for side in (right, left) if step.how in ("right", "outer") else (right,):
                _bounded(side, step.label, advice)
        self._after(right, left)
        joined = self.stateful(operation, step, left, right)
        if has_table:
            self.flow.specs[joined.ends[0].name].tables = ("right",)
        return joined


def _bounded(part: CompiledPart, label: Label, advice: str) -> CompiledPart:
    if part.endless:
        raise UsageError(f"The step {label} waits for the end of an input that has none.\n{advice}")
    return part


def _must_be_live(whole_plan: Plan, steps: int) -> bool:
    def reads_time(own: Sequence[plan.Step]) -> bool:
        others = (step.other.steps for step in own if hasattr(step, "other"))
        return any(isinstance(s, plan.ReadTimeStep) for s in own) or any(map(reads_time, others))

    return whole_plan.reads_endless(steps) or reads_time(whole_plan.steps[:steps])


def _is_for_hosts(source: Source[Any]) -> bool:
    """Can a host read the source, and resume it after a restart? If not, this process pushes it."""
    if isinstance(source, EngineSource) or source.scope == "process":
        return False
    try:
        return source.polled or source.tracks(1) is not None
    except UsageError:
        return False


def _pushed(head: Plan, inherited: Engine | None) -> Pushed:
    source = head.source
    if head.steps:
        name = " -> ".join([str(source), *(step.label.text for step in head.steps)])
        return Pushed(name, partial(terminals.lists, head, head.label, inherited), steady=True)
    if isinstance(source, Items) and source.comes_one_by_one:
        return Pushed(str(source), partial(_one_by_one, source))
    inline = head.then(plan.WithEngineStep(head.label, "inline"))
    return Pushed(str(source), partial(terminals.lists, inline, head.label), steady=True)


def _one_by_one(items: Items[Any]) -> Generator[list[Any], None, None]:
    for item in items.iterator():
        yield [item]

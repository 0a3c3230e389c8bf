"""Turn a plan into a workflow. Per-record steps are fused, and each stateful step is a node."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from anabranch import operations
from anabranch.base.errors import UsageError
from anabranch.connectors.items import Items
from anabranch.connectors.sink import Sink
from anabranch.connectors.source import Source
from anabranch.engines.live import joining, keyed, timed, whole
from anabranch.engines.live.chain import Chain, DivertingCall, Skip, Unreadable
from anabranch.flows.operation import Identity, Operation
from anabranch.flows.runtime.pushing import Pushed
from anabranch.flows.strategy import Single, Strategy
from anabranch.flows.workflow import Node, Workflow
from anabranch.strategies import Keyed, RepartitionedOutput
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label, Plan, RecordStep
from anabranch.streams.planning.pieces import EngineSource
from anabranch.streams.planning.whole_plans import segments
from anabranch.streams.running import terminals
from anabranch.streams.time.screening import by_time_and_key
from anabranch.streams.time.windows import Grid

_ADD_A_WINDOW = "Add a window first: .window(ab.tumbling(seconds=60), time=...)"
_CALLS_IN_A_BATCH = 4000
"""Each batch of calls takes several promises, so these are larger than others."""


_KINDS: dict[type[Operation], str] = {
    Chain: "chain",
    DivertingCall: "call",
    Identity: "identity",
    Skip: "skip",
    Unreadable: "unreadable",
    joining.Lookup: "lookup",
    joining.TableJoin: "join",
    joining.TimedJoin: "timedjoin",
    keyed.Distinct: "distinct",
    keyed.ExpiringMap: "expiringmap",
    keyed.GroupBy: "groupby",
    keyed.StatefulMap: "statefulmap",
    operations.Join: "join",
    timed.GridWindows: "window",
    timed.OrderedMap: "orderedmap",
    timed.SessionWindows: "session",
    timed.Stamp: "stamp",
    whole.Collect: "collect",
    whole.DivertLimit: "divertlimit",
    whole.Repartition: "repartition",
    whole.Sort: "sort",
}
"""What a node with no name is called. Stores find its state by that, so these never change."""


class CompiledPart(NamedTuple):
    """Where compiling stands: records leave `ends`, and have yet to pass `steps`."""

    ends: tuple[Node, ...]
    sources: tuple[str, ...]
    endless: bool
    single: bool
    """Whether all its records pass through one worker."""
    steps: tuple[RecordStep, ...] = ()
    in_branch: bool = False


class _PendingSink(NamedTuple):
    """A sink that `finish` will add, and the nodes that lead to it."""

    sink: Any
    label: Label
    kind: str
    name: str | None
    ends: list[Node]


class Compiler:
    def __init__(self, engine: Engine, name: str, readers: int | None) -> None:
        self.flow, self._engine, self._readers = Workflow(name), engine, readers
        self.functions: list[tuple[Label, Any]] = []
        self._outputs: list[_PendingSink] = []
        self._limited: dict[plan.Divert, tuple[Label, list[Node]]] = {}

    def compile(self, whole_plan: Plan, inherited: Engine | None = None) -> CompiledPart:
        cut = self._batch_steps(whole_plan, inherited)
        line = self._source(whole_plan._replace(steps=whole_plan.steps[:cut]), inherited)
        return self._follow(line, whole_plan.steps[cut:])

    def write(
        self, line: CompiledPart, sink: Any, label: Label, name: str | None, kind: str = "sink"
    ) -> None:
        self._output(sink, label, kind, name).extend(self._fused(line).ends)

    def finish(self, stand_in: Callable[[Any], Any] = keyed.same) -> Workflow:
        """Add the sinks, or what stands in for them."""
        for to, (label, ends) in self._limited.items():
            counter = self._node(whole.DivertLimit(to), label, ends)
            self._output(to.sink, label, "diverted", None).append(counter)
        for sink, label, kind, name, ends in self._outputs:
            node = self.flow.sink(stand_in(sink), name=name, kind=kind)
            self.flow.specs[node.name].line = label.line
            _ = ends >> node
        return self.flow

    # Sources

    def _batch_steps(self, whole_plan: Plan, inherited: Engine | None) -> int:
        """Count the steps that run on other engines first. Those that name no engine do so only
        as far as their input is bounded."""
        cut = 0
        for engine, named, start, stop in segments(whole_plan, inherited):
            if engine is not self._engine:
                while not named and stop > start and _reads_endless(whole_plan, stop):
                    stop -= 1
                cut = stop if stop > start else cut
        return cut

    def _source(self, head: Plan, inherited: Engine | None) -> CompiledPart:
        source, on_error = head.source, head.on_error
        if head.steps or not _is_for_hosts(source):
            source, on_error = _pushed(head, inherited), None
        scanned = source is head.source and not source.polled
        readers = self._readers if scanned or source.spreads else None
        node = self.flow.source(source, name=head.name, readers=readers)
        self.flow.specs[node.name].line = head.label.line
        if on_error is not None:
            entries = self._node(Unreadable(head.label), head.label, [node["unreadable"]])
            self._divert(on_error, head.label).append(entries)
        single = readers == 1 or (readers is None and not source.spreads)
        return CompiledPart((node,), (node.name,), source.endless is not False, single)

    def _after(self, first: CompiledPart, then: CompiledPart) -> None:
        for name in then.sources:
            self.flow.specs[name].after += tuple(node.name for node in first.ends)

    # Steps

    def _follow(self, line: CompiledPart, steps: Sequence[plan.Step]) -> CompiledPart:
        for step in steps:
            self.functions += [(step.label, f) for f in vars(step).values() if callable(f)]
            if isinstance(step, plan.WindowedStep | plan.StatefulMapStep):
                line = line._replace(steps=(*line.steps, *by_time_and_key(step)))
            line = self._step(line, step)
        return line

    def _step(self, line: CompiledPart, step: plan.Step) -> CompiledPart:
        label = step.label
        match step:
            case plan.WithEngineStep():
                if line.in_branch:
                    raise UsageError(f"{label}: a branch of a live job stays on the live engine.")
                return line
            case plan.StatefulMapStep(clock=plan.TimeSpec(time=when) as clock) if when:
                return self._timed(timed.OrderedMap(step), step, [(line, clock, step.key)])
            case plan.StatefulMapStep():
                kind = keyed.StatefulMap if step.ttl is None else keyed.ExpiringMap
                return self._stateful(kind(step), step, line)
            case RecordStep():
                if isinstance(step, plan.MapBatchesStep) and not line.steps:
                    for node in line.ends:
                        self.flow.specs[node.name].unit = step.size
                return line._replace(steps=(*line.steps, step))
            case plan.CallStep():
                for name in line.sources:
                    self.flow.specs[name].batch_size = _CALLS_IN_A_BATCH
                return self._stateful(DivertingCall(step), step, line)
            case plan.WindowedStep():
                window = (
                    timed.GridWindows if isinstance(step.windows, Grid) else timed.SessionWindows
                )
                return self._timed(window(step), step, [(line, step.clock, step.key)])
            case plan.CollectStep():
                return self._collect(_bounded(line, label, f"{_ADD_A_WINDOW}.group_by(...)."), step)
            case plan.DistinctStep():
                return self._stateful(keyed.Distinct(step.key), step, line)
            case plan.SortedStep():
                advice = f"{_ADD_A_WINDOW}.collect_to_stream(c.to_list()), and sort each list."
                return self._stateful(whole.Sort(step), step, _bounded(line, label, advice))
            case plan.RepartitionStep() if line.endless:
                return self._stateful(
                    Identity(), replace(step, strategy=RepartitionedOutput(step.count)), line
                )
            case plan.RepartitionStep():
                return self._stateful(whole.Repartition(step.count), step, line)
            case plan.SkipStep():
                return self._stateful(Skip(step.count), step, self._funnelled(line, label))
            case plan.LimitStep():
                line = self._funnelled(line, label)
                line = self._fused(line, label, limit=step.count, stops=not line.in_branch)
                return line._replace(endless=line.endless and line.in_branch)
            case plan.ConcatStep():
                first = self._fused(_bounded(line, label, "Put the stream that ends first."))
                then = self._fused(self.compile(step.other, self._engine))
                self._after(first, then)
                return CompiledPart(
                    first.ends + then.ends,
                    first.sources + then.sources,
                    then.endless,
                    single=False,
                    in_branch=line.in_branch,
                )
            case plan.JoinStep():
                return self._join(line, step, self._fused(self.compile(step.other, self._engine)))
            case plan.TeeStep():
                line = self._fused(line)
                branch = self._follow(line._replace(sources=(), in_branch=True), step.branch.steps)
                self.write(branch, step.sink, label, step.name, "tee")
                return line
        raise AssertionError(step)

    def _collect(self, line: CompiledPart, step: plan.CollectStep) -> CompiledPart:
        collector = step.collector
        if isinstance(collector, ByKeyCollector) and not step.whole:
            return self._stateful(keyed.GroupBy(collector.key, collector.downstream), step, line)
        states = self._fused(line, step.label, collector=collector)
        return self._stateful(whole.Collect(collector), replace(step, strategy=None), states)

    def _join(self, left: CompiledPart, step: plan.JoinStep, right: CompiledPart) -> CompiledPart:
        if isinstance(step, plan.TimedJoinStep):
            keys = step.left_key, step.right_key
            sides = list(zip((left, right), step.clocks, keys, strict=True))
            return self._timed(joining.TimedJoin(step), step, sides)
        operation: Operation
        keyed_by_default = step.strategy is None or type(step.strategy) is Keyed
        if isinstance(step, plan.LookupStep):
            operation = joining.Lookup(step)
        elif step.how == "inner" and (right.endless or not keyed_by_default):
            return self._stateful(operations.Join(step.left_key, step.right_key), step, left, right)
        else:
            advice = "Bound it in time, with within=60 and time=..., or use lookup."
            operation = joining.TableJoin(step)
            for side in (right, left) if step.how in ("right", "outer") else (right,):
                _bounded(side, step.label, advice)
        self._after(right, left)
        return self._stateful(operation, step, left, right)

    def _timed(self, operation: Operation, step: plan.Step, sides: list[Any]) -> CompiledPart:
        windows = step.windows if isinstance(step, plan.WindowedStep) else None
        stamped, stampers = [], []
        for line, clock, key in sides:
            self.functions += [(step.label, clock.time)]
            stampers.append(
                self._node(timed.Stamp(clock, key, windows), step.label, self._fused(line).ends)
            )
            stamped.append(line._replace(ends=(stampers[-1],), steps=()))
        result = self._stateful(operation, step, *stamped)
        if (late := sides[0][1].late) is not None:
            ends = [(node.whole or node)["late"] for node in (*stampers, *result.ends)]
            self._output(late, step.label, "late", None).extend(ends)
        return result

    def _stateful(
        self, operation: Operation, step: plan.Step, *lines: CompiledPart
    ) -> CompiledPart:
        inputs = [self._fused(line).ends for line in lines]
        node = self._node(operation, step.label, *inputs, strategy=step.strategy, name=step.name)
        if on_error := getattr(step, "on_error", None):
            self._divert(on_error, step.label).append(node[on_error.id])
        strategy = self.flow.specs[node.name].strategy
        single = (
            strategy.workers == 1 and len(strategy.roles) == 1
            if strategy.roles
            else lines[0].single
        )
        sources = tuple(name for line in lines for name in line.sources)
        endless = any(line.endless for line in lines)
        return CompiledPart((node["out"],), sources, endless, single, (), lines[0].in_branch)

    def _funnelled(self, line: CompiledPart, label: Label) -> CompiledPart:
        if line.single:
            return line
        node = self._node(Identity(), label, self._fused(line).ends, strategy=Single())
        return line._replace(ends=(node,), steps=(), single=True)

    def _fused(self, line: CompiledPart, label: Label | None = None, **ending: Any) -> CompiledPart:
        if not line.steps and not ending:
            return line
        chain = Chain(line.steps, label or line.steps[-1].label, **ending)
        node = self._node(chain, line.steps[0].label if line.steps else chain.label, line.ends)
        self.flow.specs[node.name].label = " -> ".join(
            dict.fromkeys(x.text for x in [*(step.label for step in line.steps), chain.label])
        )
        for port, to in chain.diverts.items():
            self._divert(to, chain.label).append(node[port])
        return line._replace(ends=(node["out"],), steps=())

    def _node(
        self,
        operation: Operation,
        label: Label,
        *inputs: Sequence[Node],
        strategy: Strategy | None = None,
        name: str | None = None,
    ) -> Node:
        node = self.flow.add_operation(operation, _KINDS[type(operation)], strategy, name)
        step = self.flow.specs[node.name]
        step.line, step.label = label.line, label.text
        for port, ends in zip(operation.inputs, inputs, strict=True):
            _ = list(ends) >> node[port]
        return node

    # Side outputs

    def _divert(self, to: plan.Divert, label: Label) -> list[Node]:
        """Give the list to which the nodes that divert there are added."""
        if to.limit is None:
            return self._output(to.sink, label, "diverted", None)
        return self._limited.setdefault(to, (label, []))[1]

    def _output(self, sink: Any, label: Label, kind: str, name: str | None) -> list[Node]:
        for other in self._outputs:
            if kind == other.kind != "tee" and _place(other.sink) == _place(sink):
                return other.ends
        self._outputs.append(output := _PendingSink(sink, label, kind, name, []))
        return output.ends


def _place(sink: Any) -> Hashable:
    return (type(sink), sink.destination) if isinstance(sink, Sink) else id(sink)


def _bounded(line: CompiledPart, label: Label, advice: str) -> CompiledPart:
    if line.endless:
        raise UsageError(f"The step {label} waits for the end of an input that has none.\n{advice}")
    return line


def _reads_endless(whole_plan: Plan, count: int | None = None) -> bool:
    others = (getattr(step, "other", None) for step in whole_plan.steps[:count])
    return whole_plan.source.endless is not False or any(map(_reads_endless, filter(None, others)))


def _is_for_hosts(source: Source[Any]) -> bool:
    """Can a reader find its own place in it again?"""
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

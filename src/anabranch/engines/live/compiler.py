"""Turn a plan into a workflow. Per-record steps are fused, and each stateful step is a node."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from anabranch import operations
from anabranch.base.errors import UsageError
from anabranch.connectors.items import Items
from anabranch.connectors.sink import Sink, divert_of
from anabranch.connectors.source import Source
from anabranch.engines.live import counting, joining, keyed, timed, whole
from anabranch.engines.live.chain import Chain, DivertingCall, EarlyLimit, Unreadable
from anabranch.engines.live.history import History
from anabranch.engines.live.identity import KINDS, functions_and_parts
from anabranch.flows.gathering import DivertLimit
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
from anabranch.streams.planning.screening import by_time_and_key
from anabranch.streams.planning.whole_plans import segments
from anabranch.streams.running import terminals
from anabranch.streams.time.windows import Grid

_ADD_A_WINDOW = "Add a window first: .window(ab.tumbling(seconds=60), time=...)"
_CALLS_IN_A_BATCH = 4000
"""Each batch of calls takes several promises, so these are larger than others."""


class CompiledPart(NamedTuple):
    """Where compiling stands: records leave `ends`, and have yet to pass `steps`."""

    ends: tuple[Node, ...]
    sources: tuple[str, ...]
    endless: bool
    single: bool
    """Whether all its records pass through one worker."""
    in_reader: bool = False
    """Whether that is the reader of its one source."""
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
    def __init__(self, engine: Engine, name: str, readers: int | None, history: History) -> None:
        self._history = history
        self.flow, self._engine, self._readers = Workflow(name), engine, readers
        self.functions: list[tuple[Label, Any]] = []
        self.reached_limits: list[str] = []
        """Those that had ended their sources under store format 1."""
        self._limits = 0
        self._outputs: list[_PendingSink] = []
        self._limited: dict[plan.Divert, tuple[Label, list[Node]]] = {}

    def compile(self, whole_plan: Plan, inherited: Engine | None = None) -> CompiledPart:
        cut, readers = self._batch_steps(whole_plan, inherited), self._readers
        for segment in segments(whole_plan, inherited):
            if segment.engine == self._engine:  # perhaps another object, with its own readers=
                readers = getattr(segment.engine, "readers", readers)
        part = self._source(whole_plan._replace(steps=whole_plan.steps[:cut]), inherited, readers)
        return self._follow(part, whole_plan.steps[cut:])

    def write(
        self, part: CompiledPart, sink: Any, label: Label, name: str | None, kind: str = "sink"
    ) -> None:
        self._output(sink, label, kind, name).extend(self._fused(part).ends)

    def finish(self, stand_in: Callable[[Any], Any] = keyed.same) -> Workflow:
        """Add the sinks, or what stands in for them."""
        added: list[Node] = []
        while True:  # a sink's own on_error adds to both lists
            while self._limited:
                to = next(iter(self._limited))
                label, ends = self._limited.pop(to)
                counter = self._node(DivertLimit(to), label, ends)
                self._output(to.sink, label, "diverted", None).append(counter)
            if len(added) == len(self._outputs):
                break
            for sink, label, kind, name, _ in self._outputs[len(added) :]:
                added.append(node := self.flow.add_sink(sink := stand_in(sink), name, kind))
                self.flow.specs[node.name].line = label.line
                if on_error := divert_of(sink):
                    self._divert(on_error, label).append(node["diverted"])
        for output, node in zip(self._outputs, added, strict=True):
            _ = output.ends >> node
        return self.flow

    # Sources

    def _batch_steps(self, whole_plan: Plan, inherited: Engine | None) -> int:
        """Count the steps that run on other engines first. Those that name no engine do so only
        as far as their input is bounded."""
        cut = 0
        for engine, named, start, stop in segments(whole_plan, inherited):
            if engine is not self._engine and not self._is_merged(engine, whole_plan):
                while not named and stop > start and _reads_endless(whole_plan, stop):
                    stop -= 1
                cut = stop if stop > start else cut
        return cut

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
        scanned = source is head.source and not source.polled
        readers = readers if scanned or source.spreads else None
        node = self.flow.source(source, name=head.name, readers=readers)
        self.flow.specs[node.name].line = head.label.line
        if on_error is not None:
            entries = self._node(Unreadable(head.label), head.label, [node["unreadable"]])
            self._divert(on_error, head.label).append(entries)
        single = readers == 1 or (readers is None and not source.spreads)
        stored = self._history.layouts.get(node.name)
        if stored is not None and stored.readers:  # their number cannot change
            single = len(stored.readers) == 1
        endless = source.endless is not False
        return CompiledPart((node,), (node.name,), endless, single, single)

    def _after(self, first: CompiledPart, then: CompiledPart) -> None:
        for name in then.sources:
            self.flow.specs[name].after += tuple(node.name for node in first.ends)

    # Steps

    def _follow(self, part: CompiledPart, steps: Sequence[plan.Step]) -> CompiledPart:
        for step in steps:
            self.functions += [(step.label, f) for f in vars(step).values() if callable(f)]
            if isinstance(step, plan.WindowedStep | plan.StatefulMapStep):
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
            case plan.StatefulMapStep(clock=plan.TimeSpec(time=when) as clock) if when:
                return self._timed(timed.OrderedMap(step), step, [(part, clock, step.key)])
            case plan.StatefulMapStep():
                kind = keyed.StatefulMap if step.ttl is None else keyed.ExpiringMap
                return self._stateful(kind(step), step, part)
            case RecordStep():
                if isinstance(step, plan.MapBatchesStep) and not part.steps:
                    for node in part.ends:
                        self.flow.specs[node.name].unit = step.size
                return part._replace(steps=(*part.steps, step))
            case plan.CallStep():
                for name in () if part.in_branch else part.sources:
                    self.flow.specs[name].batch_size = _CALLS_IN_A_BATCH
                return self._stateful(DivertingCall(step), step, part)
            case plan.WindowedStep():
                window = (
                    timed.GridWindows if isinstance(step.windows, Grid) else timed.SessionWindows
                )
                return self._timed(window(step), step, [(part, step.clock, step.key)])
            case plan.CollectStep():
                return self._collect(_bounded(part, label, f"{_ADD_A_WINDOW}.group_by(...)."), step)
            case plan.DistinctStep():
                return self._stateful(keyed.Distinct(step.key), step, part)
            case plan.SortedStep():
                advice = f"{_ADD_A_WINDOW}.collect_to_stream(c.to_list()), and sort each list."
                return self._stateful(whole.Sort(step), step, _bounded(part, label, advice))
            case plan.RepartitionStep():
                return self._repartition(part, step)
            case plan.SkipStep():
                return self._skip(part, step)
            case plan.LimitStep():
                return self._limit(part, step)
            case plan.ConcatStep():
                first = self._fused(_bounded(part, label, "Put the stream that ends first."))
                then = self._fused(self.compile(step.other, self._engine))
                self._after(first, then)
                return CompiledPart(
                    first.ends + then.ends,
                    first.sources + then.sources,
                    then.endless,
                    single=False,
                    in_branch=part.in_branch,
                )
            case plan.JoinStep():
                return self._join(part, step, self._fused(self.compile(step.other, self._engine)))
            case plan.TeeStep():
                part = self._fused(part)
                branch = self._follow(part._replace(in_branch=True), step.branch.steps)
                self.write(branch, step.sink, label, step.name, "tee")
                return part
        raise AssertionError(step)

    def _collect(self, part: CompiledPart, step: plan.CollectStep) -> CompiledPart:
        collector = step.collector
        if isinstance(collector, ByKeyCollector) and not step.whole:
            return self._stateful(keyed.GroupBy(collector.key, collector.downstream), step, part)
        states = self._fused(part, step.label, collector=collector)
        return self._stateful(whole.Collect(collector), replace(step, strategy=None), states)

    def _repartition(self, part: CompiledPart, step: plan.RepartitionStep) -> CompiledPart:
        """On endless input it deals records out as they come. On bounded input it waits for all."""
        dealing = self._history.node(self.flow.next_name("identity"), part.sources)
        waiting = self._history.node(self.flow.next_name("repartition"), part.sources)
        was_dealing = dealing is not None and dealing.strategy == "RepartitionedOutput"
        if waiting is None and (part.endless or was_dealing):
            step = replace(step, strategy=RepartitionedOutput(step.count))
            return self._stateful(Identity(), step, part)
        return self._stateful(whole.Repartition(step.count, part.endless), step, part)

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
            part = self._fused(part, step.label, limit=early)
        part = self._counted(limit, step, part)
        self.flow.specs[name].ends_sources = limit.ends_sources
        return part._replace(endless=part.endless and part.in_branch)

    def _counted(self, operation: Operation, step: plan.Step, part: CompiledPart) -> CompiledPart:
        name = step.name or self.flow.next_name(KINDS[type(operation)])
        stored = self._history.layouts.get(name)
        own_worker = not part.in_reader or bool(stored and stored.counted_by and stored.workers)
        strategy = counting.Counting(own_worker)
        counted = self._stateful(operation, replace(step, strategy=strategy), part)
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
        node = self._node(Identity(), label, self._fused(part).ends, strategy=Single())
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
            keys = step.left_key, step.right_key
            sides = list(zip((left, right), step.clocks, keys, strict=True))
            return self._timed(joining.TimedJoin(step), step, sides)
        operation: Operation
        keyed_by_default = step.strategy is None or type(step.strategy) is Keyed
        name = step.name or self.flow.next_name("join")
        stored = self._history.node(name, left.sources + right.sources)
        kept_both_sides = stored is not None and stored.shape != joining.TableJoin.shape
        if isinstance(step, plan.LookupStep):
            operation = joining.Lookup(step)
        elif step.how == "inner" and (right.endless or kept_both_sides or not keyed_by_default):
            return self._stateful(operations.Join(step.left_key, step.right_key), step, left, right)
        else:
            advice = "Bound it in time, with within=60 and time=..., or use lookup."
            operation = joining.TableJoin(step)
            for side in (right, left) if step.how in ("right", "outer") else (right,):
                _bounded(side, step.label, advice)
        self._after(right, left)
        joined = self._stateful(operation, step, left, right)
        if isinstance(step, plan.LookupStep):
            self.flow.specs[joined.ends[0].name].tables = ("right",)
        return joined

    def _timed(self, operation: Operation, step: plan.Step, sides: list[Any]) -> CompiledPart:
        windows = step.windows if isinstance(step, plan.WindowedStep) else None
        stamped, stampers = [], []
        for part, clock, key in sides:
            self.functions += [(step.label, clock.time)]
            stampers.append(
                self._node(timed.Stamp(clock, key, windows), step.label, self._fused(part).ends)
            )
            stamped.append(part._replace(ends=(stampers[-1],), steps=()))
        result = self._stateful(operation, step, *stamped)
        if (late := sides[0][1].late) is not None:
            ends = [(node.whole or node)["late"] for node in (*stampers, *result.ends)]
            self._output(late, step.label, "late", None).extend(ends)
        return result

    def _stateful(
        self, operation: Operation, step: plan.Step, *parts: CompiledPart
    ) -> CompiledPart:
        inputs = [self._fused(part).ends for part in parts]
        node = self._node(operation, step.label, *inputs, strategy=step.strategy, name=step.name)
        if on_error := getattr(step, "on_error", None):
            self._divert(on_error, step.label).append(node[on_error.id])
        spec = self.flow.specs[node.name]
        spec.functions, spec.state_parts = functions_and_parts(step, self._sides(parts, inputs))
        first, roles = parts[0], spec.strategy.roles
        return CompiledPart(
            ends=(node["out"],),
            sources=tuple(name for part in parts for name in part.sources),
            endless=any(part.endless for part in parts),
            single=(spec.strategy.workers == 1 and len(roles) == 1) if roles else first.single,
            in_reader=first.in_reader and not roles,
            in_branch=first.in_branch,
        )

    def _sides(self, parts: Sequence[CompiledPart], inputs: list[tuple[Node, ...]]) -> list[Any]:
        """Say what tells the sides of a join apart: their sources, and their last steps."""
        if len(parts) < 2:
            return []
        sides: list[Any] = [frozenset(part.sources) for part in parts]
        for index, ends in enumerate(inputs):
            last = self.flow.specs[ends[0].name].operation
            is_chain = isinstance(last, Chain)
            sides.append(tuple(step.function for step in last.steps) if is_chain else index)
        return sides

    def _fused(self, part: CompiledPart, label: Label | None = None, **ending: Any) -> CompiledPart:
        if not part.steps and not ending:
            return part
        chain = Chain(part.steps, label or part.steps[-1].label, **ending)
        node = self._node(chain, part.steps[0].label if part.steps else chain.label, part.ends)
        self.flow.specs[node.name].label = " -> ".join(
            dict.fromkeys(x.text for x in [*(step.label for step in part.steps), chain.label])
        )
        for port, to in chain.diverts.items():
            self._divert(to, chain.label).append(node[port])
        return part._replace(ends=(node["out"],), steps=())

    def _node(
        self,
        operation: Operation,
        label: Label,
        *inputs: Sequence[Node],
        strategy: Strategy | None = None,
        name: str | None = None,
    ) -> Node:
        node = self.flow.add_operation(operation, KINDS[type(operation)], strategy, name)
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


def _bounded(part: CompiledPart, label: Label, advice: str) -> CompiledPart:
    if part.endless:
        raise UsageError(f"The step {label} waits for the end of an input that has none.\n{advice}")
    return part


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

"""Add a live job's nodes to its workflow: fused steps, stateful ones, and sinks."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from anabranch.connectors.sink import Sink, divert_of
from anabranch.connectors.source import Source
from anabranch.engines.live import keyed, stamping
from anabranch.engines.live.calling import Queued
from anabranch.engines.live.chain import Chain
from anabranch.engines.live.columns.shortcut import ColumnShortcut
from anabranch.engines.live.counting import Counting
from anabranch.engines.live.diverting import Unreadable, divert_unsendable
from anabranch.engines.live.identity import KINDS, functions_and_parts
from anabranch.flows.gathering import DivertLimit, Whole
from anabranch.flows.operation import Identity, Operation
from anabranch.flows.strategy import Single, Strategy
from anabranch.flows.workflow import Node, Workflow
from anabranch.strategies import Keyed
from anabranch.streams import plan
from anabranch.streams.plan import Label, RecordStep
from anabranch.streams.planning import column_mode
from anabranch.streams.planning.screening import is_screening

_PURE = (Identity, Unreadable, stamping.AddKey, stamping.Stamp, stamping.WatchTime)
_PURE_ROUTING = (Keyed, Single, Whole, Counting, Queued)


class CompiledPart(NamedTuple):
    """A stream compiled so far. Its records leave the nodes `ends`. The per-record `steps` come
    next, and have no node yet."""

    ends: tuple[Node, ...]
    sources: tuple[str, ...]
    endless: bool
    single: bool
    """Whether all its records pass through one worker."""
    in_reader: bool = False
    """Whether that worker is the reader of its one source."""
    steps: tuple[RecordStep, ...] = ()
    in_branch: bool = False
    late: Sink[Any] | None = None
    """The `late=` of its `with_time`."""


class _PendingSink(NamedTuple):
    """A sink that `finish` will add, and the nodes that lead to it."""

    sink: Any
    label: Label
    kind: str
    name: str | None
    ends: list[Node]


class NodeBuilder:
    def __init__(self, name: str) -> None:
        self.flow = Workflow(name)
        self.functions: list[tuple[Label, Any]] = []
        self.text_sources: list[str] = []
        """The sources whose text other hosts could parse."""
        self._outputs: list[_PendingSink] = []
        self._limited: dict[plan.Divert, tuple[Label, list[Node]]] = {}

    def write(
        self, part: CompiledPart, sink: Any, label: Label, name: str | None, kind: str = "sink"
    ) -> None:
        self.output(sink, label, kind, name).extend(self.fused(part).ends)

    def finish(self, stand_in: Callable[[Any], Any] = keyed.same) -> Workflow:
        """Add the sinks, or what stands in for them."""
        added: list[Node] = []
        while True:  # a sink's own on_error adds to both lists
            while self._limited:
                to = next(iter(self._limited))
                label, ends = self._limited.pop(to)
                counter = self.node(DivertLimit(to), label, ends)
                self.output(to.sink, label, "diverted", None).append(counter)
            if len(added) == len(self._outputs):
                break
            for sink, label, kind, name, _ in self._outputs[len(added) :]:
                added.append(node := self.flow.add_sink(sink := stand_in(sink), name, kind))
                self.flow.specs[node.name].line = label.line
                if on_error := divert_of(sink):
                    self.divert(on_error, label).append(node["diverted"])
        for output, node in zip(self._outputs, added, strict=True):
            _ = output.ends >> node
        for name in self.text_sources:
            self.flow.specs[name].is_shared = self._is_pure_after(name)
        for name, spec in self.flow.specs.items():
            if spec.source and _has_columns_in_text(spec.source) and not column_mode.why_off():
                spec.text_shortcut = ColumnShortcut(name, column_mode.setting() == "always")
        return self.flow

    def _is_pure_after(self, name: str) -> bool:
        """Does a reader do nothing with the node's records but compute, route and encode?"""
        for link in self.flow.links:
            if link.source != name:
                continue
            spec = self.flow.specs[link.target]
            if spec.strategy.roles:
                is_pure = type(spec.strategy) in _PURE_ROUTING
            else:
                is_pure = _is_pure(spec.operation) and self._is_pure_after(link.target)
            if not is_pure:
                return False
        return True

    def stateful(self, operation: Operation, step: plan.Step, *parts: CompiledPart) -> CompiledPart:
        """Add the node of a step that cannot be fused, with one part for each of its inputs."""
        inputs = [self.fused(part).ends for part in parts]
        node = self.node(operation, step.label, *inputs, strategy=step.strategy, name=step.name)
        spec = self.flow.specs[node.name]
        before = self.flow.specs[inputs[0][0].name].operation
        is_wrapped = step.timed or isinstance(before, stamping.AddKey | stamping.Stamp)
        if on_error := getattr(step, "on_error", None):
            self.divert(on_error, step.label).append(node[on_error.id])
            spec.on_unsendable = partial(divert_unsendable, step, is_wrapped)
        spec.takes_wrapped = is_wrapped
        spec.functions, spec.state_parts = functions_and_parts(step, self._sides(parts, inputs))
        spec.takes_timed = step.timed and not operation.inherits_time
        first, roles = parts[0], spec.strategy.roles
        return CompiledPart(
            ends=(node["out"],),
            sources=tuple(name for part in parts for name in part.sources),
            endless=any(part.endless for part in parts),
            single=(spec.strategy.workers == 1 and len(roles) == 1) if roles else first.single,
            in_reader=first.in_reader and not roles,
            in_branch=first.in_branch,
            late=next(filter(None, (part.late for part in parts)), None),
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

    def fused(self, part: CompiledPart, label: Label | None = None, **ending: Any) -> CompiledPart:
        """Add the part's `steps` as one `Chain`. `ending` is that chain's collector or limit."""
        if not part.steps and not ending:
            return part
        chain = Chain(part.steps, label or part.steps[-1].label, **ending)
        node = self.node(chain, part.steps[0].label if part.steps else chain.label, part.ends)
        labels = [*(step.label for step in part.steps), chain.label]
        shown = [own.text for own in labels if own.is_shown] or ["time"]
        self.flow.specs[node.name].label = " -> ".join(dict.fromkeys(shown))
        for port, to in chain.diverts.items():
            self.divert(to, chain.label).append(node[port])
        return part._replace(ends=(node["out"],), steps=())

    def node(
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

    def divert(self, to: plan.Divert, label: Label) -> list[Node]:
        """Give the list to which the nodes that divert there are added."""
        if to.limit is None:
            return self.output(to.sink, label, "diverted", None)
        return self._limited.setdefault(to, (label, []))[1]

    def output(self, sink: Any, label: Label, kind: str, name: str | None) -> list[Node]:
        """Give the list of the nodes that lead to this sink, for the caller to add to."""
        for other in self._outputs:
            if kind == other.kind != "tee" and _place(other.sink) == _place(sink):
                return other.ends
        self._outputs.append(output := _PendingSink(sink, label, kind, name, []))
        return output.ends


def _has_columns_in_text(source: Source[Any]) -> bool:
    kind = type(source)
    has_text = kind.text_batches is not Source.text_batches
    return has_text and kind.column_reader is not Source.column_reader


def _is_pure(operation: Operation) -> bool:
    """The user's functions are assumed to be pure, except the one given to `peek`."""
    if isinstance(operation, Chain):
        peeks = (s for s in operation.steps if isinstance(s, plan.PeekStep) and not is_screening(s))
        return operation.limit is None and not any(peeks)
    return type(operation) in _PURE


def _place(sink: Any) -> Hashable:
    return (type(sink), sink.destination) if isinstance(sink, Sink) else id(sink)

"""Build a graph of nodes. Nothing runs until it is deployed."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.base.usercode import calling_line
from anabranch.connectors.sink import Appender, Sink, divert_of
from anabranch.connectors.source import Source
from anabranch.flows.deploying.deployment import deploy
from anabranch.flows.drawing import to_dot, to_svg
from anabranch.flows.gathering import DivertLimit
from anabranch.flows.job import Job
from anabranch.flows.nodes import SIDE_PORTS, Link, NodeSpec
from anabranch.flows.operation import Identity, Operation
from anabranch.flows.plan import NodePlan, plan_of
from anabranch.flows.strategy import MAX_WORKERS, Local, Single, Strategy
from anabranch.vats.owner import Owner

MAX_NAME = 200


class Node:
    """`a >> b` links two nodes, and `node["left"]` picks a port. Either side may be a list."""

    def __init__(
        self,
        flow: "Workflow",
        name: str,
        inputs: dict[str, tuple[str, str]],
        outputs: dict[str, tuple[str, str]],
        whole: "Node | None" = None,
    ) -> None:
        self.name = name
        self.flow, self.ports, self.whole = flow, {"input": inputs, "output": outputs}, whole

    def __repr__(self) -> str:
        return f"<Node {self.name!r}>"

    def __getitem__(self, port: str) -> "Node":
        inputs, outputs = ({port: p[port]} if port in p else {} for p in self.ports.values())
        if not inputs and not outputs:
            known = "; ".join(f"{s}s: {', '.join(p) or 'none'}" for s, p in self.ports.items())
            raise UsageError(
                f"{calling_line()}: node {self.name!r} has no port {port!r} ({known})."
            )
        return Node(self.flow, self.name, inputs, outputs, self)

    def __rshift__(self, other: Any) -> Any:
        if isinstance(other, list | tuple):
            return [self >> node for node in other]
        if not isinstance(other, Node):
            raise UsageError(
                f"{calling_line()}: node {self.name!r} can be linked only to a node, not to "
                f"{other!r:.60}.\nMake one with flow.node(operation) or flow.sink(sink)."
            )
        if other.flow is not self.flow:
            raise UsageError(
                f"{calling_line()}: nodes {self.name!r} and {other.name!r} are in different "
                "workflows.\nTo use one workflow in another: outer.node(inner)."
            )
        self.flow.link(Link(*self.only_port("output"), *other.only_port("input")))
        return other.whole or other

    def __rrshift__(self, others: Sequence["Node"]) -> "Node":
        if not isinstance(others, list | tuple) or not all(isinstance(n, Node) for n in others):
            return NotImplemented
        for other in others:
            _ = other >> self
        return self.whole or self

    def only_port(self, side: str) -> tuple[str, str]:
        ports = self.ports[side]
        ports = {port: end for port, end in ports.items() if port not in SIDE_PORTS} or ports
        if len(ports) == 1:
            return next(iter(ports.values()))
        choices = " or ".join(f"node[{port!r}]" for port in ports)
        why = f"has several {side}s. Pick one: {choices}" if ports else f"has no {side} here"
        raise UsageError(f"{calling_line()}: node {self.name!r} {why}.")


class Workflow:
    """A graph without cycles. Its name identifies its job in a store."""

    def __init__(self, name: str) -> None:
        self.name = check_name(name, "A workflow")
        self.specs: dict[str, NodeSpec] = {}
        self.links: list[Link] = []
        self.ports: dict[str, dict[str, str]] = {"input": {}, "output": {}}
        self._taken: set[str] = set()
        self._diverted: dict[object, tuple[Sink[Any], Node]] = {}
        """It keeps each sink alive, since a destination may be the sink's `id`."""

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r} of {len(self.specs)} nodes>"

    def node(
        self,
        operation: "Operation | Workflow",
        *,
        strategy: Strategy | None = None,
        name: str | None = None,
    ) -> Node:
        """Add an operation, or a copy of another workflow, whose ports become the node's."""
        if isinstance(operation, Workflow):
            if strategy is not None:
                raise UsageError(f"{calling_line()}: a workflow's nodes have their own strategies.")
            return self._nest(operation, name)
        if not isinstance(operation, Operation):
            raise UsageError(
                f"{calling_line()}: a node takes an instance of ab.Operation, such as "
                f"ops.Map(function) or Rate(), not {operation!r:.60}."
            )
        return self.add_operation(operation, type(operation).__name__.lower(), strategy, name)

    def add_operation(
        self, operation: Operation, kind: str, strategy: Strategy | None, name: str | None
    ) -> Node:
        """Add an operation whose node, unless it has a name, is named after `kind`."""
        label = type(operation).__name__
        ins, outs = (_check_ports(label, side, operation) for side in ("inputs", "outputs"))
        strategy = strategy or operation.strategy
        return self._add(name, kind, copy.copy(operation), strategy, ins, outs, label)

    def source(
        self,
        source: Source[Any],
        *,
        name: str | None = None,
        strategy: Strategy | None = None,
        readers: int | None = None,
        batch_size: int = 1000,
        after: Iterable[Node] = (),
    ) -> Node:
        """Add a source. Its `readers` share its files, and its strategy routes what they read.

        It starts when the nodes `after` have finished, or if they are endless, have caught up.
        A record that cannot be read pauses the job, unless the port "unreadable" is linked.
        """
        if not isinstance(source, Source):
            raise UsageError(
                f"{calling_line()}: a source is one of anabranch.sources, such as "
                f"sources.items(list) or sources.jsonl(path), not {source!r:.60}."
            )
        require_count("readers", 1 if readers is None else readers, 1, MAX_WORKERS)
        require_count("batch_size", batch_size, 1)
        awaited = [after] if isinstance(after, Node) else list(after)
        if not all(
            isinstance(n, Node) and n.flow is self and n.name in self.specs for n in awaited
        ):
            raise UsageError(f"{calling_line()}: after= takes nodes of this workflow.")
        extras = {"source": source, "readers": readers or 0, "batch_size": batch_size}
        extras["after"] = tuple(node.name for node in awaited)
        node = self._add(name, "source", Identity(), strategy, (), ("out",), str(source), **extras)
        node.ports["output"]["unreadable"] = node.name, "unreadable"
        return node

    def sink(
        self,
        sink: Sink[Any] | Appender[Any],
        *,
        name: str | None = None,
        strategy: Strategy | None = None,
        kind: str = "sink",
    ) -> Node:
        """Add a sink, by default named after `kind`. Each worker with records writes apart."""
        node = self.add_sink(sink, name, kind, strategy)
        if on_error := divert_of(sink):
            last = node["diverted"]
            if on_error.limit is not None:
                last = last >> self.node(DivertLimit(on_error))
            _ = last >> self._sink_for_diverted(on_error.sink)
        return Node(self, node.name, node.ports["input"], {})

    def _sink_for_diverted(self, sink: Sink[Any]) -> Node:
        place = type(sink), sink.destination
        if place not in self._diverted:
            self._diverted[place] = sink, self.sink(sink, kind="diverted")
        return self._diverted[place][1]

    def add_sink(
        self, sink: Any, name: str | None, kind: str, strategy: Strategy | None = None
    ) -> Node:
        """Add a sink's node alone. The records that it refuses leave by the port "diverted"."""
        if not isinstance(sink, Sink | Appender):
            raise UsageError(
                f"{calling_line()}: a sink is one of anabranch.sinks, such as sinks.jsonl(path), "
                f"not {sink!r:.60}."
            )
        appender = sink if isinstance(sink, Appender) else sink.appender()
        label = str(sink) if isinstance(sink, Sink) else type(sink).__name__
        strategy = strategy or (Single() if appender.single else None)
        node = self._add(name, kind, Identity(), strategy, ("in",), (), label, appender=appender)
        node.ports["output"]["diverted"] = node.name, "diverted"
        return node

    def input(self, port: str = "in") -> Node:
        """For a workflow that is used as a node: give the node that is one of its inputs."""
        return self._port("input", port)

    def output(self, port: str = "out") -> Node:
        """For a workflow that is used as a node: give the node that is one of its outputs."""
        return self._port("output", port)

    def deploy(self, cluster: Owner, *, drop: Iterable[str] = ()) -> Job:
        """Start the job, or go on with the one of this name, matching its nodes by name.

        `drop` names the stored nodes that are gone for good, with their state.
        """
        return deploy(self.name, self.plan(), cluster, drop, Job)

    def plan(self) -> NodePlan:
        """Check the graph as a whole, and give its nodes in order."""
        if not self.specs:
            raise UsageError(
                f"The workflow {self.name!r} has no nodes. Start with flow.source(...)."
            )
        return plan_of(self.specs, self.links)

    def to_dot(self) -> str:
        """Give the graph in Graphviz's language."""
        return to_dot(self.name, self.specs, self.links)

    def _repr_svg_(self) -> str:
        return to_svg(self.specs, self.links)

    def _add(
        self,
        name: str | None,
        kind: str,
        operation: Operation,
        strategy: Strategy | None,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        label: str,
        **extras: Any,
    ) -> Node:
        if not isinstance(strategy := strategy or Local(), Strategy):
            raise UsageError(
                f"{calling_line()}: strategy must be an instance, such as strategies.Keyed(), "
                f"not {strategy!r:.60}."
            )
        chosen = self._take_name(name, kind)
        own = (operation, strategy, inputs, outputs, label)
        self.specs[chosen] = NodeSpec(
            chosen, kind, name is not None, calling_line(), *own, **extras
        )
        ins, outs = ({port: (chosen, port) for port in ports} for ports in (inputs, outputs))
        return Node(self, chosen, ins, outs)

    def next_name(self, kind: str) -> str:
        """Give the name that the next unnamed node of this kind will get."""
        names = (kind if n == 1 else f"{kind}-{n}" for n in range(1, len(self._taken) + 2))
        return next(name for name in names if name not in self._taken)

    def _take_name(self, name: str | None, kind: str) -> str:
        if name is None:
            name = self.next_name(kind)
        elif check_name(name, "A node") in self._taken:
            raise UsageError(f"{calling_line()}: there is already a node named {name!r}.")
        self._taken.add(name)
        return name

    def _port(self, side: str, port: str) -> Node:
        if port not in self.ports[side]:
            node = self._add(f"{side} {port}", side, Identity(), None, ("in",), ("out",), side)
            self.ports[side][port] = node.name
        name = self.ports[side][port]
        if side == "input":
            return Node(self, name, {}, {"out": (name, "out")})
        return Node(self, name, {"in": (name, "in")}, {})

    def _nest(self, inner: "Workflow", name: str | None) -> Node:
        chosen = self._take_name(name, inner.name)
        renamed = {old: self._take_name(f"{chosen}/{old}", "") for old in list(inner.specs)}
        for old, new in renamed.items():
            spec = inner.specs[old]
            prefix = inner.name if name is None else chosen
            kind = f"{prefix}/{old if spec.named else spec.kind}"
            named, after = spec.named and bool(name), tuple(map(renamed.__getitem__, spec.after))
            self.specs[new] = replace(spec, name=new, kind=kind, named=named, after=after)
        for link in list(inner.links):
            self.links.append(
                link._replace(source=renamed[link.source], target=renamed[link.target])
            )
        ins, outs = (
            {port: (renamed[node], own) for port, node in inner.ports[side].items()}
            for side, own in (("input", "in"), ("output", "out"))
        )
        return Node(self, chosen, ins, outs)

    def link(self, link: Link) -> None:
        pair = f"{link.source!r} >> {link.target!r}"
        if link in self.links:
            raise UsageError(
                f"{calling_line()}: {pair} is linked twice, which would repeat records."
            )
        reached = [link.target]
        for node in reached:
            reached += {x.target for x in self.links if x.source == node}.difference(reached)
        if link.source in reached:
            raise UsageError(
                f"{calling_line()}: {pair} would close a cycle, and a workflow has none.\n"
                "The workers of one node may talk in cycles: write a strategy, or use vats."
            )
        self.links.append(link)


def check_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise UsageError(
            f"{what}'s name is 1 to {MAX_NAME} printable characters, not {name!r:.60}."
        )
    return name


def _check_ports(kind: str, side: str, operation: Operation) -> tuple[str, ...]:
    ports = getattr(operation, side)
    names = isinstance(ports, tuple | list) and all(isinstance(port, str) for port in ports)
    if not names or len(set(ports)) < len(ports) or not (ports or side == "outputs"):
        raise UsageError(
            f'{calling_line()}: {kind}.{side} must be a tuple of names, such as ("one",), '
            f"not {ports!r:.60}."
        )
    return tuple(ports)

"""What a deployment supplies to its workers: the code of each node, and where its workers are."""

import pickle
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anabranch.connectors.following import Share
from anabranch.connectors.source import Source, Track
from anabranch.flows.layout import Layout
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.runtime.pacing import Cost
from anabranch.vats.local_classes import LocalClass
from anabranch.vats.references import Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import CodeName, supplied


class Route(NamedTuple):
    """Where a node's workers are. One that is newer than the supplied code is kept in the vats."""

    version: int
    deployment: bytes
    count: int  # type: ignore[assignment]
    workers: dict[int, Ref[Any]]
    generation: int

    @classmethod
    def of(cls, layout: Layout, refs: Mapping[int, Ref[Any]]) -> "Route":
        workers = {
            worker.number: refs[worker.number] for worker in (*layout.workers, *layout.joining)
        }
        generation = min(workers, default=-1) if layout.generation is None else layout.generation
        return cls(layout.version, layout.deployment, layout.count, workers, generation)


Routes = Mapping[str, Route]


@dataclass
class DeployedNode:
    spec: NodeSpec
    deployment: Any
    count: int
    workers: dict[int, Ref[Any]]
    generation: int
    """Changes when the node gets new workers, so that senders forget how they routed to it."""
    addresses: dict[str, str]
    """For each input: where its batches wait. See `backlog.py`."""
    version: int = 0
    costs: dict[str, Cost] = field(default_factory=dict)
    """In a host: what each hook has cost lately."""
    rerouted: "list[tuple[Route, DeployedNode]]" = field(default_factory=list)
    """In a host: its copies for the last few routes. A turn that was undone may have left one, so
    a version does not identify it."""

    def routed(self, route: Route) -> "DeployedNode":
        if route.version <= self.version:
            return self
        for known, node in self.rerouted:
            if known == route:
                return node
        fields = route._asdict() | {"deployment": pickle.loads(route.deployment)}
        node = replace(self, **fields, rerouted=[])
        self.rerouted = [(route, node), *self.rerouted[:2]]
        return node


class JobCode(NamedTuple):
    nodes: dict[str, DeployedNode]
    number: int
    """Counts the job's deployments."""
    next_worker: int
    controller: Ref[Any]
    classes: list[LocalClass]

    def routed(self, routes: Routes) -> "JobCode":
        if not routes:
            return self
        nodes = self.nodes
        newer = {name: nodes[name].routed(route) for name, route in routes.items() if name in nodes}
        return self._replace(nodes=nodes | newer)

    def at(self, address: str) -> tuple[DeployedNode, str | None] | None:
        """Give the node and the input that have this address. A worker's own is its node's name."""
        if address in self.nodes:
            return self.nodes[address], None
        inputs = (
            (node, *entry) for node in self.nodes.values() for entry in node.addresses.items()
        )
        return next(((node, port) for node, port, own in inputs if own == address), None)


@dataclass
class ReaderInput:
    """A reader's share. It is supplied apart, since it may hold the records themselves."""

    source: Source[Any]
    tracks: list[tuple[Hashable, Track]]
    read_mode: str
    share: Share
    patience: float
    is_shared: bool
    """Whether other hosts may help it."""
    open: list[tuple[int, Any]] = field(default_factory=list)
    """In a host: its follower while no effect is using it, and the fetch that comes next."""
    interrupted: int = 0
    """In a host: the last fetch that has been asked to answer, even if it has no news."""


def supply_name(job: str) -> CodeName:
    return (f"The workflow {job!r}",)


def reading_name(job: str, reader: int) -> CodeName:
    return (*supply_name(job), str(reader))


def attempt_of(job: str) -> Hashable:
    """In a turn: give a value that changes when the job is deployed, or the vat is resumed.

    An effect's error pauses the job if this is as it was when the effect began. Otherwise the cause
    may have been mended, and the effect is run again.
    """
    host = thread.scope.host
    return supplied(supply_name(job)).number, host.incarnation.epoch, host.resumes[thread.scope.id]

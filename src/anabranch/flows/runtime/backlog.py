"""The batches that one node has put off in one worker, and the bytes that it has in flight.

A node puts a batch off when its turn has run for too long, or while too much of its output is in
flight. Later batches then wait behind that one, so their order holds. A node waits only for the
nodes after it, so no two can wait for each other.

Nodes without workers may be added, removed or renamed between deployments. So a backlog is not kept
under its node's name, but under its *address*: the way there from a source or a node with workers.
"""

import enum
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from anabranch.base import stored
from anabranch.base.errors import ShippingError
from anabranch.connectors.source import SourceBatch
from anabranch.flows.nodes import NodePlan
from anabranch.vats.containers import List
from anabranch.vats.core.names import unpack
from anabranch.vats.references import Ref
from anabranch.vats.scope import Pickler, thread


class PutOff(NamedTuple):
    hook: str
    port: str | None
    origin: Hashable
    records: bytes
    places: bytes
    resolver: Ref[Any]
    is_suspect: bool
    """Whether the host has died in a turn that it was part of. Then it is one record."""

    def batch(self) -> SourceBatch:
        return SourceBatch(unpack(self.records, thread.scope), thread.scope.loads(self.places))


class Backlog:
    def __init__(self) -> None:
        self.batches: List[PutOff] = List()
        self.bytes_in_flight = 0
        self.is_called = False
        """Whether a message to go on with it is on its way."""


def addresses(plan: NodePlan) -> dict[str, dict[str, str]]:
    """For each node and each of its inputs, give the address. Each node follows those before it."""
    found: dict[str, dict[str, str]] = {name: {} for name in plan}
    for name, spec in plan.items():
        way = repr(name)
        if not (spec.source or spec.strategy.roles):
            way = f"{next(iter(found[name].values()))} {spec.kind}"
        for port, links in spec.links.items():
            # A port that diverts has a new name at each deployment.
            shown = "diverted" if re.fullmatch("[0-9a-f]{16}", port) else port
            for number, (target, input) in enumerate(links, 1):
                address = f"{way} > {shown} {number}/{len(links)}"
                while any(address in own.values() for own in found.values()):
                    address += "+"
                found[target].setdefault(input, address)
    return found


class FaithfulPickler(Pickler):
    """Refuses what a copy could not stand in for, such as a marker that a step tests with `is`.

    Records pass between the nodes of one turn without being copied, and may rely on that.
    """

    def reducer_override(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if kind.__eq__ is object.__eq__ and not isinstance(thing, _NAMED):
            raise ShippingError(f"A {kind.__qualname__} equals only itself.")
        return super().reducer_override(thing)


_NAMED = (*stored.PICKLED_BY_NAME, enum.Enum)

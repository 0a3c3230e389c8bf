"""What a deployment supplies to its workers: the code of each node, and where its workers are."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.connectors.following import Share
from anabranch.connectors.source import Source, Track
from anabranch.flows.workflow import Step
from anabranch.vats.nicknames import Nickname
from anabranch.vats.references import Ref
from anabranch.vats.supplies import Name


@dataclass
class Deployed:
    step: Step
    deployment: Any
    count: int
    workers: dict[int, Ref[Any]]
    generation: int
    """Changes when the node gets new workers, so that senders forget how they routed to it."""


class Supply(NamedTuple):
    nodes: dict[str, Deployed]
    number: int
    """Counts the job's deployments."""
    next_worker: int
    controller: Ref[Any]
    classes: list[Nickname]


@dataclass
class Reading:
    """A reader's share. It is supplied apart, since it may hold the records themselves."""

    source: Source[Any]
    tracks: list[tuple[Hashable, Track]]
    way: str
    share: Share
    patience: float
    open: list[tuple[int, Any]] = field(default_factory=list)
    """In a host: its follower while no effect is using it, and the fetch that comes next."""


def supply_name(job: str) -> Name:
    return (f"The workflow {job!r}",)


def reading_name(job: str, reader: int) -> Name:
    return (*supply_name(job), str(reader))

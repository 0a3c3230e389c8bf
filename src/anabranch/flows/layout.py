"""What the store keeps about each node of a job."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anabranch.base.stored import HasOldFields
from anabranch.flows.context import Worker
from anabranch.flows.timing import TimeLinks, Timing

READER = "reader"


Settings = dict[str, int]
"""The fingerprint of each value, by its name."""


class NodeIdentity(NamedTuple):
    code: Settings
    """What tells it from other unnamed nodes of its kind."""
    state_parts: list[int]
    """What each part of its state is for, in their order."""
    options: Settings
    """Of its strategy."""
    keyed: bool


@dataclass
class Layout(HasOldFields):
    """A node's lasting facts. It holds users' objects only as bytes, so it loads without them."""

    kind: str
    named: bool
    end: str | None
    """"source" or "sink", if it is one."""
    shape: str | None
    """What its state means."""
    lasting: bool
    """Whether it has state, a position, or messages on their way."""
    stateless: bool
    before: list[str]
    waits_for: list[tuple[str, bool]]
    """The nodes that a source waits for, and whether each is endless."""

    strategy: str
    shown: str
    """The strategy with its arguments, for the status."""
    pickled_strategy: bytes | None
    """To drain the node with, when it is replaced by another."""
    deployment: bytes
    count: int
    roles: tuple[str, ...]
    workers: list[Worker]

    readers: list[Worker]
    read_mode: str | None
    """How a source is read: "scanned", "polled" or "pushed"."""

    stampers: list[str] | None
    """For a node with watermarks: where its times come from. With none, they follow the clock."""
    timings: dict[str, Timing]

    tracks: dict[Hashable, int] = field(default_factory=dict)
    """Which reader has each track."""
    counted_by: str | None = None
    """See `NodeSpec`."""
    time_links: TimeLinks = TimeLinks()  # noqa: RUF009
    takes_timed: bool = False
    """See `NodeSpec`."""
    combined_by: tuple[str, ...] = ()
    """For a node in event time: the nodes whose workers combine records for it."""
    token: str = ""
    kept_on_server: str | None = None
    """These two are for a source that `KeepsOnServer`."""
    first_format: int = 1
    """The store's format when the node was first deployed."""
    asked: int | None = None
    """The `workers` that its strategy had. A rescaled node keeps its count until that changes."""
    version: int = 0
    """Of its routing. It is unique in the job, and grows when keys move or workers change."""
    generation: int | None = None
    """See `DeployedNode`. None until it is rescaled."""
    joining: tuple[Worker, ...] = ()
    leaving: tuple[Worker, ...] = ()
    """Further workers during a rescale: the new ones before its switch, and the old ones after."""
    identity: NodeIdentity | None = None
    """None if it was last deployed under format 1, which has the next two instead."""
    options: int = 0
    signature: int = 0

    @property
    def has_state(self) -> bool:
        return self.lasting or self.counted_by is not None

    @property
    def all_workers(self) -> list[Worker]:
        return [*self.workers, *self.joining, *self.leaving]

    def routed_as(self, other: "Layout") -> "Layout":
        """Give a copy that has the other's workers."""
        names = ("workers", "joining", "leaving", "deployment", "count", "version", "generation")
        return replace(self, **{name: getattr(other, name) for name in names})


class NewWorker(NamedTuple):
    worker: Worker
    slot: int
    state: Any

"""What the store keeps about each node of a job."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.flows.context import Worker
from anabranch.flows.timing import Timing

READER = "reader"


@dataclass
class Layout:
    """A node's lasting facts. It holds users' objects only as bytes, so it loads without them."""

    strategy: str
    pickled_strategy: bytes | None
    """To drain the node with, when it is replaced by another."""
    options: int
    """A fingerprint of what else decides where state lies."""
    shown: str
    count: int
    workers: list[Worker]
    readers: list[Worker]
    deployment: bytes
    roles: tuple[str, ...]
    lasting: bool
    """Whether it has state, a position, or messages on their way."""
    stateless: bool
    end: str | None
    """"source" or "sink", if it is one."""
    kind: str
    named: bool
    signature: int
    before: list[str]
    gates: list[tuple[str, bool]]
    """The nodes that a source waits for, and whether each is endless."""
    shape: str | None
    way: str | None
    """How a source is read: "scanned", "polled" or "pushed"."""
    stampers: list[str] | None
    """For a node with watermarks: where its times come from. With none, they follow the clock."""
    timings: dict[str, Timing]
    tracks: dict[Hashable, int] = field(default_factory=dict)
    """Which reader has each track."""


class NewWorker(NamedTuple):
    worker: Worker
    slot: int
    state: Any

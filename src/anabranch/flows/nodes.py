"""The nodes and links of a workflow, as plain data."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.connectors.sink import Appender
from anabranch.connectors.source import Source
from anabranch.flows.context import Context
from anabranch.flows.strategy import Strategy
from anabranch.flows.timing import TimeLinks, Timing

SIDE_PORTS = ("late", "late right", "unreadable")
"""Outputs that are linked only by name."""


@dataclass
class NodeSpec:
    """A node, as the runtime sees it."""

    name: str
    kind: str
    """What an unnamed node is named after."""
    named: bool
    line: str
    operation: Any
    strategy: Strategy
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str
    source: Source[Any] | None = None
    readers: int = 0
    """For a source, 0 leaves it to the deployment."""
    batch_size: int = 0
    unit: int = 1
    """A source's batches are multiples of this, where there are enough records."""
    least_in_flight: int = 0
    """For a source: how many records a later step needs at once, however slow it is."""
    after: tuple[str, ...] = ()
    appender: Appender[Any] | None = None
    links: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """For each output, the (node, input) that it leads to."""
    timings: dict[str, Timing] = field(default_factory=dict)
    """For a source or a holding node: the stamping nodes that its records reach."""
    time_from: list[str] = field(default_factory=list)
    """For a node with watermarks: the nodes that they come from. With none, it is the clock."""
    time_links: TimeLinks = field(default_factory=TimeLinks)
    in_order: bool = False
    """Whether each of its senders sees a track's records in their order."""

    tables: tuple[str, ...] = ()
    """Inputs whose records cause no output, so that no watermark after it waits for them."""
    ends_sources: bool = False
    """Whether it makes endless input bounded, so that others can wait for its end."""
    keeps_order: bool = False
    """Whether it has one worker and one sender, so that passing it reorders nothing."""
    functions: tuple[Any, ...] = ()
    """The user's functions, where they are not its operation's own arguments."""
    state_parts: Sequence[Any] = ()
    """What each part of its state is for. The parts may be edited, but not change places."""
    takes_timed: bool = False
    """Whether the records on their way to it are wrapped with their times."""
    counted_by: str | None = None
    """For `skip` and `limit`: who keeps the count. That cannot change, but the shape may."""
    takes_wrapped: bool = False
    """Whether each record comes as the last item of a tuple, after its key or its time."""
    on_unsendable: Callable[[Any, Exception, Context], None] | None = None
    """Takes a record that cannot be sent to its workers. Without it, the job pauses."""

    is_shared: bool = False
    """For a source: whether other hosts may prepare its records. See `runtime/helping.py`."""
    text_shortcut: Any = None
    """For a source: a `shortcuts.TextShortcut`."""

    @property
    def has_idle(self) -> bool:
        return any(timing.idle is not None for timing in self.timings.values())

    @property
    def runs_user_code(self) -> bool:
        return self.source is None and self.appender is None

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.line})"


class Link(NamedTuple):
    source: str
    output: str
    target: str
    input: str


NodePlan = dict[str, NodeSpec]
"""Each node comes after those that lead to it."""


def upstream(plan: NodePlan, name: str, without: Container[str] = ()) -> list[str]:
    """Give the nodes that lead to a node, but not through the inputs in `without`."""
    return [
        spec.name
        for spec in plan.values()
        if any(
            target == name and port not in without
            for links in spec.links.values()
            for target, port in links
        )
    ]

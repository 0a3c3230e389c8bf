"""Ways in which a worker can spare an operation work for each record.

Each is only faster: the operation must give the same results without it. The runtime takes one for
a keyed operation under a strategy whose own class sets `allows_shortcuts`. That promises that the
strategy sends each record, as it is, to the one worker that has its key.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from anabranch.connectors.source import SourceBatch
from anabranch.flows.context import Context
from anabranch.flows.operation import Operation

COMBINED, IN_TIME_ORDER = "combined states", "in the order of time"
"""The ports on which the operation gets what a shortcut gives."""
PASSED_ON = "passed on"
"""An empty batch on the port `COMBINED` reaches no hook. Its answer says that the sender's earlier
batches have run. A worker that passes records on sends it after them, on this port."""


class Combiner(Protocol):
    """What one sender has for one node, during one turn."""

    def add(self, records: list[Any]) -> None: ...

    def finish(self, ctx: Context) -> tuple[list[Any], list[Any]]:
        """Give the records that go on as they are, and the partial states of the others."""


class Combinable(Operation):
    """Senders may add up the records of a key before they send them.

    The partial states go to the operation that `on(COMBINED)` gives.
    """

    can_combine = False

    def combiner(self, ceiling: float) -> Combiner:
        """The workers' watermark will not pass `ceiling` before they have had what this gives."""
        raise NotImplementedError


class TimeOrdered(Operation):
    """Its records must run in the order of their times, each once the watermark has reached it.

    A worker may keep whole batches for it, which costs less than keeping each record with its key.
    They then come to the port `IN_TIME_ORDER`, before the keys that the same watermark wakes.
    """

    flushes = True
    """Whether the end of input brings the watermark as far as its newest record."""
    time_of: Callable[[Any], float]


class Advanced(NamedTuple):
    """What the first nodes after a source would have made of some lines."""

    counts: list[tuple[str, int, int]]
    """For each node that they have passed: its name, and how many records came in and went on."""
    stamps: list[tuple[str, float, float]]
    """For each stamping node: the least and the greatest time. None is late by an earlier line."""
    node: str
    """The node that the records come to."""
    records: Sequence[Any]
    lines: Sequence[int] | None = None
    """The index of each record's line."""
    partials: list[Any] | None = None
    """If given, these go to the port `COMBINED` in place of the records."""
    first_end: float = math.inf
    """The earliest end of a window that the partial states are for."""


class TextShortcut(Protocol):
    """A quicker way through a source's first nodes, for text that has yet to be parsed."""

    @property
    def lines_wanted(self) -> int:
        """How many lines it would like at once."""

    def advance(self, specs: Mapping[str, Any], lines: SourceBatch) -> Advanced | None:
        """It changes nothing, so the runtime may ignore the result. `specs` has each node's."""


def allows_shortcuts(strategy: object) -> bool:
    return bool(vars(type(strategy)).get("allows_shortcuts"))


def combines(operation: object, strategy: object) -> bool:
    can_combine = isinstance(operation, Combinable) and operation.can_combine
    return can_combine and allows_shortcuts(strategy)

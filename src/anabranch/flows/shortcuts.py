"""Two ways in which a worker can spare a keyed operation work for each record.

Each is only faster: the operation must give the same results without it. The runtime takes them
under a strategy whose own class sets `allows_shortcuts`. That promises that the strategy sends each
record, as it is, to the one worker that has its key.
"""

from collections.abc import Callable
from typing import Any, Protocol

from anabranch.flows.context import Context
from anabranch.flows.operation import Operation

COMBINED, IN_TIME_ORDER = "combined states", "in the order of time"
"""The ports on which the operation gets what a shortcut gives."""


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


def allows_shortcuts(strategy: object) -> bool:
    return bool(vars(type(strategy)).get("allows_shortcuts"))


def combines(operation: object, strategy: object) -> bool:
    can_combine = isinstance(operation, Combinable) and operation.can_combine
    return can_combine and allows_shortcuts(strategy)

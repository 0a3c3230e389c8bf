"""What one key does as time passes. Batch and live engines both run these, so they agree.

A key's state is plain data that only its logic looks into, or None while the key has none. A live
worker gives it records as they come, with its watermark. A batch task gives it all records in the
order of their times, each with its own time as the watermark.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from anabranch.streams.time.process_context import ProcessContext

Held = list[Any]


class Output:
    """Where a logic's results go, during one turn or one task."""

    def __init__(self, failed: Callable[[Exception, Any], None]) -> None:
        self.records: list[Any] = []
        """Each is (seconds, form, record)."""
        self.failed = failed
        """Takes the user's error and the record at fault. It diverts the record, or raises."""

    @functools.cached_property
    def calls(self) -> tuple[ProcessContext, list[Any], list[Any]]:
        """For `process`: its ctx, and what the current call has emitted and done to its timers."""
        emitted, changes = list[Any](), list[Any]()
        return ProcessContext(emitted, changes), emitted, changes


class KeyLogic(ABC):
    @abstractmethod
    def take(
        self, held: Held | None, key: Any, timed: tuple[float, int, Any], out: Output
    ) -> Held | None:
        """For a batch task: take the key's next record, after all that are earlier."""

    @abstractmethod
    def advance(self, held: Held, key: Any, watermark: float, out: Output) -> Held | None:
        """Do what is due, now that no record before `watermark` is still to come."""

    @abstractmethod
    def next_due(self, held: Held) -> float:
        """Give the least watermark at which `advance` has work, which may be infinity."""

    def end(self, held: Held, key: Any, newest: float, out: Output) -> None:
        """Do what is left at the end of input, whose newest time was `newest`."""
        self.advance(held, key, float("inf"), out)

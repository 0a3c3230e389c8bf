"""What a stage's loop needs of its end. `outlets.py` has the ends themselves."""

from abc import ABC, abstractmethod
from typing import Any

from anabranch.connectors.source import BATCH, SourceBatch
from anabranch.streams.collecting.code import Code
from anabranch.streams.plan import Label
from anabranch.streams.tasks.context import TaskContext


class EnoughError(Exception):
    """Raised by an outlet that needs no more records."""


class Outlet(ABC):
    """The end of a loop. It lives for one attempt of one task."""

    stride = 2 * BATCH
    """After how many records `relieve` should be called again."""
    may_stop = False
    """Whether it may raise `EnoughError`."""

    def __init__(self, context: TaskContext, label: Label) -> None:
        self.context, self.label = context, label

    @abstractmethod
    def emit(self, code: Code, record: str) -> None:
        """Write the statements that take the variable `record`."""

    def emit_all(self, code: Code, records: str) -> str | None:
        """Give a statement that takes a whole list, if there is a faster one."""
        return None

    def take_columns(self, batch: SourceBatch) -> None:
        """Take records in columns. Raise `Declined` to be given them as rows instead."""
        raise NotImplementedError

    def before_rows(self) -> None:  # noqa: B027
        """Rows come next, so deal with the columns that are held back."""

    def relieve(self) -> None:  # noqa: B027
        """Send on what has piled up. Containers that the loop holds must be emptied in place."""

    def end_partition(self) -> None:  # noqa: B027
        pass

    def finish(self) -> Any:
        """Send on the rest, and give a summary for the client."""
        return None

    def abandon(self) -> None:  # noqa: B027
        pass

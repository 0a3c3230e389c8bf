"""The contract of a sink: tasks write in private, and one commit shows all of it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from anabranch.base.errors import UsageError
from anabranch.base.system.locations import Reach

T_contra = TypeVar("T_contra", contravariant=True)
task_number = ContextVar("task_number", default=0)
"""For a writer: the same in every attempt of a task, and in no other task of its job."""


class Writer(ABC, Generic[T_contra]):
    """One attempt of one task. What it writes must stay hidden until the commit."""

    @abstractmethod
    def write(self, records: Sequence[T_contra]) -> None:
        """Take the next records, of which there is at least one."""

    @abstractmethod
    def close(self) -> Any:
        """Finish, and give a picklable receipt for the commit."""

    def abandon(self) -> None:
        """Free what is held, after an error. It is not called if the worker dies."""


class Appender(ABC, Generic[T_contra]):
    """How a workflow writes. A subclass needs `encode` and `append`.

    Each worker that has records for it is a writer of its own. A writer's batches are numbered from
    0, and each is appended after it is committed, and after the one before it.
    """

    single = False
    """Whether there may be only one writer."""
    destination: Hashable = None
    """What two appenders have in common if they write to the same place."""

    def start(self, first: bool) -> None:
        """Check or prepare the destination, at each deployment, in the caller's process."""

    @abstractmethod
    def encode(self, records: Sequence[T_contra], memo: Any) -> tuple[bytes, Any]:
        """In the turn: give the records as bytes, and the writer's next memo, at first None."""

    @abstractmethod
    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> Any:
        """Write a batch durably, and give the writer's next position, at first None.

        After a crash it is called again with the same arguments, and must not write twice. If the
        destination is further on than that, the store is behind it, and this should raise.
        Raise `ab.UnavailableError` to have the job wait, and call it again.
        """

    def close(self) -> None:
        """Let go of connections, when the job has ended. It may be used again afterwards."""


class Sink(ABC, Generic[T_contra]):
    """Where records go. A subclass needs `writer` and `commit`.

    A task may be attempted more than once. `commit` gets the receipt of exactly one attempt of
    each task that had records, in the order of the stream, and must ignore all other attempts.
    """

    def begin(self) -> Any:
        """Check the destination before any work, and give a picklable ticket for this write."""
        return None

    @abstractmethod
    def writer(self, ticket: Any) -> Writer[T_contra]:
        """Start an attempt. Runs on a worker; the other methods run in the caller's process."""

    @abstractmethod
    def commit(self, ticket: Any, receipts: list[Any]) -> None:
        """Make the output visible."""

    def end(self, ticket: Any) -> None:
        """Remove what is left of the attempts. Runs last, after success or failure."""

    def appender(self) -> Appender[T_contra]:
        """Give the way in which a workflow writes here."""
        raise UsageError(f"A workflow cannot write to {self}, which has no appender().")

    @property
    def scope(self) -> Reach:
        """Say from where the destination can be reached. The client writes for other workers."""
        return "anywhere"

    @property
    def destination(self) -> Hashable:
        """What two sinks have in common if they write to the same place."""
        return id(self)

    def __str__(self) -> str:
        return type(self).__name__

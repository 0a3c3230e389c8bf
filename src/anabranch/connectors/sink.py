"""The contract of a sink: tasks write in private, and one commit shows all of it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from anabranch.base.awaiting import PlainMethods
from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.base.system.locations import Reach

T_contra = TypeVar("T_contra", contravariant=True)
task_number = ContextVar("task_number", default=0)
"""For a writer: the same in every attempt of a task, and in no other task of its job."""
shared_by_sinks: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared", default=None)
"""For `begin`: a dict in which the sinks of one batch job can leave things for each other."""


class Writer(PlainMethods, ABC, Generic[T_contra]):
    """One attempt of one task. What it writes must stay hidden until the commit."""

    @abstractmethod
    def write(self, records: Sequence[T_contra]) -> None:
        """Take the next records, of which there is at least one.

        Raise `ab.BadRecordError` if one of them is at fault. If the sink has `on_error`, the writer
        is then given the others again, so it must still be usable.
        """

    @abstractmethod
    def close(self) -> Any:
        """Finish, and give a picklable receipt for the commit."""

    def abandon(self) -> None:
        """Free what is held, after an error. It is not called if the worker dies."""


class Appender(PlainMethods, ABC, Generic[T_contra]):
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
        """In the turn: give the records as bytes, and the writer's next memo, at first None.

        Raise `ab.BadRecordError` if one of them is at fault. Leave `memo` itself unchanged.
        """

    @abstractmethod
    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> Any:
        """Write a batch durably, and give the writer's next position, at first None.

        After a crash it is called again with the same arguments, and must not write twice. If the
        destination is further on than that, the store is behind it, and this should raise.
        Raise `ab.UnavailableError` to have the job wait, and call it again. Raise
        `ab.BadRecordError` if the destination refuses a record: with `on_error` and `split`, a
        smaller batch then comes under the same number, or after an `index`, under the next.
        """

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        """Cut what `encode` gave into a piece for each record, each with the record to divert.

        Only an appender whose `append` can refuse a record needs it.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Let go of connections, when the job has ended. It may be used again afterwards."""


class Sink(PlainMethods, ABC, Generic[T_contra]):
    """Where records go. A subclass needs `writer` and `commit`.

    A task may be attempted more than once. `commit` gets the receipt of exactly one attempt of
    each task that had records, in the order of the stream, and must ignore all other attempts.
    """

    on_error: "Divert | None" = None
    """Where the records go for which its writer or appender raises `ab.BadRecordError`."""
    takes_columns = False
    """For anabranch's own sinks: whether a writer is quicker with records in columns."""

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


class Divert:
    """Sends the records that fail to `sink`, instead of failing the job. See `ab.divert`."""

    def __init__(self, sink: Sink[Any], *, limit: int | None = None) -> None:
        if limit is not None:
            require_count("limit", limit, 0)
        self.sink, self.limit, self.id = check_sink(sink), limit, os.urandom(8).hex()

    def __getstate__(self) -> dict[str, object]:
        return {"limit": self.limit, "id": self.id}  # only the client writes to the sink


def check_sink(sink: Sink[Any]) -> Sink[Any]:
    if not isinstance(sink, Sink):
        raise UsageError(f'Expected a sink, such as sinks.jsonl("out/"), not {sink!r:.60}.')
    return sink


def check_divert(on_error: Divert | None) -> Divert | None:
    if on_error is not None and not isinstance(on_error, Divert):
        raise UsageError(f"on_error must be ab.divert(sink) or None, not {on_error!r:.60}.")
    return on_error


def divert_of(sink: object) -> Divert | None:
    """A user's own sink may have an `on_error` that means something else."""
    on_error = getattr(sink, "on_error", None)
    return on_error if isinstance(on_error, Divert) else None

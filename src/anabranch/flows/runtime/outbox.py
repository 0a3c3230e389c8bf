"""What one worker has for one sink: written in numbered batches, each after its commit."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

from anabranch.base import retrying
from anabranch.base.errors import UnavailableError
from anabranch.base.sizes import MB
from anabranch.base.stored import HasOldFields
from anabranch.connectors.sink import Appender
from anabranch.flows.runtime.supply import JobCode, supply_name
from anabranch.flows.status.counters import Counters
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.supplies import supplied

_BATCH_BYTES = 8 * MB


class Sender(Appender[Any]):
    """A sink whose records go to vats, in messages of the turn itself, and so exactly once."""

    @abstractmethod
    def send(self, records: list[Any]) -> list[Promise[Any]]:
        """Give the promises that they have been taken."""

    def encode(self, records: Sequence[Any], memo: Any) -> NoReturn:
        raise NotImplementedError

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> NoReturn:
        raise NotImplementedError


class Outbox(HasOldFields):
    def __init__(self, job: str, node: str, writer: int, counters: Counters) -> None:
        self._job, self._node, self._writer, self._counters = job, node, writer, counters
        self._queue: List[tuple[bytes, int, Ref[Any]]] = List()
        """Encoded records, their count, and the resolver to call once they are written."""
        self._writing = self._number = 0
        self._memo = self._position = None

    def add(self, appender: Appender[Any], records: list[Any]) -> list[Promise[None]]:
        """Give the promise that they are written, if anything is to be."""
        data, self._memo = appender.encode(records, self._memo)
        if not data:
            self._counters.add(self._node, "out", len(records))
            return []
        written, resolver = verbs.promise()
        self._queue.append((data, len(records), resolver))
        self._counters.add(self._node, "sent", len(records))
        if not self._writing:
            self._write_next()
        return [written]

    def _write_next(self) -> None:
        self._writing = size = 0
        for data, _, _ in self._queue:
            if size and size + len(data) > _BATCH_BYTES:
                break
            self._writing, size = self._writing + 1, size + len(data)
        if self._writing:
            self._write()

    def _write(self) -> None:
        pieces = [data for data, _, _ in self._queue[: self._writing]]
        batch = (self._writer, self._number, pieces, self._position)
        self._counters.asked_at[self._node] = verbs.now()
        outcome = verbs.effect(write_to_sink, self._job, self._node, *batch, retries=2)
        verbs.when(outcome, self._written, functools.partial(self._failed, self._deployment()))

    def _written(self, answer: tuple[Any, str | None]) -> None:
        position, trouble = answer
        self._counters.asked_at.pop(self._node, None)
        self._counters.note_trouble(self._job, self._node, trouble)
        if trouble is not None:
            verbs.after(retrying.CONNECTOR.first, self._write)
            return
        self._position, self._number = position, self._number + 1
        for _, count, resolver in self._queue[: self._writing]:
            self._counters.add(self._node, "processed", count)
            self._counters.add(self._node, "out", count)
            resolver.resolve()
        del self._queue[: self._writing]
        self._write_next()

    def _failed(self, deployment: int, error: Exception) -> None:
        """Pause until the job is deployed again, and then repeat the same batch."""
        if deployment == self._deployment():
            raise Undo(f"the sink {self._node!r} cannot be written") from error
        self._write()

    def _deployment(self) -> int:
        return int(supplied(supply_name(self._job)).number)


def write_to_sink(job: str, node: str, *batch: Any) -> tuple[Any, str | None]:
    """Give the next position, or why the sink must be waited for."""
    supply: JobCode = supplied(supply_name(job))
    appender = supply.nodes[node].spec.appender if node in supply.nodes else None
    try:
        return appender and appender.append(*batch), None
    except UnavailableError as error:
        return None, str(error) or f"the sink {node!r} is unavailable"

"""What one worker has for one sink: written in numbered batches, each after its commit."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from anabranch.base.errors import UnavailableError
from anabranch.base.sizes import MB
from anabranch.connectors.sink import Appender
from anabranch.flows.supply import Supply, supply_name
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.supplies import supplied

if TYPE_CHECKING:
    from anabranch.flows.worker import WorkerVat

_BATCH_BYTES = 8 * MB
_RETRY_SECONDS = 1.0


class Sender(Appender[Any]):
    """A sink whose records go to vats, in messages of the turn itself, and so exactly once."""

    @abstractmethod
    def send(self, records: list[Any]) -> list[Promise[Any]]:
        """Give the promises that they have been taken."""

    def encode(self, records: Sequence[Any], memo: Any) -> NoReturn:
        raise NotImplementedError

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> NoReturn:
        raise NotImplementedError


class Outbox:
    def __init__(self, worker: "WorkerVat", node: str) -> None:
        self._job, self._writer, self._tally = worker.job, worker.identity.number, worker.tally
        self._worker, self._node = worker, node
        self._queue: List[tuple[bytes, int, Ref[Any]]] = List()
        """Encoded records, their count, and the resolver to call once they are written."""
        self._writing = self._number = 0
        self._memo = self._position = None

    def add(self, appender: Appender[Any], records: list[Any]) -> list[Promise[None]]:
        """Give the promise that they are written, if anything is to be."""
        data, self._memo = appender.encode(records, self._memo)
        if not data:
            self._tally.add(self._node, "out", len(records))
            return []
        written, resolver = verbs.promise()
        self._queue.append((data, len(records), resolver))
        self._tally.add(self._node, "sent", len(records))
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
        self._tally.asked_at[self._node] = verbs.now()
        outcome = verbs.effect(write_to_sink, self._job, self._node, *batch, retries=2)
        verbs.when(outcome, self._written, functools.partial(self._failed, self._deployment()))

    def _written(self, answer: tuple[Any, str | None]) -> None:
        position, trouble = answer
        self._tally.asked_at.pop(self._node, None)
        self._worker.note_trouble(self._node, trouble)
        if trouble is not None:
            verbs.after(_RETRY_SECONDS, self._write)
            return
        self._position, self._number = position, self._number + 1
        for _, count, resolver in self._queue[: self._writing]:
            self._tally.add(self._node, "processed", count)
            self._tally.add(self._node, "out", count)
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
    supply: Supply = supplied(supply_name(job))
    appender = supply.nodes[node].step.appender if node in supply.nodes else None
    try:
        return appender and appender.append(*batch), None
    except UnavailableError as error:
        return None, str(error) or f"the sink {node!r} is unavailable"

"""What one worker has for one sink: written in numbered batches, each after its commit."""

import functools
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

from anabranch.base import retrying
from anabranch.base.errors import BadRecordError
from anabranch.base.sizes import MB
from anabranch.base.stored import HasOldFields
from anabranch.connectors.diverting import as_json, diverted_entry, is_temporary
from anabranch.connectors.sink import Appender
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.runtime.supply import JobCode, supply_name
from anabranch.flows.status.counters import Counters
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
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
    _most_records = sys.maxsize
    """The limit for a batch. It falls when the sink refuses a record, and then grows again."""

    def __init__(self, job: str, node: str, writer: int, counters: Counters) -> None:
        self._job, self._node, self._writer, self._counters = job, node, writer, counters
        self._queue: List[tuple[bytes, int, Ref[Any] | None]] = List()
        """Encoded records, their count, and the resolver to call once they are written."""
        self._writing = self._number = 0
        self.memo: Any = None
        self._position = None

    def encode(self, appender: Appender[Any], records: Sequence[Any]) -> bytes:
        data, self.memo = appender.encode(records, self.memo)
        return data

    def add(self, data: bytes, count: int) -> list[Promise[None]]:
        """Give the promise that the encoded records are written, if anything is to be."""
        if not data:
            self._counters.add(self._node, "out", count)
            return []
        written, resolver = verbs.promise()
        self._queue.append((data, count, resolver))
        self._counters.add(self._node, "sent", count)
        if not self._writing:
            self._write_next()
        return [written]

    def _write_next(self) -> None:
        self._writing = size = records = 0
        for data, count, _ in self._queue:
            size, records = size + len(data), records + count
            if self._writing and (size > _BATCH_BYTES or records > self._most_records):
                break
            self._writing += 1
        if self._writing:
            self._write()

    def _write(self) -> None:
        pieces = [data for data, _, _ in self._queue[: self._writing]]
        batch = (self._writer, self._number, pieces, self._position)
        self._counters.asked_at[self._node] = verbs.now()
        outcome = verbs.effect(write_to_sink, self._job, self._node, *batch, retries=2)
        verbs.when(outcome, self._written, functools.partial(self._failed, self._deployment()))

    def _written(self, answer: tuple[Any, ...]) -> None:
        position, trouble, *refusal = answer
        self._counters.asked_at.pop(self._node, None)
        self._counters.note_trouble(self._job, self._node, trouble)
        if trouble is not None:
            verbs.after(retrying.CONNECTOR.first, self._write)
        elif refusal:
            self._refused(*refusal)
        else:
            self._position, self._number = position, self._number + 1
            self._most_records = min(2 * self._most_records, sys.maxsize)
            self._remove(self._writing)
            self._write_next()

    def _remove(self, pieces: int, *, written: bool = True) -> None:
        for _, count, resolver in self._queue[:pieces]:
            self._counters.add(self._node, "processed", count)
            self._counters.add(self._node, "out", count if written else 0)
            if resolver is not None:
                resolver.resolve()
        del self._queue[:pieces]

    def _refused(self, index: int | None, entry: dict[str, Any]) -> None:
        """Halve the batch until the bad record is known, and divert that.

        Each step is committed before the next write, so a crash neither loses nor repeats one.
        """
        spec = _spec(self._job, self._node)
        if spec is None or spec.appender is None or not _can_divert(spec):  # deployed anew since
            self._write()
            return
        records = sum(count for _, count, _ in self._queue[: self._writing])
        if index is None and records > 1:
            self._most_records = records // 2
            if self._writing == 1:
                self._split_first_piece(spec.appender)
            self._write_next()
            return
        if index is not None:
            self._number, self._most_records = self._number + 1, 2 * index + 2
        index = index or 0
        while index >= (count := self._queue[0][1]):
            self._remove(1)
            index -= count
        record = self._split_first_piece(spec.appender)[index]
        self._remove(index)
        diverted = thread.scope.root.divert(self._node, entry | {"record": as_json(record)})
        verbs.when(verbs.gather([diverted]), self._diverted)

    def _split_first_piece(self, appender: Appender[Any]) -> list[Any]:
        """Make it a piece for each record, and give the records."""
        data, _, resolver = self._queue[0]
        *others, last = parts = appender.split(data)
        if others:
            self._queue[:1] = [*((piece, 1, None) for piece, _ in others), (last[0], 1, resolver)]
        return [record for _, record in parts]

    def _diverted(self, answer: object) -> None:
        self._remove(1, written=False)
        self._write_next()

    def _failed(self, deployment: int, error: Exception) -> None:
        """Pause until the job is deployed again, and then repeat the same batch."""
        if deployment == self._deployment():
            raise Undo(f"the sink {self._node!r} cannot be written") from error
        self._write()

    def _deployment(self) -> int:
        return int(supplied(supply_name(self._job)).number)


def write_to_sink(job: str, node: str, *batch: Any) -> tuple[Any, ...]:
    """Give the next position, and why the sink must be waited for. If it has refused a record,
    also give that record's index, if known, and the entry to divert."""
    spec = _spec(job, node)
    if spec is None or spec.appender is None:
        return None, None
    try:
        return spec.appender.append(*batch), None
    except Exception as error:
        if is_temporary(error):
            return None, str(error) or f"the sink {node!r} is unavailable"
        if isinstance(error, BadRecordError) and _can_divert(spec):
            return None, None, error.index, refused_entry(spec, error, None)
        raise


def refused_entry(sink: NodeSpec, error: Exception, record: Any) -> dict[str, Any]:
    return diverted_entry(f"write({sink.label}) at {sink.line}", error, record)


def _spec(job: str, node: str) -> NodeSpec | None:
    supply: JobCode = supplied(supply_name(job))
    return supply.nodes[node].spec if node in supply.nodes else None


def _can_divert(sink: NodeSpec) -> bool:
    return (
        "diverted" in sink.links
        and getattr(type(sink.appender), "split", None) is not Appender.split
    )

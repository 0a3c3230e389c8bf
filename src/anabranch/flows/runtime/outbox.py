"""What one worker has for one sink: written in numbered batches, each after its commit.

If the sink holds batches back, the outbox also tells it when to publish them.
"""

import functools
import logging
import math
import sys
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from anabranch.base import retrying
from anabranch.base.sizes import MB
from anabranch.base.stored import HasOldFields
from anabranch.connectors.diverting import as_json
from anabranch.connectors.holding import Held, shape_of
from anabranch.connectors.sink import Appender
from anabranch.flows.runtime import sink_effects
from anabranch.flows.runtime.supply import attempt_of
from anabranch.flows.status.counters import Counters
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread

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
    shape: str | None = None
    """That of the appender which made its memo, its pieces and its position."""
    _held_records = 0
    """Appended, and not yet published."""
    _held_since = _publish_at = math.inf
    _is_publishing = False
    _awaiting_publishing: Sequence[Ref[Any]] = ()

    def __init__(self, job: str, node: str, writer: int, counters: Counters) -> None:
        self._job, self._node, self._writer, self._counters = job, node, writer, counters
        self._queue: List[tuple[bytes, int, Ref[Any] | None]] = List()
        """Encoded records, their count, and the resolver to call once they are written."""
        self._writing = self._number = 0
        self.memo: Any = None
        self._position: Any = None

    def encode(self, appender: Appender[Any], records: Sequence[Any]) -> bytes:
        if (shape := shape_of(appender)) != self.shape:
            if self._held_records or len(self._queue):
                raise sink_effects.changed_too_early(self._node, self.shape)
            self.shape, self.memo, self._position = shape, None, None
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
        self._go_on()
        return [written]

    def publish(self) -> Promise[None] | None:
        """Have the sink show what it holds. Give the promise that it has, if it holds anything."""
        if not self._held_records:
            return None
        published, resolver = verbs.promise()
        self._awaiting_publishing = [*self._awaiting_publishing, resolver]
        self._publish_at = -math.inf
        self._go_on()
        return published

    def _go_on(self) -> None:
        if not (self._writing or self._is_publishing):
            self._write_next()

    def _write_next(self) -> None:
        self._writing = size = records = 0
        if self._publish_at <= verbs.now():
            self._is_publishing = True
            self._write()
            return
        for data, count, _ in self._queue:
            size, records = size + len(data), records + count
            if self._writing and (size > _BATCH_BYTES or records > self._most_records):
                break
            self._writing += 1
        if self._writing:
            self._write()

    def _write(self) -> None:
        address = self._job, self._node, self._writer
        if self._is_publishing:
            held = self._position, self.shape
            outcome = verbs.effect(sink_effects.publish_sink, *address, *held, retries=2)
        else:
            pieces = [data for data, _, _ in self._queue[: self._writing]]
            batch = (*address, self._number, pieces, self._position)
            options: dict[str, Any] = {"shape": self.shape}
            if request := thread.scope.root.skip_request:
                options["error_to_skip"] = request.error
            outcome = verbs.effect(sink_effects.write_to_sink, *batch, **options, retries=2)
        self._counters.asked_at[self._node] = verbs.now()
        verbs.when(outcome, self._written, functools.partial(self._failed, attempt_of(self._job)))

    def _written(self, answer: tuple[Any, ...]) -> None:
        position, trouble, *refusal = answer
        self._counters.asked_at.pop(self._node, None)
        self._counters.note_trouble(self._job, self._node, trouble)
        if trouble is not None:
            verbs.after(retrying.CONNECTOR.first, self._write)
        elif refusal:
            self._refused(*refusal)
        elif self._is_publishing:
            self._published(position)
        else:
            self._position, self._number = position, self._number + 1
            self._most_records = min(2 * self._most_records, sys.maxsize)
            if isinstance(position, Held) and position.seconds is not None:
                self._held_records += self._release(self._writing)
                self._plan_publishing(position.seconds)
            else:
                self._remove(self._writing)
            self._write_next()

    def _remove(self, pieces: int, *, written: bool = True) -> None:
        self._count(self._release(pieces), written=written)

    def _release(self, pieces: int) -> int:
        """Let the readers go on. Give the count of records."""
        released = self._queue[:pieces]
        del self._queue[:pieces]
        for _, _, resolver in released:
            if resolver is not None:
                resolver.resolve()
        return sum(count for _, count, _ in released)

    def _count(self, records: int, *, written: bool) -> None:
        self._counters.add(self._node, "processed", records)
        self._counters.add(self._node, "out", records if written else 0)

    def _plan_publishing(self, seconds: float) -> None:
        self._held_since = min(self._held_since, now := verbs.now())
        if (due := self._held_since + seconds) < self._publish_at:
            self._publish_at = due
            if due > now:
                verbs.after(due - now, self._publishing_is_due, due)

    def _publishing_is_due(self, due: float) -> None:
        if due == self._publish_at:
            self._publish_at = -math.inf
            self._go_on()

    def _published(self, position: Any) -> None:
        if position is None:
            text = (
                f"The job {self._job!r} has lost {self._held_records:,} records that the sink "
                f"{self._node!r} had yet to publish when drop= deleted it. To lose none, start the "
                "job as it was and stop it, before you drop a node."
            )
            thread.scope.notify(logging.WARNING, text)
        self._count(self._held_records, written=position is not None)
        self._position, self._held_records, self._is_publishing = position, 0, False
        self._held_since = self._publish_at = math.inf
        for resolver in self._awaiting_publishing:
            resolver.resolve()
        self._awaiting_publishing = ()
        self._write_next()

    def _refused(self, index: int | None, entry: dict[str, Any]) -> None:
        """Halve the batch until the bad record is known, and divert or skip that.

        Each step is committed before the next write, so a crash neither loses nor repeats one.
        """
        spec, worker = sink_effects.sink_spec(self._job, self._node), thread.scope.root
        is_skipping = worker.skip_request is not None
        if (
            spec is None
            or spec.appender is None
            or not sink_effects.can_take_out(spec, is_skipping)
        ):
            self._write()  # the job has been deployed anew since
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
        entry = entry | {"record": as_json(record)}
        if "diverted" in spec.links:
            verbs.when(verbs.gather([worker.divert(self._node, entry)]), self._diverted)
        else:
            worker.note_skipped(entry)
            self._diverted(None)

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

    def _failed(self, attempt: Hashable, error: Exception) -> None:
        """Pause until the job is retried or deployed again, and then repeat the same batch."""
        if attempt == attempt_of(self._job):
            raise Undo(f"the sink {self._node!r} cannot be written") from error
        self._write()

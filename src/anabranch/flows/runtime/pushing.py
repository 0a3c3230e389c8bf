"""A source whose records the client sends: an iterator, or the output of a batch stage.

Its position is a count. After a restart the records are made again and that many are passed over,
unless their end had been reached.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any

from anabranch.base.errors import Error, MessageTooLargeError, ReadError, TimedOutError
from anabranch.base.keys import fingerprint
from anabranch.connectors.cursor import Position
from anabranch.connectors.following import PollResult, TrackRecords
from anabranch.connectors.source import BATCH, Source, SourceBatch, Track
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref, promise_id

_TRACK, _PATIENCE = "pushed", 0.25
Lists = Callable[[], Generator[list[Any], None, None]]


class Pushed(Source[Any]):
    """`lists()` gives the records in lists. It runs in a thread of the client, and may block."""

    def __init__(self, name: str, lists: Lists | None = None, *, steady: bool = False) -> None:
        """A `steady` one is never taken for quiet, however long it computes."""
        self._name, self.lists, self.steady = name, lists, steady

    def __reduce__(self) -> tuple[Any, ...]:
        return Pushed, (self._name,)

    def __str__(self) -> str:
        return self._name

    def partitions(self) -> list[Any]:
        return []

    def read(self, partition: Any) -> list[Any]:
        return []

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        return {}


class Pusher:
    """One thread makes the records, and another sends what there is whenever the reader asks."""

    def __init__(self, source: Pushed, cluster: Owner, reader: Ref[Any], deployment: int) -> None:
        self._source, self._cluster, self._reader = source, cluster, reader
        self._deployment = deployment
        self._made: queue.SimpleQueue[list[Any] | Exception | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._waiting = 0
        self.stopping = threading.Event()
        threading.Thread(target=self._push, name="anabranch-push", daemon=True).start()

    def _push(self) -> None:
        try:
            with contextlib.suppress(Error):  # the job was deleted, or its cluster closed
                self._send_all()
        finally:
            self.stopping.set()

    def _send_all(self) -> None:
        wanted = self._ask(None)
        position = Position(*wanted[1].get(_TRACK, ())) if wanted else Position()
        ended, records = position.ended_at is not None, list[Any]()
        failure: Exception | None = None
        if wanted and not ended:
            threading.Thread(target=self._make, args=[position], daemon=True).start()
        while wanted:
            count, wait = wanted[0], _PATIENCE
            with contextlib.suppress(queue.Empty):
                while len(records) < count and not ended and failure is None:
                    made, wait = self._made.get(timeout=0 if records else wait), 0
                    if isinstance(made, list):
                        records += made
                    else:
                        ended, failure = made is None, made
            if failure is not None and not records:
                wanted = self._ask(failure)  # it answers only if it was not running
                continue
            batch, last = records[:count], ended and len(records) <= count
            after = _after(position, batch, last)
            behind = [_TRACK] * (self._source.steady or len(records) > count)
            try:
                wanted = self._ask(
                    PollResult(
                        [TrackRecords(_TRACK, tuple(after), [SourceBatch(batch)])], behind, last
                    )
                )
            except Error as error:
                if isinstance(error, MessageTooLargeError) and len(batch) > 1:
                    wanted = len(batch) // 2, wanted[1]
                    continue
                failure, records = error, []
                continue
            if not wanted or wanted[1].get(_TRACK) != after:
                continue
            position, records = after, records[count:]
            with self._room:
                self._waiting -= len(batch)
                self._room.notify()

    def _ask(self, polled: PollResult | Exception | None) -> Any:
        promise = self._reader.offer(self._deployment, polled)
        self._cluster.open_client().endless.add(promise_id(promise))
        while not self.stopping.is_set():
            try:
                return verbs.wait(promise, _PATIENCE)
            except TimedOutError:
                self.stopping.wait(0.01)
        return None

    def _make(self, position: Position) -> None:
        assert self._source.lists is not None
        outcome: Exception | None = None
        try:
            with contextlib.closing(self._source.lists()) as lists:
                for records in self._beyond(position, lists):
                    if not self._put(records):
                        return
        except Exception as error:
            outcome = error
        self._put(outcome)

    def _put(self, made: list[Any] | Exception | None) -> bool:
        with self._room:
            while self._waiting >= 4 * BATCH and not self.stopping.is_set():
                self._room.wait(_PATIENCE)
            self._waiting += len(made) if isinstance(made, list) else 0
        self._made.put(made)
        return not self.stopping.is_set()

    def _beyond(self, position: Position, lists: Iterator[list[Any]]) -> Iterator[list[Any]]:
        left, same = position.records, True
        for records in filter(None, lists):
            if left:
                same = left < position.records or fingerprint(records[0]) == position.first
                same &= left > len(records) or fingerprint(records[left - 1]) == position.last
                if not same:
                    break
                records, left = records[left:], max(0, left - len(records))
            yield records
        if left:
            raise ReadError(
                f"{self._source} does not begin with the {position.records:,} records that this "
                "job has taken from it.\nAfter a restart it must give the same records again. For "
                "new ones each time, write an ab.PolledSource."
            )


def _after(position: Position, batch: list[Any], ended: bool) -> Position:
    if batch:
        first = position.first if position.records else fingerprint(batch[0])
        position = Position(0, position.records + len(batch), first, fingerprint(batch[-1]))
    return position._replace(ended_at=0 if ended else None)

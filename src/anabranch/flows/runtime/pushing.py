"""A source whose records the client sends: an iterator, or the output of a batch stage.

Its position is a count. After a restart the records are made again and that many are passed over,
unless their end had been reached.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any, cast

from anabranch.base.errors import Error, MessageTooLargeError, ReadError, TimedOutError
from anabranch.base.keys import fingerprint
from anabranch.connectors.cursor import Position
from anabranch.connectors.following import PollResult, Positions, TrackRecords
from anabranch.connectors.source import BATCH, Source, SourceBatch, Track
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, Ref, clients, promise_id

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


Wanted = tuple[int, Positions] | None
"""A reader's answer: how many records it wants, and its positions. None ends the pushing."""


class Pusher:
    """One thread makes the records, and another sends what there is whenever the reader asks.

    A simulator may be driven by one thread only, so there its own callbacks do the sending.
    """

    def __init__(
        self, source: Pushed, cluster: Owner, reader: Ref[Any], deployment: int, has_idle: bool
    ) -> None:
        """With `has_idle`, a step goes by how long the source has been quiet, and must be told."""
        self._has_idle = has_idle
        self._source, self._reader, self._deployment = source, reader, deployment
        self._client, self._simulated = cluster.open_client(), cluster.simulated
        self._made: queue.SimpleQueue[list[Any] | Exception | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._waiting = 0
        self._is_quiet = False
        """Whether the last offer had no records."""
        self._offers = self._each_offer()
        self.stopping = threading.Event()
        if self._simulated:
            self._push_next(None)
        else:
            threading.Thread(target=self._push_all, name="anabranch-push", daemon=True).start()

    def _push_all(self) -> None:
        answer: Wanted | Exception = None
        while (promise := self._offer_next(answer)) is not None:
            answer = self._answer_of(promise)

    def _answer_of(self, promise: Promise[Any]) -> Wanted | Exception:
        while not self.stopping.is_set():
            try:
                return cast(Wanted, verbs.wait(promise, _PATIENCE))
            except TimedOutError:
                self.stopping.wait(0.01)
            except Exception as error:
                return error
        return None

    def _push_next(self, answer: Wanted | Exception) -> None:
        if self._client is not clients.get(self._client.home):  # the simulator has restarted
            self.stopping.set()
        elif (promise := self._offer_next(answer)) is not None:
            self._when(promise, self._push_later if self._is_quiet else self._push_next)

    def _push_later(self, answer: Wanted | Exception) -> None:
        """While no records come, let simulated time pass rather than real time."""
        with contextlib.suppress(Error):  # the simulator has restarted
            never, _ = self._client.promise()
            self._client.endless.add(promise_id(never))
            self._when(verbs.timeout(never, _PATIENCE), lambda error: self._push_next(answer))

    def _when(self, promise: Promise[Any], callback: Callable[[Any], None]) -> None:
        self._client.endless.add(promise_id(verbs.when(promise, callback, callback)))

    def _offer_next(self, answer: Wanted | Exception) -> Promise[Any] | None:
        """Take the answer to the last offer, and make the next, unless the pushing is over."""
        while not self.stopping.is_set():
            try:
                failed = isinstance(answer, Exception)
                offer = self._offers.throw(answer) if failed else self._offers.send(answer)  # type: ignore[arg-type]
            except (
                StopIteration,
                Error,
            ):  # it has ended, the job was deleted or its cluster closed
                break
            try:
                promise = self._reader.offer(self._deployment, offer)
            except Error as error:
                answer = error
            else:
                self._client.endless.add(promise_id(promise))
                return promise
        self.stopping.set()
        return None

    def _each_offer(self) -> Generator[PollResult | Exception | None, Wanted, None]:
        wanted = yield None
        position = Position(*wanted[1].get(_TRACK, ())) if wanted else Position()
        ended, records = position.ended_at is not None, list[Any]()
        failure: Exception | None = None
        if wanted and not ended:
            threading.Thread(target=self._make, args=[position], daemon=True).start()
        while wanted:
            (count, positions), is_first = wanted, not records
            with contextlib.suppress(queue.Empty):
                while len(records) < count and not ended and failure is None:
                    made, is_first = self._made.get(timeout=self._patience(is_first)), False
                    if isinstance(made, list):
                        records += made
                    else:
                        ended, failure = made is None, made
            if failure is None and not (records or ended) and self._may_stay_silent():
                continue
            if failure is not None and not records:
                wanted = yield failure  # it answers only if it was not running
                continue
            batch, last = records[:count], ended and len(records) <= count
            after, self._is_quiet = _after(position, batch, last), not batch
            behind: list[Hashable] = [_TRACK] * (self._source.steady or len(records) > count)
            read = TrackRecords(_TRACK, tuple(after), [SourceBatch(batch)])
            try:
                wanted = yield PollResult([read], behind, last)
            except Error as error:
                if isinstance(error, MessageTooLargeError) and len(batch) > 1:
                    wanted = len(batch) // 2, positions
                    continue
                failure, records = error, []
                continue
            if not wanted or wanted[1].get(_TRACK) != after:
                continue
            position, records = after, records[count:]
            with self._room:
                self._waiting -= len(batch)
                self._room.notify()

    def _may_stay_silent(self) -> bool:
        """Each offer is a commit, so the reader is told only once that there are no records."""
        is_open = self._client is clients.get(self._client.home) and not self.stopping.is_set()
        return self._is_quiet and is_open and not (self._has_idle or self._simulated)

    def _patience(self, is_first: bool) -> float:
        """Give how long to wait for a batch's next records. A simulator waits for a full batch, so
        that a seed does not depend on how fast they are made."""
        if self._simulated:
            return 0.001 if self._is_quiet else _PATIENCE
        return _PATIENCE if is_first else 0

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

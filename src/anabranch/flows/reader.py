"""The vat that reads a source. Its position is committed with what the records caused.

It keeps only a window of records in flight. A record leaves the window when all that it caused is
done, so a slow step anywhere downstream slows the reading.
"""

import bisect
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.connectors.cursor import Cursor, Position
from anabranch.connectors.items import Items
from anabranch.connectors.source import Place
from anabranch.flows.context import Turn
from anabranch.flows.program import Deployed, Reading, reading_name
from anabranch.flows.strategy import Worker
from anabranch.flows.worker import WorkerVat
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_QUEUEING = 0.25
"""The window grows until records wait this many seconds in queues."""
_LEAST, _MOST_BATCHES = 4, 128
_READING_SECONDS = 0.02


class ReaderVat(WorkerVat):
    def __init__(self, job: str, node: str, identity: Worker, state: None) -> None:
        super().__init__(job, node, identity, state)
        self._positions: Dict[Hashable, tuple[Any, ...]] = Dict()
        self._track = self._total = self._flying = 0
        self._window, self._quickest = float(_LEAST), math.inf
        self._resolver: Ref[Any] | None = None
        self._halted = self._ended = self._asked = False
        self._cursor: tuple[Reading, Cursor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": None}

    def read(self) -> Promise[int | None]:
        """Answer when nothing is in flight: with the count of records, or None if it was halted."""
        self._track, self._cursor, self._quickest = 0, None, math.inf
        self._halted = self._ended = False
        done, self._resolver = verbs.promise()
        self._go_on()
        return done

    def halt(self) -> None:
        self._halted = True
        self._go_on()

    def pull(self) -> None:
        self._asked, before, start = False, self._total, verbs.now()
        if not self._halted:
            done = self._take_turn(self._read_batches)
            self._flying += (count := self._total - before)
            if done is None:
                self._landed(count, start)
            else:
                verbs.when(done, functools.partial(self._landed, count, start))
        self._go_on()

    def _go_on(self) -> None:
        if self._resolver is None or self._asked:
            return
        if not (self._halted or self._ended):
            if self._flying < self._window:
                self._asked = True
                verbs.export(self).pull()
        elif not self._flying:
            self._resolver.resolve(self._total if self._ended else None)
            self._resolver = None

    def _landed(self, count: int, start: float, result: object = None) -> None:
        """Grow the window by what landed quickly, and shrink it by what did not."""
        self._flying -= count
        took = verbs.now() - start
        self._quickest = min(self._quickest, took) if count else self._quickest
        quick = took < max(_QUEUEING, 3 * self._quickest)
        growth = min(max(_QUEUEING / 2 / (took or 1e-9), 1), 30) if quick else -0.5
        self._window = max(_LEAST, self._window + growth * count)
        self._go_on()

    def _read_batches(self, turn: Turn, node: Deployed) -> None:
        """With a wide window, several share the cost of a turn and of its promise."""
        until = verbs.now() + _READING_SECONDS
        for _ in range(max(1, int(self._window) // node.step.batch_size // 16)):
            self._read_batch(turn, node, until)
            if self._ended or verbs.now() > until:
                return

    def _read_batch(self, turn: Turn, node: Deployed, until: float) -> None:
        size = node.step.batch_size
        self._window = min(self._window, max(_LEAST, _MOST_BATCHES * size))
        size = min(size, max(1, int(self._window) // 4))
        records: list[Any] = []
        starts: list[int] = []
        locators: list[Callable[[int], Place | None]] = []
        reading = supplied(reading_name(self.job, self.identity.number))
        while len(records) < size and (not starts or verbs.now() <= until):
            if self._track >= len(reading.tracks):
                self._ended = True
                break
            cursor = self._open(reading)
            batch = cursor.read(size - len(records))
            self._positions[reading.tracks[self._track][0]] = tuple(cursor.position)
            if batch is None:
                self._track, self._cursor = self._track + 1, None
            else:
                starts.append(len(records))
                locators.append(batch.locate)
                records += batch.records
        self._total += len(records)
        given = _own_copy(records, reading)
        try:
            if given:
                turn.deliver(node, "in", given)
        except Exception as error:
            culprits = list(map(id, turn.culprit or ()))
            index = next((n for n, record in enumerate(given) if id(record) in culprits), None)
            if index is not None:
                piece = bisect.bisect(starts, index) - 1
                if place := locators[piece](index - starts[piece]):
                    error.add_note(f"  from: {place}")
            raise

    def _open(self, reading: Reading) -> Cursor:
        if self._cursor is None or self._cursor[0] is not reading:
            name, track = reading.tracks[self._track]
            position = Position(*self._positions.get(name, ()))
            self._cursor = reading, Cursor(reading.source, name, track, position)
        return self._cursor[1]


def _own_copy(records: list[Any], reading: Reading) -> list[Any]:
    """Items are read again after an undone turn, so an operation must not change the originals."""
    if isinstance(reading.source, Items) and any(map(is_mutable, records)):
        return list(thread.scope.loads(thread.scope.dumps(records)))
    return records

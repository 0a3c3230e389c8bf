"""Gather one loop's output into batches, for `map_batches` and the loop after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from anabranch.columns.library import Declined
from anabranch.connectors.source import BATCH, Place, SourceBatch, batch_of
from anabranch.streams.collecting.code import Code
from anabranch.streams.plan import Label, MapBatchesStep
from anabranch.streams.tasks.batch_calls import map_batch
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.outlet import Outlet

Position = tuple[SourceBatch, int]


class NextLoop(Protocol):
    def begin_partition(self) -> None: ...
    def feed(self, batch: SourceBatch) -> object: ...
    def end_partition(self) -> None: ...


class Rebatch(Outlet):
    """Without a step, it only passes the records on."""

    def __init__(
        self,
        context: TaskContext,
        label: Label,
        step: MapBatchesStep | None,
        position: Callable[[], Position],
        loop: NextLoop,
    ) -> None:
        super().__init__(context, label)
        self._step, self._position, self.loop = step, position, loop
        self._size = step.size if step else BATCH
        self._records: list[Any] = []
        self._pieces: list[Any] = []
        """Records in columns. Either this or the list above is empty."""
        self._first = self._last = (SourceBatch([]), 0)

    def emit(self, code: Code, record: str) -> None:
        records = code.bind(self._records)
        code.add(f"""\
if not {records}: {code.bind(self._begin)}()
{records}.append({record})
if len({records}) >= {self._size}: {code.bind(self._flush_rows)}()""")

    def take_columns(self, batch: SourceBatch) -> None:
        if self._records:
            raise Declined
        start = 0
        while start < len(batch.records):
            room = self._size - sum(map(len, self._pieces))
            self._first = self._first if self._pieces else (batch, start)
            self._pieces.append(piece := batch.records[start : start + room])
            start += len(piece)
            self._last = batch, start - 1
            if len(piece) == room:
                self._flush_columns()

    def before_rows(self) -> None:
        while self._pieces:
            self._records += self._pieces.pop(0)

    def end_partition(self) -> None:
        if self._records:
            self._flush_rows()
        if self._pieces:
            self._flush_columns()
        self.loop.end_partition()

    def _begin(self) -> None:
        self._first = self._position()

    def _flush_rows(self) -> None:
        records = self._records[:]
        self._records.clear()
        self._pass_on(records, self._first, self._position())

    def _flush_columns(self) -> None:
        from anabranch.columns.records import joined

        pieces, self._pieces = self._pieces, []
        self._pass_on(joined(pieces), self._first, self._last)

    def _pass_on(self, records: Sequence[Any], first: Position, last: Position) -> None:
        def locate(_: int) -> Place | None:
            one, other = (batch.locate(index) for batch, index in (first, last))
            return one and other and one._replace(last=other.last or other.position)

        if self._step:
            records = map_batch(self._step, records, self.context, partial(locate, 0))
        self.loop.feed(batch_of(records, locate))

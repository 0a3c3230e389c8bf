"""What one attempt of one task knows and has done so far."""

import contextlib
import reprlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.failures import Serializer
from anabranch.base.sizes import MB, weigh
from anabranch.base.system.logs import LogLine
from anabranch.connectors.diverting import diverted_entry, too_many_diverted
from anabranch.connectors.source import BATCH, Place
from anabranch.streams.plan import Divert, Label, WatchTimeStep
from anabranch.streams.tasks.frames import Frame, checked
from anabranch.streams.tasks.spool import Spool

in_task = threading.local()
"""Set while a thread runs a task. `active` keeps a job that the task starts in the same thread.
On a worker, `codec` is the job's codec."""

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxdict = _short.maxlist = _short.maxtuple = 12
_short.maxlevel = 3


def record_line(record: object) -> str:
    return f"record: {_short.repr(record)}"


@dataclass
class TaskReport:
    """What a task tells the client."""

    outputs: list[int]
    """For each output, the records that were emitted to its block."""
    early: dict[int, list[Frame]] = field(default_factory=dict)
    """For an output that is meant for the client, its first frames. The block has the rest."""
    rows_in: int = 0
    rows_in_columns: int = 0
    rows_out: int = 0
    bytes_out: int = 0
    bytes_spilled: int = 0
    diverted: Counter[str] = field(default_factory=Counter)
    newest: list[tuple[Label, tuple[str, ...], list[float]]] = field(default_factory=list)
    """For each `WatchTimeStep`: its label, its clocks, and in a list, the newest time."""
    summary: Any = None
    failure: Any = None
    partial_record: Any = None
    """The record in the failure's note, if it lacks the fields that no function uses."""
    logs: Sequence[LogLine] = ()
    """What it has logged on a cluster's worker."""


class FailedCall:
    """Takes the place of a call's result. Error notes and diverts show it as its record."""

    def __init__(self, record: Any, error: Exception) -> None:
        self.record, self.error = record, error

    def __repr__(self) -> str:
        return repr(self.record)


class TaskContext:
    """The last output is for diverted records, if the stage diverts any."""

    def __init__(
        self,
        codec: Serializer,
        memory: int | None,
        outputs: int,
        in_report: int,
        emit: Callable[[int, Frame], None],
    ) -> None:
        self.codec, self.memory, self._emit = codec, memory, emit
        self.report = TaskReport([0] * outputs)
        self.partition: Any = None
        self.engine_error: Exception | None = None
        self._blamed: BaseException | None = None
        self._room_in_report = in_report
        self._diverted: list[tuple[str, Any]] = []

    def share(self, fraction: float, most: int | None = None) -> float:
        """Give this fraction of the memory budget, but no more than `most`."""
        limit = float("inf") if self.memory is None else self.memory * fraction
        return min(limit, most or limit)

    def frame(self, tag: Any, rows: int, weight: int, payload: object) -> Frame:
        return Frame(tag, rows, weight, self.codec.dumps(payload))

    def send(self, output: int, frame: Frame, *, to_client: bool = False) -> None:
        size = 0 if self.memory is None else len(frame.payload)
        self.report.bytes_out += size
        self._room_in_report -= size if to_client else 0
        if to_client and self._room_in_report >= 0:
            self.report.early.setdefault(output, []).append(frame)
        else:
            self.report.outputs[output] += frame.rows
            with self._noting_engine_errors():
                self._emit(output, frame)

    def receive(self, block: Iterable[Frame], rows: int | None) -> Iterator[Frame]:
        return checked(self._frames_from_engine(block), rows)

    def _frames_from_engine(self, block: Iterable[Frame]) -> Iterator[Frame]:
        with self._noting_engine_errors():
            yield from block

    @contextlib.contextmanager
    def _noting_engine_errors(self) -> Iterator[None]:
        """An error in moving a block is the engine's own, to retry or report."""
        try:
            yield
        except Exception as error:
            self.engine_error = error
            raise

    @contextlib.contextmanager
    def spool(self, fraction: float, frames: Iterable[Frame] = ()) -> Iterator[Spool]:
        spool = Spool(None if self.memory is None else int(self.memory * fraction), frames)
        try:
            yield spool
        finally:
            self.report.bytes_spilled += spool.spilled
            spool.close()

    def blame(self, error: BaseException, label: Label, *lines: str) -> None:
        """Note where an error happened. The innermost place to do so is the one that counts."""
        if error is not self._blamed and isinstance(error, Exception):
            self._blamed = error
            error.add_note("\n  ".join([f"In the step {label}", *lines]))

    def blame_record(
        self, error: BaseException, label: Label, record: object, place: Place | None
    ) -> None:
        from anabranch.columns.unused_fields import lacks_fields

        if error is not self._blamed and lacks_fields(record):
            self.report.partial_record = record
        self.blame(error, label, record_line(record), *([f"from: {place}"] if place else []))

    @contextlib.contextmanager
    def blaming(self, label: Label) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.blame(error, label)
            raise

    def divert(
        self, to: Divert, label: Label, error: Exception, record: object, place: Place | None
    ) -> None:
        self.report.diverted[to.id] += 1
        if to.limit is not None and self.report.diverted[to.id] > to.limit:
            raise too_many_diverted(to) from error
        entry = diverted_entry(
            label, error, record.record if type(record) is FailedCall else record, place
        )
        self._add_diverted(to, entry)

    def set_aside(self, step: WatchTimeStep, record: object) -> None:
        """Pass a record that is too far ahead, as it is, to the sink of late records."""
        assert step.on_error is not None
        self.report.diverted[step.on_error.id] += 1
        self._add_diverted(step.on_error, record)

    def _add_diverted(self, to: Divert, entry: Any) -> None:
        self._diverted.append((to.id, entry))
        if len(self._diverted) >= BATCH or weigh([entry]) > MB:
            self.send_diverted()

    def reject(self, to: Divert | None, label: Label, error: ReadError) -> None:
        if to is None:
            raise error
        self.divert(to, label, error, error.text, place_of(error))

    def send_diverted(self) -> None:
        if self._diverted:
            frame = self.frame(None, len(self._diverted), 0, self._diverted)
            self.send(len(self.report.outputs) - 1, frame, to_client=True)
            self._diverted = []


def place_of(error: ReadError) -> Place | None:
    return Place(error.file, error.line) if error.file and error.line is not None else None

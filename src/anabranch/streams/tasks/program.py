"""A job's code as an engine's workers get it, and the running of one task."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError, ShippingError
from anabranch.base.failures import Failure, Serializer
from anabranch.base.system.logs import LogLine
from anabranch.connectors.sink import task_number
from anabranch.streams.plan import Divert, Label, RecordStep
from anabranch.streams.tasks.context import TaskContext, TaskReport, in_task
from anabranch.streams.tasks.frames import NoCodec
from anabranch.streams.tasks.fusion import Loop
from anabranch.streams.tasks.inlets import Inputs, Partitions
from anabranch.streams.tasks.outlet import EnoughError, Outlet
from anabranch.streams.tasks.task_logs import LogSettings, collecting

_GC_THRESHOLD = 100_000


class StageCode(NamedTuple):
    """The part of a stage that workers need. A task adds arguments for the inlet and the outlet."""

    label: Label
    inlet: Callable[..., Partitions]
    on_error: Divert | None
    steps: tuple[RecordStep, ...]
    outlet: Callable[..., Outlet]
    outlet_label: Label
    branch: int | None
    """Which of several concatenated streams this is, so that their partitions stay distinct."""
    in_columns: tuple[bool, ...] = ()
    """Whether each step, and then the outlet, takes columns."""


class Work(NamedTuple):
    stage: int
    inlet_arguments: tuple[Any, ...]
    outlet_arguments: tuple[Any, ...]
    input_rows: list[int | None]
    outputs: int
    in_report: int
    """The bytes for the client that may travel in the report, saving a trip for the block."""
    task: int


class Program:
    """The stages of one job on one engine. A worker unpickles them on its first task."""

    log_settings: LogSettings | None = None

    def __init__(self, stages: Mapping[int, StageCode] | bytes, memory: int | None) -> None:
        self._stages, self._memory = stages, memory
        self._loaded: tuple[Mapping[int, StageCode], Serializer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._stages, self._memory), {"log_settings": self.log_settings}

    def run(
        self, work: Any, inputs: Sequence[Iterable[Any]], emit: Callable[[int, Any], None]
    ) -> Any:
        """Run one task and give its report. See `anabranch.streams.engine`."""
        if not isinstance(self._stages, bytes):
            return _run(
                self._stages,
                TaskContext(NoCodec(), None, work.outputs, work.in_report, emit),
                work,
                inputs,
            )
        from anabranch.shipping.codec import Codec

        codec: Serializer = Codec(in_worker=True)
        context, lines = None, list[LogLine]()
        try:
            with _worker_settings(), collecting(self.log_settings) as lines:
                if self._loaded is None:
                    self._loaded = codec.unpack(self._stages), codec  # type: ignore[attr-defined]
                stages, codec = self._loaded
                in_task.codec = codec
                work = codec.loads(work)
                context = TaskContext(codec, self._memory, work.outputs, work.in_report, emit)
                report = _run(stages, context, work, inputs)
                if report.failure is None:
                    report.logs = lines
                    return codec.dumps(report)
                raise report.failure
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or (context and error is context.engine_error):
                raise
            if context is None:
                error.add_note("While a worker was loading the job's functions and records.")
            failed = TaskReport([], failure=Failure.of(error, codec), logs=lines)
            if context and context.report.partial_record is not None:
                with contextlib.suppress(ShippingError):  # then the note shows the fields in use
                    return codec.dumps(
                        replace(failed, partial_record=context.report.partial_record)
                    )
            return codec.dumps(failed)


def _run(
    stages: Mapping[int, StageCode], context: TaskContext, work: Work, inputs: Inputs
) -> TaskReport:
    stage = stages[work.stage]
    outlet = None
    outer = task_number.set(work.task)
    nested = getattr(in_task, "active", False)
    in_task.active = True
    try:
        with context.blaming(stage.outlet_label):
            outlet = stage.outlet(context, stage.outlet_label, *work.outlet_arguments)
            loop = Loop(stage.steps, outlet, context, stage.in_columns)
            with context.blaming(stage.label), contextlib.suppress(EnoughError):
                received = list(map(context.receive, inputs, work.input_rows))
                _feed(stage, stage.inlet(context, received, *work.inlet_arguments), loop, context)
            context.report.summary = outlet.finish()
            context.send_diverted()
    except BaseException as error:
        if outlet:
            outlet.abandon()
        if not isinstance(error, Exception) or error is context.engine_error:
            raise
        context.report.failure = error
    finally:
        in_task.active = nested
        task_number.reset(outer)
    return context.report


def _feed(stage: StageCode, partitions: Partitions, loop: Loop, context: TaskContext) -> None:
    for identity, batches in partitions:
        context.partition = identity if stage.branch is None else (stage.branch, identity)
        loop.begin_partition()
        for batch in batches:
            if isinstance(batch, ReadError):
                context.reject(stage.on_error, stage.label, batch)
            else:
                context.report.rows_in += len(batch.records)
                if loop.feed(batch):
                    context.report.rows_in_columns += len(batch.records)
        loop.end_partition()


@contextlib.contextmanager
def _worker_settings() -> Iterator[None]:
    # By default the garbage collector would walk a growing table of records again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD, *thresholds[1:])
    try:
        yield
    finally:
        in_task.codec = None
        gc.set_threshold(*thresholds)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

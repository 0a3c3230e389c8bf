"""Run stages on their engines, from the client. A job owns all that is temporary."""

import contextlib
import itertools
import logging
import math
import os
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self, TypeVar

from anabranch.base.chunks import chunked
from anabranch.base.errors import WorkerLostError
from anabranch.base.failures import Serializer
from anabranch.base.sizes import MB
from anabranch.base.system import logs
from anabranch.base.system.locations import Location
from anabranch.connectors.sink import Sink
from anabranch.shipping.bindings import bind_late_names
from anabranch.streams.engine import Done, Engine, Session, Task
from anabranch.streams.plan import Label
from anabranch.streams.planning.column_mode import may_use_columns
from anabranch.streams.planning.pieces import shipping_to
from anabranch.streams.planning.stages import (
    Batches,
    Stage,
    StageRunner,
    TaskResult,
    Wave,
    in_running_order,
)
from anabranch.streams.running.diverting import Diversions
from anabranch.streams.running.progress import ProgressDisplay
from anabranch.streams.running.report import JobReport, StageReport, publish
from anabranch.streams.running.whole_records import show_whole_record
from anabranch.streams.sink_output import SinkOutput
from anabranch.streams.tasks.frames import NoCodec
from anabranch.streams.tasks.program import Program, Work
from anabranch.streams.tasks.task_logs import LogSettings
from anabranch.streams.windows import MILLISECONDS_FROM, milliseconds_warning

T = TypeVar("T")
_PACED_TASKS_PER_WORKER = 4
_IN_REPORT, _IN_ALL_REPORTS = 4 * MB, 256 * MB


class TaskFailedError(Exception):
    """Carries a task's error out through our generators, which would rewrite a StopIteration."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class BatchJob(StageRunner):
    """Use it as a context manager, and call `commit` on success.

    Entering pickles all the code and checks the sinks of diverted records, before any work.
    """

    def __init__(self, last: Sequence[Stage], *, show_progress: bool = True) -> None:
        self._stages = in_running_order(last)
        for number, stage in enumerate(self._stages, 1):
            stage.number = number
        self._report = JobReport(
            [StageReport(s.number, str(s.engine), str(s)) for s in self._stages]
        )
        self._show_progress = show_progress
        self._programs: dict[Engine, tuple[Program, Serializer]] = {}
        self._sessions: dict[Engine, Session] = {}
        self._runs: weakref.WeakSet[Generator[Done, None, None]] = weakref.WeakSet()
        self._scratch: Any = None
        self._numbers = itertools.count(1)
        self._newest: dict[str, float] = {}
        self._query_reports: list[StageReport] = []
        self._stack = contextlib.ExitStack()
        """Unwinds when the job ends, after its tasks have been stopped."""

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        bind_late_names()
        if may_use_columns(self._stages):
            from anabranch.streams.planning.columns import plan_columns

            plan_columns(self._stages)
        for engine in dict.fromkeys(stage.engine for stage in self._stages):
            self._programs[engine] = self._program(engine)
        with contextlib.ExitStack() as on_error:
            on_error.push(self._stack)
            self._diversions = Diversions((d for s in self._stages for d in s.diverts), self._stack)
            if self._show_progress:
                self._stack.callback(ProgressDisplay(self._report).close)
            on_error.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._report.seconds = time.perf_counter() - self._started
        if self._query_reports:
            self._report.stages[:] = self._query_reports + [
                s for s in self._report.stages if s.tasks
            ]
        publish(self._report)
        with self._stack:
            for session in self._sessions.values():
                self._stack.callback(
                    session.close, interrupted=isinstance(error, KeyboardInterrupt)
                )
            for run in self._runs:  # not left to the garbage collector, in whichever thread
                self._stack.callback(run.close)
        if isinstance(error, TaskFailedError):
            cause, context = error.error.__cause__, error.error.__context__
            try:
                raise error.error
            finally:  # as it was raised in the task, not as a consequence of TaskFailedError
                error.error.__context__ = context if cause is None else cause

    def output(self, sink: Sink[Any]) -> SinkOutput:
        return self._diversions.begin(sink)

    def side_output(self, sink: Sink[Any], *, share: bool = False) -> SinkOutput:
        return self._diversions.begin_side_output(sink, share)

    def close_at_end(self, generator: Generator[T, None, None]) -> Generator[T, None, None]:
        self._stack.callback(generator.close)
        return generator

    def report_query(
        self, engine: str, description: str, *, rows_in: int, rows_out: int, seconds: float
    ) -> None:
        figures = StageReport(0, engine, description, tasks=1, tasks_done=1, seconds=seconds)
        figures.rows_in, figures.rows_out = rows_in, rows_out
        self._query_reports.append(figures)

    def commit(self, output: SinkOutput | None = None) -> None:
        self._diversions.commit(output)

    def temporary_folder(self, within: Location | None) -> Location:
        from anabranch.base.system.scratch import Scratch

        if self._scratch is None:
            self._scratch = Scratch()
            self._stack.callback(self._scratch.close)
        folder: Location = (within or self._scratch.folder) / f".anabranch-{os.urandom(8).hex()}"
        if within:
            self._scratch.claim(folder)
        folder.make_folder()
        return folder

    def waves(self, stage: Stage, *, paced: bool) -> Iterator[Wave]:
        for upstream in in_running_order([stage], blocking_only=True):
            upstream.feed.prepare(self)
        size, most = 1, _PACED_TASKS_PER_WORKER * stage.engine.parallelism()
        for wave in stage.feed.waves(self, stage, paced):
            for tasks in chunked(wave, most, first=size) if paced else filter(None, [wave]):
                yield tasks
                size = min(most, 2 * size)

    def attempt(
        self, stage: Stage, wave: Wave, arguments: tuple[Any, ...] = (), outputs: int = 1
    ) -> Generator[TaskResult, None, None]:
        program, codec = self._programs[stage.engine]
        outputs += bool(stage.diverts)
        in_report = min(_IN_REPORT, _IN_ALL_REPORTS // len(wave))
        tasks = []
        for for_inlet, inputs, for_outlet in wave:
            rows = [given.rows for given in inputs]
            for_outlet += arguments
            number = next(self._numbers)
            work = Work(stage.number, for_inlet, for_outlet, rows, outputs, in_report, number)
            tasks.append(Task(codec.dumps(work), [given.block for given in inputs], outputs))
        if stage.engine not in self._sessions:
            self._sessions[stage.engine] = stage.engine.open(program)
        session = self._sessions[stage.engine]
        figures = self._report.stages[stage.number - 1]
        figures.tasks = figures.tasks_done + len(tasks)
        since = time.perf_counter()
        try:
            with contextlib.closing(session.run(tasks)) as finished:
                self._runs.add(finished)
                for done in finished:
                    figures.seconds += (now := time.perf_counter()) - since
                    since = now
                    report = codec.loads(done.report)
                    for line in report.logs:
                        logs.deliver(line)
                    yield TaskResult(stage, report, done.blocks, session, codec)
        except WorkerLostError as error:
            error.add_note(f"In stage {stage.number}: {stage}")
            raise

    def accept(self, result: TaskResult) -> TaskResult:
        report = result.report
        if (error := report.failure) is not None:
            error = error if isinstance(error, BaseException) else error.exception(result.codec)
            if report.partial_record is not None:
                show_whole_record(error, report.partial_record, self._stages)
            raise TaskFailedError(error)
        figures = self._report.stages[result.stage.number - 1]
        figures.tasks_done += 1
        figures.rows_in += report.rows_in
        figures.rows_in_columns += report.rows_in_columns
        figures.rows_out += report.rows_out
        figures.bytes_out += report.bytes_out
        figures.bytes_spilled += report.bytes_spilled
        figures.diverted += report.diverted.total()
        for label, clocks, (newest,) in report.newest:
            self._note_time(label, clocks, newest)
        if report.diverted:
            self._diversions.add(report.diverted, result.payloads(len(report.outputs) - 1))
        return result

    def _note_time(self, label: Label, clocks: Sequence[str], newest: float) -> None:
        before = self.newest_time(clocks)
        if before < MILLISECONDS_FROM <= newest:
            logging.getLogger("anabranch").warning(milliseconds_warning(label))
        self._newest.update(dict.fromkeys(clocks, max(before, newest)))

    def newest_time(self, clocks: Sequence[str]) -> float:
        return max((self._newest.get(name, -math.inf) for name in clocks), default=-math.inf)

    def waves_of_results(
        self,
        stages: Sequence[Stage],
        arguments: tuple[Any, ...] = (),
        outputs: int = 1,
        *,
        paced: bool = False,
    ) -> Iterator[Iterator[TaskResult]]:
        for stage in stages:
            for wave in self.waves(stage, paced=paced):
                yield map(self.accept, self.attempt(stage, wave, arguments, outputs))

    def results(
        self,
        stages: Sequence[Stage],
        arguments: tuple[Any, ...] = (),
        outputs: int = 1,
        *,
        paced: bool = False,
    ) -> Iterator[TaskResult]:
        for results in self.waves_of_results(stages, arguments, outputs, paced=paced):
            yield from results

    def batches(self, stages: Sequence[Stage], *, paced: bool) -> Batches:
        for tag, records in self.batches_as_sent(stages, paced=paced):
            if type(records) is list:
                yield tag, records
            else:
                yield from ((tag, rows) for _, rows in records.lists())

    def batches_as_sent(self, stages: Sequence[Stage], *, paced: bool) -> Iterator[tuple[Any, Any]]:
        """Like `batches`, but records that came in columns stay so."""
        for stage in stages:
            if stage.skipped:
                yield from stage.feed.direct(self, paced)
                continue
            for result in self.results([stage], paced=paced):
                for frame in result.frames():
                    yield frame.tag, result.codec.loads(frame.payload)

    def _program(self, engine: Engine) -> tuple[Program, Serializer]:
        stages = [stage for stage in self._stages if stage.engine is engine]
        code = {stage.number: stage.code() for stage in stages}
        if engine.in_process:
            return Program(code, None), NoCodec()
        from anabranch.shipping.codec import Codec

        codec = Codec()
        parts = [part for stage in stages for part in stage.parts()]
        with shipping_to(engine):
            program = Program(codec.pack(code, parts), engine.memory)
        program.log_settings = LogSettings.here()
        return program, codec

"""The physical plan: stages, each one fused loop on one engine, and the inlets that feed them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from anabranch.base.failures import Serializer
from anabranch.base.system.locations import Location
from anabranch.connectors.sink import Sink
from anabranch.streams.engine import Block, Engine, Session
from anabranch.streams.plan import Divert, Label, RecordStep
from anabranch.streams.sink_output import SinkOutput
from anabranch.streams.tasks.context import TaskReport
from anabranch.streams.tasks.frames import Frame, checked
from anabranch.streams.tasks.inlets import Partitions
from anabranch.streams.tasks.outlet import Outlet
from anabranch.streams.tasks.outlets import Deliver
from anabranch.streams.tasks.program import StageCode

T = TypeVar("T")


class Input(NamedTuple):
    block: Block
    rows: int | None


class Assignment(NamedTuple):
    """One task, as its stage's inlet sees it."""

    inlet_arguments: tuple[Any, ...] = ()
    inputs: Sequence[Input] = ()
    outlet_arguments: tuple[Any, ...] = ()


Wave = list[Assignment]
"""Tasks that are given to the engine together."""

Batches = Iterator[tuple[Any, list[Any]]]
"""Lists of records in the client, each with the identity of its partition."""


class Feed(ABC):
    """The client's side of an inlet: it runs the stages upstream, and decides on the tasks."""

    label: Label
    description: str
    inlet: Callable[..., Partitions]
    upstream: Sequence["Stage"] = ()
    on_error: Divert | None = None
    size = 0
    """A rough figure for the bytes to come, from the sources; 0 if unknown."""
    blocking = False
    """Does `prepare` run the upstream stages? If not, `waves` runs them as it goes."""
    readable = False
    """Can `direct` give the records to the client, without a task?"""
    endless = False

    def prepare(self, job: "StageRunner") -> None:  # noqa: B027
        """Run all that must finish before the first task. Upstream feeds are already prepared."""

    @abstractmethod
    def waves(self, job: "StageRunner", stage: "Stage", paced: bool) -> Iterator[Wave]:
        """Give the tasks in order. If `paced`, they may not all be needed: do little ahead."""

    def readable_by(self, engine: Engine) -> bool:
        """Could this feed serve a stage on that engine just as well?"""
        return False

    def direct(self, job: "StageRunner", paced: bool) -> Batches:
        """Give the records to the client without running a task. Called only if `readable`."""
        raise NotImplementedError


class OutletWith:
    """An outlet's class, and its first arguments after the context and the label."""

    def __init__(self, kind: Callable[..., Outlet], *arguments: Any) -> None:
        self.kind, self.arguments = kind, arguments

    def __call__(self, context: Any, label: Label, *rest: Any) -> Outlet:
        return self.kind(context, label, *self.arguments, *rest)


class InColumns(NamedTuple):
    """How a stage runs on columns. `planning/columns.py` decides it."""

    inlet: Callable[..., Partitions]
    outlet: Callable[..., Outlet]
    marks: tuple[bool, ...]
    """Whether each step, and then the outlet, takes columns."""


class StageEnd(NamedTuple):
    """The client's side of an outlet."""

    label: Label
    description: str
    outlet: Callable[..., Outlet]
    merges: bool = False
    """Does it merge records by key?"""
    on_error: Divert | None = None


@dataclass(eq=False)
class Stage:
    engine: Engine
    feed: Feed
    steps: tuple[RecordStep, ...]
    end: StageEnd
    branch: int | None = None
    reason: str = ""
    """Why it is on this engine, if that was chosen for the user."""
    number: int = field(default=0, init=False)
    in_columns: InColumns | None = field(default=None, init=False)

    @property
    def diverts(self) -> list[Divert]:
        given = (self.feed.on_error, *(step.on_error for step in self.steps), self.end.on_error)
        return [divert for divert in given if divert]

    @property
    def skipped(self) -> bool:
        """Would it only move records that the client can read itself?"""
        return self.end.outlet is Deliver and not self.steps and self.feed.readable

    def code(self) -> StageCode:
        feed, end = self.feed, self.end
        inlet, outlet, marks = self.in_columns or (feed.inlet, end.outlet, ())
        return StageCode(
            feed.label, inlet, feed.on_error, self.steps, outlet, end.label, self.branch, marks
        )

    def parts(self) -> list[tuple[str, object]]:
        """What is shipped, under the names by which an error may blame it."""
        parts: list[tuple[Label, object]] = [(self.feed.label, self.feed.inlet)]
        parts += [(step.label, step.function) for step in self.steps]
        parts += [(self.end.label, self.end.outlet), *((step.label, step) for step in self.steps)]
        return [(f"The step {label}", part) for label, part in parts]

    def __str__(self) -> str:
        steps = [step.label.text for step in self.steps if step.label.text and step.label.is_shown]
        return " -> ".join([self.feed.description, *steps, self.end.description])


@dataclass
class TaskResult:
    """A finished task."""

    stage: Stage
    report: TaskReport
    blocks: Sequence[Block]
    session: Session
    codec: Serializer

    @property
    def rows(self) -> int:
        return self.report.rows_out

    @property
    def summary(self) -> Any:
        return self.report.summary

    def block(self, output: int = 0) -> list[Input]:
        """Give the output's block in a list, which is empty if the block is."""
        rows = self.report.outputs[output]
        return [Input(self.blocks[output], rows)] if rows else []

    def frames(self, output: int = 0) -> Iterator[Frame]:
        yield from self.report.early.pop(output, ())
        for block, rows in self.block(output):
            yield from checked(self.session.read(block), rows)

    def payloads(self, output: int = 0) -> Iterator[Any]:
        return (self.codec.loads(frame.payload) for frame in self.frames(output))


class StageRunner(ABC):
    """The job that runs the stages, as a feed sees it. `running/job.py` implements it."""

    @abstractmethod
    def results(
        self,
        stages: Sequence[Stage],
        arguments: tuple[Any, ...] = (),
        outputs: int = 1,
        *,
        paced: bool = False,
    ) -> Iterator[TaskResult]:
        """Run the stages, and give their tasks' results in the order of the stream."""

    @abstractmethod
    def waves_of_results(
        self,
        stages: Sequence[Stage],
        arguments: tuple[Any, ...] = (),
        outputs: int = 1,
        *,
        paced: bool = False,
    ) -> Iterator[Iterator[TaskResult]]:
        """Like `results`, with an iterator for each wave."""

    @abstractmethod
    def batches(self, stages: Sequence[Stage], *, paced: bool) -> Batches:
        """Run stages that end in `Deliver`, and give their records."""

    @abstractmethod
    def waves(self, stage: Stage, *, paced: bool) -> Iterator[Wave]:
        """Run what the stage depends on, and give its own tasks without running them."""

    @abstractmethod
    def attempt(
        self, stage: Stage, wave: Wave, arguments: tuple[Any, ...] = (), outputs: int = 1
    ) -> Generator[TaskResult, None, None]:
        """Run tasks, giving `arguments` to their outlet. A result counts once it is accepted."""

    @abstractmethod
    def accept(self, result: TaskResult) -> TaskResult:
        """Raise the task's error, or count what it did."""

    @abstractmethod
    def newest_time(self, clocks: Sequence[str]) -> float:
        """Give the newest time that finished tasks have noted under any of these names."""

    @abstractmethod
    def side_output(self, sink: Sink[Any], *, share: bool = False) -> SinkOutput:
        """Begin an output that is committed when the job succeeds."""

    @abstractmethod
    def temporary_folder(self, within: Location | None) -> Location:
        """Give a new folder that is removed when the job ends, even if the client is killed."""

    @abstractmethod
    def close_at_end(self, generator: Generator[T, None, None]) -> Generator[T, None, None]:
        """Give the generator back, and close it when the job ends."""

    @abstractmethod
    def report_query(
        self, engine: str, description: str, *, rows_in: int, rows_out: int, seconds: float
    ) -> None:
        """Add to the job's report the work of an engine that took a whole plan."""


def in_running_order(last: Sequence[Stage], *, blocking_only: bool = False) -> list[Stage]:
    """Give the stages and all upstream of them, each after those that it reads.

    There is no recursion here, since an iterative program chains hundreds of stages.
    """
    found, pending = [], list(last)
    while pending:
        found.append(stage := pending.pop())
        if stage.feed.blocking or not blocking_only:
            pending += stage.feed.upstream
    return found[::-1]


def explain(stages: Sequence[Stage], notes: Mapping[Stage, list[str]]) -> str:
    """The stages are in running order. `notes` has more lines for each."""
    numbers = {stage: number for number, stage in enumerate(stages, 1)}
    lines = []
    for stage, number in numbers.items():
        sources = ", ".join(str(numbers[upstream]) for upstream in stage.feed.upstream)
        place = "short-circuited" if stage.skipped else f"on {stage.engine}"
        lines.append(f"stage {number} {place}{f', from stage {sources}' if sources else ''}")
        lines.append(f"  {stage}")
        lines += [f"  {line}" for line in [*stage.reason.splitlines(), *notes[stage]]]
    return "\n".join(lines)

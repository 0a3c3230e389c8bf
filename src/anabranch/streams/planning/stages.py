"""The physical plan: stages, each one fused loop on one engine, and the inlets that feed them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from anabranch.streams.engine import Block, Engine
from anabranch.streams.plan import Divert, Label, RecordStep
from anabranch.streams.tasks.fusion import Outlet
from anabranch.streams.tasks.inlets import Partitions
from anabranch.streams.tasks.outlets import Deliver
from anabranch.streams.tasks.program import StageCode

if TYPE_CHECKING:
    from anabranch.streams.running.job import BatchJob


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
    endless = False

    def prepare(self, job: "BatchJob") -> None:  # noqa: B027
        """Run all that must finish before the first task. Upstream feeds are already prepared."""

    @abstractmethod
    def waves(self, job: "BatchJob", stage: "Stage", paced: bool) -> Iterator[Wave]:
        """Give the tasks in order. If `paced`, they may not all be needed: do little ahead."""

    def readable_by(self, engine: Engine) -> bool:
        """Could this feed serve a stage on that engine just as well?"""
        return False

    def direct(self, job: "BatchJob", paced: bool) -> Batches:
        """Give the records to the client without running a task. Called only if `readable`."""
        raise NotImplementedError


class StageEnd(NamedTuple):
    """The client's side of an outlet."""

    label: Label
    description: str
    outlet: Callable[..., Outlet]
    merges: bool = False
    """Does it merge records by key?"""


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

    @property
    def diverts(self) -> list[Divert]:
        given = (self.feed.on_error, *(step.on_error for step in self.steps))
        return [divert for divert in given if divert]

    @property
    def skipped(self) -> bool:
        """Would it only move records that the client can read itself?"""
        return self.end.outlet is Deliver and not self.steps and self.feed.readable

    def code(self) -> StageCode:
        feed, end = self.feed, self.end
        return StageCode(
            feed.label, feed.inlet, feed.on_error, self.steps, end.outlet, end.label, self.branch
        )

    def parts(self) -> list[tuple[str, object]]:
        """What is shipped, under the names by which an error may blame it."""
        parts: list[tuple[Label, object]] = [(self.feed.label, self.feed.inlet)]
        parts += [(step.label, step.function) for step in self.steps]
        parts += [(self.end.label, self.end.outlet), *((step.label, step) for step in self.steps)]
        return [(f"The step {label}", part) for label, part in parts]

    def __str__(self) -> str:
        steps = [step.label.text for step in self.steps if step.label.text]
        return " -> ".join([self.feed.description, *steps, self.end.description])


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


def explain(last: Sequence[Stage]) -> str:
    stages = in_running_order(last)
    numbers = {stage: number for number, stage in enumerate(stages, 1)}
    lines = []
    for stage, number in numbers.items():
        sources = ", ".join(str(numbers[upstream]) for upstream in stage.feed.upstream)
        place = "short-circuited" if stage.skipped else f"on {stage.engine}"
        lines.append(f"stage {number} {place}{f', from stage {sources}' if sources else ''}")
        lines.append(f"  {stage}")
        lines += [f"  {line}" for line in stage.reason.splitlines()]
    return "\n".join(lines)

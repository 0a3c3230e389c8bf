"""Hand a plan to an engine that takes it whole, and feed later stages with what comes back."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Sink
from anabranch.streams.engine import Chooser, Engine
from anabranch.streams.plan import Label, Plan, WithEngineStep
from anabranch.streams.planning.feeds import assign_lazily
from anabranch.streams.planning.handoff import RecordsInTask
from anabranch.streams.planning.pieces import EngineSource
from anabranch.streams.planning.stages import Batches, Feed, Stage, StageRunner, Wave
from anabranch.streams.registry import resolve, resolve_choice
from anabranch.streams.tasks import inlets


class Query(ABC):
    """A plan whose records come back to the caller."""

    endless: bool

    @abstractmethod
    def run(self, job: StageRunner) -> Generator[list[Any], None, None]:
        """Give the records in lists. Closing the generator leaves nothing behind."""

    def explain_columns(self) -> list[str]:
        """Give the lines of `explain` that say what runs on columns."""
        return []


class PlanEngine(Engine):
    """An engine that runs no tasks, but takes the plan itself."""

    @abstractmethod
    def query(self, plan: Plan, inherited: Engine | None) -> Query: ...

    @abstractmethod
    def start(self, plan: Plan, sink: Any, name: str | None, drop: Iterable[str]) -> Any:
        """Give the running job."""

    @abstractmethod
    def write(self, plan: Plan, sink: Sink[Any]) -> bool:
        """Run it as a job to its end; or give False, to have it written as a query's records."""

    def open(self, program: Any) -> NoReturn:
        raise UsageError(f"{self} takes whole plans, so it cannot be chosen for one stage.")


class PlanSegment(NamedTuple):
    """The steps up to `stop` that follow one choice of engine."""

    engine: Engine | Chooser
    named: bool
    start: int
    stop: int


def segments(plan: Plan, inherited: Engine | None) -> list[PlanSegment]:
    changes = {n: s.engine for n, s in enumerate(plan.steps) if isinstance(s, WithEngineStep)}
    stops = [*changes, len(plan.steps)]
    found = [
        PlanSegment(resolve_choice(where), True, start + 1, stop)
        for (start, where), stop in zip(changes.items(), stops[1:], strict=True)
    ]
    if 0 in changes:
        return found
    held = plan.source.engine if isinstance(plan.source, EngineSource) else None
    return [PlanSegment(resolve(held or inherited), held is not None, 0, stops[0]), *found]


def plan_engine(plan: Plan) -> PlanEngine | None:
    """Give the engine of the plan's end, if it takes whole plans."""
    engine = segments(plan, None)[-1].engine
    return engine if isinstance(engine, PlanEngine) else None


class QueryFeed(Feed):
    readable = True

    def __init__(self, label: Label, query: Query) -> None:
        self.label, self.description, self.endless = label, str(query), query.endless
        self.inlet, self._query = partial(inlets.from_source, RecordsInTask()), query

    def explain_columns(self) -> list[str]:
        return self._query.explain_columns()

    def direct(self, job: StageRunner, paced: bool) -> Batches:
        return ((0, records) for records in job.close_at_end(self._query.run(job)))

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        parts = enumerate(records for _, records in self.direct(job, paced))
        return assign_lazily(parts, RecordsInTask(), stage, paced)

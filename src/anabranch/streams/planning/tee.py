"""Feed two branches of a batch job from the same kept blocks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label
from anabranch.streams.planning.exchanges import BlockingExchange
from anabranch.streams.planning.pieces import EngineSource
from anabranch.streams.planning.stages import Assignment, Feed, Stage, StageRunner, Wave
from anabranch.streams.tasks import inlets


def own_copy(record: Any) -> Any:
    """A record that cannot be copied, such as an open file, is shared."""
    try:
        return copy.deepcopy(record)
    except (TypeError, copy.Error):
        return record


class Branch(EngineSource):
    """Where the plan of a tee's branch begins."""

    def __init__(self, fork: "Fork | None" = None, engine: Engine | None = None) -> None:
        self._fork, self.engine, self.holder = fork, engine, engine

    def feed(self, label: Label) -> Feed:
        if self._fork is None:
            raise UsageError("The stream that tee gives to through= cannot be run, or used twice.")
        return _BranchFeed(self._fork)

    def partitions(self) -> list[Any]:
        return []

    def read(self, partition: Any) -> list[Any]:
        return []


class Fork(BlockingExchange):
    """Feeds the main line, after it has had the branch written."""

    inlet = staticmethod(inlets.from_blocks)

    def __init__(self, label: Label, kept: Sequence[Stage]) -> None:
        super().__init__(label, "records", kept)
        self._kept = kept
        self._wave: Wave | None = None

    def attach(self, branch: Sequence[Stage], write: Callable[[StageRunner], None]) -> None:
        self.upstream, self._write = [*self._kept, *branch], write

    def blocks(self, job: StageRunner) -> Wave:
        if self._wave is None:
            self._wave = [Assignment((), r.block()) for r in job.results(self._kept) if r.rows]
        return self._wave

    def _run_upstream(self, job: StageRunner) -> Wave:
        self._write(job)
        return self.blocks(job)


class _BranchFeed(BlockingExchange):
    inlet = staticmethod(inlets.from_blocks)

    def __init__(self, fork: Fork) -> None:
        super().__init__(fork.label, f"the records of {fork.label.text}", ())
        self._fork, self.size = fork, fork.size

    def _run_upstream(self, job: StageRunner) -> Wave:
        return self._fork.blocks(job)

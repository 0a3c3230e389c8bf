"""Feed a stage from a source, by giving each task a run of adjacent partitions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.sizes import MB
from anabranch.connectors.source import Source, SourceBatch
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Divert, Label
from anabranch.streams.planning.stages import Assignment, Feed, Stage, StageRunner, Wave
from anabranch.streams.tasks import inlets

TASK_SIZE = 128 * MB
"""Input beyond this goes to another task, so that a retry repeats little."""

_BULK = MB
_PARTITIONS_AHEAD, _BYTES_AHEAD = 8, 32 * MB


class SourceFeed(Feed):
    def __init__(self, label: Label, source: Source[Any], on_error: Divert | None = None) -> None:
        self.label, self.source, self.on_error = label, source, on_error
        self.description = str(source)
        if source.endless:
            raise UsageError(
                f"{label} is endless, and a batch engine needs an end.\n"
                "Add .with_engine(engines.Live(...)), or leave out follow=True."
            )
        self.inlet = partial(inlets.from_source, source)
        self._partitions = source.partitions()
        if isinstance(self._partitions, Sequence):
            self.size = sum(map(source.size, self._partitions))

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        numbered = enumerate(self._partitions)
        if isinstance(self._partitions, Sequence):
            return iter([assign_partitions(list(numbered), self.source, stage)])
        return assign_lazily(numbered, self.source, stage, paced)

    @property
    def partition_count(self) -> int | None:
        return len(self._partitions) if isinstance(self._partitions, Sequence) else None

    def record(self, partition: int, index: int) -> Any:
        """Read one record again."""
        assert isinstance(self._partitions, Sequence)
        batches = self.source.batches(self._partitions[partition])
        lists = (batch.records for batch in batches if isinstance(batch, SourceBatch))
        return next(islice(chain.from_iterable(lists), index, None))

    def readable_by(self, engine: Engine) -> bool:
        return engine.reaches(self.source.scope)


def task_count(stage: Stage, size: int) -> int:
    """Several tasks for each worker even out the load. A by-key stage with large input gets only
    one for each worker, because each of its tasks builds and sends a table of its own."""
    wanted = stage.engine.parallelism()
    if not stage.end.merges or size < wanted * _BULK:
        wanted *= stage.engine.tasks_per_worker
    return wanted * max(1, round(size / TASK_SIZE / wanted))


def assign_partitions(partitions: list[tuple[Any, Any]], source: Source[Any], stage: Stage) -> Wave:
    """Cut (identity, partition) pairs into runs of about equal size."""
    sizes = [source.size(partition) for _, partition in partitions]
    count = task_count(stage, sum(sizes))
    if count >= len(partitions):
        return [Assignment(([partition],)) for partition in partitions]
    ends = list(accumulate(size + 1 for size in sizes))
    runs: dict[int, list[tuple[Any, Any]]] = {}
    for partition, size, end in zip(partitions, sizes, ends, strict=True):
        middle = 2 * end - size - 1
        runs.setdefault(middle * count // (2 * ends[-1]), []).append(partition)
    return [Assignment((run,)) for run in runs.values()]


def assign_lazily(
    partitions: Iterable[tuple[Any, Any]], source: Source[Any], stage: Stage, paced: bool
) -> Iterator[Wave]:
    """Make waves from partitions that may never end, holding few of them at a time."""
    workers = stage.engine.parallelism()
    most = _PARTITIONS_AHEAD * workers
    wanted = 1 if paced else most
    size = 0
    some: list[tuple[Any, Any]] = []
    try:
        for partition in partitions:
            some.append(partition)
            size += source.size(partition[1])
            if len(some) >= wanted or size > min(workers, 8) * _BYTES_AHEAD:
                yield assign_partitions(some, source, stage)
                wanted = min(most, 2 * wanted)
                size, some = 0, []
    except Exception:
        yield assign_partitions(some, source, stage)  # a limit may be met before the failure
        raise
    yield assign_partitions(some, source, stage)

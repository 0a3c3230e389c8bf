"""Feed a stage from a source, by giving each task a run of adjacent partitions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from anabranch.base.sizes import MB
from anabranch.connectors.source import Source, chunked
from anabranch.streams import inlets
from anabranch.streams.plan import Divert, Label
from anabranch.streams.stages import Assignment, Batches, Feed, Stage, Wave

if TYPE_CHECKING:
    from anabranch.streams.job import Job

TASK_SIZE = 128 * MB
"""Input beyond this goes to another task, so that a retry repeats little."""

_BULK = MB
_PARTITIONS_AHEAD = 8


class SourceFeed(Feed):
    def __init__(self, label: Label, source: Source[Any], on_error: Divert | None = None) -> None:
        self.label, self.source, self.on_error = label, source, on_error
        self.description = str(source)
        self.inlet = partial(inlets.from_source, source)
        self.readable = source.is_stored
        self._partitions = source.partitions()
        if isinstance(self._partitions, Sequence):
            self.size = sum(map(source.size, self._partitions))

    def waves(self, job: "Job", stage: Stage, paced: bool) -> Iterator[Wave]:
        numbered = enumerate(self._partitions)
        if isinstance(self._partitions, Sequence):
            return iter([share_out(list(numbered), self.source, stage)])
        return as_they_come(numbered, self.source, stage, paced)

    def direct(self, job: "Job", paced: bool) -> Batches:
        for index, partition in enumerate(self._partitions):
            for batch in self.source.batches(partition):
                assert not isinstance(batch, Exception)
                yield index, batch.records


def task_count(stage: Stage, size: int) -> int:
    """Several tasks for each worker even out the load. But each task of a by-key stage builds and
    sends its own table, so there bulk input, whose cost follows its bytes, gets one."""
    wanted = stage.engine.parallelism()
    if not stage.end.merges or size < wanted * _BULK:
        wanted *= stage.engine.tasks_per_worker
    return wanted * max(1, round(size / TASK_SIZE / wanted))


def share_out(partitions: list[tuple[Any, Any]], source: Source[Any], stage: Stage) -> Wave:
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


def as_they_come(
    partitions: Iterable[tuple[Any, Any]], source: Source[Any], stage: Stage, paced: bool
) -> Iterator[Wave]:
    """Make waves from partitions that may never end, holding few of them at a time."""
    most = _PARTITIONS_AHEAD * stage.engine.parallelism()
    for some in chunked(partitions, most, first=1 if paced else most):
        yield share_out(some, source, stage)

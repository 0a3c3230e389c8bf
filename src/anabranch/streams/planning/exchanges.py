"""Feed a stage from earlier stages on the same engine."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

from anabranch.base.sizes import KB, MB
from anabranch.connectors.source import PARTITIONS
from anabranch.streams.plan import Label
from anabranch.streams.planning.feeds import TASK_SIZE
from anabranch.streams.planning.stages import (
    Assignment,
    Batches,
    Feed,
    Stage,
    StageRunner,
    TaskResult,
    Wave,
)
from anabranch.streams.tasks import inlets
from anabranch.streams.tasks.outlets import Fanout

_BUCKET_SIZE, _MOST_BUCKETS = 32 * MB, 4096
_MOST_KEYS, _KEYS_SENT = 2_000_000, 128 * MB


def buckets_for(size: int) -> int:
    """Like partitions, buckets depend on the data alone, and not on the engine."""
    return min(_MOST_BUCKETS, max(PARTITIONS, size // _BUCKET_SIZE))


class Exchange(Feed):
    def __init__(self, label: Label, description: str, upstream: Sequence[Stage]) -> None:
        self.label, self.description, self.upstream = label, description, upstream
        self.size = sum(stage.feed.size for stage in upstream)


class BlockingExchange(Exchange):
    """Its tasks are known once all upstream tasks are done."""

    blocking = True

    def __init__(self, label: Label, description: str, upstream: Sequence[Stage]) -> None:
        super().__init__(label, description, upstream)
        self._tasks: Wave | None = None

    def prepare(self, job: StageRunner) -> None:
        if self._tasks is None:
            self._tasks = self._run_upstream(job)

    @abstractmethod
    def _run_upstream(self, job: StageRunner) -> Wave: ...

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        tasks, self._tasks = self._tasks, []  # the blocks go when the tasks have run
        yield tasks or []


class ShuffleExchange(BlockingExchange):
    """Each task gets a run of buckets from every upstream task.

    With two sides, the inlet is told how many of its inputs are the first side's.
    """

    filters_left = False
    """For a join in columns: run the right side first, and tell the left which keys it has."""

    def __init__(
        self,
        label: Label,
        description: str,
        inlet: Callable[..., inlets.Partitions],
        sides: list[list[Stage]],
        *,
        buckets: int | None = None,
        task_each: bool = False,
    ) -> None:
        super().__init__(label, description, [stage for side in sides for stage in side])
        self.inlet, self._sides, self._task_each = inlet, sides, task_each
        self.buckets = buckets or buckets_for(self.size)

    def side_of(self, stage: Stage) -> int:
        return next(number for number, side in enumerate(self._sides) if stage in side)

    def _run_upstream(self, job: StageRunner) -> Wave:
        engine = self.upstream[0].engine
        wanted = engine.parallelism() * max(1, engine.tasks_per_worker // 2)
        outputs = self.buckets if self._task_each else max(wanted, self.size // TASK_SIZE)
        fanout = Fanout(self.buckets, min(outputs, self.buckets))
        sides = self._run_sides(job, fanout)
        tasks = []
        for output in range(fanout.outputs):
            blocks = [[b for result in side for b in result.block(output)] for side in sides]
            if inputs := [block for side in blocks for block in side]:
                tasks.append(Assignment((len(blocks[0]),) if len(sides) > 1 else (), inputs))
        return tasks

    def _run_sides(self, job: StageRunner, fanout: Fanout) -> list[list[TaskResult]]:
        def run(side: list[Stage], *more: Any) -> list[TaskResult]:
            return list(job.results(side, (fanout, *more), fanout.outputs))

        if not self.filters_left:
            return list(map(run, self._sides))
        try:
            right = run(self._sides[1])
        except Exception:
            run(self._sides[0])  # an error there comes first
            raise
        return [run(self._sides[0], self._key_filter(right, fanout)), right]

    def _key_filter(self, right: list[TaskResult], fanout: Fanout) -> Any:
        from anabranch.columns.joining import KeyFilter

        keys = [result.summary for result in right]
        if None in keys or not 0 < sum(map(len, keys)) <= _MOST_KEYS:
            return None
        known = KeyFilter(list(filter(None, keys)))
        copies = self.size // TASK_SIZE + 2 * fanout.outputs  # one for each of the left's tasks
        return known if copies * known.weight() < _KEYS_SENT else None


class GatherExchange(BlockingExchange):
    """One task gets the output of all upstream tasks, even if there were none."""

    def __init__(
        self,
        label: Label,
        description: str,
        inlet: Callable[..., inlets.Partitions],
        upstream: list[Stage],
    ) -> None:
        super().__init__(label, description, upstream)
        self.inlet, self.size = inlet, KB

    def _run_upstream(self, job: StageRunner) -> Wave:
        return [
            Assignment((), [b for result in job.results(self.upstream) for b in result.block()])
        ]


class PositionExchange(BlockingExchange):
    """Reads kept blocks again, telling each task where in the stream its records lie."""

    inlet = staticmethod(inlets.from_blocks)

    def _run_upstream(self, job: StageRunner) -> Wave:
        results = [result for result in job.results(self.upstream) if result.rows]
        starts = [0, *accumulate(result.rows for result in results)]
        return [
            Assignment((), result.block(), (start, starts[-1]))
            for result, start in zip(results, starts, strict=False)
        ]


class RangeExchange(BlockingExchange):
    """Reads kept blocks again, with bounds that cut their sampled sort keys into even ranges."""

    inlet = staticmethod(inlets.from_blocks)

    def _run_upstream(self, job: StageRunner) -> Wave:
        results = [result for result in job.results(self.upstream) if result.rows]
        samples = [sample for result in results for sample in result.summary]
        try:
            samples.sort(key=itemgetter(0))
        except Exception as error:
            error.add_note(f"In the step {self.label}")
            raise
        buckets = buckets_for(self.size)
        total = sum(weight for _, weight in samples)
        bounds: list[Any] = []
        seen = 0
        for key, weight in samples:
            if seen * buckets >= total * (len(bounds) + 1):
                bounds.append(key)
            seen += weight
        # Where there are few keys, spread them over all the buckets, and so over all the tasks.
        bounds = [
            bounds[index * len(bounds) // (buckets - 1)] for index in range(buckets - 1) if bounds
        ]
        return [Assignment((), result.block(), (bounds,)) for result in results]


_Slice = tuple[TaskResult, int, int]


class SliceExchange(Exchange):
    """Takes part of the upstream records, running no more upstream tasks than it has to."""

    inlet = staticmethod(inlets.from_blocks)
    readable = True

    def __init__(self, label: Label, upstream: Sequence[Stage], count: int) -> None:
        super().__init__(label, label.text, upstream)
        self._count = count

    @abstractmethod
    def _slices(self, job: StageRunner, paced: bool) -> Iterator[list[_Slice]]: ...

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        for slices in self._slices(job, paced):
            yield [Assignment((start, stop), result.block()) for result, start, stop in slices]

    def direct(self, job: StageRunner, paced: bool) -> Batches:
        for slices in self._slices(job, paced):
            for result, start, stop in slices:
                yield from inlets.sliced(result.codec, result.frames(), start, stop)


class SkipExchange(SliceExchange):
    def _slices(self, job: StageRunner, paced: bool) -> Iterator[list[_Slice]]:
        left = self._count
        for results in job.waves_of_results(self.upstream, paced=paced):
            slices = []
            for result in results:
                if result.rows > left:
                    slices.append((result, left, result.rows))
                left = max(0, left - result.rows)
            yield slices


class LimitExchange(SliceExchange):
    """Each task of a wave may give all the records still needed, since it cannot see the others."""

    def __init__(self, label: Label, upstream: Sequence[Stage], count: int) -> None:
        super().__init__(label, upstream, count)
        self.size = min(self.size or count * KB, count * KB)

    def _slices(self, job: StageRunner, paced: bool) -> Iterator[list[_Slice]]:
        left = self._count
        waves = ((stage, w) for stage in self.upstream for w in job.waves(stage, paced=True))
        while left and (following := next(waves, None)):
            stage, wave = following
            slices: list[_Slice] = []
            while wave and left:
                asked = left
                with contextlib.closing(job.attempt(stage, wave, (asked,))) as results:
                    for result in results:
                        if left < asked and (result.report.failure or result.report.diverted):
                            break  # it may have met records that the plain loop would not
                        job.accept(result)
                        wave = wave[1:]
                        if taken := min(left, result.rows):
                            slices.append((result, 0, taken))
                        if not (left := left - taken):
                            break
            yield slices

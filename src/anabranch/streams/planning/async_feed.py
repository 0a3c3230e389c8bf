"""`map_async` in a batch job. The client makes the calls, so `concurrency` is for all tasks."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from anabranch.streams import plan
from anabranch.streams.calls import result_of_call
from anabranch.streams.planning.handoff import HandoffRoute, ThroughClient
from anabranch.streams.planning.stages import Batches, Stage, StageRunner
from anabranch.streams.tasks.async_calls import AsyncCalls

_ROUNDS_AHEAD = 8
"""While the oldest call is unfinished, up to this many times `concurrency` records are taken."""


class _Submitted(NamedTuple):
    partition: Any
    batch: list[Any]
    results: Future[list[Any]]


class AsyncFeed(ThroughClient):
    def __init__(self, step: plan.MapAsyncStep, upstream: Sequence[Stage]) -> None:
        super().__init__(step.label, upstream, HandoffRoute("", through_client=True))
        self._step, self.description = step, f"{step.label.text} in the client"
        self.endless = any(stage.feed.endless for stage in upstream)

    def direct(self, job: StageRunner, paced: bool) -> Batches:
        return job.close_at_end(self._results(super().direct(job, paced)))

    def _results(self, batches: Batches) -> Generator[tuple[Any, list[Any]], None, None]:
        step, pending, ahead = self._step, deque[_Submitted](), 0
        calls = AsyncCalls(step, waits_out_outages=False)
        try:
            for partition, records in batches:
                for start in range(0, len(records), step.concurrency):
                    batch = records[start : start + step.concurrency]
                    bare = [timed[2] for timed in batch] if step.timed else batch
                    pending.append(_Submitted(partition, batch, calls.submit(bare)))
                    ahead += len(batch)
                    while pending and (
                        ahead > _ROUNDS_AHEAD * step.concurrency or pending[0].results.done()
                    ):
                        ahead -= len(pending[0].batch)
                        yield from self._oldest(pending)
            while pending:
                yield from self._oldest(pending)
        finally:
            for submitted in pending:
                submitted.results.cancel()

    def _oldest(self, pending: deque[_Submitted]) -> Batches:
        partition, batch, future = pending[0]
        results = future.result()
        pending.popleft()
        if self._step.timed:
            results = [(*timed[:2], result) for timed, result in zip(batch, results, strict=False)]
        yield partition, results


def result_step(step: plan.MapAsyncStep) -> plan.RecordStep:
    """Give the step that raises or diverts the errors of failed calls."""
    return plan.MapStep(step.label.silent(), result_of_call, step.on_error, timed=step.timed)

"""Feed a stage from stages on another engine, by the best route that the two have in common."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from anabranch.base.sizes import MB, weigh
from anabranch.base.system.locations import Location
from anabranch.connectors.source import BatchSource, SourceBatch
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label
from anabranch.streams.planning.exchanges import Exchange
from anabranch.streams.planning.feeds import assign_lazily, assign_partitions
from anabranch.streams.planning.pieces import FilePiece, Pieces, from_pieces
from anabranch.streams.planning.stages import Batches, Stage, StageRunner, Wave
from anabranch.streams.tasks import inlets

_PART = 128 * MB


class HandoffRoute(NamedTuple):
    description: str
    folder: Location | None = None
    """Where the files go. None is the job's scratch folder."""
    through_client: bool = False


def negotiate(upstream: Engine, downstream: Engine) -> HandoffRoute:
    if upstream.in_process or downstream.in_process:
        return HandoffRoute("in the client's memory", through_client=True)

    def both_reach(folder: Location | None) -> bool:
        return folder is not None and all(e.reaches(folder.scope) for e in (upstream, downstream))

    if both_reach(upstream.storage):
        return HandoffRoute(f"pull: {downstream} reads from {upstream.storage}", upstream.storage)
    if both_reach(downstream.storage):
        return HandoffRoute(f"push: {upstream} writes to {downstream.storage}", downstream.storage)
    if upstream.shares_disk() and downstream.shares_disk():
        return HandoffRoute(
            f"pull: {downstream} reads what {upstream} leaves on the disk that they share"
        )
    if staging := os.environ.get("ANABRANCH_STAGING"):
        return HandoffRoute(f"staging: both use {Location.of(staging)}", Location.of(staging))
    return HandoffRoute(
        f"through the client, since {upstream} and {downstream} share no storage; "
        "set ANABRANCH_STAGING to a URL that both can reach",
        through_client=True,
    )


class ThroughFiles(Exchange):
    """Only the files that accepted attempts name are read."""

    def __init__(self, label: Label, upstream: Sequence[Stage], route: HandoffRoute) -> None:
        super().__init__(label, f"receive ({route.description})", upstream)
        self._route, self.inlet = route, from_pieces

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        folder = job.temporary_folder(self._route.folder)
        for results in job.waves_of_results(self.upstream, (folder,), paced=paced):
            spans = [span for result in results for span in result.summary]
            pieces = [(tag, FilePiece(folder / name, *rest)) for tag, name, *rest in spans]
            yield assign_partitions(pieces, Pieces(), stage)


class RecordsInTask(BatchSource[Any]):
    """Records that travel inside their task."""

    def partitions(self) -> list[Any]:
        return []

    def batches(self, partition: list[Any]) -> Iterator[SourceBatch]:
        yield SourceBatch(partition)

    def size(self, partition: list[Any]) -> int:
        return weigh(partition, sample=4)


class ThroughClient(Exchange):
    """The client holds a few parts at a time."""

    readable = True

    def __init__(self, label: Label, upstream: Sequence[Stage], route: HandoffRoute) -> None:
        super().__init__(label, f"receive ({route.description})", upstream)
        self.inlet = partial(inlets.from_source, RecordsInTask())

    def direct(self, job: StageRunner, paced: bool) -> Batches:
        return job.batches(self.upstream, paced=True)

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        return assign_lazily(_parts(self.direct(job, paced)), RecordsInTask(), stage, paced)


def _parts(batches: Batches) -> Iterator[tuple[Any, list[Any]]]:
    """Join the batches of each partition, cutting it only where it is large."""
    current, number, weight = None, 0, 0
    part: list[Any] = []
    for identity, records in batches:
        if part and (identity != current or weight > _PART):
            yield _part_identity(current, number), part
            number = number + 1 if identity == current else 0
            weight, part = 0, []
        current = identity
        weight += weigh(records, sample=4)
        part += records
    if part:
        yield _part_identity(current, number), part


def _part_identity(partition: Any, number: int) -> Any:
    return (partition, "part", number) if number else partition

"""Add up what a job's workers have committed. It reads the store, so a paused job answers too."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import UsageError
from anabranch.base.sizes import format_size
from anabranch.base.text import printable
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan
from anabranch.flows.timing import NEVER
from anabranch.vats.core.messages import host_name
from anabranch.vats.core.outcomes import error_of
from anabranch.vats.scope import Scope
from anabranch.vats.store.tables import Store

_ENOUGH = 1000
"""With fewer records, a skew may be chance."""
_SILENCE = 15
_BOTTLENECK = 1.4
"""Times its fair share."""


@dataclass(frozen=True)
class WorkerStatus:
    role: str
    host: str
    load: int
    """The records that it has processed."""


@dataclass(frozen=True)
class NodeStatus:
    name: str
    strategy: str
    records_in: int
    records_out: int
    backlog: int
    """Records on their way to its workers, or to its sink's destination."""
    workers: list[WorkerStatus]
    imbalance: float
    """Among the workers of its first role: the busiest one's share, less the fair share."""
    hottest_keys: list[tuple[str, float]]
    """The repr of each, and its share of recent records, estimated from a sample."""
    advice: str | None
    late: int = 0
    watermark: float | None = None
    held_by: str | None = None
    """The partition that the watermark waits for."""
    before: list[str] = dataclasses.field(default_factory=list)
    """The nodes that lead to it."""
    gaps: int = 0
    """For a source: how often input was gone before it could be read, or may have been."""
    held_since: float | None = None
    """When the time of `held_by` last moved on, or the job started, in seconds since 1970."""
    lag: int | None = None
    """For change capture: the bytes of WAL that its slot is behind. None if that is not known."""
    decisions: Sequence[tuple[float, str]] = ()
    """The last ten rescales and changes of routing: when, in seconds since 1970, what and why."""


@dataclass(frozen=True)
class JobStatus:
    name: str
    state: str
    """running, waiting, paused, stopped or finished."""
    error: str | None
    """Why it is paused, or which source or sink it is waiting for."""
    nodes: dict[str, NodeStatus]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.state}", *(f"  {x}" for x in (self.error or "").splitlines())]
        for node in self.nodes.values():
            counts = f"{node.records_in:,} in, {node.records_out:,} out, {node.backlog:,} waiting"
            lines.append(f"  {node.name}, {node.strategy}: {counts}")
            if node.late:
                lines.append(f"    {node.late:,} late")
            if node.lag is not None:
                lines.append(f"    the slot's lag: {format_size(node.lag)}")
            if node.gaps:
                lines.append(f"    gaps in the input: {node.gaps:,}; the log says where")
            if node.watermark is not None or node.held_by:
                held = f", held by {node.held_by}" if node.held_by else ""
                if node.held_since is not None:
                    held += time.strftime(" since %F %T UTC", time.gmtime(node.held_since))
                lines.append(f"    watermark: {node.watermark}{held}")
            if len(node.workers) > 1:
                loads = " ".join(f"{worker.load:,}" for worker in node.workers)
                lines.append(f"    loads: {loads}; imbalance {node.imbalance:.3f}")
            if node.hottest_keys:
                keys = ", ".join(f"{key} {share:.0%}" for key, share in node.hottest_keys)
                lines.append(f"    hottest keys: {keys}")
            for at, text in node.decisions:
                lines.append(f"    {time.strftime('%F %T UTC', time.gmtime(at))}: {text}")
            if node.advice:
                lines.append(f"    {node.advice}")
        return "\n".join(map(printable, lines))


def read_jobs(store: Store) -> list[JobStatus]:
    """Give the status of every job, without advice, for which their code is needed."""
    with store.database.snapshot():
        rows = store.database.query(
            "SELECT name, vat FROM vats WHERE name IS NOT NULL AND class IN (?, ?) AND born = 1",
            *stored.spellings("anabranch:JobController"),
        )
        return [
            read_job_status(store, name.partition(" ")[2], vat, {}, time.time())
            for name, vat in sorted(rows)
        ]


def vats_of_job(controller: int, store: Store) -> list[int]:
    summary = store.summary(controller)
    return list(summary[4]) if summary else []


def read_job_status(
    store: Store, name: str, controller: int, plan: NodePlan, now: float
) -> JobStatus:
    if (summary := store.summary(controller)) is None:
        raise UsageError(f"The job {name!r} was deleted.")
    (state, retired, marks, outline, vats, *moves), placement = summary, store.placement()
    whole: dict[int, Any] = {vat: store.summary(vat) or ({}, {}, {}, {}) for vat in vats}
    summaries = {vat: own[:4] for vat, own in whole.items()}
    decisions = sorted(chain(moves, *(own[4:] for own in whole.values())), key=itemgetter(0))
    total: Counter[tuple[str, str]] = Counter(retired)
    for counts, *_ in summaries.values():
        total.update(counts)
    nodes = {}
    for node, (strategy, before, members) in outline.items():
        workers = [
            WorkerStatus(
                role, host_name(placement.peer_of(vat)), summaries[vat][0].get((node, "load"), 0)
            )
            for role, vat in members
        ]
        keys: Counter[str] = Counter()
        for counts, hot, *_ in summaries.values():
            keys.update({k: share * counts[node, "in"] for k, share in hot.get(node, {}).items()})
        seen = sum(counts.get((node, "in"), 0) for counts, *_ in summaries.values())
        hottest = [(key, n / seen) for key, n in keys.most_common(5) if n / seen >= 0.02]
        imbalance, advice = _judge(plan.get(node), workers, hottest)
        flow = (
            total[node, "in"],
            total[node, "out"],
            total[node, "sent"] - total[node, "processed"],
        )
        mark, holder, *since = marks.get(node, (NEVER, ""))  # format 1 had no time
        timing = total[node, "late"], None if mark == NEVER else mark, holder or None
        nodes[node] = NodeStatus(
            node,
            strategy,
            *flow,
            workers,
            imbalance,
            hottest,
            advice,
            *timing,
            before,
            total[node, "gaps"],
            since[0] if holder and since and since[0] else None,
            decisions=[(at, text) for at, own, text in decisions if own == node][-10:],
        )
    holds = map(store.hold, (controller, *vats))
    if hold := next(filter(None, holds), None):
        cause = error_of((False, hold.cause), Scope("")) if hold.cause else None
        return JobStatus(
            name, "paused", "\n".join([hold.reason, *getattr(cause, "__notes__", ())]), nodes
        )
    troubles = [f"{n}: {why}" for *_, own, _ in summaries.values() for n, why in own.items()]
    asked = (item for *_, own in summaries.values() for item in own.items())
    troubles += [f"{n}: no answer in {_SILENCE} s" for n, at in asked if now > at + _SILENCE]
    if troubles and state == "running":
        return JobStatus(name, "waiting", "\n".join(dict.fromkeys(troubles)), nodes)
    return JobStatus(name, state, None, nodes)


def _judge(
    spec: NodeSpec | None, workers: list[WorkerStatus], hottest: list[tuple[str, float]]
) -> tuple[float, str | None]:
    loads = [worker.load for worker in workers if worker.role == workers[0].role]
    if not sum(loads):
        return 0.0, None
    share, fair = max(loads) / sum(loads), 1 / len(loads)
    if sum(loads) < _ENOUGH or share < _BOTTLENECK * fair:
        return share - fair, None
    better = spec and spec.strategy.advise(
        spec.operation, hottest[0][1] if hottest else 0.0, len(loads)
    )
    return share - fair, f"One worker has {share:.0%} of the load. {better or ''}".rstrip()

"""Add up what a job's workers have committed. It reads the store, so a paused job answers too."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.sizes import format_size
from anabranch.base.text import printable, without_web_keys
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan
from anabranch.flows.status.counters import HALF_LIFE
from anabranch.flows.timing import NEVER
from anabranch.vats.core.messages import host_name
from anabranch.vats.core.outcomes import error_of
from anabranch.vats.scope import Scope
from anabranch.vats.store.tables import Store

_ENOUGH = 1000
"""With fewer records, a skew may be chance."""
_SILENCE, _NOTABLE_LAG = 15, 5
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
    seconds: float = 0.0
    """The time that its code has taken, in all workers together."""
    seconds_behind: float | None = None
    """For a source: for how long it has had more to read. 0 if it has caught up."""


@dataclass(frozen=True)
class JobStatus:
    name: str
    state: str
    """running, waiting, paused, stopped or finished."""
    error: str | None
    """Why it is paused, or which source or sink it is waiting for."""
    nodes: dict[str, NodeStatus]
    paused_by: str | None = None
    """The node whose error has paused it."""
    last_state: str | None = None
    """If it is stopped only because its store is: what it was."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        was = f"; it was {self.last_state}" * bool(self.last_state)
        lines = [
            f"{self.name}: {self.state}{was}",
            *(f"  {x}" for x in (self.error or "").splitlines()),
        ]
        for node in self.nodes.values():
            counts = f"{node.records_in:,} in, {node.records_out:,} out, {node.backlog:,} waiting"
            lines.append(f"  {node.name}, {node.strategy}: {counts}")
            if node.late:
                lines.append(f"    {node.late:,} late")
            if (node.seconds_behind or 0) >= _NOTABLE_LAG:
                lines.append(f"    behind its input for {node.seconds_behind:,.0f} s")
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
        return without_web_keys("\n".join(map(printable, lines)))


def read_jobs(store: Store, *, is_running: bool = True) -> list[JobStatus]:
    """Give the status of every job, without advice, for which their code is needed."""
    with store.database.snapshot():
        jobs = [read_job_status(store, *job, {}, time.time()) for job in store.jobs().items()]
    return jobs if is_running else list(map(_in_a_stopped_store, jobs))


def _in_a_stopped_store(job: JobStatus) -> JobStatus:
    if job.state not in ("running", "waiting"):
        return job
    nodes = {
        name: dataclasses.replace(node, seconds_behind=None) for name, node in job.nodes.items()
    }
    return JobStatus(job.name, "stopped", None, nodes, last_state="running")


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
        hottest = _hottest(node, list(summaries.values()))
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
            seconds=total[node, "microseconds"] / 1e6,
            seconds_behind=None if before else _seconds_behind(node, summaries.values(), now),
        )
    holds = map(store.hold, (controller, *vats))
    if hold := next(filter(None, holds), None):
        cause = error_of((False, hold.cause), Scope("")) if hold.cause else None
        why = "\n".join([hold.reason, *getattr(cause, "__notes__", ())])
        named = (
            node for node in nodes if f"In the node {node!r}" in why or f"sink {node!r}" in why
        )
        return JobStatus(
            name, "paused", why, nodes, next(named, None) or _held_node(store, whole, nodes)
        )
    troubles = [f"{n}: {why}" for *_, own, _ in summaries.values() for n, why in own.items()]
    asked = (item for *_, own in summaries.values() for item in own.items())
    troubles += [f"{n}: no answer in {_SILENCE} s" for n, at in asked if now > at + _SILENCE]
    if troubles and state == "running":
        return JobStatus(name, "waiting", "\n".join(dict.fromkeys(troubles)), nodes)
    return JobStatus(name, state, None, nodes)


def _held_node(store: Store, summaries: dict[int, Any], nodes: dict[str, NodeStatus]) -> str | None:
    """Give the first node that a worker on hold has counted for, which is its own."""
    counted = {node for vat, own in summaries.items() if store.hold(vat) for node, _ in own[0]}
    sources = (name for name, node in nodes.items() if not node.before)
    return next((name for name in nodes if name in counted), None) or next(sources, None)


def _hottest(node: str, summaries: list[Any]) -> list[tuple[str, float]]:
    """What each worker has seen counts by how much it was, and how long ago."""
    latest = max((counts.get((node, "sampled_at"), 0) for counts, *_ in summaries), default=0)
    keys, seen = Counter[str](), 0.0
    for counts, hot, *_ in summaries:
        age = (latest - counts.get((node, "sampled_at"), 0)) / 1000
        weight = counts.get((node, "recent"), counts.get((node, "in"), 0)) * 0.5 ** (
            age / HALF_LIFE
        )
        keys.update({key: share * weight for key, share in hot.get(node, {}).items()})
        seen += weight
    return [(key, n / seen) for key, n in keys.most_common(5) if n >= 0.02 * seen > 0]


def _seconds_behind(node: str, summaries: Iterable[Any], now: float) -> float:
    since = [
        counts[node, "behind_since"] for counts, *_ in summaries if (node, "behind_since") in counts
    ]
    return max(0.0, now - min(since) / 1000) if since else 0.0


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

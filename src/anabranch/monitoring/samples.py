"""What the metrics measure, for Prometheus and for OpenTelemetry alike."""

import contextlib
import time
from collections.abc import Iterator

from anabranch.base.errors import Error
from anabranch.flows.status.report import JobStatus, read_jobs
from anabranch.monitoring.counts import Counts
from anabranch.operating.listing import Listing
from anabranch.operating.showing import state_bytes
from anabranch.vats.cluster import Cluster
from anabranch.vats.hosts.runner import Meters
from anabranch.vats.service_status import read_service
from anabranch.vats.store.tables import Store

Sample = tuple[str, dict[str, str], float]
_EPOCH_TIMES = 1e9, 1e11
"""A watermark in this range is taken to be seconds since 1970."""
HELP = {
    "store_up": "Whether the store answers.",
    "host_up": "Whether the host is running, with no trouble.",
    "host_restarts_total": "Times that the host was replaced.",
    "commits_total": "Commits since the host last started.",
    "commit_bytes_total": "Bytes of messages, state and promises in them.",
    "commit_seconds_total": "Time spent in them.",
    "refused_hosts_total": "Hosts that tried to commit after they were replaced.",
    "vats": "Vats in the store.",
    "held_vats": "Vats that are paused or asleep.",
    "messages": "Messages that are committed and have not run.",
    "timers": "Timers that are set.",
    "effects": "Effects that are waiting or running.",
    "job_state": "1 for the state that the job is in.",
    "records_in_total": "Records that reached the node.",
    "records_out_total": "Records that it emitted.",
    "late_records_total": "Records that were too late for it.",
    "backlog": "Records on their way to its workers.",
    "watermark_seconds": "Its event time.",
    "watermark_delay_seconds": "How far its event time is behind the clock.",
    "source_lag_seconds": "For how long the source has had more to read.",
    "step_seconds_total": "Time spent in the node's code.",
    "state_bytes": "About how much of the store a job's node, or a service, takes.",
    "methods": "Async methods that wait.",
    "failing_vats": "Vats, jobs and services that `anabranch ls --failing` lists.",
    "transactions_total": "A service's transactions, by outcome.",
    "conflicts_total": "Those that had to run after another of their batch.",
}


class Samples:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._counts = cluster, Counts()

    def __iter__(self) -> Iterator[Sample]:
        cluster, reached = self._cluster, False
        with contextlib.suppress(Error):
            for host, meters in zip(cluster.hosts(), cluster.at_owner(_meters), strict=False):
                labels = {"host": host.name}
                yield "host_up", labels, bool(host.pid and not host.trouble)
                yield "host_restarts_total", labels, host.restarts
                yield "commits_total", labels, meters.commits
                yield "commit_bytes_total", labels, meters.bytes
                yield "commit_seconds_total", labels, meters.seconds
            with cluster.reading() as store:
                found = list(self._of_store(store))
            reached = True
            yield from found
        yield "store_up", {}, reached

    def _of_store(self, store: Store) -> Iterator[Sample]:
        for name, count in self._counts.of(store).items():
            yield name, {}, count
        yield "refused_hosts_total", {}, store.refusals()
        yield "failing_vats", {}, Listing(store, is_running=True).count_failing()
        controllers = store.jobs()
        for job in read_jobs(store):
            yield from _of_job(job)
            summary = store.summary(controllers.get(job.name, 0))
            outline = summary[3] if summary else {}
            for node, (_, _, workers) in outline.items():
                if workers:
                    size = state_bytes(store, [vat for _, vat in workers])
                    yield "state_bytes", {"job_name": job.name, "node": node}, size
        for name, controller in store.services().items():
            labels, workers = {"service": name}, (store.summary(controller) or [[]])[0]
            yield "state_bytes", labels, state_bytes(store, workers)
            if counts := read_service(store, name, controller, time.time()).transactions:
                yield "transactions_total", labels | {"outcome": "committed"}, counts.committed
                yield "transactions_total", labels | {"outcome": "failed"}, counts.failed
                yield "conflicts_total", labels, counts.conflicts


def _meters(cluster: Cluster) -> list[Meters]:
    return cluster.fleet.meters()


def _of_job(status: JobStatus) -> Iterator[Sample]:
    for state in ("running", "waiting", "paused", "stopped", "finished"):
        yield "job_state", {"job_name": status.name, "state": state}, status.state == state
    for node in status.nodes.values():
        labels = {"job_name": status.name, "node": node.name}
        yield "records_in_total", labels, node.records_in
        yield "records_out_total", labels, node.records_out
        yield "late_records_total", labels, node.late
        yield "backlog", labels, node.backlog
        yield "step_seconds_total", labels, node.seconds
        if node.seconds_behind is not None:
            yield "source_lag_seconds", labels, node.seconds_behind
        if node.watermark is not None:
            yield "watermark_seconds", labels, node.watermark
            if _EPOCH_TIMES[0] < node.watermark < _EPOCH_TIMES[1]:
                yield "watermark_delay_seconds", labels, time.time() - node.watermark

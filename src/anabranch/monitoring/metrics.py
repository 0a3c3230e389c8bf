"""`ab.monitor`: Prometheus metrics and a health check, which need no key and no extra."""

import contextlib
import json
from collections.abc import Iterator

from anabranch.base.errors import Error, UsageError
from anabranch.flows.status.report import JobStatus, read_jobs
from anabranch.monitoring.pages import Page, Pages
from anabranch.vats.cluster import Cluster
from anabranch.vats.hosts.runner import Meters

MetricSample = tuple[str, dict[str, str], float]
_HELP = {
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
}


def monitor(cluster: Cluster, *, port: int = 0, host: str = "127.0.0.1") -> Pages:
    """Serve /metrics and /health in the background. They show names and counts, never data."""
    if not isinstance(cluster, Cluster):
        raise UsageError(f"monitor takes an ab.Cluster, not {cluster!r:.60}.")
    return Pages(lambda path, headers: _page(cluster, path), host, port)


def _page(cluster: Cluster, path: str) -> Page:
    if path == "/metrics":
        return 200, "text/plain; version=0.0.4", _exposition(cluster)
    if path == "/health":
        problems = list(_problems(cluster))
        text = json.dumps({"healthy": not problems, "problems": problems})
        return 503 if problems else 200, "application/json", text + "\n"
    return 404, "text/plain", "There are /metrics and /health.\n"


def _problems(cluster: Cluster) -> Iterator[str]:
    try:
        for host in cluster.hosts():
            if host.trouble or not host.pid:
                yield f"{host.name}: {host.trouble or 'down'}"
        with cluster.reading() as store:
            store.refusals()
    except Error as error:
        yield str(error)


def _samples(cluster: Cluster) -> Iterator[MetricSample]:
    reached = False
    with contextlib.suppress(Error):
        for host, meters in zip(cluster.hosts(), cluster.at_owner(_meters), strict=False):
            labels = {"host": host.name}
            yield "host_up", labels, bool(host.pid and not host.trouble)
            yield "host_restarts_total", labels, host.restarts
            yield "commits_total", labels, meters.commits
            yield "commit_bytes_total", labels, meters.bytes
            yield "commit_seconds_total", labels, meters.seconds
        status = cluster.status()
        for name in ("vats", "held_vats", "messages", "timers", "effects"):
            yield name, {}, getattr(status, name)
        with cluster.reading() as store:
            refusals, jobs = store.refusals(), read_jobs(store)
            reached = True
        yield "refused_hosts_total", {}, refusals
        for job in jobs:
            yield from _job_samples(job)
    yield "store_up", {}, reached


def _meters(cluster: Cluster) -> list[Meters]:
    return cluster.fleet.meters()


def _job_samples(status: JobStatus) -> Iterator[MetricSample]:
    for state in ("running", "waiting", "paused", "stopped", "finished"):
        yield "job_state", {"job_name": status.name, "state": state}, status.state == state
    for node in status.nodes.values():
        labels = {"job_name": status.name, "node": node.name}
        yield "records_in_total", labels, node.records_in
        yield "records_out_total", labels, node.records_out
        yield "late_records_total", labels, node.late
        yield "backlog", labels, node.backlog
        if node.watermark is not None:
            yield "watermark_seconds", labels, node.watermark


def _exposition(cluster: Cluster) -> str:
    lines: dict[str, list[str]] = {name: [] for name in _HELP}
    for name, labels, value in _samples(cluster):
        number = repr(float(value)).replace("inf", "Inf")
        lines[name].append(f"anabranch_{name}{_label_set(labels)} {number}\n")
    return "".join(_heading(name) + "".join(samples) for name, samples in lines.items() if samples)


def _heading(name: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP anabranch_{name} {_HELP[name]}\n# TYPE anabranch_{name} {kind}\n"


def _label_set(labels: dict[str, str]) -> str:
    pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
    return "{" + pairs + "}" if pairs else ""


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

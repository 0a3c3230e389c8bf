"""`ab.monitor`: Prometheus metrics and a health check, which need no key and no extra."""

import contextlib
import http.server
import json
import socket
import threading
from collections.abc import Iterator
from typing import Any, Self

from anabranch.base.errors import Error, UsageError
from anabranch.vats.cluster import Cluster

Sample = tuple[str, dict[str, str], float]
_HELP = {
    "store_up": "Whether the store answers.",
    "host_up": "Whether the host is running, with no trouble.",
    "host_restarts_total": "Times that the host was replaced.",
    "commits_total": "Commits of the host's present life.",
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


class Monitor:
    def __init__(self, cluster: Cluster, host: str, port: int) -> None:
        class Handler(http.server.BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, kind, text = _page(cluster, self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(text.encode(errors="replace"))

            def log_message(self, *details: Any) -> None:
                return None

        class Server(http.server.ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            def server_bind(self) -> None:  # without the look-up of its own name
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind(self.server_address)

        try:
            self._server = Server((host, port), Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise UsageError(f"Cannot listen on port {port!r} of {host}: {error}.") from None
        self.port: int = self._server.socket.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=(0.1,), name="anabranch-monitor", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def monitor(cluster: Cluster, *, port: int = 0, host: str = "127.0.0.1") -> Monitor:
    """Serve /metrics and /health in the background. They show names and counts, never data."""
    if not isinstance(cluster, Cluster):
        raise UsageError(f"monitor takes an ab.Cluster, not {cluster!r:.60}.")
    return Monitor(cluster, host, port)


def _page(cluster: Cluster, path: str) -> tuple[int, str, str]:
    if path == "/metrics":
        return 200, "text/plain; version=0.0.4; charset=utf-8", _exposition(cluster)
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
        with cluster._read() as store:
            store.refusals()
    except Error as error:
        yield str(error)


def _samples(cluster: Cluster) -> Iterator[Sample]:
    reached = False
    with contextlib.suppress(Error):
        for host, meters in zip(cluster.hosts(), cluster._fleet.meters(), strict=False):
            own = {"host": host.name}
            yield "host_up", own, bool(host.pid and not host.trouble)
            yield "host_restarts_total", own, host.restarts
            yield "commits_total", own, meters.commits
            yield "commit_bytes_total", own, meters.bytes
            yield "commit_seconds_total", own, meters.seconds
        status = cluster.status()
        for name in ("vats", "held_vats", "messages", "timers", "effects"):
            yield name, {}, getattr(status, name)
        with cluster._read() as store:
            refusals, reached = store.refusals(), True
        yield "refused_hosts_total", {}, refusals
    yield "store_up", {}, reached
    for status_of in list(cluster._jobs.values()) if reached else ():
        with contextlib.suppress(Error):
            yield from _of_job(status_of())


def _of_job(status: Any) -> Iterator[Sample]:
    for state in ("running", "waiting", "paused", "stopped", "finished"):
        yield "job_state", {"job_name": status.name, "state": state}, status.state == state
    for node in status.nodes.values():
        own = {"job_name": status.name, "node": node.name}
        yield "records_in_total", own, node.records_in
        yield "records_out_total", own, node.records_out
        yield "late_records_total", own, node.late
        yield "backlog", own, node.backlog
        if node.watermark is not None:
            yield "watermark_seconds", own, node.watermark


def _exposition(cluster: Cluster) -> str:
    lines: dict[str, list[str]] = {name: [] for name in _HELP}
    for name, labels, value in _samples(cluster):
        inside = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
        number = repr(float(value)).replace("inf", "Inf")
        lines[name].append(f"anabranch_{name}{inside and f'{{{inside}}}'} {number}\n")
    return "".join(
        f"# HELP anabranch_{name} {_HELP[name]}\n"
        f"# TYPE anabranch_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        + "".join(own)
        for name, own in lines.items()
        if own
    )


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

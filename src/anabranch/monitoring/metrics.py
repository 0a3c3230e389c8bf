"""`ab.monitor`: Prometheus metrics and a health check, which need no key and no extra."""

import json
from collections.abc import Iterator

from anabranch.base.errors import Error, UsageError
from anabranch.monitoring.pages import Page, Pages
from anabranch.monitoring.samples import HELP, Samples
from anabranch.vats.cluster import Cluster


def monitor(cluster: Cluster, *, port: int = 0, host: str = "127.0.0.1") -> Pages:
    """Serve /metrics and /health in the background. They show names and counts, never data."""
    if not isinstance(cluster, Cluster):
        raise UsageError(f"monitor takes an ab.Cluster, not {cluster!r:.60}.")
    samples = Samples(cluster)
    return Pages(lambda path, headers: _page(cluster, samples, path.partition("?")[0]), host, port)


def _page(cluster: Cluster, samples: Samples, path: str) -> Page:
    if path == "/metrics":
        return 200, "text/plain; version=0.0.4", _exposition(samples)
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


def _exposition(samples: Samples) -> str:
    lines: dict[str, list[str]] = {name: [] for name in HELP}
    for name, labels, value in samples:
        number = repr(float(value)).replace("inf", "Inf")
        lines[name].append(f"anabranch_{name}{_label_set(labels)} {number}\n")
    return "".join(_heading(name) + "".join(own) for name, own in lines.items() if own)


def _heading(name: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP anabranch_{name} {HELP[name]}\n# TYPE anabranch_{name} {kind}\n"


def _label_set(labels: dict[str, str]) -> str:
    pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
    return "{" + pairs + "}" if pairs else ""


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

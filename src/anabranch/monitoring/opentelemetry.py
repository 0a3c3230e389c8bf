"""`ab.telemetry`: traces and metrics through OpenTelemetry's providers."""

import functools
import threading
import time
from collections import defaultdict
from typing import Any, Self

from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra
from anabranch.base.text import without_web_keys
from anabranch.monitoring.samples import HELP, Samples
from anabranch.vats.cluster import Cluster
from anabranch.vats.core.tracing import Span

_FRESH_SECONDS = 0.5
"""The instruments of one collection share one look at the store."""


def telemetry(
    cluster: Cluster, *, tracer_provider: Any = None, meter_provider: Any = None
) -> "Telemetry":
    """Trace this process's calls, and report the cluster's metrics, until `close`.

    By default it uses the providers that you have set with OpenTelemetry.
    """
    if not isinstance(cluster, Cluster):
        raise UsageError(f"telemetry takes an ab.Cluster, not {cluster!r:.60}.")
    return Telemetry(cluster, tracer_provider, meter_provider)


class Telemetry:
    def __init__(self, cluster: Cluster, tracer_provider: Any, meter_provider: Any) -> None:
        import_extra("opentelemetry.sdk.trace", "telemetry")
        self._trace = import_extra("opentelemetry.trace", "telemetry")
        self._metrics = import_extra("opentelemetry.metrics", "telemetry")
        self._cluster, self._client, self._closed = cluster, cluster.open_client(), False
        self._samples, self._read_at = Samples(cluster), -_FRESH_SECONDS
        self._observations: dict[str, list[Any]] = {}
        self._calls = self._trace.get_tracer("anabranch", tracer_provider=tracer_provider)
        self._turns = self._trace.get_tracer("anabranch.hosts", tracer_provider=tracer_provider)
        self._ids = _GivenIds()
        if hasattr(self._turns, "id_generator"):  # otherwise no provider of the SDK has been set
            self._turns.id_generator = self._ids
            self._client.start_trace = self._start_trace
            cluster.notices.span_listeners.append(self._export)
        meter = self._metrics.get_meter("anabranch", meter_provider=meter_provider)
        for name, text in HELP.items():
            is_total = name.endswith("_total")
            create = meter.create_observable_counter if is_total else meter.create_observable_gauge
            callbacks = [functools.partial(self._observe, name)]
            create(f"anabranch.{name.removesuffix('_total')}", callbacks, description=text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed, self._client.start_trace = True, None
        if self._export in self._cluster.notices.span_listeners:
            self._cluster.notices.span_listeners.remove(self._export)

    def _start_trace(self, method: str) -> str:
        """The provider's sampler decides."""
        span = self._calls.start_span(f"send {method}", kind=self._trace.SpanKind.PRODUCER)
        span.end()
        ids = span.get_span_context()
        return f"{ids.trace_id:032x}-{ids.span_id:016x}" if ids.trace_flags.sampled else ""

    def _export(self, span: Span) -> None:
        trace = self._trace
        trace_id, parent_id = (int(part, 16) for part in span.parent.split("-"))
        parent = trace.SpanContext(
            trace_id, parent_id, True, trace.TraceFlags(trace.TraceFlags.SAMPLED)
        )
        self._ids.next = int(span.trace.partition("-")[2], 16)
        made = self._turns.start_span(
            without_web_keys(span.name),
            trace.set_span_in_context(trace.NonRecordingSpan(parent)),
            attributes={"anabranch.vat": without_web_keys(span.vat)},
            start_time=int(span.start * 1e9),
        )
        if span.error:
            made.set_status(
                trace.Status(trace.StatusCode.ERROR, without_web_keys(span.error[:500]))
            )
        made.end(int(span.end * 1e9))

    def _observe(self, name: str, options: object) -> list[Any]:
        """In a shared cluster only the owner reports, so that nothing counts twice."""
        if self._closed or not self._cluster.is_owner:
            return []
        if time.monotonic() > self._read_at + _FRESH_SECONDS:
            self._observations = defaultdict(list)
            for own, labels, value in self._samples:
                self._observations[own].append(self._metrics.Observation(float(value), labels))
            self._read_at = time.monotonic()
        return self._observations.get(name, [])


class _GivenIds(threading.local):
    """A span's id is made on its host, since later messages carry it."""

    next = 1

    def generate_span_id(self) -> int:
        return self.next

    def generate_trace_id(self) -> int:
        raise AssertionError("each of these spans has a parent")

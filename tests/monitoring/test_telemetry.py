"""Traces and metrics, as OpenTelemetry's own SDK receives them."""

from pathlib import Path

import pytest
from failing_shop import Order, add_up
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks

pytestmark = pytest.mark.slow


def tracing(**options):
    provider, exporter = TracerProvider(**options), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


def path_to(name, spans):
    """Give the names of a span's ancestors, and its own."""
    by_id = {span.context.span_id: span for span in spans}
    path = [span for span in spans if name in span.name][-1:]
    while path and path[0].parent and path[0].parent.span_id in by_id:
        path.insert(0, by_id[path[0].parent.span_id])
    return [span.name for span in path]


@pytest.mark.parametrize("hosts", [0, 2])
def test_a_trace_follows_a_call_across_vats_awaits_and_effects(tmp_path, hosts):
    provider, spans = tracing()
    with ab.Cluster(tmp_path, hosts=hosts) as cluster:
        first, second = (cluster.spawn(Order, n) for n in (2, 3))
        with ab.telemetry(cluster, tracer_provider=provider):
            with provider.get_tracer("shop").start_as_current_span("request"):
                ab.wait(first.pay_later(second))
            eventually(lambda: path_to("effect charge", spans())[:1] == ["request"])
    path = path_to("effect charge", spans())
    assert path[:3] == ["request", "send pay_later", "Order.pay_later"]
    assert path[-2:] == ["Order.pay", "effect charge"]
    assert len({span.context.trace_id for span in spans()}) == 1


def test_a_trace_outlasts_a_restart_and_marks_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("down").touch()
    provider, spans = tracing()
    with ab.Cluster("state", hosts=0) as cluster, ab.telemetry(cluster, tracer_provider=provider):
        ab.wait(cluster.spawn(Order, 1, name="order").begin())
        eventually(lambda: path_to("effect charge", spans()))
    assert "refused order 1" in next(x for x in spans() if "effect " in x.name).status.description
    with ab.Cluster("state", hosts=0) as cluster, ab.telemetry(cluster, tracer_provider=provider):
        Path("down").unlink()
        eventually(lambda: any("effect " in x.name and x.status.is_ok for x in spans()))
    assert len({span.context.trace_id for span in spans()}) == 1


def test_a_call_that_is_not_sampled_makes_no_spans(tmp_path):
    provider, spans = tracing(sampler=sampling.ParentBased(sampling.ALWAYS_OFF))
    with ab.Cluster(tmp_path, hosts=0) as cluster, ab.telemetry(cluster, tracer_provider=provider):
        assert ab.wait(cluster.spawn(Order, 3).pay()) == "the first"
    assert not spans()


def test_metrics_give_lag_delay_time_and_size(tmp_path):
    (numbers := tmp_path / "numbers.txt").write_text("1700000000\n1700000100\n")
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])

    def highest():
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {x.name: max(point.value for point in x.data.data_points) for x in scope.metrics}

    with (
        ab.Cluster(tmp_path / "state", hosts=0) as cluster,
        ab.telemetry(cluster, meter_provider=provider),
    ):
        lines = ab.read_text(numbers, follow=True).with_engine(engines.Live(cluster=cluster))
        lines.with_time(int).stateful_map(len, add_up, initial=int).start(sinks.discard())
        eventually(lambda: highest().get("anabranch.watermark_delay_seconds", 0) > 1e6)
        eventually(lambda: highest()["anabranch.step_seconds"] > 0)
        found = highest()
    assert found["anabranch.source_lag_seconds"] < 60 and found["anabranch.state_bytes"] > 100
    assert found["anabranch.records_out"] == 2 and found["anabranch.failing_vats"] == 0

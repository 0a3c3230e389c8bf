"""Pages that show a running store.

dashboard       `ab.dashboard`, a page for people
metrics         `ab.monitor`: Prometheus metrics and a health check
opentelemetry   `ab.telemetry`: traces, and the same metrics
samples         what the metrics measure, with `counts`
pages           the small HTTP server under the first two
"""

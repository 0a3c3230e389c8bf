"""Pages that show a running store.

dashboard    `ab.dashboard`, a page for people
metrics      `ab.monitor`: Prometheus metrics and a health check
pages        the small HTTP server under both
"""

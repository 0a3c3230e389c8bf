"""Pages that show a running store: the dashboard, metrics and a health check."""

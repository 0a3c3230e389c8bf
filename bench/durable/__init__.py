"""Durable workflows, beside Restate, DBOS and Temporal. Each peer runs the same five steps."""

"""Match a workflow to its stored job, and start it."""

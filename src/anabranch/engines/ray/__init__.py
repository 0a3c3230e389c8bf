"""The engine on Ray: its tasks, its object store and its retries."""

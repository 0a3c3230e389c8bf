"""Run a graph on vats: workers hold the state, and a controller stands for the service."""

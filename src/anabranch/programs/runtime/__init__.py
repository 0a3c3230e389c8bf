"""Run a graph on vats: keepers hold the state, and a door stands for the service."""

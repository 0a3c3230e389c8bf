"""Ordinary classes, compiled to stateful dataflow graphs (Java2SDG, by Fernandez and others)."""

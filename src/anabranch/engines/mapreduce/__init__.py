"""Hadoop MapReduce as an engine. `java/` has the few classes that it needs on that side."""

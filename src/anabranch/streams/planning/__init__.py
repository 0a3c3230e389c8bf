"""Cut a plan into stages, and say how each stage gets its input."""

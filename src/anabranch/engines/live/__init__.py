"""The live engine: it turns a plan into a workflow."""

"""The default engine: worker processes on this machine, with blocks in temporary files."""

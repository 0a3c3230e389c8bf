"""The engine on Dask: its scheduler, its futures and its retries."""

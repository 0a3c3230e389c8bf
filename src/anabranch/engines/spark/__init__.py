"""The engine on Spark: its jobs, its shuffle and its retries."""

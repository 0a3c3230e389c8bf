"""Sources and sinks for files: text, JSON Lines, CSV and Parquet."""

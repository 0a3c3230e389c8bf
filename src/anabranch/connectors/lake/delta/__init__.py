"""Delta Lake, on the `deltalake` package.

table               opening a table, and the features that are refused
source, files       the log and the Parquet files, for reading
sink, adding        commits, and the Parquet files that they add
merging             upserts and deletes
"""

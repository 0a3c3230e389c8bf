"""Parquet, through pyarrow. `connectors.arrow` converts the values.

source, row_groups        reading, and the partitions that it reads
columns, int96            reading into columns, and Spark's timestamps
sink                      writing in a batch job
appender, folder, lock    writing in a workflow, and keeping one schema in all its files
rolled                    writing with partition_by=, roll_size= or roll_seconds=
schemas                   which schemas Parquet can hold
"""

from anabranch.connectors.files.parquet.sink import ParquetSink
from anabranch.connectors.files.parquet.source import ParquetSource

__all__ = ["ParquetSink", "ParquetSource"]

"""The sinks, for `stream.write` and `ab.divert`."""

from anabranch.connectors.csv.sink import CsvSink as csv
from anabranch.connectors.jsonl import JsonlSink as jsonl
from anabranch.connectors.parquet import ParquetSink as parquet
from anabranch.connectors.text import TextSink as text

__all__ = ["csv", "jsonl", "parquet", "text"]

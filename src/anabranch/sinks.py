"""The sinks, for `stream.write`, `ab.divert` and workflows."""

from anabranch.connectors.csv.sink import CsvSink as csv
from anabranch.connectors.discard import DiscardSink as discard
from anabranch.connectors.jsonl import JsonlSink as jsonl
from anabranch.connectors.parquet import ParquetSink as parquet
from anabranch.connectors.text import TextSink as text

__all__ = ["csv", "discard", "jsonl", "parquet", "text"]

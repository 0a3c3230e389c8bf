"""The sinks, for `stream.write`, `ab.divert` and workflows."""

from anabranch.connectors.coherence.sink import CoherenceSink as coherence
from anabranch.connectors.discard import DiscardSink as discard
from anabranch.connectors.files.csv.sink import CsvSink as csv
from anabranch.connectors.files.jsonl import JsonlSink as jsonl
from anabranch.connectors.files.parquet import ParquetSink as parquet
from anabranch.connectors.files.text import TextSink as text
from anabranch.connectors.function import FunctionSink as function
from anabranch.connectors.kafka.sink import KafkaSink as kafka
from anabranch.connectors.postgres.sink import PostgresSink as postgres
from anabranch.streams.calls import CallSink as calls

__all__ = [
    "calls",
    "coherence",
    "csv",
    "discard",
    "function",
    "jsonl",
    "kafka",
    "parquet",
    "postgres",
    "text",
]

"""The sinks, for `stream.write`, `ab.divert` and workflows."""

from typing import TYPE_CHECKING

from anabranch.base.lazy import lazy_names

if TYPE_CHECKING:
    from anabranch.connectors.coherence.sink import CoherenceSink as coherence
    from anabranch.connectors.discard import DiscardSink as discard
    from anabranch.connectors.files.csv.sink import CsvSink as csv
    from anabranch.connectors.files.jsonl import JsonlSink as jsonl
    from anabranch.connectors.files.parquet import ParquetSink as parquet
    from anabranch.connectors.files.text import TextSink as text
    from anabranch.connectors.function import FunctionSink as function
    from anabranch.connectors.kafka.sink import KafkaSink as kafka
    from anabranch.connectors.lake.delta.sink import DeltaSink as delta
    from anabranch.connectors.lake.iceberg.sink import IcebergSink as iceberg
    from anabranch.connectors.postgres.sink import PostgresSink as postgres
    from anabranch.streams.calls import CallSink as calls

__all__ = [
    "calls",
    "coherence",
    "csv",
    "delta",
    "discard",
    "function",
    "iceberg",
    "jsonl",
    "kafka",
    "parquet",
    "postgres",
    "text",
]

_PLACES = {
    "calls": "streams.calls:CallSink",
    "coherence": "connectors.coherence.sink:CoherenceSink",
    "csv": "connectors.files.csv.sink:CsvSink",
    "delta": "connectors.lake.delta.sink:DeltaSink",
    "discard": "connectors.discard:DiscardSink",
    "function": "connectors.function:FunctionSink",
    "iceberg": "connectors.lake.iceberg.sink:IcebergSink",
    "jsonl": "connectors.files.jsonl:JsonlSink",
    "kafka": "connectors.kafka.sink:KafkaSink",
    "parquet": "connectors.files.parquet:ParquetSink",
    "postgres": "connectors.postgres.sink:PostgresSink",
    "text": "connectors.files.text:TextSink",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _PLACES), __all__.copy

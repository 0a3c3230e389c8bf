"""The sources that `ab.stream` and `ab.read_*` wrap."""

from typing import TYPE_CHECKING

from anabranch.base.lazy import lazy_names

if TYPE_CHECKING:
    from anabranch.connectors.coherence.source import CoherenceSource as coherence
    from anabranch.connectors.files.csv.source import CsvSource as csv
    from anabranch.connectors.files.jsonl import JsonlSource as jsonl
    from anabranch.connectors.files.parquet import ParquetSource as parquet
    from anabranch.connectors.files.text import TextSource as text
    from anabranch.connectors.items import Items as items
    from anabranch.connectors.kafka.source import KafkaSource as kafka
    from anabranch.connectors.lake.delta.source import DeltaSource as delta
    from anabranch.connectors.lake.iceberg.source import IcebergSource as iceberg
    from anabranch.connectors.postgres.capture.source import ChangeSource as postgres_changes
    from anabranch.connectors.postgres.source import PostgresSource as postgres

__all__ = [
    "coherence",
    "csv",
    "delta",
    "iceberg",
    "items",
    "jsonl",
    "kafka",
    "parquet",
    "postgres",
    "postgres_changes",
    "text",
]

_PLACES = {
    "coherence": "connectors.coherence.source:CoherenceSource",
    "csv": "connectors.files.csv.source:CsvSource",
    "delta": "connectors.lake.delta.source:DeltaSource",
    "iceberg": "connectors.lake.iceberg.source:IcebergSource",
    "items": "connectors.items:Items",
    "jsonl": "connectors.files.jsonl:JsonlSource",
    "kafka": "connectors.kafka.source:KafkaSource",
    "parquet": "connectors.files.parquet:ParquetSource",
    "postgres": "connectors.postgres.source:PostgresSource",
    "postgres_changes": "connectors.postgres.capture.source:ChangeSource",
    "text": "connectors.files.text:TextSource",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _PLACES), __all__.copy

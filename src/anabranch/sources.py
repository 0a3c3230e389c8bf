"""The sources that `ab.stream` and `ab.read_*` wrap."""

from anabranch.connectors.coherence.source import CoherenceSource as coherence
from anabranch.connectors.files.csv.source import CsvSource as csv
from anabranch.connectors.files.jsonl import JsonlSource as jsonl
from anabranch.connectors.files.parquet import ParquetSource as parquet
from anabranch.connectors.files.text import TextSource as text
from anabranch.connectors.items import Items as items
from anabranch.connectors.kafka.source import KafkaSource as kafka
from anabranch.connectors.postgres.source import PostgresSource as postgres

__all__ = ["coherence", "csv", "items", "jsonl", "kafka", "parquet", "postgres", "text"]

"""Take fields from folders named `name=value`, as Hive and Spark name a table's partitions."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from anabranch.connectors.source import SourceBatch

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


def folder_fields(folders: Iterable[str]) -> dict[str, str | None]:
    """Give the fields of a file below these folders, which are `File.folders`. Values are text."""
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == NULL_FOLDER else unquote(text) for name, text in pairs}


def with_fields(fields: Mapping[str, Any], batch: SourceBatch) -> SourceBatch:
    """Add the fields to each record that is a dict. A record's own field wins."""
    records = [{**fields, **r} if type(r) is dict else r for r in batch.records]
    return SourceBatch(records, batch.locate)

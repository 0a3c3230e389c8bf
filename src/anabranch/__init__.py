"""Data processing in which what to compute, where it runs and how it is spread are separate.

import anabranch as ab
from anabranch import collectors as c

ab.read_text("books/*.txt").flat_map(str.split).collect(c.frequencies())
"""

import importlib
from typing import TYPE_CHECKING, Any

from anabranch.base.errors import (
    CollectionError,
    DivertLimitError,
    EmptyError,
    EngineError,
    Error,
    MissingExtraError,
    OutputExistsError,
    ReadError,
    ShippingError,
    UnroutableKeyError,
    UsageError,
    WorkerLostError,
    WriteError,
)
from anabranch.connectors.sink import Sink, Writer
from anabranch.connectors.source import Source
from anabranch.streams.collection import Collection
from anabranch.streams.collector import ByKeyCollector, Collector
from anabranch.streams.reading import (
    divert,
    read,
    read_csv,
    read_jsonl,
    read_parquet,
    read_text,
    stream,
)
from anabranch.streams.report import last_report
from anabranch.streams.stream import Stream

if TYPE_CHECKING:
    from anabranch import collectors, engines, sinks, sources

__version__ = "0.1.0"

__all__ = [
    "ByKeyCollector",
    "Collection",
    "CollectionError",
    "Collector",
    "DivertLimitError",
    "EmptyError",
    "EngineError",
    "Error",
    "MissingExtraError",
    "OutputExistsError",
    "ReadError",
    "ShippingError",
    "Sink",
    "Source",
    "Stream",
    "UnroutableKeyError",
    "UsageError",
    "WorkerLostError",
    "WriteError",
    "Writer",
    "collectors",
    "divert",
    "engines",
    "last_report",
    "read",
    "read_csv",
    "read_jsonl",
    "read_parquet",
    "read_text",
    "sinks",
    "sources",
    "stream",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

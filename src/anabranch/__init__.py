"""Data processing in which what to compute, where it runs and how it is spread are separate.

import anabranch as ab
from anabranch import collectors as c

ab.read_text("books/*.txt").flat_map(str.split).collect(c.frequencies())
"""

import importlib
from typing import TYPE_CHECKING, Any

from anabranch.base.errors import (
    AliasError,
    CollectionError,
    CompileError,
    DamagedStoreError,
    DivertLimitError,
    EmptyError,
    EngineError,
    Error,
    MessageTooLargeError,
    MissingExtraError,
    NoSuchVatError,
    OutputExistsError,
    PoisonError,
    ReadError,
    RemoteError,
    RevokedError,
    ShippingError,
    StateError,
    StoreError,
    StoreInUseError,
    StoreVersionError,
    StuckError,
    TimedOutError,
    UnavailableError,
    UnknownMethodError,
    UnroutableKeyError,
    UsageError,
    WorkerLostError,
    WriteError,
)
from anabranch.connectors.sink import Appender, Sink, Writer
from anabranch.connectors.source import Source
from anabranch.streams.collection import Collection
from anabranch.streams.collector import ByKeyCollector, Collector
from anabranch.streams.reading import (
    divert,
    read,
    read_coherence,
    read_csv,
    read_jsonl,
    read_kafka,
    read_parquet,
    read_postgres,
    read_text,
    stream,
)
from anabranch.streams.report import last_report
from anabranch.streams.stream import Stream
from anabranch.streams.windowed import WindowedStream
from anabranch.streams.windows import Window, session, sliding, tumbling

if TYPE_CHECKING:
    from anabranch import collectors, engines, operations, sinks, sources, strategies
    from anabranch.connectors.following import PolledSource
    from anabranch.connectors.kafka.formats import KafkaMessage
    from anabranch.flows.job import Job
    from anabranch.flows.operation import DROP, Operation
    from anabranch.flows.strategy import Strategy, deal, scatter
    from anabranch.flows.watermarks import Timing
    from anabranch.flows.workflow import Workflow
    from anabranch.programs.fields import assign_replicas, partial, partitioned, replicas
    from anabranch.programs.graph import Graph, compile
    from anabranch.vats.authority.farfile import FarFile
    from anabranch.vats.authority.gates import revocable
    from anabranch.vats.cluster import Cluster
    from anabranch.vats.containers import Dict, List, Matrix, Set
    from anabranch.vats.core.outcomes import Undo
    from anabranch.vats.references import Promise, Ref
    from anabranch.vats.store.backups import backup
    from anabranch.vats.verbs import (
        after,
        destroy,
        effect,
        effect_key,
        export,
        gather,
        now,
        once,
        promise,
        send,
        spawn,
        timeout,
        wait,
        when,
    )
    from anabranch.web.dashboard import dashboard
    from anabranch.web.far import connect
    from anabranch.web.monitor import monitor
    from anabranch.web.server import serve

__version__ = "0.1.0"

__all__ = [
    "DROP",
    "AliasError",
    "Appender",
    "ByKeyCollector",
    "Cluster",
    "Collection",
    "CollectionError",
    "Collector",
    "CompileError",
    "DamagedStoreError",
    "Dict",
    "DivertLimitError",
    "EmptyError",
    "EngineError",
    "Error",
    "FarFile",
    "Graph",
    "Job",
    "KafkaMessage",
    "List",
    "Matrix",
    "MessageTooLargeError",
    "MissingExtraError",
    "NoSuchVatError",
    "Operation",
    "OutputExistsError",
    "PoisonError",
    "PolledSource",
    "Promise",
    "ReadError",
    "Ref",
    "RemoteError",
    "RevokedError",
    "Set",
    "ShippingError",
    "Sink",
    "Source",
    "StateError",
    "StoreError",
    "StoreInUseError",
    "StoreVersionError",
    "Strategy",
    "Stream",
    "StuckError",
    "TimedOutError",
    "Timing",
    "UnavailableError",
    "Undo",
    "UnknownMethodError",
    "UnroutableKeyError",
    "UsageError",
    "Window",
    "WindowedStream",
    "WorkerLostError",
    "Workflow",
    "WriteError",
    "Writer",
    "after",
    "assign_replicas",
    "backup",
    "collectors",
    "compile",
    "connect",
    "dashboard",
    "deal",
    "destroy",
    "divert",
    "effect",
    "effect_key",
    "engines",
    "export",
    "gather",
    "last_report",
    "monitor",
    "now",
    "once",
    "operations",
    "partial",
    "partitioned",
    "promise",
    "read",
    "read_coherence",
    "read_csv",
    "read_jsonl",
    "read_kafka",
    "read_parquet",
    "read_postgres",
    "read_text",
    "replicas",
    "revocable",
    "scatter",
    "send",
    "serve",
    "session",
    "sinks",
    "sliding",
    "sources",
    "spawn",
    "strategies",
    "stream",
    "timeout",
    "tumbling",
    "wait",
    "when",
]

# Imported at first use, so that a small batch job does not pay for them.
_LAZY = {
    "connectors.following": "PolledSource",
    "connectors.kafka.formats": "KafkaMessage",
    "flows.job": "Job",
    "flows.operation": "DROP Operation",
    "flows.strategy": "Strategy deal scatter",
    "flows.watermarks": "Timing",
    "flows.workflow": "Workflow",
    "programs.fields": "assign_replicas partial partitioned replicas",
    "programs.graph": "Graph compile",
    "vats.authority.farfile": "FarFile",
    "vats.authority.gates": "revocable",
    "vats.cluster": "Cluster",
    "vats.containers": "Dict List Matrix Set",
    "vats.core.outcomes": "Undo",
    "vats.references": "Promise Ref",
    "vats.store.backups": "backup",
    "vats.verbs": "after destroy effect effect_key export gather now once promise send spawn "
    "timeout wait when",
    "web.dashboard": "dashboard",
    "web.far": "connect",
    "web.monitor": "monitor",
    "web.server": "serve",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module, names in _LAZY.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return __all__

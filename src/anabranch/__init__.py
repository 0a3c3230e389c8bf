"""Data processing in which what to compute, where it runs and how it is spread are separate.

import anabranch as ab
from anabranch import collectors as c

ab.read_text("books/*.txt").flat_map(str.split).collect(c.frequencies())
"""

import importlib
from typing import TYPE_CHECKING, Any

from anabranch import stored_names
from anabranch.base import plugins
from anabranch.base.errors import (
    AliasError,
    AtomicityWarning,
    BadRecordError,
    CancelledError,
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
    TransactionLimitError,
    UnavailableError,
    UnknownMethodError,
    UnroutableKeyError,
    UsageError,
    WorkerLostError,
    WriteError,
)

if TYPE_CHECKING:
    from anabranch import collectors, engines, operations, sinks, sources, strategies
    from anabranch.connectors.changes import Change
    from anabranch.connectors.following import PolledSource
    from anabranch.connectors.kafka.formats import KafkaMessage
    from anabranch.connectors.sink import Appender, Sink, Writer
    from anabranch.connectors.source import Source
    from anabranch.flows.callbacks import paces
    from anabranch.flows.groups import KeyGroups
    from anabranch.flows.job import Job
    from anabranch.flows.operation import DROP, Operation
    from anabranch.flows.routing import deal, scatter
    from anabranch.flows.strategy import Strategy
    from anabranch.flows.timing import Timing
    from anabranch.flows.workflow import Workflow
    from anabranch.monitoring.dashboard import dashboard
    from anabranch.monitoring.metrics import monitor
    from anabranch.monitoring.opentelemetry import telemetry
    from anabranch.operating.operator import Operator
    from anabranch.programs.fields import assign_replicas, partial, partitioned, replicas
    from anabranch.programs.graph import Graph, compile
    from anabranch.programs.marking import atomic
    from anabranch.programs.runtime.managing import Deployment
    from anabranch.shipping.per_worker import per_worker
    from anabranch.streams.collecting.collector import ByKeyCollector, Collector
    from anabranch.streams.collection import Collection
    from anabranch.streams.file_readers import (
        read_csv,
        read_delta,
        read_iceberg,
        read_jsonl,
        read_parquet,
        read_text,
    )
    from anabranch.streams.reading import divert, read, stream
    from anabranch.streams.running.report import last_report
    from anabranch.streams.server_readers import (
        read_coherence,
        read_kafka,
        read_postgres,
        read_postgres_changes,
    )
    from anabranch.streams.stream import Stream
    from anabranch.streams.time.process_context import ProcessContext
    from anabranch.streams.windowed import WindowedStream
    from anabranch.streams.windows import Window, session, sliding, tumbling
    from anabranch.vats.authority.farfile import FarFile
    from anabranch.vats.authority.proxies import revocable
    from anabranch.vats.awaitables import Lock, sleep, start, step
    from anabranch.vats.cluster import Cluster, attach
    from anabranch.vats.containers import Dict, LargeDict, List, Matrix, Set
    from anabranch.vats.core.outcomes import Undo
    from anabranch.vats.core.policy import policy
    from anabranch.vats.references import Promise, Ref
    from anabranch.vats.schedules import every
    from anabranch.vats.store.backups import backup
    from anabranch.vats.verbs import (
        after,
        cancel,
        destroy,
        effect,
        effect_key,
        export,
        first,
        gather,
        now,
        once,
        promise,
        send,
        shield,
        spawn,
        timeout,
        wait,
        when,
    )
    from anabranch.web.client.references import connect
    from anabranch.web.server.serving import serve

__version__ = "0.1.0"

__all__ = [
    "DROP",
    "AliasError",
    "Appender",
    "AtomicityWarning",
    "BadRecordError",
    "ByKeyCollector",
    "CancelledError",
    "Change",
    "Cluster",
    "Collection",
    "CollectionError",
    "Collector",
    "CompileError",
    "DamagedStoreError",
    "Deployment",
    "Dict",
    "DivertLimitError",
    "EmptyError",
    "EngineError",
    "Error",
    "FarFile",
    "Graph",
    "Job",
    "KafkaMessage",
    "KeyGroups",
    "LargeDict",
    "List",
    "Lock",
    "Matrix",
    "MessageTooLargeError",
    "MissingExtraError",
    "NoSuchVatError",
    "Operation",
    "Operator",
    "OutputExistsError",
    "PoisonError",
    "PolledSource",
    "ProcessContext",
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
    "TransactionLimitError",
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
    "atomic",
    "attach",
    "backup",
    "cancel",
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
    "every",
    "export",
    "first",
    "gather",
    "last_report",
    "monitor",
    "now",
    "once",
    "operations",
    "paces",
    "partial",
    "partitioned",
    "per_worker",
    "policy",
    "promise",
    "read",
    "read_coherence",
    "read_csv",
    "read_delta",
    "read_iceberg",
    "read_jsonl",
    "read_kafka",
    "read_parquet",
    "read_postgres",
    "read_postgres_changes",
    "read_text",
    "replicas",
    "revocable",
    "scatter",
    "send",
    "serve",
    "session",
    "shield",
    "sinks",
    "sleep",
    "sliding",
    "sources",
    "spawn",
    "start",
    "step",
    "strategies",
    "stream",
    "telemetry",
    "timeout",
    "tumbling",
    "wait",
    "when",
]

stored_names.install()

plugins.engines.update(
    (name.lower(), f"{__name__}.engines:{name}")
    for name in ("Dask", "Inline", "Live", "Local", "MapReduce", "Ray", "Spark")
)
plugins.catalogs["files"] = f"{__name__}.streams.catalog:FileCatalog"
plugins.fleets["ray"] = f"{__name__}.engines.ray.fleet:Actors"
plugins.file_systems["hdfs"] = f"{__name__}.connectors.files.hdfs:Hdfs"
plugins.file_systems["coherence"] = f"{__name__}.connectors.coherence.files:CoherenceFiles"

# Imported at first use, so that a small job, or a host, pays only for what it needs.
_LAZY = {
    "connectors.sink": "Appender Sink Writer",
    "connectors.source": "Source",
    "streams.collecting.collector": "ByKeyCollector Collector",
    "streams.collection": "Collection",
    "streams.file_readers": "read_csv read_delta read_iceberg read_jsonl read_parquet read_text",
    "streams.reading": "divert read stream",
    "streams.server_readers": "read_coherence read_kafka read_postgres read_postgres_changes",
    "streams.running.report": "last_report",
    "streams.stream": "Stream",
    "streams.windowed": "WindowedStream",
    "streams.windows": "Window session sliding tumbling",
    "connectors.changes": "Change",
    "connectors.following": "PolledSource",
    "connectors.kafka.formats": "KafkaMessage",
    "flows.groups": "KeyGroups",
    "flows.job": "Job",
    "shipping.per_worker": "per_worker",
    "streams.time.process_context": "ProcessContext",
    "flows.operation": "DROP Operation",
    "flows.callbacks": "paces",
    "flows.routing": "deal scatter",
    "flows.strategy": "Strategy",
    "flows.timing": "Timing",
    "flows.workflow": "Workflow",
    "programs.fields": "assign_replicas partial partitioned replicas",
    "programs.graph": "Graph compile",
    "monitoring.opentelemetry": "telemetry",
    "operating.operator": "Operator",
    "programs.marking": "atomic",
    "programs.runtime.managing": "Deployment",
    "vats.authority.farfile": "FarFile",
    "vats.authority.proxies": "revocable",
    "vats.cluster": "Cluster attach",
    "vats.containers": "Dict LargeDict List Matrix Set",
    "vats.core.outcomes": "Undo",
    "vats.references": "Promise Ref",
    "vats.store.backups": "backup",
    "vats.awaitables": "Lock sleep start step",
    "vats.core.policy": "policy",
    "vats.schedules": "every",
    "vats.verbs": "after cancel destroy effect effect_key export first gather now once promise "
    "send shield spawn timeout wait when",
    "monitoring.dashboard": "dashboard",
    "web.client.references": "connect",
    "monitoring.metrics": "monitor",
    "web.server.serving": "serve",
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

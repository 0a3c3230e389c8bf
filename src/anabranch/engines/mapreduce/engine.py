"""One Hadoop job for each stage. Its tasks are Python processes, under Hadoop's tasks."""

import atexit
import contextlib
import operator
import os
import pickle
import sys
import threading
from collections.abc import Mapping
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.base.system.locations import Location, PathLike
from anabranch.base.system.processes import cores
from anabranch.connectors.sink import Sink
from anabranch.engines.mapreduce.formats import FormatSink, HadoopAccess, class_name, hadoop_path
from anabranch.engines.mapreduce.session import HadoopSession, Jobs, Split
from anabranch.engines.mapreduce.submitter import Submitter, framed, pairs
from anabranch.shipping.bundle import bootstrap_source, client_environment
from anabranch.shipping.module_sources import packed_modules
from anabranch.streams.engine import Engine, Offer, Session
from anabranch.streams.natives import native_stream
from anabranch.streams.stream import Stream
from anabranch.streams.tasks.program import Program

HadoopSettings = Mapping[str, Any]


class MapReduce(Engine):
    """Uses the Hadoop of HADOOP_HOME and HADOOP_CONF_DIR, with these job `settings` on top.

    `python` is the interpreter on its machines. `workers` is how many tasks a stage should have.
    """

    name = "mapreduce"
    capabilities = frozenset({"processes", "spills", "cancels"})
    tasks_per_worker = 1

    def __init__(
        self,
        settings: HadoopSettings | None = None,
        *,
        python: str | None = None,
        workers: int | None = None,
        shared_disk: bool | None = None,
        memory: int | str | None = None,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._storage: Location | None = None
        super().__init__(memory=memory, storage=storage, storage_options=storage_options)
        if workers is not None:
            require_count("workers", workers, 1)
        if not isinstance(settings or {}, Mapping):
            raise UsageError(f"settings is a dict of Hadoop's properties, not {settings!r:.60}.")
        self._settings = dict(settings or {})
        self._workers, self._shared_disk = workers, shared_disk
        usual = [
            sys.executable,
            f"python{sys.version_info.major}.{sys.version_info.minor}",
            "python3",
        ]
        self._pythons = [python] if python else usual
        self._lock, self._stack = threading.RLock(), contextlib.ExitStack()
        self._hadoop: Submitter | None = None
        self._kit = b"", ""

    @property
    def storage(self) -> Location | None:
        """By default `anabranch` in the user's home in HDFS, if that is Hadoop's file system."""
        if self._storage is None and (home := self._submitter().home).startswith("hdfs:"):
            return Location(f"{home}/anabranch")
        return self._storage

    @storage.setter
    def storage(self, location: Location | None) -> None:
        self._storage = location

    def parallelism(self) -> int:
        hadoop = self._submitter()
        return self._workers or (cores() if hadoop.is_local else 4 * max(1, hadoop.machines))

    def shares_disk(self) -> bool:
        return self._submitter().is_local if self._shared_disk is None else self._shared_disk

    def offer(self) -> Offer:
        return Offer(self._workers or cores(), 0 if self._hadoop else 3, 5)

    def open(self, program: Program) -> Session:
        hadoop, jobs = self._submitter(), self._new_jobs()
        environment = client_environment() if hadoop.is_local else None
        data = pickle.dumps((os.urandom(8).hex(), environment, pickle.dumps(program)))
        return HadoopSession(hadoop, jobs, self._send_kit(), data, self._pythons)

    def close(self) -> None:
        with self._lock:
            self._hadoop, self._kit = None, (b"", "")
            atexit.unregister(self.close)
            self._stack.close()

    def entry_stream(
        self,
        path: PathLike | None = None,
        format: str = "SequenceFileInputFormat",
        settings: HadoopSettings | None = None,
    ) -> Stream[tuple[Any, Any]]:
        """The (key, value) pairs of an InputFormat, with a map task for each of its splits."""
        own = {"anabranch.format": class_name(format, "input"), **(settings or {})}
        if path is not None:
            own["mapreduce.input.fileinputformat.inputdir"] = hadoop_path(path).replace(",", "\\,")

        def splits() -> list[Split]:
            found = self._submitter().ask("splits", *pairs(own))
            return [Split(framed(pairs(own)) + split) for split in found]

        return native_stream(self, format.rpartition(".")[2], splits)

    def key_stream(self, *args: Any, **kwargs: Any) -> Stream[Any]:
        return self.entry_stream(*args, **kwargs).map(operator.itemgetter(0))

    def value_stream(self, *args: Any, **kwargs: Any) -> Stream[Any]:
        return self.entry_stream(*args, **kwargs).map(operator.itemgetter(1))

    def sink(
        self,
        path: PathLike | None = None,
        format: str = "SequenceFileOutputFormat",
        settings: HadoopSettings | None = None,
        *,
        key: str = "Text",
        value: str = "Text",
    ) -> Sink[tuple[Any, Any]]:
        """A sink of (key, value) pairs through an OutputFormat, as these classes of Writable."""
        hadoop = HadoopAccess(self._submitter, self._scratch, self._new_jobs)
        return FormatSink(hadoop, path, format, (key, value), settings or {})

    def _submitter(self) -> Submitter:
        with self._lock:
            if self._hadoop is None or not self._hadoop.is_alive:
                self.close()
                with contextlib.ExitStack() as stack:
                    hadoop = Submitter(stack, self._settings)
                    self._stack, self._hadoop = stack.pop_all(), hadoop
                self._name = f".anabranch/{os.urandom(8).hex()}"
                self._stack.callback(_remove, hadoop, self._scratch())
                atexit.register(self.close)
            return self._hadoop

    def _scratch(self) -> str:
        hadoop = self._submitter()
        return f"file:{hadoop.scratch}/jobs" if hadoop.is_local else f"{hadoop.home}/{self._name}"

    def _new_jobs(self) -> Jobs:
        hadoop = self._submitter()
        defaults: dict[str, Any] = {"mapreduce.job.name": "anabranch"}
        if hadoop.is_local:
            defaults |= {
                "mapreduce.local.map.tasks.maximum": self.parallelism(),
                "mapreduce.local.reduce.tasks.maximum": self.parallelism(),
                "mapreduce.task.io.sort.mb": 16,
                "mapreduce.cluster.local.dir": f"{hadoop.scratch}/local",
                "mapreduce.jobtracker.staging.root.dir": f"{hadoop.scratch}/staging",
            }
        return Jobs(hadoop, self._scratch(), defaults | self._settings)

    def _send_kit(self) -> str:
        """Give the file of our modules and the user's. It is sent again only when they change."""
        with self._lock:
            if (modules := packed_modules()) != self._kit[0]:
                path = f"{self._scratch()}/kit-{os.urandom(4).hex()}"
                self._submitter().ask("put", path, pickle.dumps((bootstrap_source(), modules), 2))
                self._kit = modules, path
            return self._kit[1]


def _remove(hadoop: Submitter, folder: str) -> None:
    with contextlib.suppress(Exception):
        hadoop.ask("delete", folder)

"""Attach to a Spark session or start one, and convert to and from RDDs and DataFrames."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from anabranch.base.errors import EmptyError, EngineError, ReadError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import PathLike
from anabranch.base.system.scratch import Scratch
from anabranch.connectors.rows import check_columns
from anabranch.connectors.source import BATCH
from anabranch.engines.remote.engine import (
    RemoteEngine,
    check_reachable,
    environment,
    python_mismatch,
)
from anabranch.engines.remote.tables import common_schema
from anabranch.engines.spark import worker
from anabranch.engines.spark.session import Background, SparkBlock, SparkJobs, WaveOutput, failure
from anabranch.shipping.bundle import entry, make_bundle
from anabranch.shipping.class_tokens import known_classes
from anabranch.streams.engine import Session
from anabranch.streams.natives import export, native_stream
from anabranch.streams.planning.stages import Input
from anabranch.streams.stream import Stream
from anabranch.streams.tasks.program import Program

_QUIET = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
_ON_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}


class Spark(RemoteEngine):
    """Runs in `session`, in this process's active one, or in a new one on `master`.

    With none of them, it starts a private local session with `workers` cores on loopback.
    `config` is for a session that it starts. A cluster that gives no executor within `timeout`
    seconds is an error.
    """

    name = "spark"
    capabilities = frozenset({"processes", "retries", "spills", "cancels"})
    tasks_per_worker = 1
    seconds_to_start, seconds_per_stage = 6.0, 0.3

    def __init__(
        self,
        session: Any = None,
        *,
        master: str | None = None,
        config: Mapping[str, str] | None = None,
        workers: int | None = None,
        timeout: float = 30,
        shared_disk: bool | None = None,
        memory: int | str | None = None,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(workers, shared_disk, memory, storage, storage_options)
        self._pyspark, self._sql = (import_extra(m, "spark") for m in ("pyspark", "pyspark.sql"))
        if session is not None and not isinstance(session, self._sql.SparkSession):
            raise UsageError(
                f"session must be a classic SparkSession, not {session!r:.60}.\n"
                "For a cluster's URL pass master=. Spark Connect has no RDDs, and cannot be used."
            )
        self._given, self._master, self._config = session, master, dict(config or {})
        self._timeout = timeout
        self._session: Any = None

    @property
    def session(self) -> Any:
        """The `SparkSession` in use."""
        self.connect()
        if self._session.sparkContext._jsc is None:  # noqa: SLF001
            if self._given:
                raise EngineError("The Spark session has been stopped.\nMake a new one.")
            self.close()
            self.connect()
        return self._session

    def open(self, program: Program) -> Session:
        return SparkJobs(self.session.sparkContext, self._send(program))

    def stream(self, data: Any) -> Stream[Any]:
        """Give a stream over an RDD, or over a DataFrame's rows as dicts."""
        if isinstance(data, self._sql.DataFrame):
            if repeated := [name for name in data.columns if data.columns.count(name) > 1]:
                raise UsageError(
                    f"The DataFrame has two columns named {repeated[0]!r}, and a dict can hold one."
                    "\nRename them first, as with toDF(...)."
                )
            name, rdd = "DataFrame", data.rdd.map(lambda row: row.asDict(recursive=True))
        elif isinstance(data, self._pyspark.RDD):
            name, rdd = "RDD", data
        else:
            raise UsageError(f"Expected an RDD or a DataFrame, not {data!r:.60}.")
        size = BATCH

        def in_lists(records: Iterator[Any]) -> Iterator[Any]:
            from itertools import islice

            records = iter(records)
            for number, batch in enumerate(iter(lambda: list(islice(records, size)), [])):
                yield 0, number, batch

        source = WaveOutput(rdd.mapPartitions(in_lists))
        blocks = [SparkBlock(source, partition, 0) for partition in range(rdd.getNumPartitions())]
        return native_stream(self, name, lambda: blocks)

    def read_hadoop(
        self,
        path: str,
        input_format: str,
        key_class: str,
        value_class: str,
        conf: Mapping[str, str] | None = None,
    ) -> Stream[tuple[Any, Any]]:
        """Give the (key, value) pairs of a Hadoop InputFormat of either API, named by class."""
        context = self.session.sparkContext
        read = context.hadoopFile if ".mapred." in input_format else context.newAPIHadoopFile
        try:
            rdd = read(os.fspath(path), input_format, key_class, value_class, conf=dict(conf or {}))
        except import_extra("py4j.protocol", "spark").Py4JJavaError as error:
            raise ReadError(f"Hadoop cannot read it: {error.java_exception}", file=path) from None
        return self.stream(rdd)

    def to_rdd(self, stream: Stream[Any]) -> Any:
        """Run the stream, and give its records as an RDD that is cached on the executors' disks."""

        rows: dict[WaveOutput, dict[int, Any]] = {}  # held until the job has ended, so kept cached

        def adopt(blocks: list[Input]) -> Any:
            code, unpack = self._send(None), entry(worker.records)
            classes = {token: cls for token, cls in known_classes().items() if _can_pickle(cls)}
            for block, count in blocks:
                block.source.exported = True
                rows.setdefault(block.source, {})[block.partition] = count

            def reading(counts: dict[int, Any]) -> Any:
                return lambda index, items: unpack(code.value, counts.get(index, 0), classes, items)

            parts = [source.rdd.mapPartitionsWithIndex(reading(n)) for source, n in rows.items()]
            context = self.session.sparkContext
            return context.union(parts) if parts else context.emptyRDD()

        return export(stream, self, "to_rdd", adopt)

    def to_dataframe(
        self, stream: Stream[Any], schema: Any = None, *, columns: Sequence[str] | None = None
    ) -> Any:
        """Like `to_rdd`. `schema` is Spark's; without it, types are found as for Parquet.

        Spark's own inference would turn 2**63 into null, and a number among strings into a string.
        """
        names, rdd = check_columns(columns), self.to_rdd(stream)
        if schema is not None:
            return self.session.createDataFrame(rdd, schema)
        code, infer, convert = self._send(None), entry(worker.column_types), entry(worker.rows)
        found = rdd.mapPartitions(lambda records: infer(code.value, names, records)).collect()
        if not found:
            raise EmptyError("The stream is empty, so its columns are unknown.\nPass schema=.")
        common, types = common_schema(found), import_extra("pyspark.sql.pandas.types", "spark")
        rows = rdd.mapPartitions(lambda records: convert(code.value, names, common, records))
        return self.session.createDataFrame(rows, types.from_arrow_schema(common, True))

    def _send(self, program: Program | None) -> Any:
        return self.session.sparkContext.broadcast(make_bundle(program, private=self.private))

    def _active(self) -> Any:
        context = self._pyspark.SparkContext._active_spark_context  # noqa: SLF001
        return context and self._sql.SparkSession.builder.getOrCreate()

    def _would_attach(self) -> bool:
        submitted = "PYSPARK_GATEWAY_PORT" in os.environ  # spark-submit has chosen the master
        return bool(self._given or self._master or submitted or self._active())

    def _connect(self, stack: contextlib.ExitStack, private: bool) -> None:
        self._session = self._given or self._active()
        if self._session is None:
            self._session = self._start(stack, private)
            stack.callback(self._session.stop)
        elif self._master not in (None, theirs := self._session.sparkContext.master):
            raise EngineError(
                f"This process has a Spark session on {theirs}, and Spark allows only one.\n"
                f"Stop it, or close its engine, before using {self._master}."
            )
        if not private:
            self._everywhere(lambda: None)

    def _start(self, stack: contextlib.ExitStack, private: bool) -> Any:
        _check_java()
        config, variables = dict(self._config), {}
        if private:
            stack.callback((scratch := Scratch()).close)
            config = {
                "spark.master": f"local[{self._workers},3]",
                "spark.log.level": "OFF",
                "spark.local.dir": scratch.folder.path,
                "spark.driver.extraJavaOptions": f'-Djava.io.tmpdir="{scratch.folder.path}"',
                **_QUIET,
                **_ON_LOOPBACK,
                **config,
            }
            variables = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        elif self._master:
            config = {"spark.master": self._master, **_QUIET, **config}
            if self._master.startswith("spark://") and "," not in self._master:
                advice = "Start its master, or leave master= out for a private session."
                check_reachable("Spark", self._master, 7077, advice)
            variables = {"PYSPARK_PYTHON": os.environ.get("PYSPARK_PYTHON", sys.executable)}
        if self._pyspark.SparkContext._gateway is None:  # noqa: SLF001
            stack.callback(_stop_java, self._pyspark.SparkContext)
        try:
            with environment(**variables):
                return self._sql.SparkSession.builder.config(map=config).getOrCreate()
        except Exception as error:
            raise EngineError(
                f"Spark could not be started: {str(error)[:600]}\n"
                "Check that Java is version 17 or 21, and the settings in config=."
            ) from error

    def _everywhere(self, function: Callable[[], Any]) -> Iterable[Any]:
        """Spark cannot address its executors, so this runs a task for each of their cores."""
        context = self._session.sparkContext
        if context._jsc is None:  # noqa: SLF001
            raise EngineError("The Spark session has been stopped.\nMake a new one.")
        count = context.defaultParallelism
        job = Background(
            context, context.parallelize(range(count), count).map(lambda _: function()).collect
        )
        job.join(self._timeout)
        if job.is_alive():
            job.cancel()
            raise EngineError(
                f"The Spark cluster at {context.master} ran no task within {self._timeout} s.\n"
                "Check that it has workers with free cores and memory, or raise timeout=."
            )
        if job.error:
            advice = f"Set PYSPARK_PYTHON to a Python {context.pythonVer} on the executors."
            if found := re.search(r"different version[:( ]*(\d+)[., ]+(\d+)", str(job.error)):
                raise python_mismatch("Spark", f"{found[1]}.{found[2]}", advice) from None
            if "Cannot run program" in str(job.error):
                raise EngineError(f"The executors cannot run {context.pythonExec}.\n{advice}")
            raise failure(job.error) from job.error
        return list(job.result)

    def _slots(self) -> float:
        return float(self.session.sparkContext.defaultParallelism)

    def _free_slots(self) -> float:
        tracker = self.session.sparkContext.statusTracker()
        stages = filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))
        return max(0.0, self._slots() - sum(int(stage.numActiveTasks) for stage in stages))


def _can_pickle(cls: type) -> bool:
    try:
        import_extra("pyspark.cloudpickle", "spark").dumps(cls)
    except Exception:
        return False
    return True


def _stop_java(context_class: Any) -> None:
    """Stopping a session leaves its JVM, whose address and folders would bind the next one."""
    gateway = context_class._gateway  # noqa: SLF001
    if gateway and gateway.proc and not context_class._active_spark_context:  # noqa: SLF001
        context_class._gateway = context_class._jvm = None  # noqa: SLF001
        gateway.shutdown()
        gateway.proc.stdin.close()  # it exits at the end of its input
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.proc.wait(10)


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise EngineError(
            f"Spark needs Java, and there is none {where}.\nInstall Java 17 or 21 (on Debian: apt "
            'install default-jre-headless) or set JAVA_HOME. The "local" engine needs no Java.'
        )

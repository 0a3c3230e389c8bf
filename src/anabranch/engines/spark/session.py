"""Run a wave of tasks as one Spark job.

The functions given to Spark are closures that refer to nothing of ours, because the executors may
have no anabranch until the bundle is opened.
"""

import os
import pickle
import threading
import weakref
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.base.errors import EngineError, WorkerLostError
from anabranch.base.extras import import_extra
from anabranch.engines.spark import worker
from anabranch.shipping.bundle import entry
from anabranch.streams.engine import Done, Session, Task

_POLL = 0.005


class WaveOutput:
    """An RDD of (output, number, frame), with one partition for each task of a wave."""

    def __init__(self, rdd: Any) -> None:
        self.rdd, self.exported = rdd, False


class SparkBlock(NamedTuple):
    source: WaveOutput
    partition: int
    output: int


class Background(threading.Thread):
    """A Spark action that can be watched and cancelled."""

    def __init__(self, context: Any, action: Any) -> None:
        super().__init__(daemon=True)
        self._spark, self._action, self._group = context, action, f"anabranch-{os.urandom(8).hex()}"
        self.result: Any = None
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._spark.setJobGroup(self._group, "anabranch", interruptOnCancel=True)
            self.result = self._action()
        except Exception as error:
            self.error = error

    def cancel(self) -> None:
        self.join(0.3)
        for _ in range(100):  # the job may not have been submitted yet
            if not self.is_alive():
                return
            self._spark.cancelJobGroup(self._group)
            self.join(0.1)


def failure(error: Exception) -> EngineError:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith("\tat ")]
    summary = " ".join(lines)[:1500]
    if any(sign in summary for sign in ("exited unexpectedly", "ExecutorLostFailure")):
        return WorkerLostError(
            "A task's worker died on every attempt that Spark allows (a master of local[N] allows "
            "one; local[N,3] three).\nLook for os._exit, a crash in native code or a lack of "
            f"memory. Spark says: {summary[:400]}"
        )
    return EngineError(f"Spark could not finish a task: {summary}")


class SparkJobs(Session):
    def __init__(self, context: Any, code: Any) -> None:
        self._context, self._code = context, code
        self._cached: list[tuple[weakref.ref[WaveOutput], Any]] = []
        self._running: set[Background] = set()

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        self._uncache(everything=False)
        pyspark = import_extra("pyspark", "spark")
        # An accumulator brings each report as its task ends; an action would wait for them all.
        reports = self._context.accumulator({}, _merging(pyspark))
        code, enter = self._code, entry(worker.task)
        rdd = self._routed(tasks).mapPartitions(lambda items: enter(code.value, reports, items))
        output = WaveOutput(rdd.persist(pyspark.StorageLevel.DISK_ONLY))
        self._cached.append((weakref.ref(output), rdd))
        # Counting in the JVM spares a second Python worker for each task.
        self._running.add(job := Background(self._context, rdd._jrdd.count))  # noqa: SLF001
        try:
            for index, task in enumerate(tasks):
                while (waiting := job.is_alive()) and index not in reports.value:
                    job.join(_POLL)
                if not waiting and index not in reports.value:
                    raise failure(job.error or EngineError("a report is missing")) from job.error
                blocks = [SparkBlock(output, index, number) for number in range(task.outputs)]
                yield Done(reports.value.pop(index), blocks)
        finally:
            job.cancel()
            self._running.discard(job)
            reports.value.clear()

    def _routed(self, tasks: Sequence[Task]) -> Any:
        """Give an RDD with a partition for each task: its description, then its inputs in order."""
        works = [
            ((index, worker.WORK, 0), (task.work, len(task.inputs), task.outputs))
            for index, task in enumerate(tasks)
        ]
        routes: dict[WaveOutput, dict[int, dict[int, list[tuple[int, int]]]]] = defaultdict(dict)
        for index, task in enumerate(tasks):
            for position, (source, partition, output) in enumerate(task.inputs):
                readers = routes[source].setdefault(partition, {}).setdefault(output, [])
                readers.append((index, position))
        if not routes:
            return self._context.parallelize(works, len(works))

        def route(table: Any, extra: Any) -> Any:
            def send(partition: int, items: Any) -> Iterator[Any]:
                if partition == 0:
                    yield from extra
                for output, number, frame in items if partition in table else ():
                    for index, position in table[partition].get(output, ()):
                        yield (index, position, number), frame

            return send

        sent = [
            source.rdd.mapPartitionsWithIndex(route(table, [] if number else works))
            for number, (source, table) in enumerate(routes.items())
        ]
        whole = sent[0] if len(sent) == 1 else self._context.union(sent)
        return whole.repartitionAndSortWithinPartitions(len(tasks), lambda key: key[0])

    def read(self, block: SparkBlock) -> Iterator[Any]:
        source, partition, wanted = block
        try:
            frames = self._context.runJob(
                source.rdd, lambda items: [f for out, _, f in items if out == wanted], [partition]
            )
        except import_extra("py4j.protocol", "spark").Py4JError as error:
            raise failure(error) from error
        return map(pickle.loads, frames)

    def close(self, *, interrupted: bool) -> None:
        for job in list(self._running):
            job.cancel()
        self._uncache(everything=True)
        self._code.unpersist()

    def _uncache(self, *, everything: bool) -> None:
        kept = []
        for reference, rdd in self._cached:
            output = reference()
            if output is None or (everything and not output.exported):
                rdd.unpersist()
            else:
                kept.append((reference, rdd))
        self._cached = kept


def _merging(pyspark: Any) -> Any:
    class Merging(pyspark.AccumulatorParam):  # type: ignore[misc]
        def zero(self, value: Any) -> dict[int, Any]:
            return {}

        def addInPlace(self, reports: dict[int, Any], more: dict[int, Any]) -> dict[int, Any]:
            reports.update(more)
            return reports

    return Merging()

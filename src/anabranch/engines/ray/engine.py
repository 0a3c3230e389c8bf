"""Each task is a Ray task, and each of its blocks an object, so that Ray runs it near its input."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import EngineError, UsageError, WorkerLostError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import PathLike
from anabranch.connectors.rows import check_columns
from anabranch.engines.ray import connection, worker
from anabranch.engines.ray.catalog import ObjectCatalog
from anabranch.engines.ray.held import held
from anabranch.engines.remote.blocks import frames_in
from anabranch.engines.remote.engine import RemoteEngine
from anabranch.engines.remote.tables import common_schema
from anabranch.shipping.bundle import entry, make_bundle
from anabranch.streams.collection import Catalog
from anabranch.streams.engine import Done, Session, Task
from anabranch.streams.natives import export, native_stream
from anabranch.streams.planning.stages import Input
from anabranch.streams.stream import Stream
from anabranch.streams.tasks.program import Program

_GRACE = 0.2
"""Seconds that a cancelled task gets to finish, which is quicker than replacing its worker."""


class Ray(RemoteEngine):
    """Runs on the cluster at `address` or RAY_ADDRESS, or on the one this process has joined.

    With none of them, it starts a private Ray with `workers` CPUs on loopback.
    """

    name = "ray"
    capabilities = frozenset({"processes", "retries", "spills", "cancels"})
    tasks_per_worker = 2
    seconds_to_start, seconds_per_stage = 5.0, 0.02

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        retries: int = 2,
        shared_disk: bool | None = None,
        memory: int | str | None = None,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(workers, shared_disk, memory, storage, storage_options)
        require_count("retries", retries, 0)
        self._ray = connection.ray_module()
        self._address, self._retries = address or os.environ.get("RAY_ADDRESS") or None, retries

    def connect(self) -> None:
        """Start or attach now. Ray's own functions would start a Ray with its defaults."""
        if not self._ray.is_initialized():
            self.close()  # in case ray.shutdown() has ended our connection
        super().connect()

    def open(self, program: Program) -> Session:
        self.connect()
        return _RaySession(self._ray, self._task, self._send(program), self._retries)

    def catalog(self, *, named: bool) -> Catalog:
        in_files = named and (self.private or self.storage)
        return super().catalog(named=named) if in_files else ObjectCatalog(self)

    def stream(self, dataset: Any) -> Stream[dict[str, Any]]:
        """Give a stream of the rows of a Ray Dataset, which is computed for each run."""
        if not isinstance(dataset, import_extra("ray.data", "ray").Dataset):
            raise UsageError(f"Expected a ray.data.Dataset, not {dataset!r:.60}.")
        return native_stream(self, "Dataset", dataset.to_arrow_refs)

    def to_dataset(
        self, stream: Stream[Any], *, columns: Sequence[str] | None = None, schema: Any = None
    ) -> Any:
        """Run the stream, and give its records as a Dataset. The options are `sinks.parquet`'s."""
        ray, data = self._ray, import_extra("ray.data", "ray")
        names = check_columns(columns) or (schema.names if schema else None)

        def adopt(blocks: list[Input]) -> Any:
            self.connect()
            if not blocks:
                return data.from_arrow(schema.empty_table()) if schema else data.from_items([])
            code, convert = self._send(None), ray.remote(num_returns=2)(entry(worker.table))
            made = [convert.remote(code, *block, names, schema) for block in blocks]
            common = common_schema(ray.get([types for _, types in made]))
            widen = ray.remote(entry(worker.widen))
            return data.from_arrow_refs([widen.remote(code, table, common) for table, _ in made])

        return export(stream, self, "to_dataset", adopt)

    def _send(self, program: Program | None) -> Any:
        return self._ray.put(make_bundle(program, private=self.private))

    def _would_attach(self) -> bool:
        return bool(self._address) or (self._ray.is_initialized() and not connection.is_private())

    def _connect(self, stack: contextlib.ExitStack, private: bool) -> None:
        stack.enter_context(connection.connected(self._address, self._workers))
        enter = entry(worker.task)

        def anabranch_task(*arguments: Any) -> Iterator[Any]:  # Ray must see a generator
            yield from enter(*arguments)

        self._task = self._ray.remote(anabranch_task)

    def _everywhere(self, function: Callable[[], Any]) -> Iterable[Any]:
        on = import_extra("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
        probe = self._ray.remote(num_cpus=0)(function)
        machines = [machine["NodeID"] for machine in self._ray.nodes() if machine["Alive"]]
        asked = [probe.options(scheduling_strategy=on(machine, soft=True)) for machine in machines]
        return list(self._ray.get([task.remote() for task in asked]))

    def _slots(self) -> float:
        return float(self._ray.cluster_resources().get("CPU", 0))

    def _free_slots(self) -> float:
        return float(self._ray.available_resources().get("CPU", 0))


class _RaySession(Session):
    def __init__(self, ray: Any, task: Any, code: Any, retries: int) -> None:
        self._ray, self._task, self._code, self._retries = ray, task, code, retries
        self._collections = ray.put({key: list(blocks) for key, blocks in held.items()})
        self._running: set[Any] = set()

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        pending = [self._submit(task) for task in tasks][::-1]
        self._running.update(references[0] for references in pending)
        try:
            while pending:
                report = self._get(pending[-1][0])
                self._running.discard(pending[-1][0])
                yield Done(report, pending.pop()[1:])
        finally:
            self._cancel([references[0] for references in pending])

    def _submit(self, task: Task) -> list[Any]:
        call = self._task.options(num_returns=task.outputs + 1, max_retries=self._retries)
        return list(
            call.remote(self._code, self._collections, task.work, task.outputs, *task.inputs)
        )

    def read(self, block: Any) -> Iterator[Any]:
        return frames_in(self._get(block))

    def close(self, *, interrupted: bool) -> None:
        self._cancel(list(self._running))
        self._code = self._collections = None

    def _cancel(self, reports: list[Any]) -> None:
        reports = [report for report in reports if report in self._running]
        if reports and self._ray.is_initialized():
            self._running.difference_update(reports)
            options = {"num_returns": len(reports), "timeout": _GRACE, "fetch_local": False}
            for report in self._ray.wait(reports, **options)[1]:
                self._ray.cancel(report, force=True)

    def _get(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        if not self._ray.is_initialized():
            raise EngineError("The connection to Ray was closed while a job was running.")
        try:
            return self._ray.get(reference)
        except (errors.WorkerCrashedError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
            raise WorkerLostError(
                f"A task's worker died on each of {self._retries + 1} attempts.\n"
                "Look for os._exit, a crash in native code or a lack of memory in Ray's logs."
            ) from error
        except errors.RayError as error:
            raise EngineError(f"Ray could not finish a task: {error}") from error

"""Each task is a future, and so is each of its blocks, so that a reducer fetches only its own."""

import contextlib
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from anabranch.base.errors import EngineError, UsageError, WorkerLostError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import PathLike
from anabranch.base.system.scratch import Scratch
from anabranch.engines.dask import worker
from anabranch.engines.remote.blocks import frames_in
from anabranch.engines.remote.engine import RemoteEngine, check_reachable, python_mismatch
from anabranch.engines.remote.private import start_private
from anabranch.shipping.bundle import entry, make_bundle
from anabranch.streams.engine import Done, Session, Task
from anabranch.streams.natives import export, native_stream
from anabranch.streams.planning.stages import Input
from anabranch.streams.stream import Stream
from anabranch.streams.tasks.program import Program


class Dask(RemoteEngine):
    """Runs on `client`, at the scheduler's `address`, or on this process's current client.

    With none of them, it starts a private cluster of `workers` processes on loopback.
    """

    name = "dask"
    capabilities = frozenset({"processes", "retries", "spills"})
    tasks_per_worker = 2
    seconds_to_start, seconds_per_stage = 3.0, 0.05

    def __init__(
        self,
        client: Any = None,
        *,
        address: str | None = None,
        workers: int | None = None,
        shared_disk: bool | None = None,
        memory: int | str | None = None,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(workers, shared_disk, memory, storage, storage_options)
        self._distributed = import_extra("distributed", "dask")
        if client is not None and not isinstance(client, self._distributed.Client):
            raise UsageError(
                f"client must be a distributed.Client, not {client!r:.60}.\n"
                "For a scheduler's address, pass address=."
            )
        self._given, self._address = client, address
        self._client: Any = None

    @property
    def client(self) -> Any:
        """The `distributed.Client` in use."""
        self.connect()
        if self._client.status != "running":
            raise EngineError(
                f"The Dask client is {self._client.status}.\n"
                "Check that its scheduler is running, and make a new client and engine."
            )
        return self._client

    def open(self, program: Program) -> Session:
        return _DaskSession(self, self._send(program))

    def stream(self, bag: Any) -> Stream[Any]:
        """Give a stream over a Dask bag, which is computed on this cluster for each run."""
        if not isinstance(bag, import_extra("dask.bag", "dask").Bag):
            raise UsageError(
                f"Expected a Dask bag, not {bag!r:.60}.\nFor a DataFrame use to_bag()."
            )
        lists = bag.map_partitions(list)
        return native_stream(self, "Bag", lambda: self.client.compute(lists.to_delayed()))

    def to_bag(self, stream: Stream[Any]) -> Any:
        """Run the stream, and give its records as a bag in the workers' memory."""
        bags = import_extra("dask.bag", "dask")

        def adopt(blocks: list[Input]) -> Any:
            code, unpack = self._send(None), entry(worker.records)
            name = f"anabranch_bag-{os.urandom(8).hex()}"
            parts = {
                (name, index): self.client.submit(unpack, code, *block, key=(name, index))
                for index, block in enumerate(blocks)
            }
            return bags.Bag(parts, name, len(parts)) if parts else bags.from_sequence([])

        return export(stream, self, "to_bag", adopt)

    def _send(self, program: Program | None) -> Any:
        """Send the bundle as a task's result. Scattered data would be lost with its workers."""
        with _large_graphs():
            code = list(make_bundle(program, private=self.private))
            return self.client.submit(tuple, code, key=f"anabranch_program-{os.urandom(8).hex()}")

    def _would_attach(self) -> bool:
        return bool(self._given or self._configured_address() or self._current_client())

    def _configured_address(self) -> str | None:
        return self._address or import_extra("dask", "dask").config.get("scheduler-address", None)

    def _current_client(self) -> Any:
        with contextlib.suppress(ValueError):
            return None if self._address else self._distributed.default_client()
        return None

    def _connect(self, stack: contextlib.ExitStack, private: bool) -> None:
        self._client = self._given or self._current_client()
        if self._client is None:
            address = self._configured_address()
            if address:
                advice = "Start its scheduler, or leave the address out for a private cluster."
                check_reachable("Dask", address, 8786, advice)
            else:
                stack.callback((scratch := Scratch()).close)
                variables = {
                    "DASK_TEMPORARY_DIRECTORY": scratch.folder.path,
                    # Its scheduler unpickles the functions of the user's own bags.
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                }
                address = start_private(stack, "Dask", _start, (self._workers,), variables)
            try:
                client = self._distributed.Client(address, timeout=10, set_as_default=False)
            except OSError as error:
                raise EngineError(f"{address} does not answer as a Dask scheduler.") from error
            self._client = stack.enter_context(contextlib.closing(client))
        if not private and self._client.status == "running":
            self._check_python()

    def _check_python(self) -> None:
        versions = self._client.get_versions()
        for process in (versions["scheduler"], *versions["workers"].values()):
            theirs = process["host"]["python"].split(".")[:2]
            if tuple(map(int, theirs)) != sys.version_info[:2]:
                advice = "Start the cluster and this program with the same version."
                raise python_mismatch("Dask", ".".join(theirs), advice)

    def _everywhere(self, function: Callable[[], Any]) -> Iterable[Any]:
        return list(self.client.run(function).values())

    def _slots(self) -> float:
        return float(sum(self.client.nthreads().values()))

    def _free_slots(self) -> float:
        return max(0.0, self._slots() - sum(map(len, self.client.processing().values())))


def _start(workers: int) -> tuple[str, object]:
    # By default, a worker that is down 15 s after one of its deaths is closed for good, even if
    # it came back meanwhile. With all of them closed, a job would wait for ever.
    import_extra("dask", "dask").config.set({"distributed.deploy.lost-worker-timeout": "3650d"})
    cluster = import_extra("distributed", "dask").LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    return cluster.scheduler_address, cluster


@contextlib.contextmanager
def _large_graphs() -> Iterator[None]:
    """Hide Dask's advice to scatter a large argument, which would be lost with its worker."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


class _DaskSession(Session):
    def __init__(self, engine: Dask, code: Any) -> None:
        self._engine, self._client, self._code = engine, engine.client, code
        self._enter = entry(worker.task)

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        with _large_graphs():
            pending = [self._submit(task) for task in tasks][::-1]
        try:
            while pending:
                report = self._result(pending[-1][0])
                yield Done(report, pending.pop()[1:])
        finally:
            if pending and self._client.status == "running":
                self._client.cancel([future for futures in pending for future in futures])

    def _submit(self, task: Task) -> list[Any]:
        """Give futures of the report and of each block. The whole is freed once they are done."""
        arguments = (self._code, task.work, task.outputs, *task.inputs)
        whole = self._client.submit(self._enter, *arguments, pure=False)
        count = task.outputs + 1
        return list(self._client.map(operator.getitem, [whole] * count, range(count), priority=1))

    def read(self, block: Any) -> Iterator[Any]:
        return frames_in(self._result(block))

    def close(self, *, interrupted: bool) -> None:
        self._code = None
        if interrupted and self._engine.private:  # Dask has no other way to stop a running task
            self._engine.close()

    def _result(self, future: Any) -> Any:
        distributed = import_extra("distributed", "dask")
        try:
            return future.result()
        except distributed.KilledWorker as error:
            raise WorkerLostError(
                f"A task's worker died on each of {error.allowed_failures + 1} attempts.\n"
                "Look for os._exit, a crash in native code or a lack of memory in their logs."
            ) from error
        except (distributed.CancelledError, OSError) as error:
            raise EngineError(f"Dask could not finish a task: {error!r}") from error

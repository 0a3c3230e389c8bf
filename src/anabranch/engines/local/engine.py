"""Schedule tasks on worker processes: a thread for each worker takes them from one queue."""

import contextlib
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.base.checks import require_count
from anabranch.base.errors import EngineError, WorkerLostError
from anabranch.base.system.locations import PathLike
from anabranch.base.system.processes import Child, ProcessEnvironment, cores
from anabranch.base.system.scratch import Scratch
from anabranch.engines.local import pool
from anabranch.engines.local.blocks import FileBlock
from anabranch.engines.local.worker import JobSetup, Request
from anabranch.streams.engine import Done, Engine, Offer, Session, Task
from anabranch.streams.tasks.program import Program

_GRACE = 0.1
"""Seconds that a cancelled task gets to finish, which is quicker than replacing its worker."""


class Local(Engine):
    """Worker processes on this machine, by default one for each core.

    They start on demand and stay warm between jobs. A task whose worker dies is run again, up to
    `retries` times. `memory` is each worker's budget; blocks and spills go to TMPDIR.
    """

    name = "local"
    capabilities = frozenset({"processes", "retries", "spills", "cancels"})

    def __init__(
        self,
        workers: int | None = None,
        *,
        memory: int | str | None = None,
        retries: int = 2,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(memory=memory, storage=storage, storage_options=storage_options)
        if workers is not None:
            require_count("workers", workers, 1)
        require_count("retries", retries, 0)
        self.workers, self.retries = workers or cores(), retries

    def parallelism(self) -> int:
        return self.workers

    def offer(self) -> Offer:
        return Offer(self.workers, 0 if pool.is_warm() else 0.1, 0.005)

    def open(self, program: Program) -> Session:
        pool.retire_if_stale()
        return _LocalSession(self, JobSetup(program, ProcessEnvironment.now()))

    def close(self) -> None:
        """Stop the idle workers."""
        pool.retire()


class _AttemptFile:
    """An attempt's file, which is removed when the last of its blocks is dropped."""

    def __init__(self, path: str) -> None:
        self.path = path
        weakref.finalize(self, _remove, os.getpid(), path)


def _remove(owner: int, path: str) -> None:
    if owner == os.getpid():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class _LocalBlock(NamedTuple):
    block: FileBlock
    file: _AttemptFile


class _QueuedTask:
    """A task on its way through the queue."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.outcome: Done | BaseException | None = None
        self.finished = threading.Event()
        self.cancelled = False
        self.worker: Child | None = None


class _LocalSession(Session):
    def __init__(self, engine: Local, setup: JobSetup) -> None:
        self._engine, self._setup = engine, setup
        self._scratch = Scratch()
        self._numbers = itertools.count()
        self._queue: queue.SimpleQueue[_QueuedTask | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._open: set[_QueuedTask] = set()
        self._workers: list[Child] = []

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        pending = [_QueuedTask(task) for task in tasks]
        self._open.update(pending)
        for queued in pending:
            self._queue.put(queued)
        while len(self._threads) < min(len(tasks), self._engine.workers):
            self._threads.append(threading.Thread(target=self._serve, daemon=True))
            self._threads[-1].start()
        pending.reverse()
        try:
            while pending:
                pending[-1].finished.wait()
                self._open.discard(queued := pending.pop())
                outcome, queued.outcome = queued.outcome, None
                if not isinstance(outcome, Done):
                    assert outcome is not None
                    raise outcome
                yield outcome
        finally:
            self._cancel(pending)

    def read(self, block: _LocalBlock) -> Iterator[Any]:
        yield from block.block.frames()

    def close(self, *, interrupted: bool) -> None:
        try:
            self._cancel(list(self._open))
            for _ in self._threads:
                self._queue.put(None)
            for thread in self._threads:
                thread.join()
            if not interrupted:  # else what finished tasks started must go too
                pool.give_back(alive := [worker for worker in self._workers if worker.alive])
                self._workers = [worker for worker in self._workers if worker not in alive]
        finally:
            for worker in self._workers[:]:
                worker.close()
            self._scratch.close()

    def _cancel(self, pending: list[_QueuedTask]) -> None:
        with self._lock:
            for queued in pending:
                queued.cancelled = True
        deadline = time.monotonic() + _GRACE
        for queued in pending:
            if queued.worker and not queued.finished.wait(max(0, deadline - time.monotonic())):
                with self._lock:
                    if queued.worker:
                        queued.worker.kill()
        self._open.difference_update(pending)

    def _serve(self) -> None:
        worker = None
        while queued := self._queue.get():
            try:
                worker, queued.outcome = self._run(queued, worker)
            except BaseException as error:
                worker, queued.outcome = None, error
            queued.finished.set()
            del queued

    def _run(self, queued: _QueuedTask, worker: Child | None) -> tuple[Child | None, Any]:
        task = queued.task
        ends: list[str] = []  # how each attempt's worker died
        while not queued.cancelled and len(ends) <= self._engine.retries:
            setup = None
            if worker is None or not worker.alive:
                worker, setup = pool.borrow(), self._setup
                self._workers.append(worker)
            file = _AttemptFile((self._scratch.folder / f"block-{next(self._numbers)}").path)
            inputs = [block.block for block in task.inputs]
            with self._lock:
                if queued.cancelled:
                    return (None if setup else worker), None
                queued.worker = worker
            try:
                answer = worker.ask(Request(setup, task.work, inputs, task.outputs, file.path))
            except EOFError:
                answer = None
            with self._lock:
                queued.worker = None
            if isinstance(answer, OSError):
                return worker, EngineError(
                    f"Temporary files in {self._scratch.folder} failed: {answer}\n"
                    "If that disk is full, set TMPDIR to a folder on a larger one."
                )
            if answer is not None:
                report, outputs = answer
                blocks = [_LocalBlock(FileBlock(file.path, offsets), file) for offsets in outputs]
                return worker, Done(report, blocks)
            self._workers.remove(worker)
            ends.append(worker.close())
            worker = None
        return worker, WorkerLostError(
            f"A task's worker died on each of {len(ends)} attempts ({', '.join(ends)}).\n"
            "Look for os._exit or a crash in native code. SIGKILL often means that the machine ran "
            "out of memory: try fewer workers, or a lower memory=."
        )

"""Make the calls of one `map_async` step: so many at a time, with its timeout and its retries."""

import asyncio
import inspect
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from anabranch.base import retrying
from anabranch.base.background import in_background
from anabranch.base.errors import TimedOutError, UnavailableError
from anabranch.base.system.log_sources import logging_as
from anabranch.streams.plan import MapAsyncStep
from anabranch.streams.tasks.context import FailedCall

_THREADS_PER_CALL = 4
"""A blocking call that has timed out keeps its thread. This limits how many can pile up."""
_IDLE_SECONDS = 10


class AsyncCalls:
    def __init__(self, step: MapAsyncStep, *, waits_out_outages: bool) -> None:
        """With `waits_out_outages`, `ab.UnavailableError` is retried without a limit."""
        self._step, self._waits_out_outages = step, waits_out_outages
        self._is_async = inspect.iscoroutinefunction(step.function)
        self._threads = _Threads(_THREADS_PER_CALL * step.concurrency)
        self._waiting: deque[_Group] = deque()
        self._callers = 0
        self.outage: str | None = None
        """Why calls are waiting for the service, if they are."""

    def submit(self, records: list[Any]) -> Future[list[Any]]:
        """Give each record's result, or a `FailedCall`. Without `on_error`, the list ends at the
        first failure. Cancelling it leaves out the calls that have not begun."""
        return in_background(self._call_all(records))

    async def _call_all(self, records: list[Any]) -> list[Any]:
        if not records:
            return []
        self._waiting.append(group := _Group(records))
        for _ in range(min(len(records), self._step.concurrency - self._callers)):
            self._callers += 1
            with logging_as(f"step {self._step.label.text}"):  # a task keeps its first context
                task = asyncio.ensure_future(self._keep_calling())
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        return await group.results

    async def _keep_calling(self) -> None:
        while self._waiting:
            group = self._waiting[0]
            if group.results.done() or (index := group.take()) is None:
                self._waiting.popleft()
                continue
            result = await self._call(group.records[index], group)
            group.finish(index, result, ends_it=type(result) is FailedCall and self._fails_job)
        self._callers -= 1

    @property
    def _fails_job(self) -> bool:
        return self._step.on_error is None

    async def _call(self, record: Any, group: "_Group") -> Any:
        failures = 0
        while True:
            try:
                result = await self._attempt(record)
            except BaseException as error:  # the function's own CancelledError or SystemExit too
                if self._waits_out_outages and isinstance(error, UnavailableError):
                    self.outage, pause = str(error) or "unavailable", retrying.CONNECTOR.first
                elif (failures := failures + 1) <= self._step.retries:
                    pause = retrying.EFFECT.pause(failures)
                else:
                    self.outage = None
                    return FailedCall(record, _as_exception(error))
                await asyncio.sleep(pause)
                if group.results.done():
                    return None
            else:
                self.outage = None
                return result

    async def _attempt(self, record: Any) -> Any:
        function, limit = self._step.function, asyncio.timeout(self._step.timeout)
        try:
            async with limit:
                if self._is_async:
                    return await function(record)
                result, error = await asyncio.wrap_future(self._threads.run(function, record))
                if error is not None:
                    raise error
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if limit.expired():
                raise TimedOutError(
                    f"The call took more than timeout={self._step.timeout:g} seconds."
                ) from None
            raise


_tasks: set[asyncio.Future[None]] = set()
"""The loop itself holds its tasks only weakly."""


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"The function raised {error!r}.")
    wrapped.__cause__ = error
    return wrapped


class _Group:
    """Records that were submitted together."""

    def __init__(self, records: list[Any]) -> None:
        self.records, self._found = records, [None] * len(records)
        self.results: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._taken, self._running, self._end = 0, 0, len(records)

    def take(self) -> int | None:
        if self._taken >= self._end:
            return None
        self._taken, self._running = self._taken + 1, self._running + 1
        return self._taken - 1

    def finish(self, index: int, result: Any, *, ends_it: bool) -> None:
        self._found[index], self._running = result, self._running - 1
        if ends_it:
            self._end = min(self._end, index + 1)
        if not self._running and self._taken >= self._end and not self.results.done():
            self.results.set_result(self._found[: self._end])


class _Threads:
    """Unlike those of `ThreadPoolExecutor`, these do not keep the process from exiting."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._threads = self._unfinished = 0
        self._calls: queue.SimpleQueue[tuple[Future[Any], Any, Any]] = queue.SimpleQueue()

    def run(self, function: Callable[[Any], Any], record: Any) -> Future[Any]:
        """Give (result, error). A future could not hold a StopIteration as its own error."""
        future: Future[Any] = Future()
        with self._lock:
            context = copy_context()
            self._calls.put((future, lambda given: context.run(function, given), record))
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._most):
                threading.Thread(target=self._work, name="anabranch-call", daemon=True).start()
                self._threads += 1
        return future

    def _work(self) -> None:
        while True:
            try:
                future, function, record = self._calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((function(record), None))
                except BaseException as error:
                    future.set_result((None, error))
            with self._lock:
                self._unfinished -= 1

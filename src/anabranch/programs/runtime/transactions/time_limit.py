"""Run users' code in another thread, so that the turn can go on if the code never returns.

The turn waits meanwhile, so only one of the two runs. A thread that is given up gets an exception
at its next line of Python.
"""

import contextvars
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

_LOOK_SECONDS = 0.05


class GivenUp(BaseException):
    """Ends a thread that the turn no longer waits for."""


class Watch:
    """A lock that the working thread takes after each call, which counts as progress.

    The thread changes what the turn reads only while it holds the lock. Once the thread has been
    given up, taking the lock raises `GivenUp`.
    """

    def __init__(self) -> None:
        self._lock, self._is_given_up = threading.Lock(), False
        self.progress = 0

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._is_given_up:
            self._lock.release()
            raise GivenUp

    def __exit__(self, *exception: object) -> None:
        self.progress += 1
        self._lock.release()

    def give_up(self, progress: int) -> bool:
        with self._lock:
            self._is_given_up = self.progress == progress
        return self._is_given_up


class _Runner(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="anabranch transactions", daemon=True)
        self.work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        try:
            while self._run_next():
                pass
        except GivenUp:
            return

    def _run_next(self) -> bool:
        if (work := self.work.get()) is None:
            return False
        try:
            work()
        except BaseException as error:
            self.ended.put(error)
        else:
            self.ended.put(None)
        return True

    def end(self) -> None:
        self.work.put(None)
        ident: Any = self.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(GivenUp))


_idle: list[_Runner] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_watched(work: Callable[[Watch], None], seconds: float, alive: Callable[[], object]) -> bool:
    """Give False if the work made no progress for this long. `alive` is called while it waits."""
    try:
        runner = _idle.pop()
    except IndexError:
        runner = _Runner()
    watch, context = Watch(), contextvars.copy_context()
    runner.work.put(lambda: context.run(work, watch))
    try:
        has_ended, error = _wait(runner, watch, seconds, alive)
    except BaseException:  # such as Ctrl-C
        watch.give_up(watch.progress)
        runner.end()
        raise
    if has_ended:
        _idle.append(runner)
    else:
        runner.end()
    if error is not None:
        raise error
    return has_ended


def _wait(
    runner: _Runner, watch: Watch, seconds: float, alive: Callable[[], object]
) -> tuple[bool, BaseException | None]:
    """Time is counted in polls, so that a freeze of the whole process does not use up the limit."""
    seen, looks = 0, 0
    while True:
        try:
            return True, runner.ended.get(timeout=_LOOK_SECONDS)
        except queue.Empty:
            alive()
            seen, looks = watch.progress, looks + 1 if watch.progress == seen else 0
            if looks * _LOOK_SECONDS >= seconds and watch.give_up(seen):
                return False, None

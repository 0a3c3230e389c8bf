"""The warm workers of this process, shared by all local engines. A job borrows those it needs."""

import atexit
import contextlib
import os
import threading

from anabranch.base.system.processes import Child, cores
from anabranch.base.usercode import loaded_modules
from anabranch.engines.local.worker import LAST_REQUEST

_CLOSING_SECONDS = 10
_lock = threading.Lock()
_idle: list[Child] = []
_specs: dict[str, object] = {}


def is_warm() -> bool:
    return bool(_idle)


def borrow() -> Child:
    with _lock:
        while _idle:
            worker = _idle.pop()
            if worker.alive:
                return worker
            worker.close()
    return Child("anabranch.engines.local.worker", "serve")


def give_back(workers: list[Child]) -> None:
    """Keep all these workers warm. Close older idle ones while there are more than cores."""
    for worker in workers:
        with contextlib.suppress(EOFError):
            worker.tell(None)
    with _lock:
        _idle.extend(reversed(workers))
        while len(_idle) > max(cores(), len(workers)):
            _close(_idle.pop(0))


def retire_if_stale() -> None:
    """Close the idle workers if the client has reloaded a module: they may have the old one."""
    now = loaded_modules("__spec__")
    with _lock:
        stale = any(name in now and now[name] is not spec for name, spec in _specs.items())
        _specs.update(now)
    if stale:
        retire()


@atexit.register
def retire() -> None:
    with _lock:
        while _idle:
            _close(_idle.pop())


def _close(worker: Child) -> None:
    with contextlib.suppress(EOFError):
        worker.tell(LAST_REQUEST)
        worker.has_spoken(_CLOSING_SECONDS)
    worker.close()


def _leave_to_parent() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _idle.clear()


os.register_at_fork(after_in_child=_leave_to_parent)

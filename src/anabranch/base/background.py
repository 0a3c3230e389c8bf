"""One event loop for the process, in a thread of its own, on which users' async functions run.

It lasts as long as the process, so a client that one call opens can be used by the next.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process, since a thread does not survive a fork."""
_lock = threading.Lock()


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="anabranch-async", daemon=True).start()
    # A task may outlive its caller, so it gets none of that one's context variables.
    return Context().run(asyncio.run_coroutine_threadsafe, coroutine, _loops[os.getpid()])

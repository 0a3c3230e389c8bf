"""Run async effects on the process's one event loop, so that they can share a client.

A function that is seen to block that loop gets a loop for each attempt from then on. Programs may
rely on such attempts running side by side, and others must not wait behind them.
"""

import asyncio
import threading
import types
from collections.abc import Coroutine, Generator
from concurrent.futures import wait
from typing import Any

from anabranch.base.background import in_background
from anabranch.vats.scope import Scope

_BLOCKED_SECONDS = 2.0
_entering = threading.Lock()
_blocking: set[str] = set()
_in_step: list[tuple[str]] = []
"""The function whose code the loop is running now, if any."""


def run_async(coroutine: Coroutine[Any, Any, Any], function: str, scope: Scope) -> Any:
    running = None
    while function not in _blocking and running is None:
        with _entering:
            if function not in _blocking and _is_loop_free():
                running = in_background(_awaited(_in_scope(coroutine, function, scope)))
    return asyncio.run(coroutine) if running is None else running.result()


def _is_loop_free() -> bool:
    """Let earlier attempts take a few steps first, since one that has begun cannot change loops."""
    passed = in_background(_pass())
    if wait([passed], _BLOCKED_SECONDS / 10).done:
        return True
    step = _in_step[:]
    is_free = bool(wait([passed], _BLOCKED_SECONDS).done)
    if not is_free and step and any(now is step[0] for now in _in_step):
        _blocking.add(step[0][0])
    return is_free


async def _pass() -> None:
    for _ in range(3):
        await asyncio.sleep(0)


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


@types.coroutine
def _in_scope(
    coroutine: Coroutine[Any, Any, Any], function: str, scope: Scope
) -> Generator[Any, Any, Any]:
    """Await it, with the scope set only while it runs, since others share the loop's thread."""
    step: Any = coroutine.send
    given = None
    while True:
        _in_step.append((function,))
        try:
            with scope:
                awaited = step(given)
        except StopIteration as end:
            return end.value
        finally:
            _in_step.pop()
        try:
            step, given = coroutine.send, (yield awaited)
        except BaseException as error:
            step, given = coroutine.throw, error

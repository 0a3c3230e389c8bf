"""Await promises in one event loop. A packet's answers wake it once, and one timer watches all."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from anabranch.vats.core.pending import Pending, awaited_vat, is_settled
from anabranch.vats.references import caller_of

_CHECK_SECONDS = 0.25


class AsyncWaits:
    """`check(vat)` raises if that vat is stuck."""

    def __init__(self, check: Callable[[int], None], timed_out: Callable[[float], Any]) -> None:
        self.loop = asyncio.get_running_loop()
        self._check, self._timed_out = check, timed_out
        self._waits: dict[asyncio.Future[None], tuple[Pending, float, float]] = {}
        """For each wait: its promise, when it began, and its timeout."""
        self._arrived: deque[asyncio.Future[None]] = deque()
        self._woken = self._watching = False

    async def arrival(self, promise: Pending, seconds: float) -> None:
        future = self.loop.create_future()
        self._waits[future] = promise, self.loop.time(), seconds
        caller_of(promise).listen(promise, functools.partial(self._on_settled, future))
        if not self._watching:
            self._watching = True
            self.loop.call_later(_CHECK_SECONDS, self._watch)
        try:
            await future
        finally:
            del self._waits[future]

    def _on_settled(self, future: asyncio.Future[None], result: object) -> None:
        self._arrived.append(future)
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._woken = False
        while self._arrived:
            if not (future := self._arrived.popleft()).done():
                future.set_result(None)

    def _watch(self) -> None:
        now, stuck_error = self.loop.time(), functools.cache(self._stuck_error)
        for future, (promise, since, seconds) in self._waits.items():
            if now > since + _CHECK_SECONDS:
                error = stuck_error(awaited_vat(promise))
                if error is None and now > since + seconds:
                    error = self._timed_out(seconds)
                if error and not is_settled(promise) and not future.done():
                    future.set_exception(error)
        self._watching = bool(self._waits)
        if self._watching:
            self.loop.call_later(_CHECK_SECONDS, self._watch)

    def _stuck_error(self, vat: int) -> Exception | None:
        try:
            self._check(vat)
        except Exception as error:
            return error
        return None

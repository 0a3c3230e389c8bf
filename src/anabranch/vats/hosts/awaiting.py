"""Await promises in one event loop. A packet's answers wake it once, and one timer watches all."""

import asyncio
import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from anabranch.vats.core.pending import Pending, awaited_vat, is_settled
from anabranch.vats.references import caller_of

_CHECK = 0.25


class Awaiting:
    """`check(vat)` raises if waiting for that vat is in vain."""

    def __init__(self, check: Callable[[int], None], timed_out: Callable[[float], Any]) -> None:
        self.loop, self._check, self._timed_out = asyncio.get_running_loop(), check, timed_out
        self._waits: dict[asyncio.Future[None], tuple[Pending, float, float]] = {}
        self._arrived: deque[asyncio.Future[None]] = deque()
        self._woken = self._watching = False

    async def arrival(self, promise: Pending, seconds: float = math.inf) -> None:
        future = self.loop.create_future()
        self._waits[future] = promise, self.loop.time(), seconds
        caller_of(promise).listen(promise, functools.partial(self._announce, future))
        if not self._watching:
            self._watching = True
            self.loop.call_later(_CHECK, self._watch)
        try:
            await future
        finally:
            del self._waits[future]

    def _announce(self, future: asyncio.Future[None], result: object) -> None:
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
        now, trouble = self.loop.time(), functools.cache(self._trouble)
        for future, (promise, since, seconds) in self._waits.items():
            if now > since + _CHECK:
                error = trouble(awaited_vat(promise)) or (
                    now > since + seconds and self._timed_out(seconds)
                )
                if error and not is_settled(promise) and not future.done():
                    future.set_exception(error)
        self._watching = bool(self._waits)
        if self._watching:
            self.loop.call_later(_CHECK, self._watch)

    def _trouble(self, vat: int) -> Exception | None:
        try:
            self._check(vat)
        except Exception as error:
            return error
        return None

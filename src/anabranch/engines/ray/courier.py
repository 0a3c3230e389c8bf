"""Carry packets to one actor, without blocking. One call is on its way at a time, which keeps their
order, and lets those that gather behind it share the next."""

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from anabranch.base.sizes import MB
from anabranch.engines.ray.connection import ray_module
from anabranch.vats.core.messages import Packet

_BACKLOG = 32 * MB
"""Beyond this, what waits for a stalled peer is mostly repeats, and more is dropped."""


class Courier:
    """What a failed call carried is lost, and `failed` hears of it."""

    def __init__(self, actor: Any, failed: Callable[[Exception], None] | None = None) -> None:
        self._actor, self._failed = actor, failed
        self._waiting: list[Any] = []
        self._bytes, self._closed = 0, False
        self._news = threading.Condition(threading.Lock())
        threading.Thread(target=self._carry, name="anabranch-courier", daemon=True).start()

    def send(self, item: object) -> None:
        with self._news:
            if type(item) is Packet:
                if self._bytes > _BACKLOG:
                    return
                self._bytes += 100 + len(item.data)
            self._waiting.append(item)
            self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify()

    def _carry(self) -> None:
        ray = ray_module()
        while True:
            with self._news:
                self._news.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                items, self._waiting, self._bytes = self._waiting, [], 0
            try:
                ray.get(self._actor.take.remote(pickle.dumps(items, 5)))
            except Exception as error:
                if self._failed:
                    self._failed(error)
                time.sleep(0.1)

"""Carry packets to one actor, without blocking. One call is on its way at a time, which keeps their
order, and lets those that gather behind it share the next."""

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from anabranch.base import retrying
from anabranch.base.sizes import MB
from anabranch.engines.ray.connection import ray_module
from anabranch.vats.core.messages import Packet

_BACKLOG = 32 * MB
"""Beyond this, what waits for a stalled peer is mostly repeats, and more is dropped."""


class PacketSender:
    """What a failed call carried is lost, and `failed` hears of it."""

    def __init__(self, actor: Any, failed: Callable[[Exception], None] | None = None) -> None:
        self._actor, self._failed = actor, failed
        self._waiting: list[Any] = []
        self._bytes = self._loads = 0
        self._closed = self._held = False
        self._lock = threading.Lock()
        self._news, self._ready = threading.Condition(self._lock), threading.Condition(self._lock)
        threading.Thread(target=self._carry, name="anabranch-courier", daemon=True).start()

    def send(self, item: object) -> None:
        with self._lock:
            if type(item) is Packet:
                if self._bytes > _BACKLOG:
                    return
                self._bytes += 100 + len(item.data)
            self._waiting.append(item)
            (self._ready if self._held else self._news).notify()

    def hold(self) -> None:
        """Keep what is sent for `hand_over`, whose caller is about to call the actor anyway."""
        self._held = True

    def hand_over(self, seconds: float) -> bytes:
        with self._lock:
            self._ready.wait_for(lambda: self._waiting, seconds)
            self._held, load = False, self._load()
        return pickle.dumps(load, 5)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._news.notify()

    def _load(self) -> tuple[int, list[Any]]:
        """Loads that go two ways may overtake each other, so the owner's are numbered."""
        items, self._waiting, self._bytes = self._waiting, [], 0
        self._loads += bool(self._failed)
        return self._loads, items

    def _carry(self) -> None:
        ray = ray_module()
        while True:
            with self._lock:
                self._news.wait_for(lambda: self._closed or (self._waiting and not self._held))
                if self._closed:
                    return
                load = self._load()
            try:
                ray.get(self._actor.take.remote(pickle.dumps(load, 5)))
            except Exception as error:
                if self._failed:
                    self._failed(error)
                time.sleep(retrying.HOST.first)

"""Send packets to one actor, without blocking.

One call is under way at a time. That keeps the packets in order, and those that are sent meanwhile
share the next call as a batch.
"""

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from anabranch.base import retrying
from anabranch.base.sizes import MB
from anabranch.engines.ray.connection import ray_module
from anabranch.vats.core.messages import Packet

UNNUMBERED = 0
_MAX_BACKLOG = 32 * MB
"""Beyond this, what waits for a stalled peer is mostly repeats, and more is dropped."""
_PACKET_OVERHEAD = 100


class PacketSender:
    """The batch of a failed call is lost, and `on_failure` gets the error.

    The owner's batches go by `deliver` or by `poll`, and could overtake each other, so they are
    `numbered`. The actor waits for each number, so after a failure the owner must replace it.
    """

    def __init__(
        self,
        actor: Any,
        *,
        numbered: bool = False,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self._actor, self._numbered, self._on_failure = actor, numbered, on_failure
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._batch_number = UNNUMBERED
        self._closed = self._held = False
        self._lock = threading.Lock()
        self._wake_thread = threading.Condition(self._lock)
        self._wake_holder = threading.Condition(self._lock)
        threading.Thread(target=self._run, name="anabranch-sender", daemon=True).start()

    def send(self, item: object) -> None:
        with self._lock:
            if type(item) is Packet:
                if self._waiting_bytes > _MAX_BACKLOG:
                    return
                self._waiting_bytes += _PACKET_OVERHEAD + len(item.data)
            self._waiting.append(item)
            (self._wake_holder if self._held else self._wake_thread).notify()

    def hold(self) -> None:
        """Keep what is sent for `take_held`, whose caller is about to call the actor anyway."""
        self._held = True

    def take_held(self, seconds: float) -> bytes:
        """Wait that long at most for something to send. Give the batch, and stop holding."""
        with self._lock:
            self._wake_holder.wait_for(lambda: self._waiting, seconds)
            self._held = False
            batch = self._take_batch()
        return pickle.dumps(batch, 5)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake_thread.notify()

    def _take_batch(self) -> tuple[int, list[Any]]:
        items = self._waiting
        self._waiting, self._waiting_bytes = [], 0
        if self._numbered:
            self._batch_number += 1
        return self._batch_number, items

    def _has_work(self) -> bool:
        return self._closed or (bool(self._waiting) and not self._held)

    def _run(self) -> None:
        ray = ray_module()
        while True:
            with self._lock:
                self._wake_thread.wait_for(self._has_work)
                if self._closed:
                    return
                batch = self._take_batch()
            try:
                ray.get(self._actor.deliver.remote(pickle.dumps(batch, 5)))
            except Exception as error:
                if self._on_failure:
                    self._on_failure(error)
                time.sleep(retrying.HOST.first)

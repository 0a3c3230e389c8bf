"""The waiting part of a `Fleet` whose own threads hand packets to the client."""

import threading


class Waking:
    def __init__(self) -> None:
        self._woken = threading.Event()

    def wait_for_work(self, seconds: float) -> None:
        self._woken.wait(seconds)

    def step(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

"""The waiting part of a `Fleet` whose own threads hand packets to the client."""

import threading


class Waking:
    def __init__(self) -> None:
        self._stirred = threading.Event()

    def doze(self, seconds: float) -> None:
        self._stirred.wait(seconds)

    def step(self, seconds: float) -> None:
        self._stirred.wait(seconds)
        self._stirred.clear()

    def wake(self) -> None:
        self._stirred.set()

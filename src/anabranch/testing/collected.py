"""A sink for tests of workflows."""

import pickle
from collections.abc import Sequence
from typing import Any

from anabranch.base import stored
from anabranch.connectors.sink import Appender


class Collected(Appender[Any]):
    """Keeps what a job writes in `records`, exactly once. It works where the job runs in this
    process: in the simulator, or with `hosts=0`."""

    def __init__(self) -> None:
        self.records: list[Any] = []
        self._taken: dict[tuple[int, int], list[bytes]] = {}

    def __reduce__(self) -> Any:
        raise TypeError("it collects in memory, so it needs the Simulator or hosts=0")

    def encode(self, records: Sequence[Any], memo: None) -> tuple[bytes, None]:
        return stored.dumps(list(records)), None

    def append(self, writer: int, number: int, pieces: list[bytes], position: None) -> None:
        if (writer, number) not in self._taken:
            self._taken[writer, number] = pieces
            self.records += [record for piece in pieces for record in pickle.loads(piece)]
        assert self._taken[writer, number] == pieces, "a batch changed after it was committed"

"""The simulator's clock, its queue of events, and the faults that a seed chooses."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable

from anabranch.base.sizes import KB
from anabranch.vats.core.records import Clock, Limits

START = 1_800_000_000.0
"""2027-01-15, 08:00 UTC."""
_HIGHEST_RATES = {
    "lost": 0.2,
    "repeated": 0.2,
    "delayed": 0.2,
    "crashed": 0.04,
    "crashed in recovery": 0.3,
    "suspended": 0.02,
    "commit failed": 0.1,
    "commit in doubt": 0.1,
}


class World:
    """Each seed has its own mix of faults, since one that is always on hides what another finds."""

    def __init__(self, seed: int, faults: bool) -> None:
        self.random = random.Random(seed)
        self.ticks = 0.0
        self.clock = Clock(lambda: START + self.ticks, lambda: self.ticks)
        self.faults = faults
        self.struck: Counter[str] = Counter()
        self._rates = {
            name: worst * self.random.choice((0, 0.2, 1)) for name, worst in _HIGHEST_RATES.items()
        }
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def limits(self, once_seconds: float) -> Limits:
        """Give limits that are often tiny, so that a small test pages, evicts and compacts."""
        pick = self.random.choice
        return Limits(
            group_turns=pick((1, 3, 10, 1000)),
            careful_seconds=pick((0.001, 0.02, 1.0)),
            window_bytes=pick((1, 2 * KB, 1000 * KB)),
            resend_seconds=0.05,
            page=pick((1, 3, 1000)),
            resident_vats=pick((1, 3, 1000)),
            log_bytes=pick((0, KB, 32 * KB)),
            snapshot_part_bytes=pick((100, KB, 256 * KB)),
            effects=pick((1, 32)),
            once_seconds=once_seconds,
            client_calls=pick((4, 1000)),
            turn_seconds=pick((0, 1)),
            slice_records=pick((3, 100, 10**9)),
            shared_seconds=pick((0, 0, 1)),
            step_bytes=pick((8 * KB, 1000 * KB, 1000 * KB)),
        )

    def strikes(self, fault: str) -> bool:
        if self.faults and self.random.random() < self._rates[fault]:
            self.struck[fault] += 1
            return True
        return False

    def soon(self, action: Callable[[], object], mean_seconds: float) -> None:
        self.after(self.random.expovariate(1 / mean_seconds), action)

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.ticks + seconds, next(self._order), action))

    def next_event(self) -> float:
        return self._events[0][0] if self._events else float("inf")

    def step(self) -> None:
        self.ticks, _, action = heapq.heappop(self._events)
        action()

    def forget_events(self) -> None:
        self._events.clear()

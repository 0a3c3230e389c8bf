"""Carry messages between two peers exactly once and in order, over a network that does neither.

A lane joins two hosts, or a host and the client, and numbers its messages. A vat stays on its host
while they run, so that gives each pair of vats its order without a counter for each pair.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable

from anabranch.vats.core.messages import Message
from anabranch.vats.core.records import Commit, Limits, MessageBatch

_MAX_PATIENCE = 8


class LaneSender:
    """The sending end. It keeps no messages: `stored(after, size)` reads those to send again.

    Each method gives the batches to put on the wire now.
    """

    def __init__(
        self, sent: int, stored: Callable[[int, int], list[MessageBatch]], limits: Limits
    ) -> None:
        self.sent = sent
        self.acknowledged = 0
        self.deadline = math.inf
        self._stored, self._limits = stored, limits
        self._shipped = 0
        self._in_flight: deque[tuple[int, int]] = deque()
        self._room = limits.window_bytes
        self._patience = 1

    def add(self, batch: MessageBatch, ticks: float) -> list[MessageBatch]:
        """Take a batch that is now stored."""
        next_up, self.sent = self._shipped == self.sent, batch.last
        return self._ship([batch], ticks) if next_up and self._room > 0 else []

    def acknowledge(self, number: int, ticks: float) -> list[MessageBatch]:
        if number <= self.acknowledged:
            return []
        self.acknowledged, self._patience = number, 1
        self._shipped = max(self._shipped, number)
        while self._in_flight and self._in_flight[0][0] <= number:
            self._room += self._in_flight.popleft()[1]
        self.deadline = ticks + self._limits.resend_seconds if self._in_flight else math.inf
        return self._refill(ticks)

    def resend(self, ticks: float) -> list[MessageBatch]:
        """Go back to the first message that is not acknowledged."""
        self._patience = min(2 * self._patience, _MAX_PATIENCE)
        self._in_flight.clear()
        self._shipped, self._room = self.acknowledged, self._limits.window_bytes
        self.deadline = math.inf
        return self._refill(ticks)

    def _refill(self, ticks: float) -> list[MessageBatch]:
        if self._shipped >= self.sent or self._room <= 0:
            return []
        batches = self._stored(self._shipped, self._room)
        if not batches:  # acknowledged, and deleted, in an earlier incarnation
            self.acknowledged = self._shipped = self.sent
        return self._ship(batches, ticks)

    def _ship(self, batches: list[MessageBatch], ticks: float) -> list[MessageBatch]:
        if batches and not self._in_flight:
            self.deadline = ticks + self._patience * self._limits.resend_seconds
        for _, last, data in batches:
            self._in_flight.append((last, len(data)))
            self._room -= len(data)
            self._shipped = last
        return batches


def new_messages(known: int, first: int, data: bytes) -> list[Message]:
    """Give a packet's messages after number `known`. Those beyond a gap will be sent again."""
    if first > known + 1:
        return []
    messages: list[Message] = pickle.loads(data)
    return messages[known + 1 - first :]


class LaneReceiver:
    """The receiving end at a host. A message stays here until its turn has committed."""

    def __init__(self, peer: int, received: int) -> None:
        self.peer = peer
        self.received = received
        """The number of the last message whose turn has committed."""
        self.queue: list[Message] = []
        self.taken = 0

    def accept(self, first: int, data: bytes) -> None:
        self.queue += new_messages(self.received + len(self.queue), first, data)

    def label(self) -> str:
        """Name the next message in a way that outlasts a crash."""
        return f"{self.peer}:{self.received + self.taken + 1}"

    def settle(self) -> None:
        del self.queue[: self.taken]
        self.received, self.taken = self.received + self.taken, 0

    def consume(self, group: Commit) -> None:
        self.taken += 1

    def set_aside(self, group: Commit) -> None:
        group.held.append(self.queue[self.taken])
        self.taken += 1


class Backlog:
    """The messages that were kept for vats on hold, read again a page at a time."""

    def __init__(self, stored: Callable[[int], list[tuple[int, Message]]]) -> None:
        self._stored = stored
        self.queue: list[Message] = []
        self.taken = 0
        self._numbers: list[int] = []

    def rewind(self, after: int = 0) -> None:
        page = self._stored(after)
        self._numbers, self.queue = [row[0] for row in page], [row[1] for row in page]
        self.taken = 0

    def label(self) -> str:
        return f"held:{self._numbers[self.taken]}"

    def settle(self) -> None:
        if self.taken and self.taken == len(self.queue):
            self.rewind(self._numbers[-1])
        del self.queue[: self.taken], self._numbers[: self.taken]
        self.taken = 0

    def consume(self, group: Commit) -> None:
        group.released.append(self._numbers[self.taken])
        self.taken += 1

    def set_aside(self, group: Commit) -> None:
        self.taken += 1

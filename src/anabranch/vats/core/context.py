"""What the vats of one host share: the group that is being built, and its outgoing messages."""

import math
from collections import Counter, deque
from collections.abc import Callable

from anabranch.base.errors import StoreError
from anabranch.base.keys import stable_hash
from anabranch.vats.core.messages import DONE, SETTLE, Message, Outcome, VatIds, payload_bytes
from anabranch.vats.core.outcomes import StoreAway, error_of, unobserved
from anabranch.vats.core.records import Clock, Commit, Incarnation, Limits, Notice, Reader
from anabranch.vats.core.tracing import Span, child_of
from anabranch.vats.scope import Scope

_PAGES_OF_AN_EPOCH, _FORMER_CLIENTS_KEPT = 1 << 36, 1000


class HostContext(Scope):
    def __init__(
        self, incarnation: Incarnation, store: Reader, clock: Clock, limits: Limits
    ) -> None:
        super().__init__(incarnation.home)
        self.incarnation, self.store, self.clock, self.limits = incarnation, store, clock, limits
        self.ids = VatIds(incarnation.epoch, incarnation.placement)
        self.local: deque[Message] = deque()
        """What this group sent to this host. If the group runs it too, it is never written."""
        self.clients = {incarnation.client, *store.clients()}
        self._former_clients: set[int] = set()
        self.is_only_reading = False
        self.failed_batches: dict[tuple[int, str], tuple[bytes, BaseException]] = {}
        """For a job that is told to skip a record: by (vat, address), what has just failed."""
        self.resumes: Counter[int] = Counter()
        """How often each vat's hold has been lifted, since this host started."""
        self._spans = 0
        self.is_suspect = False
        """Whether the host has died in the turn that is now being run again."""
        self.on_progress: Callable[[], object] = lambda: None
        """Called during long work of our own, so that the host is not taken to be stuck."""
        self._next_page = incarnation.epoch * _PAGES_OF_AN_EPOCH
        self._last_arrival = 0.0
        self.begin(1)

    def take_page_numbers(self, count: int) -> int:
        """Give the first of some numbers that no page has had."""
        self._next_page += count
        return self._next_page - count

    def arrival_time(self) -> float:
        """Give the time, and never the same twice, so that a queue keeps its order."""
        self._last_arrival = max(self.clock.now(), math.nextafter(self._last_arrival, math.inf))
        return self._last_arrival

    def add_span(
        self, name: str, parent: str, start: float, vat: str, *, trace: str, error: str | None
    ) -> None:
        span = Span(name, trace, parent, start, self.clock.now(), vat, error)
        self.notices.append(Notice(0, "", payload=span))

    def new_trace(self, parent: str) -> str:
        self._spans += 1
        return child_of(parent, stable_hash((self.incarnation.salt, self._spans)))

    def begin(self, number: int) -> None:
        """Start a group, dropping whatever is left of the last."""
        self.group = Commit(self.incarnation.host, self.incarnation.epoch, number)
        self.outboxes: dict[int, list[Message]] = {}
        self.outbox_bytes = 0
        self.notices: list[Notice] = []
        self.local.clear()
        self.expected_bytes = 0
        """About what the entries of large containers will add to the commit."""

    @property
    def has_used_its_memory(self) -> bool:
        """Has the group used its share of memory? It should then end, so the budget is checked."""
        return self.limits.memory is not None and self.expected_bytes > self.limits.memory // 8

    def has_client(self, address: int) -> bool:
        """Is this client attached? One that is new to this host is looked up in the store."""
        if address not in self.clients and address not in self._former_clients:
            try:
                is_attached = address in self.store.clients()
            except StoreError as error:
                raise StoreAway from error
            (self.clients if is_attached else self._former_clients).add(address)
            if len(self._former_clients) > _FORMER_CLIENTS_KEPT:
                self._former_clients.clear()
        return address in self.clients

    def send(self, message: Message) -> None:
        peer = self.incarnation.placement.peer_of(message[1])
        if peer == self.incarnation.host:
            self.local.append(message)
        elif peer >= 0 or peer in self.outboxes or self.has_client(peer):
            self.outboxes.setdefault(peer, []).append(message)
            self.outbox_bytes += payload_bytes(message)
        else:  # a call of a resolver whose client has left
            self.answer(message[2], message[3], DONE)

    def answer(self, asker: int, promise: int, outcome: Outcome) -> None:
        if asker > 0 or asker in self.clients or (asker and self.has_client(asker)):
            self.send((SETTLE, asker, 0, 0, promise, outcome))
        elif not outcome[0]:
            self.notices.append(unobserved(error_of(outcome, self)))

"""What a worker keeps in the store besides its strategy's state. A turn reads and changes it."""

from collections.abc import Hashable
from typing import Any

from anabranch.base.stored import HasOldFields
from anabranch.flows.context import Worker
from anabranch.flows.runtime.outbox import Outbox
from anabranch.flows.runtime.timers import KeyTimers
from anabranch.flows.status.counters import Counters
from anabranch.flows.timing import NEVER
from anabranch.vats.containers import Dict
from anabranch.vats.references import Promise


class WorkerState(HasOldFields):
    def __init__(self, job: str, node: str, identity: Worker) -> None:
        self.job, self.node, self.identity = job, node, identity
        self.local: dict[str, tuple[int, dict[Any, Any]]] = {}
        """For each node that it sends to: that node's generation, and `ctx.local`."""
        self.counters = Counters()
        self.timers = KeyTimers()
        """They go by the clock."""
        self.deadlines = KeyTimers()
        """They go by the watermark."""
        self.watermark = self.last_deadline = NEVER
        self.newest: Dict[tuple[str, Hashable], float] = Dict()
        """By (stamping node, origin): the newest time that has passed through here."""
        self.awaiting: dict[str, Promise[Any]] = {}
        """For each node: the last promise given to `ctx.then`."""
        self._outboxes: dict[str, Outbox] = {}

    def outbox(self, sink: str) -> Outbox:
        if sink not in self._outboxes:
            self._outboxes[sink] = Outbox(self.job, sink, self.identity.number, self.counters)
        return self._outboxes[sink]

    def resume(self, name: str, origin: Hashable, payload: Any, ready: Any) -> Promise[Any] | None:
        """Call the `resume` of a node's operation, once its promise is `ready`."""
        raise NotImplementedError

    def divert(self, sink: str, entry: dict[str, Any]) -> Promise[Any] | None:
        """Pass on a record that a sink refused after its turn."""
        raise NotImplementedError

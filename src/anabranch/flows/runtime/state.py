"""What a worker keeps in the store besides its strategy's state. A turn reads and changes it."""

import functools
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from anabranch.base.stored import HasOldFields
from anabranch.connectors.source import Place
from anabranch.flows.context import Worker
from anabranch.flows.runtime.backlog import Backlog
from anabranch.flows.runtime.held_calls import HeldCalls
from anabranch.flows.runtime.outbox import Outbox
from anabranch.flows.runtime.supply import DeployedNode, Routes
from anabranch.flows.runtime.timers import KeyTimers
from anabranch.flows.status.counters import Counters
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.containers import Dict, LargeDict
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread


class SkipRequest(NamedTuple):
    """See `skipping.py`."""

    asked_at: float
    error: str
    """The name of the type of the error that has paused the job. No other is skipped."""


class WorkerState(HasOldFields):
    state: Any
    """Its strategy's."""
    suspect_records = 0
    """For a reader: its host has died in one of this many next records."""
    skip_request: SkipRequest | None = None
    """While it looks for a record that an operator wants skipped."""
    routes: Routes = MappingProxyType({})
    """Of the nodes whose keys or workers have moved since the code was supplied."""
    _held: Mapping[str, HeldCalls] = MappingProxyType({})
    """By the node that the calls are for."""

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

    # Store format 1 had neither of the next two, so each is made at its first use.

    @functools.cached_property
    def backlogs(self) -> dict[str, Backlog]:
        """By their addresses."""
        return {}

    @functools.cached_property
    def ceilings(self) -> dict[str, tuple[int, float]]:
        """For each node that it combines records for: a deployment's number, and a watermark that
        the node will not pass without asking this worker."""
        return {}

    def is_blocked(self, address: str) -> bool:
        """Must the next batch for this address wait?"""
        backlog = self.backlogs.get(address)
        most = thread.scope.host.limits.step_bytes
        return backlog is not None and (len(backlog.batches) > 0 or backlog.bytes_in_flight > most)

    def call(self, node: str, receiver: Ref[Any], method: str, *arguments: Any) -> Promise[Any]:
        """Call one of a node's workers, after any calls for that node that are held."""
        if node in self._held:
            return self._held[node].call(receiver, method, arguments)
        return getattr(receiver, method)(*arguments)  # type: ignore[no-any-return]

    def held_calls(self, node: str) -> HeldCalls:
        if node not in self._held:
            self._held = {**self._held, node: HeldCalls()}
        return self._held[node]

    def most_records(self) -> int | None:
        """Say how many records' states a hook should load at once, if there is a limit."""
        if type(self.state) is LargeDict:
            entries = entries_of(self.state)
            if entries.older or thread.scope.host.limits.memory is not None:
                return entries.batch_size()
        return None

    def expect_timers(self, keys: list[Any]) -> None:
        for timers in (self.timers, self.deadlines):
            if timers.far is not None:
                timers.far.expect(keys)

    def limit_timers(self, *, keep_none: bool = False) -> None:
        if self.timers.due or self.deadlines.due or self.timers.far or self.deadlines.far:
            groups = entries_of(self.state).groups if type(self.state) is LargeDict else 1
            for timers in (self.timers, self.deadlines):
                timers.limit_memory(thread.scope.host.limits.memory, groups, keep_none=keep_none)

    def without_moved(
        self, turn: Any, node: DeployedNode, port: str, records: list[Any]
    ) -> list[Any]:
        """Pass on the records whose keys have moved to other workers, and give the others."""
        return records

    def outbox(self, sink: str) -> Outbox:
        if sink not in self._outboxes:
            self._outboxes[sink] = Outbox(self.job, sink, self.identity.number, self.counters)
        return self._outboxes[sink]

    def resume(self, name: str, origin: Hashable, payload: Any, ready: Any) -> Promise[Any] | None:
        """Call the `resume` of a node's operation, once its promise is `ready`."""
        raise NotImplementedError

    def memos(self) -> dict[str, tuple[str | None, Any]]:
        """Give the shape and the memo of each outbox that has either."""
        memos = {sink: (box.shape, box.memo) for sink, box in self._outboxes.items()}
        return {sink: pair for sink, pair in memos.items() if pair != (None, None)}

    def publish(self, earlier: object = None) -> Promise[Any] | None:
        """Have its sinks show the records that they hold back."""
        waits = [wait for box in self._outboxes.values() if (wait := box.publish()) is not None]
        return verbs.gather(waits) if waits else None

    def skips(self, step: str, record: Any, error: BaseException, place: Place | None) -> bool:
        """If an operator has asked for that, skip this record, which has failed."""
        return False

    def call_backlog(self, address: str) -> None:
        """Have a later turn go on with a backlog, if it can."""
        raise NotImplementedError

    def bytes_landed(self, address: str, size: int, answer: object) -> None:
        self.backlogs[address].bytes_in_flight -= size
        self.call_backlog(address)

    def divert(self, sink: str, entry: dict[str, Any]) -> Promise[Any] | None:
        """Pass on a record that a sink refused after its turn."""
        raise NotImplementedError

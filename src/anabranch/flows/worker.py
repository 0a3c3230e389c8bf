"""The vat behind each worker of a strategy. It holds names and state; the code is supplied."""

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.flows.alarms import Alarms
from anabranch.flows.operation import DROP, has
from anabranch.flows.outbox import Outbox
from anabranch.flows.strategy import Batch, Worker
from anabranch.flows.supply import Deployed, Supply, supply_name
from anabranch.flows.tally import Counts, Tally
from anabranch.flows.turn import Turn
from anabranch.flows.watermarks import NEVER, times_in
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.containers.tracking import as_key
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.core.outcomes import PASS_THROUGH, Undo
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_TIMERS_AT_ONCE = 5000


class WorkerVat:
    """Each method that runs a hook answers once all that it caused is done."""

    _never_gives_up = True

    def __init__(self, job: str, node: str, identity: Worker, state: Any) -> None:
        self.job, self.node, self.identity, self.state = job, node, identity, state
        self.local: dict[str, tuple[int, dict[Any, Any]]] = {}
        self.tally, self.alarms = Tally(), Alarms()
        self.deadlines = Alarms()
        self.watermark = self.last_deadline = NEVER
        self.newest: Dict[tuple[str, Hashable], float] = Dict()
        """By (stamping node, origin): the newest time that has passed through here."""
        self.awaiting: dict[str, Promise[Any]] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._ticking = False
        self._armed = math.inf
        self._ringing: Promise[Any] | None = None
        """Resolves when what its timers have caused is done."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._supply()  # without the code, sleep now rather than fail in a turn

    def process(self, port: str, records: list[Any], origin: Hashable) -> Promise[Any] | None:
        self.tally.add(self.node, "processed", len(records))
        self.tally.add(self.node, "load", len(records))
        return self._hook("process", port, Batch(records, port), origin=origin)

    def look_up(self, key: Any, default: Any) -> Any:
        operation = self._supply().nodes[self.node].step.operation
        if (state := dict.get(self.state, as_key(key), DROP)) is not DROP and has(
            operation, "view"
        ):
            state = operation.view(thread.scope.copy(state))
        return default if state is DROP else state

    def start(self, watermark: float) -> None:
        self._ticking, self.watermark = True, max(watermark, self.watermark)
        self._arm()

    def advance(self, watermark: float) -> Promise[list[Any]]:
        """Wake the keys that are due. Answer first with the next watermark that would matter."""
        self.watermark, node = max(watermark, self.watermark), self._supply().nodes.get(self.node)
        following = node.step.operation.next_watermark(self.watermark) if node else watermark
        return verbs.gather([following, self._ringing, self._wake(None, None)])

    def freeze(self) -> Promise[list[Any]]:
        """Let no more timers fire. Answer first with the watermark that would flush it."""
        self._ticking = False
        return verbs.gather([self.last_deadline, self._ringing])

    def finish(self) -> Promise[Any]:
        """At the end of input, each timer that is set fires once, without waiting."""
        keys = self.alarms.take(math.inf, len(self.alarms.due))
        rung = self._hook("on_timer", None, keys) if keys else None
        finished = self._hook("finish", None)
        self.alarms.due.clear()
        return verbs.gather([rung, finished])

    def retire(self, rescale: bool) -> Promise[list[Counts | Any]]:
        """Hand the state to the node's new workers. Give the counts, which outlive this one."""
        moved = self._hook("rescale", None, keep=False) if rescale else None
        return verbs.gather([self.tally.counts, moved])

    def outbox(self, sink: str) -> Outbox:
        if sink not in self._outboxes:
            self._outboxes[sink] = Outbox(self, sink)
        return self._outboxes[sink]

    def note_trouble(self, node: str, trouble: str | None) -> None:
        if trouble and node not in self.tally.troubles:
            thread.scope.notify(logging.WARNING, f"The job {self.job!r} is waiting: {trouble}")
        self.tally.note_trouble(node, trouble)

    def _resume(self, name: str, origin: Hashable, payload: Any, ready: Any) -> Promise[Any] | None:
        def work(turn: Turn, own: Deployed) -> None:
            if (node := turn.supply.nodes.get(name)) is not None:
                if isinstance(ready, Exception):
                    raise ready
                turn.origin, resume = origin, node.step.operation.resume
                turn.run(node, None, lambda ctx: resume(payload, ready[0], ctx))

        return self._take_turn(work)

    def _wake(self, earlier: list[Any] | None, answer: Any) -> Any:
        """A few keys in each turn, and the next few when those are done."""
        times = [times_in([earlier, answer])]
        keys = self.deadlines.take(self.watermark, _TIMERS_AT_ONCE)
        if not keys and earlier is not None:
            return times
        done = verbs.gather([self._hook("on_watermark", None, keys)])
        return verbs.when(done, functools.partial(self._wake, times))

    def _supply(self) -> Supply:
        supply: Supply = supplied(supply_name(self.job))
        if self.identity.number >= supply.next_worker:  # this host has yet to hear of it
            raise NotSupplied(f"The workflow {self.job!r} is being deployed.")
        return supply

    def _hook(
        self, name: str, port: str | None, *args: Any, keep: bool = True, origin: Hashable = None
    ) -> Promise[Any] | None:
        def call(turn: Turn, node: Deployed) -> None:
            hook, turn.origin = getattr(node.step.strategy, name), origin
            state = turn.run(node, port, hook, *args, self.state, self.identity.role)
            if state is not None and keep:
                self.state = state

        done = self._take_turn(call)
        self._arm()
        return done

    def _take_turn(self, work: Callable[[Turn, Deployed], None]) -> Promise[Any] | None:
        turn = Turn(self, self._supply())
        if self.node in turn.supply.nodes:  # otherwise it was dropped, and so are its records
            try:
                work(turn, turn.supply.nodes[self.node])
            except PASS_THROUGH:
                raise
            except BaseException as error:
                raise Undo(f"the job {self.job!r} met an error") from error
        return turn.done()

    def _arm(self) -> None:
        if self._ticking and self.alarms.due:
            due = self.alarms.earliest()
            if due is not None and due < self._armed:
                self._armed = due
                verbs.after(max(0.0, due - verbs.now()), self._ring, due)

    def _ring(self, due: float) -> None:
        if due == self._armed:
            self._armed = math.inf
            keys = self.alarms.take(max(due, verbs.now()), _TIMERS_AT_ONCE) if self._ticking else []
            if keys and (done := self._hook("on_timer", None, keys)) is not None:
                self._ringing = verbs.when(verbs.gather([self._ringing, done]), len)
            self._arm()

    def _summarise(self) -> Any:
        return self.tally.counts, self.tally.hot_keys(), self.tally.troubles, self.tally.asked_at

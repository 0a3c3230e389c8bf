"""The vat behind each worker of a strategy. It holds names and state; the code is supplied."""

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.flows.callbacks import has
from anabranch.flows.context import Batch, Worker
from anabranch.flows.operation import DROP
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode, supply_name
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.watermarks import times_in
from anabranch.flows.status.counters import NodeCounts
from anabranch.vats import verbs
from anabranch.vats.containers.tracking import as_key
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.core.outcomes import PASS_THROUGH, Undo
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_TIMERS_AT_ONCE = 5000


class WorkerVat(WorkerState):
    """Each method that runs a hook answers once all that it caused is done."""

    _pauses_on_failure = True

    def __init__(self, job: str, node: str, identity: Worker, state: Any) -> None:
        super().__init__(job, node, identity)
        self.state = state
        self._timers_enabled = False
        self._timer_due = math.inf
        self._timer_work: Promise[Any] | None = None
        """Resolves when what its timers have caused is done."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._supply()  # without the code, sleep now rather than fail in a turn

    def process(self, port: str, records: list[Any], origin: Hashable) -> Promise[Any] | None:
        self.counters.add(self.node, "processed", len(records))
        self.counters.add(self.node, "load", len(records))
        if self.node not in self._supply().nodes:
            self.counters.add(self.node, "dropped", len(records))
        return self._hook("process", port, Batch(records, port), origin=origin)

    def look_up(self, key: Any, default: Any) -> Any:
        operation = self._supply().nodes[self.node].spec.operation
        if (state := dict.get(self.state, as_key(key), DROP)) is not DROP and has(
            operation, "view"
        ):
            state = operation.view(thread.scope.copy(state))
        return default if state is DROP else state

    def start(self, watermark: float) -> None:
        self._timers_enabled, self.watermark = True, max(watermark, self.watermark)
        self._schedule_timer()

    def advance(self, watermark: float) -> Promise[list[Any]]:
        """Wake the keys that are due. Answer first with the next watermark that would matter."""
        self.watermark, node = max(watermark, self.watermark), self._supply().nodes.get(self.node)
        following = node.spec.operation.next_watermark(self.watermark) if node else watermark
        return verbs.gather([following, self._timer_work, self._wake(None, None)])

    def freeze(self) -> Promise[list[Any]]:
        """Let no more timers fire. Answer first with the watermark that would flush it."""
        self._timers_enabled = False
        return verbs.gather([self.last_deadline, self._timer_work])

    def finish(self) -> Promise[Any]:
        """At the end of input, each timer that is set fires once, without waiting."""
        keys = self.timers.take(math.inf, len(self.timers.due))
        fired = self._hook("on_timer", None, keys) if keys else None
        finished = self._hook("finish", None)
        self.timers.due.clear()
        return verbs.gather([fired, finished])

    def retire(self, rescale: bool) -> Promise[list[NodeCounts | Any]]:
        """Hand the state to the node's new workers. Give the counts, which outlive this one."""
        if dropped := self.counters.counts.pop((self.node, "dropped"), 0):
            text = (
                f"The job {self.job!r} has lost {dropped:,} records that were on their way to a "
                f"worker of {self.node!r} when drop= deleted that node. To lose none, start the "
                "job as it was and stop it, before you drop a node."
            )
            thread.scope.notify(logging.WARNING, text)
        moved = self._hook("rescale", None, keep=False) if rescale else None
        return verbs.gather([self.counters.counts, moved])

    def resume(self, name: str, origin: Hashable, payload: Any, ready: Any) -> Promise[Any] | None:
        def work(turn: Turn, own: DeployedNode) -> None:
            if (node := turn.supply.nodes.get(name)) is not None:
                if isinstance(ready, Exception):
                    raise ready
                turn.origin, resume = origin, node.spec.operation.resume
                turn.run(node, None, lambda ctx: resume(payload, ready[0], ctx))

        return self._take_turn(work)

    def divert(self, sink: str, entry: dict[str, Any]) -> Promise[Any] | None:
        return self._take_turn(lambda turn, own: turn.divert(turn.supply.nodes[sink], [entry]))

    def _wake(self, earlier: list[Any] | None, answer: Any) -> Any:
        """A few keys in each turn, and the next few when those are done."""
        times = [times_in([earlier, answer])]
        keys = self.deadlines.take(self.watermark, _TIMERS_AT_ONCE)
        if not keys and earlier is not None:
            return times
        done = verbs.gather([self._hook("on_watermark", None, keys)])
        return verbs.when(done, functools.partial(self._wake, times))

    def _supply(self) -> JobCode:
        supply: JobCode = supplied(supply_name(self.job))
        if self.identity.number >= supply.next_worker:  # this host has yet to hear of it
            raise NotSupplied(f"The workflow {self.job!r} is being deployed.")
        return supply

    def _hook(
        self, name: str, port: str | None, *args: Any, keep: bool = True, origin: Hashable = None
    ) -> Promise[Any] | None:
        def call(turn: Turn, node: DeployedNode) -> None:
            hook, turn.origin = getattr(node.spec.strategy, name), origin
            state = turn.run(node, port, hook, *args, self.state, self.identity.role)
            if state is not None and keep:
                self.state = state

        done = self._take_turn(call)
        self._schedule_timer()
        return done

    def _take_turn(self, work: Callable[[Turn, DeployedNode], None]) -> Promise[Any] | None:
        turn = Turn(self, self._supply())
        if self.node in turn.supply.nodes:  # otherwise it was dropped, and so are its records
            try:
                work(turn, turn.supply.nodes[self.node])
            except PASS_THROUGH:
                raise
            except BaseException as error:
                raise Undo(f"the job {self.job!r} met an error") from error
        return turn.done()

    def _schedule_timer(self) -> None:
        if self._timers_enabled and self.timers.due:
            due = self.timers.earliest()
            if due is not None and due < self._timer_due:
                self._timer_due = due
                verbs.after(max(0.0, due - verbs.now()), self._fire_timers, due)

    def _fire_timers(self, due: float) -> None:
        if due == self._timer_due:
            self._timer_due = math.inf
            keys = (
                self.timers.take(max(due, verbs.now()), _TIMERS_AT_ONCE)
                if self._timers_enabled
                else []
            )
            if keys and (done := self._hook("on_timer", None, keys)) is not None:
                done = verbs.when(done, self._report_times)
                self._timer_work = verbs.when(verbs.gather([self._timer_work, done]), len)
            self._schedule_timer()

    def _report_times(self, answer: Any) -> None:
        """No reader hears of the times that were stamped on what a timer emitted."""
        if times := times_in(answer):
            self._supply().controller.timers_emitted(self.node, times)

    def _summarise(self) -> Any:
        return (
            self.counters.counts,
            self.counters.hot_keys(),
            self.counters.troubles,
            self.counters.asked_at,
        )

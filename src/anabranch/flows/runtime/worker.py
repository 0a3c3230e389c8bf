"""The vat behind each worker of a strategy. It holds names and state; the code is supplied.

This file takes it through a run. Its base classes have its other jobs. Each builds on the one
before: `state`, `turn_taking`, `skipping`, `event_time` and `moving`.
"""

import functools
import logging
import math
from collections.abc import Hashable
from typing import Any

from anabranch.flows.context import Worker
from anabranch.flows.runtime.key_passes import KeyPass
from anabranch.flows.runtime.moving import MovingWorker
from anabranch.flows.runtime.supply import DeployedNode, Routes
from anabranch.flows.runtime.timers import KeyTimers
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.turn_taking import TIMERS_AT_ONCE
from anabranch.flows.runtime.waiting import Pickles, unpickled
from anabranch.flows.runtime.watermarks import times_in
from anabranch.flows.shortcuts import TimeOrdered, allows_shortcuts
from anabranch.flows.status.counters import NodeCounts
from anabranch.vats import verbs
from anabranch.vats.containers.large.positions import END
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread


class WorkerVat(MovingWorker):
    """Each method that runs a hook answers once all that it caused is done."""

    _pauses_on_failure = True
    _last_timers: KeyTimers | None = None
    """At the end of input: those that have yet to fire."""

    def __init__(
        self,
        job: str,
        node: str,
        identity: Worker,
        state: Any,
        routes: Routes | None = None,
        born_in: int | None = None,
    ) -> None:
        super().__init__(job, node, identity)
        if routes is not None:
            self.routes, self._born_in = routes, born_in
        self.state = state

    def start(self, watermark: float, goes_by_clock: bool = False) -> None:
        self._timers_enabled, self.watermark = True, max(watermark, self.watermark)
        self._take_turn(lambda turn, node: None)  # so that its state is prepared before any record
        self._announced = math.inf if goes_by_clock else None
        self._announce_all()
        self._schedule_timer()

    def process(
        self, port: str, data: Pickles | list[Any], origin: Hashable
    ) -> Promise[Any] | None:
        """Take pickled records. Store format 1 sent a list."""
        records = unpickled(data) if isinstance(data, tuple) else data
        self.counters.add(self.node, "processed", len(records))
        self.counters.add(self.node, "load", len(records))
        if (node := self._supply().nodes.get(self.node)) is None:
            self.counters.add(self.node, "dropped", len(records))
        elif isinstance(data, tuple) and port == "in" and self._keeps_batches(node):
            return self._keep(node.spec.operation, records, data, origin)
        return self._take("process", port, records, origin)

    def _keeps_batches(self, node: DeployedNode) -> bool:
        """Not during a move, once all that waited has gone to its keys."""
        return _is_time_ordered(node) and (self._move is None or bool(self._waiting))

    def raise_ceiling(self, name: str, deployment: int, watermark: float) -> Promise[list[Any]]:
        """Combine no more records that this watermark makes late for a node. Answer when that
        node's workers have had what was sent before."""
        self.ceilings[name], node = (deployment, watermark), self._supply().nodes.get(name)
        return self.ask_for_all_sent(node) if node else verbs.gather([])

    def catch_up(self) -> Promise[Any] | None:
        """Answer when all that it has set going so far is done."""
        return verbs.gather([self._timer_work, self._waking])

    def freeze(self) -> Promise[list[Any]]:
        """Let no more timers fire. Answer first with the watermark that would flush it."""
        self._timers_enabled = False
        return verbs.gather([self.last_deadline, self._timer_work])

    def finish(self) -> Promise[Any]:
        """At the end of input, each timer that is set fires once, without waiting."""
        if self.timers.far is not None:
            self._last_timers, self.timers = self.timers, KeyTimers()
            return self._fire_last_timers(None)
        keys = self.timers.take(math.inf, len(self.timers.due))
        fired = self._take("on_timer", None, keys) if keys else None
        return verbs.when(verbs.gather([self._stop_keeping(), fired]), self._finish)

    def _fire_last_timers(self, earlier: Any) -> Promise[Any]:
        timers, times = self._last_timers, times_in(earlier)
        if timers is None or timers.earliest() is None:
            self._last_timers = None
            return verbs.when(verbs.gather([self._stop_keeping(), times]), self._finish)
        keys = timers.take(math.inf, TIMERS_AT_ONCE)
        timers.limit_memory(thread.scope.host.limits.memory, 1)
        fired = self._take("on_timer", None, keys) if keys else None
        return verbs.when(verbs.gather([times, fired]), self._fire_last_timers)

    def retire(self, rescale: bool) -> Promise[Any]:
        """Hand the state to the node's new workers. Give the counts, which outlive this one."""
        if dropped := self.counters.counts.pop((self.node, "dropped"), 0):
            text = (
                f"The job {self.job!r} has lost {dropped:,} records that were on their way to a "
                f"worker of {self.node!r} when drop= deleted that node. To lose none, start the "
                "job as it was and stop it, before you drop a node."
            )
            thread.scope.notify(logging.WARNING, text)
        kept = verbs.gather([self._stop_keeping()])
        moved = verbs.when(kept, self._rescale) if rescale else kept
        return verbs.when(verbs.when(moved, self.publish), self._final_counts)

    def _final_counts(self, earlier: object) -> list[NodeCounts]:
        return [self.counters.counts]

    def _finish(self, earlier: list[Any]) -> Promise[Any]:
        return self._pass_over_keys("finish", 0, earlier)

    def _rescale(self, earlier: object) -> Promise[Any]:
        return self._pass_over_keys("rescale", 0, None)

    def _pass_over_keys(self, name: str, cursor: int, earlier: Any) -> Promise[Any]:
        """Call a hook until `ctx.next_keys` has given all, each time when its output is done."""
        following = END

        def work(turn: Turn, node: DeployedNode) -> None:
            nonlocal following
            if (hook := getattr(node.spec.strategy, name)) is not None:
                paced = getattr(hook, "paces", False)
                turn.key_pass = keys = KeyPass(self, cursor, paced=paced, timers=name == "rescale")
                state = turn.run(node, None, hook, self.state, self.identity.role)
                self.state = self.state if state is None or name == "rescale" else state
                following = keys.following

        done = verbs.gather([times_in(earlier), self._take_turn(work)])
        if following != END:
            return verbs.when(done, functools.partial(self._pass_over_keys, name, following))
        self.timers = KeyTimers()
        return done

    def _summarise(self) -> Any:
        return (
            self.counters.counts,
            self.counters.hot_keys(),
            self.counters.troubles,
            self.counters.asked_at,
            *self.counters.decisions,
        )


def _is_time_ordered(node: DeployedNode) -> bool:
    return isinstance(node.spec.operation, TimeOrdered) and allows_shortcuts(node.spec.strategy)

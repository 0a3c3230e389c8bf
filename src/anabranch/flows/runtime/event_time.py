"""A worker's part in event time: it keeps records until the watermark comes, and wakes keys."""

import functools
import math
from bisect import bisect_left
from collections.abc import Hashable
from typing import Any

from anabranch.flows.callbacks import is_paced
from anabranch.flows.runtime.skipping import SkippingWorker
from anabranch.flows.runtime.timers import KeyTimers
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.turn_taking import TIMERS_AT_ONCE
from anabranch.flows.runtime.waiting import Pickles, WaitingBatches
from anabranch.flows.runtime.watermarks import times_in
from anabranch.flows.shortcuts import IN_TIME_ORDER, TimeOrdered
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread


class TimedWorker(SkippingWorker):
    _waiting: WaitingBatches | None = None
    _waking: Promise[Any] | None = None
    """Resolves when all that the watermark has made due is done."""
    _announced: float | None = None
    """If its watermark can go by the clock: where the controller expects it to have work."""

    def advance(self, watermark: float) -> Promise[list[Any]]:
        """Wake the keys that are due. Answer first with the next watermark that would matter."""
        self.watermark, node = max(watermark, self.watermark), self._supply().nodes.get(self.node)
        following = node.spec.operation.next_watermark(self.watermark) if node else watermark
        return verbs.gather([following, self._timer_work, self._start_waking()])

    def _keep(
        self, operation: TimeOrdered, records: list[Any], data: Pickles, origin: Hashable
    ) -> Promise[Any] | None:
        """Keep a batch until the watermark reaches it. Late records go to the operation now."""
        time_of, done = operation.time_of, []
        records.sort(key=time_of)
        if late := bisect_left(records, self.watermark, key=time_of):
            done.append(self._take("process", "in", records[:late], origin))
            data = (thread.scope.dumps(records := records[late:]),)
        if records:
            self._waiting = WaitingBatches() if self._waiting is None else self._waiting
            self._waiting.add(records, data, time_of)
            self._announce(time_of(records[0]))
            if operation.flushes:
                self.last_deadline = max(self.last_deadline, time_of(records[-1]))
            if time_of(records[0]) == self.watermark:  # no other watermark need come
                done.append(self._start_waking())
        return verbs.gather(done) if done else None

    def _stop_keeping(self, earlier: Any = None) -> Promise[Any] | None:
        """Give the records that wait to the operation, which then keeps them with their keys."""
        node = self._supply().nodes.get(self.node)
        if node is None or not self._waiting:
            return None if earlier is None else verbs.gather([times_in(earlier)])
        records = self._waiting.take(math.inf, node.spec.operation.time_of)
        done = verbs.gather([times_in(earlier), self._take("process", "in", records)])
        return verbs.when(done, self._stop_keeping)

    def _start_waking(self) -> Promise[Any]:
        """One waking follows another, so that each answers for all that came before it."""
        done = verbs.when(verbs.gather([self._waking]), functools.partial(self._wake, None))
        self._waking = verbs.when(done, bool)
        return done

    def _wake(self, earlier: Any, answer: Any) -> Any:
        """In each turn, run a few of the records that are due, or else wake a few of the keys."""
        node, done = self._supply().nodes.get(self.node), None
        is_due = node is not None and bool(self._waiting)
        if is_due and (records := self._waiting.take(self.watermark, node.spec.operation.time_of)):  # type: ignore[union-attr]
            done = self._take("process", IN_TIME_ORDER, records)
        elif earlier is None or _is_due(self.deadlines, self.watermark):
            done = self._take(
                "on_watermark", None, self.deadlines.take(self.watermark, TIMERS_AT_ONCE)
            )
        else:
            self._announce_all()
            return verbs.gather([earlier, answer])
        times = verbs.when(verbs.gather([earlier, done]), times_in)
        next_turn = verbs.gather([times] if self.is_blocked(self.node) else [])
        return verbs.when(next_turn, functools.partial(self._wake, times))

    def _after_turn(self, turn: Turn) -> None:
        super()._after_turn(turn)
        if self._announced is not None:
            self._announce(self.deadlines.earliest())

    def _announce(self, due: float | None) -> None:
        """Tell the controller if there is work at an earlier watermark than it expects."""
        if self._announced is not None and due is not None and due < self._announced:
            self._announced = due
            self._supply().controller.expect(self.node, self.identity.number, due)

    def _announce_all(self) -> None:
        if self._announced is None or (node := self._supply().nodes.get(self.node)) is None:
            return
        deadline = self.deadlines.earliest()
        due = math.inf if deadline is None else deadline
        if self._waiting:
            due = min(due, self._waiting.earliest(node.spec.operation.time_of))
        if not is_paced(node.spec.strategy.on_watermark, node.spec.operation):
            due = NEVER  # a hook of the user's own may want every watermark
        if due != self._announced:
            self._announced = due
            self._supply().controller.expect(self.node, self.identity.number, due)


def _is_due(timers: KeyTimers, until: float) -> bool:
    return (time := timers.earliest()) is not None and time <= until

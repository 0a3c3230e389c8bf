"""Start effects once they are committed, retry them, and hand their results to their vats.

The store holds a queue for each function, so a slow one holds up no other. An effect is marked as
running before it starts, so that one that kills its host is found out.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass

from anabranch.base.errors import PoisonError
from anabranch.base.retrying import EFFECT
from anabranch.base.stored import MissingCode
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.names import find
from anabranch.vats.core.outcomes import broken
from anabranch.vats.core.performing import Finished, failed, too_slow
from anabranch.vats.core.policy import MAX_CONCURRENCY, NO_POLICY, Policy, policy_of
from anabranch.vats.core.records import BLAME_LIMIT, OWN_DEATH, Effect, Notice

_RUNS_APART = BLAME_LIMIT - OWN_DEATH
"""With this much blame an effect runs apart from other suspects, so that only one is given up."""
_CATCHING_UP = 0.02
"""A queue with a rate makes up for this many seconds in which its host was busy."""
_Key = tuple[int, int]


@dataclass(slots=True)
class _Queue:
    policy: Policy
    is_policy_known: bool = True
    next_start: float = 0.0
    attempts: int = 0
    """How many attempts have a thread."""
    abandoned: int = 0
    """How many of those have timed out or were cancelled."""


class Effects:
    def __init__(self, context: HostContext) -> None:
        self._context = context
        self.running: dict[_Key, Effect] = {}
        self.finished: list[Finished] = []
        self.attempts = 0
        self._queues: dict[str, _Queue] = {}
        self._waiting = context.store.effect_queues(context.incarnation.host)
        """When the first effect of each queue is due, or some time before."""
        self._deadlines: dict[_Key, float] = {}
        self._read: set[str] = set()
        """The queues from which this group has taken effects."""

    @property
    def due(self) -> float:
        """When one may next be started, or times out."""
        due = min(self._deadlines.values()) if self._deadlines else math.inf
        for name, first in self._waiting.items():
            if first < due and self.room(name) > 0:
                due = min(due, max(first, self._queue(name).next_start))
        return due

    def room(self, name: str) -> int:
        queue = self._queue(name)
        if queue.policy.concurrency is not None:
            return queue.policy.concurrency - queue.attempts
        in_use = queue.attempts - min(queue.abandoned, MAX_CONCURRENCY)
        return self._context.limits.effects - in_use

    def finish(self, finished: Finished) -> Notice | None:
        effect, queue = finished.effect, self._queue(finished.effect.queue)
        self.attempts, queue.attempts = self.attempts - 1, queue.attempts - 1
        if self.running.get(effect[:2]) is effect:
            self._deadlines.pop(effect[:2], None)
            self.finished.append(finished)
            return None
        queue.abandoned -= 1
        if not (finished.outcome and finished.outcome[0]):
            return None
        return Notice(
            logging.WARNING,
            f"An attempt of the effect {effect.name}, with the key {effect.key}, succeeded after "
            "it had timed out or was cancelled. Its result is not used.",
        )

    def expire(self, now: float) -> None:
        """Count as failed the attempts that have run for too long."""
        for key in [key for key, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[key]
            effect = self.running[key] = self.running[key]._replace()  # a copy, for `finish`
            queue = self._queue(effect.queue)
            queue.abandoned += 1
            self.finished.append(
                failed(effect, too_slow(queue.policy), queue.policy, self._context)
            )

    def collect(self, now: float) -> None:
        """Put the results into the group."""
        context = self._context
        for effect, outcome, error, may_retry in self.finished:
            if effect.trace:
                trace, why = context.new_trace(effect.trace), error or None
                name = f"effect {effect.name}"
                context.add_span(
                    name, effect.trace, effect.started, effect.origin, trace=trace, error=why
                )
            failures = effect.failures + (outcome is not None)
            if may_retry and failures <= effect.retries:
                pause = EFFECT.pause(failures)
                retry = effect._replace(
                    due=now + (pause if outcome else 1.0),
                    failures=failures,
                    running=False,
                    blame=0,
                    error=error,
                )
                context.group.effects[effect[:2]] = None if self._is_orphan(retry) else retry
            elif outcome is not None:
                self._end(effect, outcome)

    def start(self, now: float) -> None:
        """Mark in the group those that are due."""
        for name, first in list(self._waiting.items()):
            if first <= now and self.room(name) > 0 and self._queue(name).next_start <= now:
                self._start_from(name, now)

    def _start_from(self, name: str, now: float) -> None:
        context, room = self._context, self.room(name)
        suspects = any(
            effect and effect.running and effect.blame >= _RUNS_APART
            for effect in (*self.running.values(), *context.group.effects.values())
        )
        if not self._queue(name).is_policy_known:
            self._learn_policy(name)
        if rate := self._queue(name).policy.rate:
            room = min(room, int(rate * _CATCHING_UP) + 2)
        effects = context.store.effects(context.incarnation.host, name, room)
        self._note_first(name, effects)
        for effect in effects:
            if effect.due > now:
                break
            self._read.add(name)
            if self._is_orphan(effect):
                context.group.effects[effect[:2]] = None
            elif effect.blame >= BLAME_LIMIT:
                error = PoisonError(f"The effect {effect.name} was given up: its host kept dying.")
                self._end(effect, broken(error, context))
            elif effect.blame >= _RUNS_APART and suspects:
                context.group.effects[effect[:2]] = effect._replace(due=now + EFFECT.first)
            elif self._mark(effect, now):
                suspects = suspects or effect.blame >= _RUNS_APART
            else:
                break

    def start_new(self, now: float) -> None:
        """Mark those that this group made, if none is waiting before them, to save a commit."""
        effects = list(filter(None, self._context.group.effects.values()))
        marked = Counter(effect.queue for effect in effects if effect.running)
        for effect in effects:
            name = effect.queue
            is_first = effect.due <= now < self._waiting.get(name, math.inf)
            if is_first and not effect.running and marked[name] < self.room(name):
                marked[name] += self._mark(effect, now)

    def committed(self) -> list[Effect]:
        """Give the effects to launch."""
        context, launched = self._context, []
        group, ended = context.group, {done.effect[:2] for done in self.finished}
        for key, effect in group.effects.items():
            if (was_running := self.running.pop(key, None)) and key not in ended:  # cancelled
                self._deadlines.pop(key, None)
                self._queue(was_running.queue).abandoned += 1
            if effect is not None and effect.running:
                self._launch(effect)
                launched.append(effect)
            elif effect is not None:
                first = self._waiting.get(effect.queue, math.inf)
                self._waiting[effect.queue] = min(first, effect.due)
        for name, next_start in group.rates.items():
            self._queue(name).next_start = next_start
        self.finished = [done for done in self.finished if done.effect[:2] not in group.effects]
        while self._read:
            name = self._read.pop()
            self._note_first(name, context.store.effects(context.incarnation.host, name, 1))
        return launched

    def _mark(self, effect: Effect, now: float) -> bool:
        """Mark it as running, if its rate allows."""
        group, queue = self._context.group, self._queue(effect.queue)
        if rate := queue.policy.rate:
            if (start := group.rates.get(effect.queue, queue.next_start)) > now:
                return False
            group.rates[effect.queue] = max(start, effect.due, now - _CATCHING_UP) + 1 / rate
        group.effects[effect[:2]] = effect._replace(running=True, started=now)
        return True

    def _launch(self, effect: Effect) -> None:
        queue, self.running[effect[:2]] = self._queue(effect.queue), effect
        self.attempts, queue.attempts = self.attempts + 1, queue.attempts + 1
        if queue.policy.timeout is not None:
            self._deadlines[effect[:2]] = self._context.clock.now() + queue.policy.timeout

    def _note_first(self, name: str, effects: list[Effect]) -> None:
        if effects:
            self._waiting[name] = effects[0].due
        else:
            self._waiting.pop(name, None)

    def _is_orphan(self, effect: Effect) -> bool:
        """An effect whose vat was destroyed gets its first attempt, and no other."""
        return bool(effect.error) and not self._context.store.has_vat(effect.vat)

    def _queue(self, name: str) -> _Queue:
        if name not in self._queues:
            self._queues[name] = _Queue(NO_POLICY)
            if ":" in name:
                self._learn_policy(name)
        return self._queues[name]

    def _learn_policy(self, name: str) -> None:
        """It is read from the code, so an edit applies to the effects that are waiting too."""
        queue, context = self._queues[name], self._context
        try:
            queue.policy, queue.is_policy_known = policy_of(find(name)), True
        except MissingCode:
            queue.policy, queue.is_policy_known = Policy(concurrency=1), False
        if rate := queue.policy.rate:
            queue.next_start = min(context.store.next_start(name), context.clock.now() + 1 / rate)

    def _end(self, effect: Effect, outcome: Outcome) -> None:
        self._context.group.effects[effect[:2]] = None
        self._context.answer(effect.vat, effect.promise, outcome)

"""Start effects once they are committed, retry them, and hand their results to their vats.

The store is the queue. An effect is marked as running before it starts, so that one that kills
its host is found out.
"""

import inspect
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from anabranch.base.errors import PoisonError
from anabranch.base.retrying import EFFECT
from anabranch.base.stored import MissingCode
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.messages import Outcome
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import Fatal, broken, summary
from anabranch.vats.core.records import BLAME_LIMIT, OWN_DEATH, Effect
from anabranch.vats.scope import Scope

_RUNS_APART = BLAME_LIMIT - OWN_DEATH
"""With this much blame an effect runs apart from other suspects, so that only one is given up."""

performing = threading.local()


class Finished(NamedTuple):
    effect: Effect
    outcome: Outcome | None
    """None if its code is missing. It then waits, without using up a retry."""
    error: str = ""
    may_retry: bool = False


def may_linger() -> bool:
    """In an effect that waits for something: may it go on waiting?

    It may not if its host is stopping, or has few threads left for others.
    """
    return bool(performing.may_linger())


def perform(effect: Effect, home: str, may_linger: Callable[[], bool] = bool) -> Finished:
    """Run an effect's function. A driver calls this away from the turns."""
    scope = Scope(home)
    performing.key, performing.may_linger = effect.key, may_linger
    try:
        with scope:
            function, args, kwargs = unpack(effect.call, scope)
            result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                import asyncio

                result = asyncio.run(result)
    except MissingCode as error:
        return Finished(effect, None, str(error), True)
    except Fatal:
        raise
    except BaseException as error:
        note = f"In the effect {effect.name}, at attempt {effect.failures + 1}"
        return Finished(effect, broken(error, scope, note), summary(error), True)
    finally:
        performing.key = None
    try:
        return Finished(
            effect, (True, scope.pack(result, f"The result of {effect.name}", "result"))
        )
    except Exception as error:
        return Finished(effect, broken(error, scope))


class Effects:
    def __init__(self, context: HostContext) -> None:
        self._context = context
        self.running: dict[tuple[int, int], Effect] = {}
        self.finished: list[Finished] = []
        self._due = 0.0

    @property
    def due(self) -> float:
        """When one may next be started."""
        return self._due if len(self.running) < self._context.limits.effects else math.inf

    def collect(self, now: float) -> None:
        """Put the results into the group."""
        context = self._context
        for effect, outcome, error, may_retry in self.finished:
            failures = effect.failures + (outcome is not None)
            if may_retry and failures <= effect.retries:
                pause = EFFECT.pause(failures)
                context.group.effects[effect[:2]] = effect._replace(
                    due=now + (pause if outcome else 1.0),
                    failures=failures,
                    running=False,
                    blame=0,
                    error=error,
                )
            elif outcome is not None:
                self._end(effect, outcome)

    def start(self, now: float) -> None:
        """Mark in the group those that are due."""
        context = self._context
        suspects = any(effect.blame >= _RUNS_APART for effect in self.running.values())
        for effect in context.store.effects(
            context.incarnation.host, context.limits.effects - len(self.running)
        ):
            if effect.due > now:
                break
            if effect.blame >= BLAME_LIMIT:
                error = PoisonError(f"The effect {effect.name} was given up: its host kept dying.")
                self._end(effect, broken(error, context))
            elif effect.blame >= _RUNS_APART and suspects:
                context.group.effects[effect[:2]] = effect._replace(due=now + EFFECT.first)
            else:
                suspects = suspects or effect.blame >= _RUNS_APART
                context.group.effects[effect[:2]] = effect._replace(running=True)

    def start_new(self, now: float) -> None:
        """Mark those that this group made, if none is waiting before them, to save a commit."""
        effects, room = (
            self._context.group.effects,
            self._context.limits.effects - len(self.running),
        )
        room -= sum(bool(effect and effect.running) for effect in effects.values())
        for key, effect in effects.items() if self._due > now else ():
            if room > 0 and effect and effect.due <= now and not effect.running:
                effects[key] = effect._replace(running=True)
                room -= 1

    def committed(self) -> list[Effect]:
        """Give the effects to launch."""
        group = self._context.group
        launched = []
        for key, effect in group.effects.items():
            self.running.pop(key, None)
            if effect is not None and effect.running:
                self.running[key] = effect
                launched.append(effect)
        self.finished = [done for done in self.finished if done.effect[:2] not in group.effects]
        self.look_ahead()
        return launched

    def look_ahead(self) -> None:
        waiting = self._context.store.effects(self._context.incarnation.host, 1)
        self._due = waiting[0].due if waiting else math.inf

    def _end(self, effect: Effect, outcome: Outcome) -> None:
        self._context.group.effects[effect[:2]] = None
        self._context.answer(effect.vat, effect.promise, outcome)

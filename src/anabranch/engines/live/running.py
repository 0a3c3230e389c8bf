"""`running`: each key's result as it changes."""

import math
from typing import Any

from anabranch.engines.live.keyed import Collecting, same
from anabranch.flows.context import Context
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector
from anabranch.streams.collecting.folding import Folding
from anabranch.vats.verbs import now


class Running(Collecting):
    """A key's state is [the collector's state, when its result was last emitted].

    A key has a timer while it has changed since. The end of input fires those.
    """

    holds = True

    def __init__(self, step: plan.RunningStep) -> None:
        groups = step.collector
        assert isinstance(groups, ByKeyCollector)
        super().__init__(groups.key or same, Folding(groups.downstream))
        self.shape, self._every = f"running({self.collector.shape})", step.every
        self.needs_whole_keys("running")
        self.can_combine &= bool(step.every)

    def initial(self) -> list[Any]:
        return [self.collector.start(), -math.inf]

    def react(self, state: list[Any], record: Any, ctx: Context) -> list[Any]:
        if self.folding.seeders:
            self.seed(ctx)
        state[0] = self.folding.add(state[0], record)
        if not self._every:
            ctx.emit((ctx.key, self.result_so_far(state[0])))
        else:
            self._note_change(ctx.key, state, ctx)
        return state

    def take_partial(
        self, key: Any, pane: Any, state: Any, get: Any, put: Any, ctx: Context
    ) -> None:
        put(key, held := get(key) or self.initial())
        held[0] = self.collector.combine(held[0], state)
        self._note_change(key, held, ctx)

    def _note_change(self, key: Any, state: list[Any], ctx: Context) -> None:
        if key not in ctx.timers:
            ctx.set_timer(min(max(0, state[1] + self._every - now()), self._every), key)

    def on_timer(self, state: list[Any], ctx: Context) -> list[Any]:
        ctx.emit((ctx.key, self.result_so_far(state[0])))
        return [state[0], now()]

    def view(self, state: list[Any]) -> Any:
        return self.collector.finish(state[0])

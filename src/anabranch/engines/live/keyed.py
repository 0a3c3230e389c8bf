"""The stateful steps that know nothing of event time."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

from anabranch.engines.live.combining import KeyCombiner, Merging
from anabranch.engines.live.diverting import divert
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP, Operation
from anabranch.flows.shortcuts import COMBINED, Combinable, Combiner
from anabranch.strategies import Keyed
from anabranch.streams import plan
from anabranch.streams.collecting.collector import Collector
from anabranch.streams.collecting.folding import Folding
from anabranch.streams.plan import check_pair
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import thread
from anabranch.vats.verbs import now

IN_ORDER = "depends on the order of its records, so it needs strategies.Keyed()."


def same(record: Any) -> Any:
    return record


class StatefulMapBase(Operation):
    """What `stateful_map` with and without `ttl` share."""

    strategy = Keyed()
    why_no: ClassVar = {"merge": f"stateful_map {IN_ORDER}"}
    holds = False

    def __init__(self, step: plan.StatefulMapStep) -> None:
        self.key, self.function, self.fresh = step.key, step.function, step.initial
        self._label, self._on_error, self.ttl = step.label, step.on_error, step.ttl
        self.shape = "stateful_map" + " with ttl=" * (step.ttl is not None)
        self.outputs = ("out", *([step.on_error.id] if step.on_error else []))  # type: ignore[misc]

    def step(self, state: Any, record: Any, ctx: Context) -> tuple[Any, bool]:
        """Give the next state, and whether the record was taken rather than diverted."""
        try:
            state, output = check_pair(self.function(state, record))
        except Exception as error:
            if self._on_error is None:
                raise
            divert(ctx, self._on_error, self._label, error, record, None)
            return state, False
        ctx.emit(output, "out")
        return state, True


class StatefulMap(StatefulMapBase):
    def initial(self) -> Any:
        return self.fresh()

    def react(self, state: Any, record: Any, ctx: Context) -> Any:
        return self.step(state, record, ctx)[0]

    def react_all(self, keyed: Any, get: Callable[..., Any], put: Any, ctx: Context) -> list[Any]:
        """Give the keys that the step has dropped."""
        function, fresh, outputs, dropped = self.function, self.fresh, list[Any](), []
        absent = DROP
        if self._on_error:
            for key, record in keyed:
                state = get(key, absent)
                put(key, state := self.step(fresh() if state is absent else state, record, ctx)[0])
                if state is absent:
                    dropped.append(key)
            return dropped
        for key, record in keyed:
            state = get(key, absent)
            pair = function(fresh() if state is absent else state, record)
            state, output = pair if type(pair) is tuple and len(pair) == 2 else check_pair(pair)
            put(key, state)
            outputs.append(output)
            if state is absent:
                dropped.append(key)
        ctx.emit_all(outputs, "out")
        return dropped


class ExpiringMap(StatefulMapBase):
    """A key's state is (when it expires, the user's state). Its watermark is the clock."""

    def react(self, held: Any, record: Any, ctx: Context) -> Any:
        assert self.ttl is not None
        time = now()
        state = self.fresh() if held is None or time >= held[0] else held[1]
        state, was_taken = self.step(state, record, ctx)
        if not was_taken:
            return held or DROP
        if state is DROP:
            return DROP
        if held is None:
            ctx.wake_at(time + self.ttl, flush=False)
        return time + self.ttl, state

    def on_watermark(self, held: Any, ctx: Context) -> Any:
        if held[0] <= ctx.watermark:
            return DROP
        ctx.wake_at(held[0], flush=False)
        return held

    def next_watermark(self, watermark: float) -> float:
        return watermark + min((self.ttl or math.inf) / 10, 1)

    def view(self, held: Any) -> Any:
        return DROP if now() >= held[0] else held[1]


class Distinct(Operation):
    strategy = Keyed()
    why_no: ClassVar = {"merge": f"distinct {IN_ORDER}"}
    shape = "distinct"

    def __init__(self, key: plan.Function | None) -> None:
        self.key = key or same

    def react(self, seen: bool | None, record: Any, ctx: Context) -> bool:
        if not seen:
            ctx.emit(record)
        return True


class Collecting(Combinable):
    """What grouping with and without windows shares. The combiner is the `merge`."""

    strategy = Keyed()

    def __init__(self, key: plan.Function, folding: Folding) -> None:
        self.key, self.folding, self.collector = key, folding, folding.collector
        self.shape = f"group_by({self.collector.shape})"
        if self.collector.ordered:
            self.merge = None  # type: ignore[assignment]
            self.why_no = {"merge": f"The collector {self.collector.name} {IN_ORDER}"}
        self.can_combine = not self.collector.ordered
        self.merges_in_any_order = self.collector.commutative

    def on(self, port: str) -> Any:
        return Merging(self) if port == COMBINED else self

    def combiner(self, ceiling: float) -> Combiner:
        return KeyCombiner(self.key, self.fold)

    def fold(self, records: list[Any], ctx: Context) -> list[Any]:
        if not self.folding.seeders:
            return [self.folding.add_all(self.collector.start(), records)]
        self.seed(ctx)
        return [functools.reduce(self.folding.add, records, self.collector.start())]

    def take_partial(
        self, key: Any, pane: Any, state: Any, get: Any, put: Any, ctx: Context
    ) -> None:
        earlier = get(key, DROP)
        put(key, state if earlier is DROP else self.collector.combine(earlier, state))

    def diverts_partial(self, key: Any, state: Any, error: Exception, ctx: Context) -> bool:
        return False

    def merge(self, left: Any, right: Any) -> Any:
        return self.collector.combine(left, right)

    def needs_whole_keys(self, step: str) -> None:
        self.merge = None  # type: ignore[method-assign,assignment]
        self.why_no = {"merge": f"{step} has a timer for each key, so it needs strategies.Keyed()."}

    def result_so_far(self, state: Any) -> Any:
        """The state goes on changing, and a finisher may change it too."""
        return self.collector.finish(thread.scope.copy(state) if is_mutable(state) else state)

    def seed(self, ctx: Context) -> None:
        ctx.local["drawn"] = number = ctx.local.get("drawn", 0) + 1
        for seed in self.folding.seeders:
            seed((ctx.worker.number, number))


class GroupBy(Collecting):
    def __init__(self, key: plan.Function | None, collector: Collector[Any, Any]) -> None:
        super().__init__(key or same, Folding(collector))

    def initial(self) -> Any:
        return self.collector.start()

    def react(self, state: Any, record: Any, ctx: Context) -> Any:
        if self.folding.seeders:
            self.seed(ctx)
        return self.folding.add(state, record)

    def report(self, state: Any, ctx: Context) -> None:
        """Results wait for the end."""

    def finish(self, state: Any, ctx: Context) -> None:
        ctx.emit((ctx.key, self.result_so_far(state)))

    def view(self, state: Any) -> Any:
        return self.collector.finish(state)

"""Steps that need all of a stream in one place."""

import functools
from collections.abc import Iterable
from typing import Any

from anabranch.base.chunks import cut_evenly
from anabranch.flows.context import Context
from anabranch.flows.gathering import Gathering
from anabranch.flows.routing import keys_of
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.collecting.reductions import nan_in_order
from anabranch.vats.containers import List
from anabranch.vats.scope import thread


class Sort(Gathering):
    def __init__(self, step: plan.SortedStep) -> None:
        self._key, self._reverse = step.key, step.reverse

    def end(self, items: List[Any], ctx: Context) -> None:
        records = thread.scope.copy(list(items))
        keys = keys_of(records, self._key) if self._key else records
        if any(key != key or (type(key) is tuple and any(x != x for x in key)) for key in keys):
            nan_in_order()
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=self._reverse)
        ctx.emit_all(map(records.__getitem__, order))


class Repartition(Gathering):
    """On an input that has become endless, it passes its records straight on."""

    def __init__(self, count: int, endless: bool) -> None:
        self._count, self.holds = count, not endless

    def take(self, items: List[Any], batch: list[Any], ctx: Context) -> None:
        items.extend(batch)
        if not self.holds:
            self.end(items, ctx)

    def end(self, items: List[Any], ctx: Context) -> None:
        records = list(items)
        items.clear()  # or a later run, with more input, would emit them again
        total = len(records)
        for run in reversed(cut_evenly(total, min(self._count, total))):
            ctx.forward(records[total - run.stop : total - run.start])


class Collect(Gathering):
    """Combines the states that a `Chain` made. A by-key result comes out entry by entry."""

    def __init__(self, collector: Collector[Any, Any]) -> None:
        self._collector, self.shape = collector, f"collect({collector.shape})"

    def take(self, items: List[Any], batch: list[Any], ctx: Context) -> None:
        """States are combined as a binary counter adds, so none is saved more than a few times."""
        for state in batch:
            rank = 0
            while len(items) and items[-1][0] == rank:
                rank, state = rank + 1, self._collector.combine(items.pop()[1], state)
            items.append((rank, state))

    def end(self, items: List[Any], ctx: Context) -> None:
        collector = self._collector
        states = [state for _, state in thread.scope.copy(list(items))]
        state = functools.reduce(collector.combine, states) if states else collector.start()
        result = collector.finish(state)
        results: Iterable[Any] = (
            result.items() if isinstance(collector, ByKeyCollector) else [result]
        )
        ctx.emit_all(results)

"""Run a row of per-record steps in a turn, as the same fused loop that batch engines run."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from anabranch.connectors.source import Place, SourceBatch
from anabranch.engines.live.diverting import divert
from anabranch.flows.callbacks import paces
from anabranch.flows.context import Context
from anabranch.flows.runtime import skipping
from anabranch.operations import Stateless
from anabranch.streams import plan
from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import Collector
from anabranch.streams.plan import Label, RecordStep
from anabranch.streams.tasks import context as task
from anabranch.streams.tasks.frames import NoCodec
from anabranch.streams.tasks.fusion import Loop
from anabranch.streams.tasks.outlet import EnoughError, Outlet


class _TurnTaskContext(task.TaskContext):
    ctx: Context

    def __init__(self) -> None:
        super().__init__(NoCodec(), None, 0, 0, lambda output, frame: None)

    def divert(self, *details: Any) -> None:
        divert(self.ctx, *details)


class _SkippingContext(_TurnTaskContext):
    """While an operator's skip is asked for, each step that has no `on_error=` diverts to `TO`.
    So what a `flat_map` has made of one record is skipped one by one, and not as a whole."""

    TO: Any = object()

    def __init__(self) -> None:
        super().__init__()
        self._skip = skipping.skipper()

    def divert(self, *details: Any) -> None:
        to, label, error, record, place = details
        if to is not self.TO:
            super().divert(*details)
        elif not self._skip(label, record, error, place):
            raise error


class _ChainOutlet(Outlet):
    """`held` is the records that came out, or a collector's state."""

    def __init__(self, context: _TurnTaskContext, chain: "Chain") -> None:
        super().__init__(context, chain.label)
        self._chain, self.held, self.left = chain, list[Any](), [0]
        self.seeders: list[Any] = []

    def emit(self, code: Code, record: str) -> None:
        if self._chain.collector is not None:
            self._chain.collector.emit(code, code.carry(self.held), record)
            self.seeders = code.on_partition
            return
        code.add(f"{code.bind(self.held)}.append({record})")
        if self._chain.limit is not None:
            left = code.carry(self.left)
            code.add(f"{left} -= 1\nif not {left}: raise {code.bind(EnoughError)}")


class EarlyLimit(NamedTuple):
    """No sender need pass on more records than the `limit` after it takes. So each stops there,
    and runs its steps on no more records. The limit's own node keeps the true count."""

    node: str
    records: int
    ends_sources: bool


class Chain(Stateless):
    """Fused steps. With `collector`, it emits one state for each batch in place of the records.
    With `limit`, it stops once it has passed on that many records."""

    def __init__(
        self,
        steps: Sequence[RecordStep],
        label: Label,
        *,
        collector: Collector[Any, Any] | None = None,
        limit: EarlyLimit | None = None,
    ) -> None:
        self.steps, self.label = steps, label
        self.collector, self.limit = collector, limit
        self.shape = limit and f"{limit.records} records for {limit.node}"
        self.diverts = {step.on_error.id: step.on_error for step in steps if step.on_error}
        self.outputs = ("out", *self.diverts)  # type: ignore[misc]
        self._idle: list[tuple[Loop, _ChainOutlet, _TurnTaskContext]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    @paces
    def apply(self, batch: list[Any], ctx: Context) -> None:
        if (limit := self.limit) is None:
            self._run(batch, ctx, 0)
            return
        passed = ("passed", limit.node)
        room = max(0, limit.records - ctx.local.get(passed, 0))
        if room:
            room = self._run(batch, ctx, room)
            ctx.local[passed] = limit.records - room
        if limit.ends_sources and not room:
            ctx.enough()

    def _run(self, batch: list[Any], ctx: Context, room: int) -> int:
        """With a limit, stop after `room` records, and give the room that is left."""
        may_skip = len(batch) == 1 and skipping.error_to_skip() is not None
        is_new = may_skip or not self._idle
        loop, end, context = compiled = self._compile(may_skip) if is_new else self._idle.pop()
        context.ctx = ctx
        end.held[:] = [self.collector.start()] if self.collector else []
        end.left[0] = room
        try:
            with contextlib.suppress(EnoughError):
                self._feed(loop, end, batch, ctx)
                if not may_skip:
                    self._idle.append(compiled)  # one that was cut short may hold records
        except Exception:
            ctx.explain_error()
            raise
        ctx.emit_all(end.held, "out")
        end.held.clear()
        del context.ctx
        return end.left[0]

    def _compile(self, may_skip: bool) -> tuple[Loop, _ChainOutlet, _TurnTaskContext]:
        steps, context = self.steps, _SkippingContext() if may_skip else _TurnTaskContext()
        if may_skip:
            to = _SkippingContext.TO
            steps = [dataclasses.replace(step, on_error=step.on_error or to) for step in steps]
        end = _ChainOutlet(context, self)
        return Loop(steps, end, context), end, context

    def _feed(self, loop: Loop, end: _ChainOutlet, batch: list[Any], ctx: Context) -> None:
        if not end.seeders:
            first = self.steps[0] if self.steps else None
            unit = first.size if isinstance(first, plan.MapBatchesStep) else 1
            whole = SourceBatch(batch, functools.partial(_place, ctx, batch, 0))
            loop.feed_part(whole, functools.partial(ctx.pace, unit=unit))
            loop.end_partition()
            loop.let_go()
            return
        # How records fall into batches is chance, so a seeded sample draws anew for each.
        for start in ctx.pace(range(len(batch))):
            for seed in end.seeders:
                seed(number := ctx.local.get("drawn", 0))
                ctx.local["drawn"] = number + 1
            loop.feed(SourceBatch([batch[start]], functools.partial(_place, ctx, batch, start)))
            loop.end_partition()


def _place(ctx: Context, batch: list[Any], start: int, index: int) -> Place | None:
    return ctx.place(start + index, batch[start + index])

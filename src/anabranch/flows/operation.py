"""What to compute. An operation knows nothing of workers."""

from typing import Any, ClassVar

from anabranch.base.drop import DROP as DROP
from anabranch.flows.callbacks import paces
from anabranch.flows.context import Context
from anabranch.flows.strategy import Strategy
from anabranch.flows.timing import Timing


class Operation:
    """Ports, and callbacks for its strategy to call. It keeps no state in `self`.

    These are the callbacks of the built-in strategies. One that is None counts as missing.

        react(state, record, ctx)   give the next state. With no `key`, there is none
        initial()                   give a key's first state. By default, None
        key(record)
        merge(a, b)                 add up two partial states, for strategies that split keys
        report(state, ctx)          emit after a merge. By default, (key, state)
        on_timer(state, ctx)        give the next state, after `ctx.set_timer`
        finish(state, ctx)          emit for each key at the end of input
        on_watermark(state, ctx)    give the next state, after `ctx.wake_at`
        react_all(pairs, get, put, ctx)   `react` for a batch of (key, record), where that is faster
        view(state)                 give what `job.state(name).get(key)` shows of it
    """

    inputs: ClassVar[tuple[str, ...]] = ("in",)
    outputs: ClassVar[tuple[str, ...]] = ("out",)
    strategy: Strategy | None = None
    """Its default. Without one it must be stateless, and runs where its records are."""
    timing: Timing | None = None
    """Set in an operation that stamps records with their times, for the nodes right after it."""
    inherits_time = False
    """Whether its watermark comes from further up: from the nearest nodes that stamp records, or
    have a watermark themselves. Its records must then have kept their times on the way."""
    shape: str | None = None
    """What its state means. A job that has state of another shape is refused."""
    merges_in_any_order = True
    """If not, as when `merge` keeps the first of a tie, `Adaptive` does not split its keys."""
    holds: bool | None = None
    """Whether it emits only at watermarks or at the end. By default, if it has either callback."""

    def next_watermark(self, watermark: float) -> float:
        """Give the least later watermark that could matter, to spare the others."""
        return watermark

    def on(self, port: str) -> Any:
        """Give what `ctx.operation` is for the records of an input, such as a join's one side."""
        return self

    @paces
    def apply(self, batch: list[Any], ctx: Context) -> None:
        """Take a batch without state. Override it where a whole batch is faster."""
        react = self.react  # type: ignore[attr-defined]
        for record in ctx.pace(batch):
            react(None, record, ctx)

    def report(self, state: Any, ctx: Context) -> None:
        ctx.emit((ctx.key, state))


class Identity(Operation):
    """The operation of a source, a sink, and a nested workflow's port."""

    def react(self, state: None, record: Any, ctx: Context) -> None:
        ctx.emit(record)

    def apply(self, batch: list[Any], ctx: Context) -> None:
        ctx.emit_all(batch)

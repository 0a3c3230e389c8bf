"""The steps of a live job that call a service's or a vat's method for each record."""

from typing import Any

from anabranch import operations
from anabranch.base.chunks import send_in_pieces
from anabranch.engines.live.diverting import divert
from anabranch.flows.context import Context
from anabranch.streams import plan


class DivertingCall(operations.Call):
    def __init__(self, step: plan.CallStep) -> None:
        super().__init__(step.method, star=step.star, results=step.wanted)
        self._label, self._on_error = step.label, step.on_error
        self.outputs = ("out", *([step.on_error.id] if step.on_error else []))  # type: ignore[misc]

    def failed(self, record: Any, error: Exception, ctx: Context) -> None:
        if self._on_error is None:
            return super().failed(record, error, ctx)
        return divert(ctx, self._on_error, self._label, error, record, None)


class TimedCall(DivertingCall):
    """Records come as (seconds, form, record), and each result gets its record's time."""

    def apply(self, batch: list[Any], ctx: Context) -> None:
        def call(timed: list[Any]) -> None:
            outcomes, kept = self._call([record for _, _, record in timed])
            ctx.then(outcomes, (kept, [entry[:2] for entry in timed]))

        send_in_pieces(list(batch), call)

    def resume(self, kept: Any, outcomes: list[Any], ctx: Context) -> None:
        records, times = kept
        timed = [(n, ok, (*times[n], result) if ok else result) for n, ok, result in outcomes]
        super().resume(records, timed, ctx)

"""Send the records that fail in a live job to their step's or source's `on_error=`."""

from typing import Any

from anabranch.base.errors import ReadError
from anabranch.connectors.diverting import diverted_entry
from anabranch.connectors.source import Place
from anabranch.flows.context import Context
from anabranch.flows.operation import Operation
from anabranch.streams import plan
from anabranch.streams.plan import Divert, Label
from anabranch.streams.tasks import context as task


def divert(
    ctx: Context, to: Divert, label: Label, error: Exception, record: Any, place: Place | None
) -> None:
    ctx.emit(diverted_entry(label, error, record, place), to.id)


def divert_unsendable(
    step: plan.Step, is_wrapped: bool, record: Any, error: Exception, ctx: Context
) -> None:
    """See `NodeSpec.takes_wrapped`."""
    bare = record[-1] if is_wrapped else record
    divert(ctx, step.on_error, step.label, error, bare, None)  # type: ignore[attr-defined]


class Unreadable(Operation):
    """Turns a source's errors into diverted records."""

    def __init__(self, label: Label) -> None:
        self._label = label

    def react(self, state: None, record: ReadError, ctx: Context) -> None:
        ctx.emit(diverted_entry(self._label, record, record.text, task.place_of(record)))

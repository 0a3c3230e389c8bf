"""Operations that need all of their records in one worker."""

from typing import Any

from anabranch.connectors.diverting import too_many_diverted
from anabranch.connectors.sink import Divert
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.operation import Operation
from anabranch.flows.strategy import Strategy
from anabranch.vats.containers import List


class Whole(Strategy):
    """One worker keeps a list. The operation's `take(items, batch, ctx)` gets it with each batch,
    and its `end(items, ctx)` at the end of input."""

    def __init__(self) -> None:
        super().__init__(workers=1)

    def deploy(self, ctx: Deploying) -> Worker:
        return ctx.spawn(List())

    def deliver(self, ctx: Context, batch: Batch) -> None:
        ctx.send(ctx.deployment, batch)

    def process(self, ctx: Context, batch: Batch, items: List[Any], role: str) -> None:
        ctx.operation.take(items, batch, ctx)

    def finish(self, ctx: Context, items: List[Any], role: str) -> None:
        ctx.operation.end(items, ctx)


class Gathering(Operation):
    strategy: Strategy = Whole()
    holds: bool | None = True

    def take(self, items: List[Any], batch: list[Any], ctx: Context) -> None:
        items.extend(batch)


class DivertLimit(Gathering):
    """Passes diverted records on, and raises once there are too many. Its list holds the count."""

    holds = False

    def __init__(self, to: Divert) -> None:
        self._to = to

    def take(self, items: List[Any], batch: list[Any], ctx: Context) -> None:
        count = (items.pop() if len(items) else 0) + len(batch)
        items.append(count)
        if count > (self._to.limit or 0):
            raise too_many_diverted(self._to, batch[-1])
        ctx.emit_all(batch)

    def end(self, items: List[Any], ctx: Context) -> None:
        """All has been passed on."""

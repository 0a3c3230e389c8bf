"""`skip` and `limit`. Each needs one count of all the records, which must outlast deployments.

Where every record comes straight from one reader, that reader counts, and errors further on can
still name a record's file and line. Otherwise the node has a worker of its own for the count, so
that it does not matter how many workers the nodes before it have.
"""

from typing import Any

from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.strategy import Strategy
from anabranch.operations import Stateless


class Counting(Strategy):
    """Its deployment is (the node's own worker or None, the count to start from)."""

    def __init__(self, own_worker: bool = False) -> None:
        super().__init__(workers=1)
        self.own_worker = own_worker
        self.roles = ("worker",) if own_worker else ()

    def deploy(self, ctx: Deploying) -> tuple[Worker | None, int]:
        return ctx.spawn() if self.own_worker else None, ctx.operation.first_count

    def deliver(self, ctx: Context, batch: Batch) -> None:
        worker, _ = ctx.deployment
        if worker is None:
            ctx.operation.apply(batch, ctx)
        else:
            ctx.send(worker, batch)

    def process(self, ctx: Context, batch: Batch, state: None, role: str) -> None:
        ctx.operation.apply(batch, ctx)


class _Counted(Stateless):
    def __init__(self, count: int) -> None:
        self.count, self.first_count = count, 0
        self.shape = f"{count} records"

    def take(self, batch: list[Any], ctx: Context) -> tuple[int, int]:
        """Count the batch. Give how many of it lie within `count`, and how many more may follow."""
        _, first_count = ctx.deployment
        counted = ctx.local.get("count", first_count)
        room = max(0, self.count - counted)
        within = min(room, len(batch))
        ctx.local["count"] = counted + within
        return within, room - within


class Skip(_Counted):
    def apply(self, batch: list[Any], ctx: Context) -> None:
        within, _ = self.take(batch, ctx)
        ctx.emit_all(batch[within:])


class Limit(_Counted):
    def __init__(self, count: int, ends_sources: bool) -> None:
        super().__init__(count)
        self.ends_sources = ends_sources

    def apply(self, batch: list[Any], ctx: Context) -> None:
        within, room = self.take(batch, ctx)
        ctx.emit_all(batch[:within])
        if self.ends_sources and not room:
            ctx.enough()

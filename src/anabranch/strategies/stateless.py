"""Spread the output of a stateless operation."""

from typing import Any

from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.routing import deal
from anabranch.flows.strategy import Local, Strategy


class RepartitionedOutput(Local):
    """Runs where its records are, and deals what it emits to workers, where the next nodes run."""

    roles = ("relay",)

    def __init__(self, workers: int | None = None) -> None:
        Strategy.__init__(self, workers)

    def deploy(self, ctx: Deploying) -> list[Worker]:
        return [ctx.spawn() for _ in range(ctx.workers)]

    def output(self, ctx: Context, batch: Batch) -> None:
        for worker, part in deal(batch, ctx.deployment, ctx):
            ctx.send(worker, part)

    def process(self, ctx: Context, batch: Batch, state: Any, role: str) -> None:
        ctx.forward(batch)

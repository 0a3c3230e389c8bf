"""Run a node's `deploy` hook, and describe the node for the store."""

import contextlib
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import UsageError
from anabranch.connectors.source import Source
from anabranch.flows.callbacks import has
from anabranch.flows.deploying.identity import identity_of, strategy_name
from anabranch.flows.layout import READER, Layout, NewWorker
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.placing import DeployContext, WorkerPlacer
from anabranch.flows.plan import NodePlan, awaited_nodes, senders_to, upstream
from anabranch.flows.runtime.pushing import Pushed
from anabranch.flows.shortcuts import combines
from anabranch.flows.strategy import Strategy


def lay_out(
    plan: NodePlan, spec: NodeSpec, count: int, placer: WorkerPlacer
) -> tuple[Layout, list[NewWorker]]:
    """Run a node's `deploy` hook. Nothing is spawned yet."""
    strategy, ctx = spec.strategy, DeployContext(spec, count, placer)
    readers = [placer.place(READER) for _ in range(spec.readers)]
    try:
        deployment = stored.dumps(strategy.deploy(ctx))
        if ctx.new_workers and type(strategy).process is Strategy.process:
            raise UsageError("It spawns workers, but has no process hook.")
        if spec.appender and spec.appender.single and len(ctx.new_workers) != 1:
            raise UsageError(f"{spec.label} is one file, so it needs one worker. Name a folder.")
    except UsageError as error:
        raise UsageError(f"The {spec} cannot be deployed with {strategy}: {error}") from None
    except Exception as error:
        error.add_note(f"In the deploy hook of {spec}")
        raise
    pickled = None
    with contextlib.suppress(Exception):
        pickled = stored.dumps(strategy)
    before = upstream(plan, spec.name)
    is_combined = bool(spec.time_from) and combines(spec.operation, strategy)
    layout = Layout(
        strategy=strategy_name(strategy),
        pickled_strategy=pickled,
        shown=repr(strategy),
        count=count,
        asked=strategy.workers,
        workers=[new_worker.worker for new_worker in ctx.new_workers],
        readers=[new_worker.worker for new_worker in readers],
        deployment=deployment,
        roles=strategy.roles,
        lasting=bool(ctx.new_workers or readers or spec.appender),
        stateless=not (ctx.new_workers and strategy.keeps_state(spec.operation)),
        end="source" if spec.source else "sink" if spec.appender else None,
        kind=spec.kind,
        named=spec.named,
        identity=identity_of(plan, spec),
        counted_by=spec.counted_by,
        before=before,
        waits_for=awaited_nodes(plan, spec.after),
        shape=spec.source.shape if spec.source else spec.operation.shape,
        read_mode=read_mode_of(spec.source) if spec.source else None,
        stampers=spec.time_from if has(spec.operation, "on_watermark") else None,
        timings=spec.timings,
        time_links=spec.time_links,
        takes_timed=spec.takes_timed,
        combined_by=tuple(dict.fromkeys(senders_to(plan, spec.name))) if is_combined else (),
    )
    return layout, readers + ctx.new_workers


def read_mode_of(source: Source[Any]) -> str:
    return "pushed" if isinstance(source, Pushed) else "polled" if source.polled else "scanned"

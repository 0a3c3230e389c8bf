"""Plan other workers for one node of a job that is running."""

import pickle

from anabranch.base import stored
from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.flows.groups import moves_groups
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.placing import DeployContext, WorkerPlacer
from anabranch.flows.runtime.controller import StoredJob
from anabranch.flows.runtime.rerouting import Target
from anabranch.flows.strategy import MAX_WORKERS
from anabranch.vats.core.messages import SLOTS
from anabranch.vats.owner import Owner
from anabranch.vats.references import vat_of


def plan_rescale(spec: NodeSpec, count: int, job: StoredJob, cluster: Owner) -> Target | None:
    """Run the strategy's `deploy` hook again. Give None if the node has that many workers."""
    require_count("workers", count, 1, MAX_WORKERS)
    strategy, layout = spec.strategy, job.layouts[spec.name]
    old = strategy.key_groups(pickle.loads(layout.deployment)) if moves_groups(strategy) else None
    if not layout.workers:
        raise UsageError(f"The {spec} runs under {strategy}, which has no workers to change.")
    if old is None and not layout.stateless:
        advice = "Stop the job, and start it with other workers=." if strategy.rescale else ""
        raise UsageError(
            f"The {spec} runs under {strategy}, whose state cannot move while it runs. {advice}"
        )
    if count == layout.count:
        return None
    slots = {worker: vat_of(job.refs[worker.number]) % SLOTS for worker in layout.workers}
    placer = WorkerPlacer(cluster.hosts(), cluster.open_client().placement, job.next_worker)
    ctx = DeployContext(spec, count, placer, slots)
    deployment = strategy.deploy(ctx)
    if ctx.all_workers == layout.workers:
        raise UsageError(
            f"The {spec} runs under {strategy}, which makes the same workers as before."
        )
    if spec.appender and spec.appender.single:
        raise UsageError(f"The {spec} writes one file, so it needs one worker.")
    if old is not None and (new := strategy.key_groups(deployment)) is not None:
        deployment = strategy.with_key_groups(deployment, old.spread_over(new))
    return Target(stored.dumps(deployment), count, ctx.all_workers, ctx.new_workers)

"""Which workers a node has, as the store keeps it, and whether new code still fits them."""

import contextlib
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import UsageError
from anabranch.base.keys import fingerprint
from anabranch.connectors.source import Source
from anabranch.flows.callbacks import has
from anabranch.flows.deploying.placing import DeployContext, WorkerPlacer
from anabranch.flows.layout import READER, Layout, NewWorker
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan, awaited_nodes, upstream
from anabranch.flows.runtime.pushing import Pushed
from anabranch.flows.strategy import Strategy
from anabranch.shipping.bindings import is_empty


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
    stampers = [name for name in before if plan[name].operation.timing]
    layout = Layout(
        strategy=type(strategy).__qualname__,
        pickled_strategy=pickled,
        options=fingerprint([vars(strategy) | {"workers": None}, has(spec.operation, "key")]),
        shown=repr(strategy),
        count=count,
        workers=[new_worker.worker for new_worker in ctx.new_workers],
        readers=[new_worker.worker for new_worker in readers],
        deployment=deployment,
        roles=strategy.roles,
        lasting=bool(ctx.new_workers or readers or spec.appender),
        stateless=not (ctx.new_workers and strategy.keeps_state(spec.operation)),
        end="source" if spec.source else "sink" if spec.appender else None,
        kind=spec.kind,
        named=spec.named,
        signature=fingerprint([spec.label, before, *_code_of(spec.operation)]),
        before=before,
        gates=awaited_nodes(plan, spec.after),
        shape=spec.source.shape if spec.source else spec.operation.shape,
        way=way_of(spec.source) if spec.source else None,
        stampers=stampers if has(spec.operation, "on_watermark") else None,
        timings=spec.timings,
    )
    return layout, readers + ctx.new_workers


def way_of(source: Source[Any]) -> str:
    return "pushed" if isinstance(source, Pushed) else "polled" if source.polled else "scanned"


def _code_of(operation: object) -> Iterator[Any]:
    """Enough to tell two unnamed nodes of one class apart."""
    for value in getattr(operation, "__dict__", {}).values():
        code = getattr(value, "__code__", None)
        if isinstance(code, types.CodeType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if not is_empty(cell)]
            yield code.co_name, code.co_code, code.co_names, code.co_consts
            yield cells, value.__defaults__, value.__kwdefaults__
        elif callable(value):
            yield getattr(value, "__qualname__", repr(value).partition(" at 0x")[0])
        else:
            yield value


def check_names(
    plan: NodePlan, new: dict[str, Layout], old: dict[str, Layout], drop: set[str]
) -> None:
    """Refuse to give stored state to a node that may not be its own, or to leave it with none."""
    for name in drop & plan.keys():
        raise UsageError(f"drop= names {plan[name]}, which is still there. Give that a new name.")
    for name, was in old.items():
        if was.lasting and name not in plan and name not in drop:
            others = [str(plan[n]) for n in plan if n not in old and new[n].lasting]
            hint = f"If it is now {' or '.join(others)}, pass name={name!r} there. " * bool(others)
            raise UsageError(
                f"The stored job has a node {name!r}, with state, and this workflow has none.\n"
                f"{hint}To delete its state, pass drop=[{name!r}] to deploy or start."
            )
        if name in plan and was.lasting and was.end != new[name].end:
            what = was.end or "operation"
            raise UsageError(f"The {plan[name]} has the name of a stored {what}. Give it another.")
        if name in plan and was.lasting and was.shape != new[name].shape:
            raise UsageError(
                f"The {plan[name]} has the state of {was.shape or 'another kind of spec'}, and "
                f"is now {new[name].shape or 'something else'}.\nDeploy it as it was; or to start "
                f"it afresh, give it a new name, and pass drop=[{name!r}] to deploy or start."
            )
    matched = [n for n in plan if n in old and old[n].lasting and not plan[n].named]
    edited = [name for name in matched if old[name].signature != new[name].signature]
    for name in edited:
        kind = new[name].kind
        earlier, now = (
            {n: x for n, x in side.items() if x.kind == kind and not x.named} for side in (old, new)
        )
        alone = Counter(new[n].kind for n in edited)[kind] == 1
        taken = any(x.signature == new[name].signature for x in earlier.values())
        if earlier.keys() != now.keys() or not alone or taken:
            raise UsageError(
                f"The {plan[name]} has no name, and has changed along with others of its kind, so "
                f"it may not be the stored {name!r}.\nGive each the name that it had, one of "
                f"{sorted(earlier)}, with name=. Give a new one a new name."
            )


def must_be_replaced(spec: NodeSpec, new: Layout, old: Layout) -> bool:
    """Does the node need other workers than it has? Raises if its state could not follow."""
    if len(new.readers) != len(old.readers) and old.lasting:
        raise UsageError(
            f"The {spec} was deployed with readers={len(old.readers)}, and each keeps its own "
            "positions, so that cannot change."
        )
    if old.end == "source" and (new.way == "pushed") != (old.way == "pushed"):
        raise UsageError(
            f"The {spec} has changed between a source and an iterator or a batch stage, so its "
            "position means nothing.\nGive it a new name, to read it from its start."
        )
    roles, were = ([worker.role for worker in x.workers] for x in (new, old))
    now, before = (
        (x.strategy, x.options, x.count, x.stateless, len(x.readers)) for x in (new, old)
    )
    if (now, roles) == (before, were):
        return False
    if old.stateless or (
        spec.strategy.rescale and not new.stateless and set(were) <= set(new.roles)
    ):
        return True
    raise UsageError(
        f"The {spec} has its state in {len(were)} workers of {old.shown}. It now has "
        f"{spec.strategy}, or has gained or lost its key, and no rescale hook can move that state."
        "\nDeploy it as it was, "
        f"or start it afresh under a new name, with deploy(cluster, drop=[{spec.name!r}])."
    )

"""Check a workflow as a whole, and put its nodes in order."""

import graphlib
import inspect
from collections.abc import Iterable
from dataclasses import replace

from anabranch.base.awaiting import refuse_async_methods
from anabranch.base.errors import UsageError
from anabranch.flows.callbacks import has
from anabranch.flows.nodes import Link, NodeSpec
from anabranch.flows.nodes import NodePlan as NodePlan
from anabranch.flows.nodes import upstream as upstream
from anabranch.flows.strategy import Strategy
from anabranch.flows.time_links import link_time

MAX_DEPTH = 100
"""Nodes without workers call each other within one turn."""


def plan_of(given: dict[str, NodeSpec], links: list[Link]) -> NodePlan:
    specs = {name: replace(spec, links={}, timings={}) for name, spec in given.items()}
    for link in links:
        specs[link.source].links.setdefault(link.output, []).append((link.target, link.input))
    linked = {(link.target, link.input) for link in links}
    for spec in specs.values():
        for port in spec.inputs:
            if (spec.name, port) not in linked:
                where = f"node[{port!r}]" if len(spec.inputs) > 1 else "node"
                raise UsageError(
                    f"Nothing leads to the input {port!r} of {spec}.\nLink it: other >> {where}."
                )
        check_strategy(spec)
    before = {name: [*upstream(specs, name), *spec.after] for name, spec in specs.items()}
    try:
        order = list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        raise UsageError(
            f"With after=, these nodes wait for each other: {error.args[1]}."
        ) from None
    depth: dict[str, int] = {}
    for name in order:
        depth[name] = 1 + max(map(depth.__getitem__, before[name]), default=0)
        if depth[name] > MAX_DEPTH:
            raise UsageError(f"More than {MAX_DEPTH} nodes lead in a row to {specs[name]}.")
    plan = {name: specs[name] for name in depth}
    link_time(plan)
    return plan


def awaited_nodes(plan: NodePlan, names: Iterable[str]) -> list[tuple[str, bool]]:
    """Give (node, whether it is endless) for all that must be ready before those nodes are."""
    awaited = []
    for name in names:
        source = plan[name].source
        before = [] if plan[name].ends_sources else awaited_nodes(plan, upstream(plan, name))
        endless = source is not None and source.endless is not False
        awaited += before if any(flag for _, flag in before) else [(name, endless)]
    return awaited


def senders_to(plan: NodePlan, name: str) -> list[str]:
    """Give the nearest sources and nodes with workers that lead to a node, once for each path.

    Stores keep a fingerprint of this list, so its order and its repeats must not change.
    """
    found: list[str] = []
    for other in upstream(plan, name):
        is_sender = plan[other].source is not None or plan[other].strategy.roles
        found += [other] if is_sender else senders_to(plan, other)
    return found


_OTHER_CALLBACKS = ("initial", "key", "merge", "react_all", "resume", "view")


def check_strategy(spec: NodeSpec) -> None:
    strategy, operation = spec.strategy, spec.operation
    try:
        if type(strategy).deliver is Strategy.deliver:
            raise UsageError(f"{strategy} has no deliver hook.")
        views = [operation.on(port) for port in spec.inputs or ("in",)]
        for callback in strategy.requires:
            if not all(has(view, callback) for view in views):
                # An operation's optional `why_no` says, for a callback, why it has none.
                why = getattr(operation, "why_no", {}).get(callback, "")
                raise UsageError(f"{strategy} needs the callback {callback}, which it lacks. {why}")
        for view in views:
            strategy.check(view)
        for name in ("react", "apply", "report", "finish", "on_timer", "on_watermark"):
            method = getattr(operation, name, None)
            if inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method):
                raise UsageError(f"{name} cannot yield or be async. Call ctx.emit(record).")
        refuse_async_methods(type(operation), _OTHER_CALLBACKS)
        for hook in ("finish", "on_timer", "on_watermark"):
            if has(operation, hook) and getattr(type(strategy), hook) is getattr(Strategy, hook):
                raise UsageError(f"{strategy} has no {hook} hook, so it would never call {hook}.")
    except UsageError as error:
        raise UsageError(f"The {spec} cannot run {spec.label}: {str(error).strip()}") from None

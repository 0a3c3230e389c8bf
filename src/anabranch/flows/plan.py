"""Check a workflow as a whole, and put its nodes in order."""

import graphlib
import inspect
from dataclasses import replace

from anabranch.base.errors import UsageError
from anabranch.flows.operation import has
from anabranch.flows.strategy import Strategy
from anabranch.flows.workflow import Step, Workflow

Plan = dict[str, Step]
"""Each node comes after those that lead to it."""
MAX_DEPTH = 100
"""Nodes without workers call each other within one turn."""


def plan_of(flow: Workflow) -> Plan:
    if not flow._steps:
        raise UsageError(f"The workflow {flow.name!r} has no nodes. Start with flow.source(...).")
    steps = {name: replace(step, links={}) for name, step in flow._steps.items()}
    for link in flow._links:
        steps[link.source].links.setdefault(link.output, []).append((link.target, link.input))
    linked = {(link.target, link.input) for link in flow._links}
    for step in steps.values():
        for port in step.inputs:
            if (step.name, port) not in linked:
                where = f"node[{port!r}]" if len(step.inputs) > 1 else "node"
                raise UsageError(
                    f"Nothing leads to the input {port!r} of {step}.\nLink it: other >> {where}."
                )
        check_strategy(step)
    before = {name: upstream(steps, name) for name in steps}
    depth: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(before).static_order():
        depth[name] = 1 + max(map(depth.__getitem__, before[name]), default=0)
        if depth[name] > MAX_DEPTH:
            raise UsageError(f"More than {MAX_DEPTH} nodes lead in a row to {steps[name]}.")
    return {name: steps[name] for name in depth}


def upstream(plan: Plan, name: str) -> list[str]:
    return [
        step.name
        for step in plan.values()
        if any(target == name for links in step.links.values() for target, _ in links)
    ]


def check_strategy(step: Step) -> None:
    strategy, operation = step.strategy, step.operation
    try:
        if type(strategy).deliver is Strategy.deliver:
            raise UsageError(f"{strategy} has no deliver hook.")
        views = [operation.on(port) for port in step.inputs or ("in",)]
        for callback in strategy.requires:
            if not all(has(view, callback) for view in views):
                why = getattr(operation, "why_no", {}).get(callback, "")
                raise UsageError(f"{strategy} needs the callback {callback}, which it lacks. {why}")
        for view in views:
            strategy.check(view)
        for name in ("react", "apply", "report", "finish", "on_timer"):
            method = getattr(operation, name, None)
            if inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method):
                raise UsageError(f"{name} cannot yield or be async. Call ctx.emit(record).")
        for hook in ("finish", "on_timer"):
            if has(operation, hook) and getattr(type(strategy), hook) is getattr(Strategy, hook):
                raise UsageError(f"{strategy} has no {hook} hook, so it would never call {hook}.")
    except UsageError as error:
        raise UsageError(f"The {step} cannot run {step.label}: {str(error).strip()}") from None

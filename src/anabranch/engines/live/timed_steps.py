"""Add the nodes of the steps that go by time."""

from anabranch.engines.live import ordered, stamping, windowing
from anabranch.engines.live.building import CompiledPart, NodeBuilder
from anabranch.flows.operation import Operation
from anabranch.streams import plan
from anabranch.streams.windows import Grid

_Side = tuple[CompiledPart, plan.TimeSpec, plan.Function | None]
"""One input of a step: its records, how their time is read, and their key."""


def watch_time(builder: NodeBuilder, step: plan.WatchTimeStep, part: CompiledPart) -> CompiledPart:
    part = builder.fused(part)
    node = builder.node(stamping.WatchTime(step), step.label, part.ends)
    if step.clock.late is not None:
        builder.output(step.clock.late, step.label, "late", None).append(node["late"])
    return part._replace(ends=(node["out"],), late=step.clock.late)


def keyed_step(
    builder: NodeBuilder,
    step: plan.WindowedStep | plan.StatefulMapStep | plan.ProcessStep,
    part: CompiledPart,
) -> CompiledPart:
    if isinstance(step, plan.ProcessStep):
        if not step.timed:
            return builder.stateful(ordered.ClockProcess(step), step, part)
        return _add(builder, ordered.TimedProcess(step), step, [(part, plan.BY_ARRIVAL, step.key)])
    operation: Operation
    if isinstance(step, plan.StatefulMapStep):
        operation = ordered.OrderedMap(step)
    elif isinstance(step.windows, Grid):
        operation = windowing.GridWindows(step)
    else:
        operation = windowing.SessionWindows(step)
    return _add(builder, operation, step, [(part, step.clock, step.key)])


def join(
    builder: NodeBuilder, step: plan.TimedJoinStep, left: CompiledPart, right: CompiledPart
) -> CompiledPart:
    sides = [(left, step.clocks[0], step.left_key), (right, step.clocks[1], step.right_key)]
    return _add(builder, ordered.TimedJoin(step), step, list(sides))


def _add(
    builder: NodeBuilder, operation: Operation, step: plan.Step, sides: list[_Side]
) -> CompiledPart:
    """Before the operation, each side gets a node that gives (key, seconds, form, record)."""
    windows = step.windows if isinstance(step, plan.WindowedStep) else None
    parts = []
    for part, clock, key in sides:
        builder.functions.append((step.label, clock.time))
        first = stamping.AddKey(key) if step.timed else stamping.Stamp(clock, key, windows)
        node = builder.node(first, step.label, builder.fused(part).ends)
        parts.append(part._replace(ends=(node,), steps=()))
    result = builder.stateful(operation, step, *parts)
    node = result.ends[0].whole or result.ends[0]
    for part, (_, clock, _), port in zip(parts, sides, ("late", "late right"), strict=False):
        if (late := part.late if step.timed else clock.late) is not None:
            ends = [node[port]] if step.timed else [part.ends[0]["late"], node[port]]
            builder.output(late, step.label, "late", None).extend(ends)
    return result

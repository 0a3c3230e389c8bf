"""Work out, from the graph alone, where each node's watermark comes from.

`runtime/watermarks.py` has the words: stamping nodes, holding nodes and origins.
"""

from typing import NamedTuple

from anabranch.flows.callbacks import has
from anabranch.flows.nodes import NodePlan, NodeSpec, upstream
from anabranch.flows.timing import TimeLinks


class _Leaving(NamedTuple):
    """What is known of the records that leave a node."""

    origins: set[str]
    """The sources and nodes in whose turns they may have started."""
    awaited: set[str]
    """Those origins with no watermark between them and here."""
    earlier: set[str]
    """The nearest nodes with a watermark in event time."""
    time_from: set[str]
    """The nearest nodes that stamp, have a watermark, or hold records."""
    clocks: set[str]
    """The nearest nodes that stamp."""


def link_time(plan: NodePlan) -> None:
    leaving: dict[str, _Leaving] = {}
    hops: dict[str, int] = {}
    for name, spec in plan.items():
        before, operation = upstream(plan, name, without=spec.tables), spec.operation
        coming = _union([leaving[other] for other in before])
        own_hops = 0 if spec.keeps_order else len(spec.strategy.roles)
        hops[name] = max(map(hops.__getitem__, before), default=0) + own_hops
        spec.in_order = hops[name] <= 1 and not coming.earlier
        if operation.timing:
            for origin in coming.origins:
                plan[origin].timings[name] = operation.timing
            spec.time_links = TimeLinks(
                waits_for=tuple(sorted(coming.awaited)), earlier=tuple(sorted(coming.earlier))
            )
            coming = coming._replace(time_from={name}, clocks={name})
        if operation.inherits_time:
            spec.time_from = sorted(coming.time_from)
            spec.time_links = spec.time_links._replace(clocks=tuple(sorted(coming.clocks)))
        elif has(operation, "on_watermark"):
            spec.time_from = [x for x in upstream(plan, name) if plan[x].operation.timing]
        leaving[name] = _leaving(spec, coming)


def _union(inputs: list[_Leaving]) -> _Leaving:
    fields = range(len(_Leaving._fields))
    return _Leaving(*({name for one in inputs for name in one[field]} for field in fields))


def _leaving(spec: NodeSpec, coming: _Leaving) -> _Leaving:
    name, operation = spec.name, spec.operation
    if spec.time_from:
        return _Leaving(coming.origins | {name}, set(), {name}, {name}, coming.clocks)
    holds = has(operation, "on_watermark") or has(operation, "finish")
    if spec.source or (holds if operation.holds is None else operation.holds):
        return _Leaving({name}, {name}, set(), {name}, coming.clocks)
    if has(operation, "on_timer"):
        return coming._replace(origins=coming.origins | {name})
    return coming

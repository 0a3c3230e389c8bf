"""Find the stored nodes of the sinks that take diverted and late records.

Users cannot name these nodes, and often add one while a job is paused. So each is known again by
where it writes, not by its place in the order. The counter of a `limit=` is known by its sink.
"""

import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from anabranch.flows.deploying import format_1
from anabranch.flows.deploying.identity import has_label_of
from anabranch.flows.layout import Layout
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan, upstream

_SINKS, _COUNTER = ("diverted", "late"), "divertlimit"
Names = dict[str, str]
"""For a node of the plan, the stored node that it is."""


def is_side_output(node: NodeSpec | Layout) -> bool:
    return not node.named and _kind(node) in (*_SINKS, _COUNTER)


def with_stored_names(plan: NodePlan, old: dict[str, Layout], drop: set[str]) -> NodePlan:
    """Give each such node the name of its stored node, or else a name that none of those has."""
    own = {name: spec for name, spec in plan.items() if is_side_output(spec)}
    others = plan.keys() - own.keys()
    stored = {name: x for name, x in old.items() if is_side_output(x) and name not in others}
    names: Names = {}
    for kind in {spec.kind for spec in own.values() if _kind(spec) in _SINKS}:
        sinks = [spec for spec in own.values() if spec.kind == kind]
        names |= _match_sinks(sinks, {n: x for n, x in stored.items() if x.kind == kind}, drop)
    for sink, stored_sink in list(names.items()):
        counters = [n for n in upstream(plan, sink) if n in own and _kind(own[n]) == _COUNTER]
        before = [n for n in old[stored_sink].before if n in stored and _kind(old[n]) == _COUNTER]
        names |= _in_order(counters, [name for name in before if name not in drop])
    for name, spec in own.items():
        if name not in names:
            names[name] = _free_name(spec, {*others, *old, *drop, *names.values()})
    return {spec.name: spec for spec in (_renamed(spec, names) for spec in plan.values())}


def _match_sinks(sinks: list[NodeSpec], stored: dict[str, Layout], drop: set[str]) -> Names:
    by_label: dict[str, list[NodeSpec]] = defaultdict(list)
    for spec in sinks:
        by_label[spec.label].append(spec)
    names: Names = {}
    for alike in by_label.values():
        same_place = [name for name, layout in stored.items() if _writes_to(alike[0], layout)]
        names |= _in_order([spec.name for spec in alike], same_place)
    # The others have been moved, if as many are left on both sides.
    left_over = [name for name in stored if name not in names.values() and name not in drop]
    return names | _in_order([spec.name for spec in sinks if spec.name not in names], left_over)


def _writes_to(spec: NodeSpec, old: Layout) -> bool:
    if old.identity is None:
        return format_1.has_code_of(spec, old)
    return has_label_of(spec, old.identity)


def _in_order(new: list[str], old: list[str]) -> Names:
    return dict(zip(new, old, strict=True)) if len(new) == len(old) else {}


def _free_name(spec: NodeSpec, taken: Container[str]) -> str:
    numbered = (f"{spec.kind}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([spec.name], numbered) if name not in taken)


def _renamed(spec: NodeSpec, names: Names) -> NodeSpec:
    links = {
        output: [(names.get(target, target), port) for target, port in targets]
        for output, targets in spec.links.items()
    }
    after = tuple(names.get(name, name) for name in spec.after)
    return replace(spec, name=names.get(spec.name, spec.name), links=links, after=after)


def _kind(node: NodeSpec | Layout) -> str:
    """Leave out the names of the workflows that it is nested in."""
    return node.kind.rpartition("/")[2]

"""Decide whether new code fits a job's stored nodes. Whatever would misread state is refused."""

from anabranch.base.errors import UsageError
from anabranch.flows.deploying import format_1
from anabranch.flows.deploying.identity import same_settings
from anabranch.flows.deploying.side_outputs import is_side_output
from anabranch.flows.layout import Layout
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan

Layouts = dict[str, Layout]


def check_nodes(plan: NodePlan, new: Layouts, old: Layouts, drop: set[str]) -> None:
    """Refuse to give stored state to a node that may not be its own, or to leave it with none."""
    for name in drop & plan.keys():
        raise UsageError(f"drop= names {plan[name]}, which is still there. Give that a new name.")
    for name, layout in old.items():
        if name in plan and layout.has_state:
            _check_state(plan[name], new[name], layout)
        elif name not in plan and name not in drop:
            _check_gone(name, layout, [plan[n] for n in plan if n not in old], new)
    for kind in dict.fromkeys(x.kind for x in new.values() if not is_side_output(x)):
        _check_unnamed(plan, _unnamed(new, kind), _unnamed(old, kind))


def _check_gone(name: str, old: Layout, added: list[NodeSpec], new: Layouts) -> None:
    """Refuse to remove a stored node that has state.

    A `skip` or `limit` without a worker may go, unless it seems only to have a new name.
    """
    if is_side_output(old):
        others = []
    elif old.lasting:
        others = [spec for spec in added if new[spec.name].lasting and not is_side_output(spec)]
    elif old.counted_by or (old.identity is None and old.kind == "skip"):
        others = [spec for spec in added if spec.counted_by and spec.kind == old.kind]
    else:
        return
    if old.lasting or others:
        naming = f"call .named({name!r}) on its stream, or " * (old.end == "source")
        hint = f"If it is now {' or '.join(map(str, others))}, {naming}pass name={name!r} there. "
        raise UsageError(
            f"The stored job has a node {name!r}, with state, and this workflow has none.\n"
            f"{hint if others else ''}To delete its state, and any records on their way to it, "
            f"pass drop=[{name!r}] to deploy or start."
        )


def _check_state(spec: NodeSpec, new: Layout, old: Layout) -> None:
    if old.end != new.end:
        what = old.end or "operation"
        raise UsageError(f"The {spec} has the name of a stored {what}. Give it another.")
    if old.workers and old.takes_timed != new.takes_timed:
        problem = "has gained or lost the time that with_time gives its records"
    elif old.counted_by and new.counted_by:
        if old.counted_by == new.counted_by:
            return
        problem = f"has its count in {old.counted_by}, and would now count in {new.counted_by}"
    elif old.shape != new.shape:
        problem = (
            f"has the state of {old.shape or 'another kind of step'}, and is now "
            f"{new.shape or 'something else'}"
        )
    elif _have_moved(_parts(new), _parts(old)):
        problem = (
            "has its state in parts, such as those of all_of or the sides of a join, and they "
            "are now in another order"
        )
    else:
        return
    raise UsageError(
        f"The {spec} {problem}.\nDeploy it as it was; or to start it afresh, give it a new name, "
        f"and pass drop=[{spec.name!r}] to deploy or start. That also deletes any records on their "
        "way to it, so stop the job cleanly first."
    )


def _parts(layout: Layout) -> list[int]:
    return layout.identity.state_parts if layout.identity else []


def _have_moved(new: list[int], old: list[int]) -> bool:
    """Is there a part that both have, but nowhere in the same place?"""
    in_place = {part for part, earlier in zip(new, old, strict=False) if part == earlier}
    return bool((set(new) & set(old)) - in_place)


def _unnamed(layouts: Layouts, kind: str) -> Layouts:
    return {name: x for name, x in layouts.items() if x.kind == kind and not x.named}


def _check_unnamed(plan: NodePlan, new: Layouts, old: Layouts) -> None:
    """These nodes are of one kind, and are named by their order. One of them may be edited at a
    time, as long as none is added or removed, and it does not become like another."""
    matched = [name for name in new if name in old and old[name].has_state]
    edited = [name for name in matched if not _is_unchanged(plan[name], new[name], old[name])]
    # What format 1 stored may only look edited.
    surely_edited = [name for name in edited if old[name].identity is not None]
    for name in matched:
        others = [layout for other, layout in old.items() if other != name]
        in_doubt = name in edited and (new.keys() != old.keys() or len(surely_edited) > 1)
        if in_doubt or any(_has_become(plan[name], new[name], old[name], x) for x in others):
            raise UsageError(
                f"The {plan[name]} has no name, and has changed along with others of its kind, so "
                f"it may not be the stored {name!r}.\nGive each the name that it had, one of "
                f"{sorted(old)}, with name=. Give a new one a new name."
            )


def _is_unchanged(spec: NodeSpec, new: Layout, old: Layout) -> bool:
    if old.identity is None or new.identity is None:
        return format_1.is_unchanged(spec, new, old)
    return same_settings(new.identity.code, old.identity.code)


def _has_become(spec: NodeSpec, new: Layout, own: Layout, other: Layout) -> bool:
    """Is the node now like another stored node, in a way in which it is not like its own?"""
    if _is_unchanged(spec, new, other) and not _is_unchanged(spec, new, own):
        return True
    if own.identity is None:
        return format_1.has_code_of(spec, other) and not format_1.has_code_of(spec, own)
    return _parts(new) == _parts(other) != _parts(own)


def must_be_replaced(spec: NodeSpec, new: Layout, old: Layout) -> bool:
    """Does the node need other workers than it has? Raises if its state could not follow."""
    if len(new.readers) != len(old.readers) and old.lasting:
        raise UsageError(
            f"The {spec} was deployed with readers={len(old.readers)}, and each keeps its own "
            "positions, so that cannot change."
        )
    if old.end == "source" and (new.read_mode == "pushed") != (old.read_mode == "pushed"):
        raise UsageError(
            f"The {spec} has changed between a source and an iterator or a batch stage, so its "
            "position means nothing.\nGive it a new name, to read it from its start."
        )
    if _workers(new) == _workers(old) and _has_same_options(spec, new, old):
        return False
    keeps_roles = {worker.role for worker in old.workers} <= set(new.roles)
    if old.stateless or (spec.strategy.rescale and not new.stateless and keeps_roles):
        return True
    raise UsageError(
        f"The {spec} has its state in {len(old.workers)} workers of {old.shown}. It now has "
        f"{spec.strategy}, or has gained or lost its key, and no rescale hook can move that state."
        "\nDeploy it as it was, "
        f"or start it afresh under a new name, with deploy(cluster, drop=[{spec.name!r}])."
    )


def _workers(layout: Layout) -> tuple[object, ...]:
    roles = [worker.role for worker in layout.workers]
    return layout.strategy, layout.count, layout.stateless, len(layout.readers), roles


def _has_same_options(spec: NodeSpec, new: Layout, old: Layout) -> bool:
    if old.identity is None or new.identity is None:
        return format_1.has_same_options(spec, old)
    same_key = new.identity.keyed == old.identity.keyed
    return same_key and same_settings(new.identity.options, old.identity.options)

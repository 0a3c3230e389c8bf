"""Describe a task for the runtime and for drawings: its state, its statements and what follows."""

import ast
from typing import Any

from anabranch.cutting import trees
from anabranch.programs.compiled import GatherSpec, TaskElement
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut, CutTask
from anabranch.programs.compiler.generate import part_variables


def describe_task(method: str, task: CutTask, cut: Cut) -> TaskElement:
    place, gather = task.place, None
    element, access, key = (place.element, place.access, place.text) if place else (None, None, "")
    if task.ops and task.first.gathers:
        assignment = task.first.node
        how, field, *more = assignment.value.args
        element, access = field.attr, "global"
        lends = how.value in ("whole", "copies") or (how.value == "map" and _gives_parts(more[0]))
        gather = GatherSpec(how.value, tuple(part_variables(task)), assignment.targets[0].id, lends)
    following = [after for op in task.ops for after in op.next] if task.ops else [task.first]
    next_tasks = [cut.tasks.index(cut.starts[op]) for op in following if op in cut.starts]
    return TaskElement(
        name=f"{method} {cut.tasks.index(task) + 1}" if len(cut.tasks) > 1 else method,
        element=element,
        access=access,
        key=key,
        statements=tuple(filter(None, map(_as_written, task.ops))),
        live=tuple(name for name in task.live if name != "self"),
        next=tuple(dict.fromkeys(next_tasks)),
        gather=gather,
    )


def _gives_parts(function: Any) -> bool:
    """Does the function that runs on each replica give parts of it, rather than new values?"""
    each = function.body.elt
    while isinstance(each, ast.Call) and getattr(each.func, "attr", None) == "get":
        each = each.func
    return isinstance(trees.root_of(each), ast.Name)


def _as_written(op: Op) -> str:
    """Give an operation as the user would have written it."""
    node = op.node
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Return) and node.value is None):
        return ""
    if isinstance(step := getattr(node, "left", None), ast.NamedExpr):
        return f"next {step.target.id} of {ast.unparse(step.value.args[0])}?"  # type: ignore[attr-defined]
    if isinstance(node, ast.expr):
        return f"{ast.unparse(node)}?"
    value = getattr(node, "value", None)
    if isinstance(node, ast.Assign) and isinstance(value, ast.Call):
        target = ast.unparse(node.targets[0])
        if trees.called(value) == "_take":
            return f"{target} = {ast.unparse(value.args[0])}"
        if op.gathers:
            return _gather_as_written(target, value.args)
    return ast.unparse(node)


def _gather_as_written(target: str, arguments: list[Any]) -> str:
    """`arguments` are those of `_everywhere(how, field, ...)`."""
    how, field, last = arguments[0].value, ast.unparse(arguments[1]), arguments[-1]
    if how == "map":
        one_replica = f"[{last.args.args[0].arg}]"
        return f"{target} = " + ast.unparse(last.body).replace(one_replica, f"ab.replicas({field})")
    return {
        "count": f"{target} = len({field})",
        "clear": f"{field}.clear()",
        "whole": f"{target} = {field}",
        "copies": f"{target} = ab.replicas({field})",
        "assign": f"ab.assign_replicas({field}, {ast.unparse(last)})",
    }[how]

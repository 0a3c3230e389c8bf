"""Cut the graph of operations into tasks, and find what must flow between them.

A cut is made as late as it can be: before an operation whose place is not surely the one at which
the call already is. A task is all that can be reached from one cut without crossing another.
"""

import ast
from dataclasses import dataclass, field

from anabranch.cutting import trees
from anabranch.cutting.dataflow import forward, live_variables
from anabranch.programs.compiler.accesses import NO_SINGLE_PLACE, Accesses, AccessPlace
from anabranch.programs.compiler.control import Op


@dataclass(eq=False)
class CutTask:
    first: Op
    place: AccessPlace | None
    live: list[str]
    """The variables that it is given."""
    maybe_unset: set[str]
    """Those of them that may have no value yet."""
    ops: list[Op] = field(default_factory=list)


@dataclass
class Cut:
    tasks: list[CutTask]
    starts: dict[Op, CutTask]
    """Each task but the first, by the operation before which the cut lies."""
    routing: list[ast.stmt]
    """The statements of the first task that compute its key from the parameters."""


def _flow(op: Op, known: frozenset[str] = frozenset()) -> tuple[set[str], set[str]]:
    needed, sets = trees.flow([op.node], known)
    if isinstance(step := getattr(op.node, "left", None), ast.NamedExpr):  # a loop's next item
        sets.add(step.target.id)
    return needed, sets


def cut(ops: list[Op], parameters: list[str], accesses: Accesses) -> Cut:
    first_access, routing = _first_access(ops, accesses)

    def moved(op: Op, place: AccessPlace) -> AccessPlace:
        place = op.place or place
        return (
            NO_SINGLE_PLACE
            if place.key and trees.read(place.key) & trees.modified(op.node)
            else place
        )

    place_before = forward(
        ops, NO_SINGLE_PLACE, moved, lambda a, b: a if a == b else NO_SINGLE_PLACE
    )
    resumed = {following for op in ops if op.gathers for following in op.next}
    cuts = [
        op
        for op in ops
        if op in resumed
        or op.gathers
        or (op.place and op.place != place_before[op] and op is not first_access)
    ]
    live = live_variables(ops, _flow, accesses.unit.variables - {"self"})
    known = forward(
        ops, frozenset(parameters), lambda op, k: frozenset(_flow(op, k)[1]), frozenset.intersection
    )
    starts = {op: CutTask(op, op.place, sorted(live[op]), live[op] - known[op]) for op in cuts}
    entry = CutTask(ops[0], first_access.place if first_access else None, parameters, set())
    for task in (entry, *starts.values()):
        pending = [] if task is entry and ops[0] in starts else [task.first]
        for op in pending:
            pending += [n for n in op.next if n not in starts and n not in pending]
        task.ops = sorted(pending, key=ops.index)
    return Cut([entry, *starts.values()], starts, routing)


def _first_access(ops: list[Op], accesses: Accesses) -> tuple[Op | None, list[ast.stmt]]:
    """Find the first access, if a caller can work out its key. The call then starts there."""
    before, op = list[Op](), ops[0]
    while op.place is None and len(op.next) == 1 and op not in before:
        before.append(op)
        op = op.next[0]
    entered = {n for other in ops if other not in before for n in other.next}
    if op.place is None or op.place.access == "global" or entered & {*before, op}:
        return None, []
    needed, routing = trees.read(op.place.key) if op.place.key else set(), list[ast.stmt]()
    for node in (earlier.node for earlier in reversed(before)):
        if trees.modified(node) & needed:
            if not isinstance(node, ast.Assign) or not accesses.is_pure(node.value):
                return None, []
            if trees.modified(node) != trees.bound(node):
                return None, []
            needed = (needed - trees.bound(node)) | trees.read(node)
            routing.insert(0, node)
    return op, routing

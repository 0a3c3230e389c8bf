"""Warn of a method that is cut between a read and a write that depends on it.

Another call may change what was read in between, which is how a bank loses money. A write depends
on a read if it uses a variable that comes from it, or if the read decides whether it runs.
"""

import ast
import linecache
import warnings
from typing import NamedTuple

from anabranch.base.errors import AtomicityWarning
from anabranch.cutting import trees
from anabranch.cutting.dataflow import forward
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut
from anabranch.programs.compiler.source import LINES


class _Influence(NamedTuple):
    carrier: str | Op
    """A variable that comes from the read, or a test that does and that decides what runs."""
    read: Op
    has_crossed: bool = False


Influences = frozenset[_Influence]
_GATHERED_WRITES = ("clear", "assign")


def warn_if_not_atomic(ops: list[Op], cut: Cut, accesses: Accesses) -> None:
    if len(cut.tasks) > 1 and (found := _Search(ops, cut, accesses).first_pair()):
        _warn(*found, accesses)


class _Search:
    def __init__(self, ops: list[Op], cut: Cut, accesses: Accesses) -> None:
        self._ops, self._cut, self._accesses = ops, cut, accesses
        self._always_after = _always_after(ops)

    def first_pair(self) -> tuple[Op, Op] | None:
        """Give (the read, the write)."""
        empty: Influences = frozenset()
        before = forward(self._ops, empty, self._after, frozenset.union)
        for op in filter(self._writes, self._ops):
            arriving = self._on_arrival(op, before[op])
            if reads := [x.read for x in self._bearing_on(op, arriving) if x.has_crossed]:
                return min(reads, key=self._ops.index), op
        return None

    def _on_arrival(self, op: Op, influences: Influences) -> list[_Influence]:
        """A test stops deciding where its branches meet again."""
        return [
            x._replace(has_crossed=x.has_crossed or op in self._cut.starts)
            for x in influences
            if isinstance(x.carrier, str) or op not in self._always_after[x.carrier]
        ]

    def _bearing_on(self, op: Op, influences: list[_Influence]) -> list[_Influence]:
        variables = trees.read(op.node)
        return [x for x in influences if isinstance(x.carrier, Op) or x.carrier in variables]

    def _after(self, op: Op, influences: Influences) -> Influences:
        arriving = self._on_arrival(op, influences)
        reads = {(x.read, x.has_crossed) for x in self._bearing_on(op, arriving)}
        if self._reads(op):
            reads.add((op, False))
        carriers: list[str | Op] = [*trees.modified(op.node)]
        if len(op.next) > 1 or _may_end(op):
            carriers.append(op)
        _, replaced = trees.flow([op.node])
        kept = [x for x in arriving if x.carrier not in replaced]
        return frozenset([*kept, *(_Influence(c, *read) for c in carriers for read in reads)])

    def _reads(self, op: Op) -> bool:
        """An update in place, such as `self.n[k] += 1`, passes nothing on."""
        node = op.node
        if op.place is None or (op.gathers and self._writes(op)):
            return False
        if isinstance(node, ast.Assign | ast.AugAssign):
            return not self._accesses.is_stateless(node.value) or (
                isinstance(node, ast.AugAssign) and not self._writes(op)
            )
        return True

    def _writes(self, op: Op) -> bool:
        if op.gathers:
            return op.node.value.args[0].value in _GATHERED_WRITES
        return any(map(self._is_write, ast.walk(op.node)))

    def _is_write(self, node: ast.AST) -> bool:
        accesses = self._accesses
        if accesses.element(node):
            return not isinstance(node.ctx, ast.Load)  # type: ignore[attr-defined]
        target = trees.changed(node)
        return target is not None and accesses.path(target) is not None


def _may_end(op: Op) -> bool:
    ends = (ast.Return, ast.Raise, ast.Assert)
    return any(isinstance(part, ends) for part in trees.own_nodes(op.node))


def _always_after(ops: list[Op]) -> dict[Op, set[Op]]:
    """Give the operations that run after each one, whichever way the method goes from there."""
    after = {op: set() if _may_end(op) else set(ops) for op in ops}
    changing = True
    while changing:
        changing = False
        for op in reversed(ops):
            if after[op]:
                now = set.intersection(*({following, *after[following]} for following in op.next))
                changing, after[op] = changing or now != after[op], now
    return after


def _warn(read: Op, write: Op, accesses: Accesses) -> None:
    unit = accesses.unit

    def place(op: Op) -> tuple[str, int]:
        index, line = divmod(op.node.lineno, LINES)
        return unit.functions[index].__code__.co_filename, line

    def shown(op: Op) -> str:
        file, line = place(op)
        return f"{file}:{line}: {linecache.getline(file, line).strip()}"

    uses = (accesses.element(part) for op in (read, write) for part in ast.walk(op.node))
    way_out = "Mark it with @ab.atomic"
    if not all(element.partitioned for element in uses if element):
        way_out = "Declare the fields with ab.partitioned and mark it with @ab.atomic"
    text = (
        f"{unit.subject.cls.__name__}.{unit.name} is cut between a read and a write that depends "
        f"on it, so another call may change the state in between.\n"
        f"  It reads at  {shown(read)}\n  It writes at {shown(write)}\n"
        f"{way_out}. If that does no harm here, mark it with @ab.atomic(False)."
    )
    module = unit.functions[0].__module__
    warnings.warn_explicit(text, AtomicityWarning, *place(write), module=module)

"""Warn of a method that is cut between a read and a write that depends on it.

Another call may change what was read in between, which is how a bank loses money. A write depends
on a read if it uses a variable that comes from it, or if the read decides whether it runs.
"""

import ast
import linecache
import warnings
from collections.abc import Iterable
from typing import TypeVar

from anabranch.base.errors import AtomicityWarning
from anabranch.cutting import trees
from anabranch.cutting.dataflow import forward
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut
from anabranch.programs.compiler.source import LINES

K = TypeVar("K")
Influences = dict[tuple[str | Op, bool], int]
"""By (carrier, whether a cut lies between): the number of the first operation whose read it
carries. A carrier is a variable, or a test that decides what runs."""
_GATHERED_WRITES = ("clear", "assign")


def warn_if_not_atomic(ops: list[Op], cut: Cut, accesses: Accesses) -> None:
    if len(cut.tasks) > 1 and (found := _Search(ops, cut, accesses).first_pair()):
        _warn(*found, accesses)


class _Search:
    def __init__(self, ops: list[Op], cut: Cut, accesses: Accesses) -> None:
        self._ops, self._cut, self._accesses = ops, cut, accesses
        self._always_after = _always_after(ops)
        self._uses = {op: trees.read(op.node) for op in ops}
        self._replaces = {op: trees.flow([op.node])[1] for op in ops}
        self._own_read = {op: n for n, op in enumerate(ops) if self._reads(op)}
        self._carriers: dict[Op, list[str | Op]] = {
            op: [*trees.modified(op.node), *[op] * (len(op.next) > 1 or _may_end(op))] for op in ops
        }

    def first_pair(self) -> tuple[Op, Op] | None:
        """Give (the read, the write)."""
        none: Influences = {}
        before = forward(
            self._ops, none, self._after, lambda a, b: _first([*a.items(), *b.items()])
        )
        for op in filter(self._writes, self._ops):
            if (
                read := self._reads_behind(op, self._on_arrival(op, before[op])).get(True)
            ) is not None:
                return self._ops[read], op
        return None

    def _on_arrival(self, op: Op, influences: Influences) -> Influences:
        """A test stops deciding where its branches meet again."""
        is_cut = op in self._cut.starts
        return _first(
            ((carrier, has_crossed or is_cut), read)
            for (carrier, has_crossed), read in influences.items()
            if isinstance(carrier, str) or op not in self._always_after[carrier]
        )

    def _reads_behind(self, op: Op, influences: Influences) -> dict[bool, int]:
        return _first(
            (has_crossed, read)
            for (carrier, has_crossed), read in influences.items()
            if isinstance(carrier, Op) or carrier in self._uses[op]
        )

    def _after(self, op: Op, influences: Influences) -> Influences:
        arriving = self._on_arrival(op, influences)
        reads = list(self._reads_behind(op, arriving).items())
        if op in self._own_read:
            reads.append((False, self._own_read[op]))
        kept = [item for item in arriving.items() if item[0][0] not in self._replaces[op]]
        new = [((c, has_crossed), read) for c in self._carriers[op] for has_crossed, read in reads]
        return _first([*kept, *new])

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


def _first(pairs: Iterable[tuple[K, int]]) -> dict[K, int]:
    """Give the lowest number for each key."""
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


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

"""The intermediate form: a graph of operations, each of which runs at one place or at any.

A compound statement that stays at one place is one operation, so such a loop is never cut.
"""

import ast
from dataclasses import dataclass, field
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.trees import assign, at, call, load
from anabranch.programs.compiler.accesses import NO_SINGLE_PLACE, Accesses, AccessPlace


@dataclass(eq=False)
class Op:
    """A statement and what follows it; or a test, and what follows if it is true and if not."""

    node: Any
    place: AccessPlace | None
    next: list["Op"] = field(default_factory=list)

    @property
    def gathers(self) -> bool:
        """Is it `variable = _everywhere(how, field, ...)`?"""
        return self.place == NO_SINGLE_PLACE


def control_graph(body: list[ast.stmt], accesses: Accesses, end: ast.AST) -> list[Op]:
    """Give the operations that can be reached, in the order of the source, the first one first."""
    builder = _Builder(accesses)
    first = builder.block([*body, at(ast.Return(None), end)], Op(None, None), None)
    reached, pending = set(), [first]
    while pending:
        if (op := pending.pop()) not in reached:
            reached.add(op)
            pending += op.next
    return [first, *(op for op in reversed(builder.ops) if op in reached and op is not first)]


class _Builder:
    """It works backwards, so that what follows an operation is there when it is made."""

    def __init__(self, accesses: Accesses) -> None:
        self._accesses, self._unit = accesses, accesses.unit
        self.ops: list[Op] = []

    def block(self, statements: list[ast.stmt], follow: Op, loop: tuple[Op, Op] | None) -> Op:
        """`loop` is where break and continue lead."""
        for statement in reversed(statements):
            follow = self._statement(statement, follow, loop)
        return follow

    def _op(self, node: ast.AST, *following: Op) -> Op:
        assert (
            self._accesses.stays(node)
            or trees.called(getattr(node, "value", node)) == "_everywhere"
        ), ast.unparse(node)
        self.ops.append(Op(node, next(self._accesses.places(node), None), list(following)))
        return self.ops[-1]

    def _statement(self, node: ast.stmt, follow: Op, loop: tuple[Op, Op] | None) -> Op:
        if isinstance(node, ast.Break | ast.Continue):
            assert loop is not None
            return loop[isinstance(node, ast.Continue)]
        if isinstance(node, ast.Return | ast.Raise):
            return self._op(node)
        stays, jumps = self._accesses.stays(node), trees.jumps(node)
        if isinstance(node, ast.If) and (jumps or not stays):
            no, yes = (self.block(part, follow, loop) for part in (node.orelse, node.body))
            return self._op(node.test, yes, no)
        if isinstance(node, trees.LOOPS) and not stays:
            return self._loop(node, follow, loop)
        if jumps:
            return self.block(self._without_jumps(node, jumps), follow, loop)
        if trees.called(getattr(node, "value", node)) == "_everywhere":
            follow = self._op(at(ast.Pass(), node), follow)  # where the answers come together
        return self._op(node, follow)

    def _loop(self, node: ast.For | ast.While, follow: Op, outer: tuple[Op, Op] | None) -> Op:
        ended, head, body = self.block(node.orelse, follow, outer), Op(None, None), node.body
        if isinstance(node, ast.For):
            item = self._unit.fresh()
            step = ast.NamedExpr(ast.Name(item, ast.Store()), call("next", node.iter, load("_END")))
            test: ast.expr = at(ast.Compare(step, [ast.IsNot()], [load("_END")]), node)
            body = [at(ast.Assign([node.target], load(item)), node), *body]
        else:
            test = node.test
        inside = self.block(body, head, (follow, head))
        if isinstance(test, ast.Constant) and test.value:
            made = self._op(at(ast.Pass(), node), inside)
        else:
            made = self._op(test, inside, ended)
        head.node, head.place, head.next = made.node, made.place, made.next
        self.ops[-1] = head
        return head

    def _without_jumps(self, node: ast.stmt, jumps: list[ast.stmt]) -> list[ast.stmt]:
        """Have a try or a with note how it left the loop around it, and jump after it has ended."""
        flag = self._unit.fresh("jump")

        class JumpsToFlags(ast.NodeTransformer):
            def visit_Break(self, node: ast.stmt) -> Any:
                noted = [assign(flag, type(node).__name__, node), at(ast.Break(), node)]
                return noted if node in jumps else node

            visit_Continue = visit_Break

        once = ast.While(ast.Constant(True), [JumpsToFlags().visit(node), ast.Break()], [])
        checks = [
            ast.If(ast.Compare(load(flag), [ast.Eq()], [ast.Constant(kind.__name__)]), [kind()], [])
            for kind in (ast.Break, ast.Continue)
        ]
        return [assign(flag, None, node), *(at(part, node) for part in (once, *checks))]

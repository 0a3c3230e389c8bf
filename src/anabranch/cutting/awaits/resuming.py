"""Let a function leave at an await, and be entered there again, inside its own loops and blocks.

The awaits are numbered from 1, in the order of the source. `AT` is the one to go back to, and 0
once that is reached. On the way there, statements are skipped, and each test gives the answer that
leads to it:

    if not AT:
        first()
    while (AT <= 1) if AT else test():
        if not AT:
            awaited = second()
            raise Suspension(1, awaited, locals())
        AT = 0
        if ERRORS:
            raise ERRORS.pop()
        result = VALUE

`Suspension` passes the user's handlers, and sets `LEAVING`, so that `finally` does not run. A
`return` would be simpler, but Python copies each `finally` for each `return` inside it. To get back
into an `except` or a `finally`, the function does again what led there: it raises the saved error,
or returns the saved value.
"""

import ast
import itertools
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.awaits.reading import call_tool, tool
from anabranch.cutting.awaits.variables import is_await
from anabranch.cutting.trees import assign, at, load

AT, SAVED, VALUE, ERRORS, LEAVING = "(at)", "(saved)", "(value)", "(errors)", "(leaving)"


def awaits_in(*nodes: ast.AST) -> list[ast.Await]:
    """Give them in the order in which they are numbered."""
    parts = (part for node in nodes for part in trees.own_nodes(node))
    return [part for part in parts if isinstance(part, ast.Await)]


def restoring(name: str) -> ast.stmt:
    is_saved = ast.Compare(ast.Constant(name), [ast.In()], [load(SAVED)])
    value = ast.Subscript(load(SAVED), ast.Constant(name), ast.Load())
    return ast.If(is_saved, [ast.Assign([ast.Name(name, ast.Store())], value)], [])


class Resumer:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.numbers: dict[Any, int] = {node: n for n, node in enumerate(awaits_in(*body), 1)}
        self.reasons: dict[ast.AST, tuple[str, ...]] = {}
        """For each await, the variables that say why each `except` and `finally` around it runs.
        One holds ("raise", error), ("return", value), or (another word, None)."""
        self._open: tuple[str, ...] = ()
        self._loops = 0
        self._lasts: dict[ast.AST, int] = {}

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        left = self._last(*statements)
        for has_awaits, run in itertools.groupby(statements, lambda node: bool(self._last(node))):
            if not has_awaits:
                plain = list(run)
                guarded = ast.copy_location(ast.If(_is_running(), plain, []), plain[0])
                result += [guarded] if left else plain
                continue
            for node in run:
                last = self._last(node)
                guarded = ast.If(_up_to(last), self._statement(node), [])
                result.append(ast.copy_location(guarded, node))
                left = 0 if last == left else left
        return result

    def _last(self, *nodes: ast.AST) -> int:
        """Give the number of their last await, or 0. Ask before they are rewritten."""
        for node in nodes:
            if node not in self._lasts:
                inner = self._last(*ast.iter_child_nodes(node))
                self._lasts[node] = self.numbers.get(node, inner)
        return max(map(self._lasts.__getitem__, nodes), default=0)

    def _statement(self, node: Any) -> list[ast.stmt]:
        if is_await(node):
            return self._await(node)
        if isinstance(node, ast.Try):
            return [self._finally(node) if node.finalbody else self._except(node)]
        is_loop = isinstance(node, ast.While)
        node.test = at(ast.IfExp(load(AT), _up_to(self._last(*node.body)), node.test), node.test)
        self._loops += is_loop
        node.body = self.block(node.body)
        self._loops -= is_loop
        node.orelse = self.block(node.orelse)
        return [node]

    def _await(self, node: Any) -> list[ast.stmt]:
        awaited, [target] = node.value, node.targets
        self.reasons[awaited] = self._open
        number = ast.Constant(self.numbers[awaited])
        suspension = call_tool("Suspension", number, load(target.id), call_tool("locals"))
        suspend: list[ast.stmt] = [ast.Assign([target], awaited.value), ast.Raise(suspension, None)]
        error = ast.Call(ast.Attribute(load(ERRORS), "pop", ast.Load()), [], [])
        return [
            ast.If(_is_running(), suspend, []),
            assign(AT, 0, node),
            ast.If(load(ERRORS), [ast.Raise(error, None)], []),
            ast.Assign([target], load(VALUE)),
        ]

    def _inside(self, reason: str, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer, self._open = self._open, (*self._open, reason)
        entered = ast.If(load(AT), [ast.Expr(call_tool("reentered", load(reason)))], [])
        result = [entered, *self.block(statements)]
        self._open = outer
        return result

    def _reason(self, kind: str) -> str:
        return f"(in {kind}{'|' * len(self._open)})"

    def _except(self, node: ast.Try) -> ast.stmt:
        reason, last_handled = self._reason("except"), self._last(*node.handlers)
        again = ast.If(_up_to(last_handled), [ast.Raise(_part(reason, 1), None)], [])
        node.body = [ast.If(_up_to(self._last(*node.body)), self.block(node.body), [again])]
        node.orelse = self.block(node.orelse)
        for handler in node.handlers:
            anything, last = tool("BaseException"), self._last(handler)
            if_resuming = ast.IfExp(_up_to(last), anything, ast.Tuple([], ast.Load()))
            handler.type = ast.IfExp(load(AT), if_resuming, handler.type or anything)
            if last:
                noted = _note(reason, "raise", call_tool("exception"))
                restored = [restoring(handler.name)] if handler.name else []
                handler.body = [
                    ast.If(_is_running(), [noted], restored),
                    *self._inside(reason, handler.body),
                ]
        node.handlers.insert(0, _passing_fatal_errors())
        return node

    def _finally(self, node: ast.Try) -> ast.stmt:
        body = node.body
        if node.handlers:
            body = [ast.copy_location(ast.Try(body, node.handlers, node.orelse, []), node)]
        last, final = self._last(*body), node.finalbody
        inner = ast.Try(self.block(body), [_passing_fatal_errors()], [], [])
        again: list[ast.stmt] = []
        if self._last(*final):
            reason = self._reason("finally")
            self._note_ways_out(inner, reason)
            final, again = self._inside(reason, final), self._repeat(reason)
        unless_leaving = ast.If(ast.UnaryOp(ast.Not(), load(LEAVING)), final, [])
        return ast.Try([ast.If(_up_to(last), [inner], again)], [], [], [unless_leaving])

    def _note_ways_out(self, node: ast.Try, reason: str) -> None:
        jumps = trees.jumps(node)

        class Noter(ast.NodeTransformer):
            def visit_Return(self, node: ast.Return) -> Any:
                noted = at(_note(reason, "return", node.value or ast.Constant(None)), node)
                return [noted, ast.Return(_part(reason, 1))]

            def visit_Break(self, node: ast.stmt) -> Any:
                word = type(node).__name__.lower()
                return [_note(reason, word, ast.Constant(None)), node] if node in jumps else node

            def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
                return node

            visit_Continue = visit_Break

        Noter().visit(node)
        failed = [_note(reason, "raise", call_tool("exception")), ast.Raise(None, None)]
        node.handlers.append(ast.ExceptHandler(None, None, failed))
        node.orelse = [_note(reason, "end", ast.Constant(None))]

    def _repeat(self, reason: str) -> list[ast.stmt]:
        ways: dict[str, ast.stmt] = {
            "raise": ast.Raise(_part(reason, 1), None),
            "return": ast.Return(_part(reason, 1)),
        }
        if self._loops:
            ways |= {"break": ast.Break(), "continue": ast.Continue()}
        return [
            ast.If(ast.Compare(_part(reason, 0), [ast.Eq()], [ast.Constant(word)]), [way], [])
            for word, way in ways.items()
        ]


def _is_running() -> ast.expr:
    return ast.UnaryOp(ast.Not(), load(AT))


def _up_to(number: int) -> ast.expr:
    return ast.Compare(load(AT), [ast.LtE()], [ast.Constant(number)])


def _part(reason: str, index: int) -> ast.expr:
    return ast.Subscript(load(reason), ast.Constant(index), ast.Load())


def _note(reason: str, word: str, value: ast.expr) -> ast.stmt:
    pair = ast.Tuple([ast.Constant(word), value], ast.Load())
    return ast.Assign([ast.Name(reason, ast.Store())], pair)


def _passing_fatal_errors() -> ast.ExceptHandler:
    """These are `Suspension`, and the errors that undo the turn."""
    leaving = ast.Assign([ast.Name(LEAVING, ast.Store())], ast.Constant(True))
    return ast.ExceptHandler(tool("FATAL"), None, [leaving, ast.Raise(None, None)])

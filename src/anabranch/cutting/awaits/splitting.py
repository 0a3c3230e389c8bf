"""Give each await a statement of its own, `variable = await ...`, and write out `for` and `with`.

Waiting methods keep the temporary variables under the names that they get here. So a name comes
from what the variable holds, and an edit elsewhere does not change it.
"""

import ast
import itertools
from typing import Any, NoReturn

from anabranch.base.syntax import tree_fingerprint
from anabranch.cutting import trees
from anabranch.cutting.awaits.labels import Label, branches_in, describe, label_of
from anabranch.cutting.awaits.reading import AsyncSource, awaits, call_tool, tool
from anabranch.cutting.flattening import BaseFlattener, slots_of
from anabranch.cutting.trees import assign, at, load

BLOCK = "(in "
"""Begins the name of a variable that holds the state of a loop or a block."""


class Splitter(BaseFlattener):
    def __init__(self, source: AsyncSource) -> None:
        super().__init__()
        self._source = source
        self._branches = dict(branches_in(source.tree))
        self.labels: dict[ast.AST, Label] = {
            node: label_of(node, branch, source)
            for node, branch in self._branches.items()
            if isinstance(node, ast.Await)
        }
        self.temporaries: set[str] = set()
        self._in_use: set[str] = set()

    def stays(self, node: ast.AST) -> bool:
        return not awaits(node)

    is_plain = stays

    def fresh(self, origin: ast.AST, like: str = "") -> str:
        like = like or f"{self._describe(origin)}|{tree_fingerprint(origin) & 0xFFFFFF:x}"
        names = (f"({like}{'|' * n})" for n in itertools.count())
        name = next(name for name in names if name not in self._in_use)
        self._in_use.add(name)
        self.temporaries.add(name)
        return name

    def refuse_guard(self, node: ast.Match) -> NoReturn:
        self._source.refuse(node, "awaits in the guard of a case.\nAwait it before the match.")

    def _describe(self, node: ast.AST) -> str:
        return describe(node, self._source)

    def _await(self, value: ast.expr, subject: str, origin: ast.AST) -> ast.Await:
        node = at(ast.Await(value), origin)
        self.labels[node] = Label(subject, branch=self._branches.get(origin, 0))
        return node

    # Statements

    def statement(self, node: ast.stmt) -> None:
        in_use = set(self._in_use)
        super().statement(node)
        self._in_use = in_use

    def _assign(self, node: ast.Assign) -> None:
        self._store_in_each(node)

    def _target(self, node: Any) -> ast.expr:
        if awaits(node):
            self._operands(node)
        return node  # type: ignore[no-any-return]

    def _augment(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name) and self._is_fixed(node.target.id):
            node.value = self.expression(node.value)
            self.out.append(node)
            return
        for operand, put in slots_of(node.target):
            put(self.atom(operand))
        self._read_then_update(node.target, node)

    def _for(self, node: ast.For) -> None:
        items = self.expression(node.iter)
        iterator = self._loop_variable(call_tool("iterate", _with_saveable_views(items)), node)
        item = self.fresh(node, "item")
        step = ast.NamedExpr(ast.Name(item, ast.Store()), call_tool("next", iterator, tool("END")))
        test = ast.Compare(step, [ast.IsNot()], [tool("END")])
        body = [ast.Assign([node.target], load(item)), *node.body]
        self._compound(at(ast.While(test, body, node.orelse), node.iter))

    def _loop_variable(self, iterator: ast.expr, node: ast.For | ast.AsyncFor) -> ast.Name:
        return self.temporary(iterator, node.iter, f"in for {self._describe(node.target)}")

    def _other_statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.With | ast.AsyncWith):
            self._with(node)
        elif isinstance(node, ast.AsyncFor):
            self._async_for(node)
        else:
            self._compound(node)

    def _async_for(self, node: ast.AsyncFor) -> None:
        subject, origin = f"the next of {self._describe(node.iter)}", node.iter
        iterator = self._loop_variable(call_tool("aiter", self.expression(node.iter)), node)
        item, ended = self.fresh(node, "item"), self.temporary(ast.Constant(False), origin, "ended")
        step = assign(item, self._await(call_tool("anext", iterator), subject, origin), origin)
        leave: list[ast.stmt] = [assign(ended.id, True, origin), ast.Break()]
        at_end = ast.ExceptHandler(tool("StopAsyncIteration"), None, leave)
        body = [ast.Try([step], [at_end], [], []), ast.Assign([node.target], load(item))]
        self.statement(at(ast.While(ast.Constant(True), [*body, *node.body], []), origin))
        if node.orelse:
            self.statement(at(ast.If(ended, node.orelse, []), origin))

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        """As PEP 343 and PEP 492 write it out."""
        (first, *others), is_async = node.items, isinstance(node, ast.AsyncWith)
        origin, what = first.context_expr, self._describe(first.context_expr)
        manager = self.temporary(self.expression(origin), origin, f"in with {what}")

        def use(method: str, subject: str, *arguments: ast.expr) -> ast.expr:
            if is_async:
                return self._await(
                    call_tool(f"{method}_async", manager, *arguments), subject, origin
                )
            return at(call_tool(method, manager, *arguments), origin)

        entered = self.temporary(self.expression(use("enter", what)), origin, "entered")
        failed = self.temporary(ast.Constant(False), origin, f"with {what} failed")
        body: list[Any] = [at(type(node)(others, node.body), node)] if others else list(node.body)
        if first.optional_vars:
            body.insert(0, ast.Assign([first.optional_vars], entered))
        suppressed = use("leave", f"leaving {what} after an error", call_tool("exception"))
        on_error: list[ast.stmt] = [
            assign(failed.id, True, origin),
            ast.If(ast.UnaryOp(ast.Not(), suppressed), [ast.Raise(None, None)], []),
        ]
        leave = ast.Expr(use("leave", f"leaving {what}", ast.Constant(None)))
        otherwise = ast.If(ast.UnaryOp(ast.Not(), failed), [leave], [])
        whole = ast.Try(body, [ast.ExceptHandler(None, None, on_error)], [], [otherwise])
        self.statement(at(whole, origin))

    # Expressions

    def atom(self, node: ast.expr, *, copy_name: bool = False) -> ast.expr:
        node = self.expression(node)
        is_super = trees.called(node) == "super"
        if isinstance(node, ast.Constant | ast.Lambda) or self._is_code(node) or is_super:
            return node
        if isinstance(node, ast.Name) and not copy_name and self._is_fixed(node.id):
            return node
        return self.temporary(node, node)

    def _is_fixed(self, name: str) -> bool:
        """Will it have the same value after an await? Only `:=` could change a variable."""
        is_variable = name in self._source.variables or name in self.temporaries
        return is_variable and name not in self._rebinding

    def _is_code(self, node: ast.expr) -> bool:
        """Is it a global, or part of one? That is read after the await, so that it is not saved."""
        while isinstance(node, ast.Attribute):
            node = node.value
        variables = self._source.variables | self.temporaries
        declared = {name for statement in self._source.declarations for name in statement.names}
        return isinstance(node, ast.Name) and node.id not in variables | declared

    def expression(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Await):
            node.value = self.expression(node.value)
            label = self.labels[node]
            return self.temporary(node, node, f"the result of {label.step or label.subject}")
        if isinstance(node, trees.COMPREHENSIONS) and awaits(node):
            return self._comprehension(node)
        return super().expression(node)

    def _comprehension(self, node: Any) -> ast.expr:
        first = node.generators[0]
        items, first.iter = self.expression(first.iter), ast.Constant(None)
        has_more_awaits = awaits(node)
        if has_more_awaits:  # its variables become the function's, and must not meet any of those
            own = sorted(trees.bound(*(generator.target for generator in node.generators)))
            names = {name: self.fresh(node, name) for name in own}
            for part in ast.walk(node):
                if isinstance(part, ast.Name):
                    part.id = names.get(part.id, part.id)
                elif isinstance(part, ast.arg):
                    part.arg = names.get(part.arg, part.arg)
        first.iter = items
        return self.as_loops(node, f"the {type(node).__name__} so far") if has_more_awaits else node

    def _operands(self, node: Any) -> None:
        _consume_early_operands(node)
        method = node.func if trees.attribute_of_self(getattr(node, "func", None)) else None
        slots = [slot for slot in slots_of(node) if slot[0] is not method]
        last = max(n for n, (operand, _) in enumerate(slots) if awaits(operand))
        for operand, put in slots[:last]:
            put(self.atom(operand))
        operand, put = slots[last]
        put(self.expression(operand))


def _consume_early_operands(node: ast.AST) -> None:
    """Python formats `{x}` and unpacks `*x` before a later await, during which x may change."""
    parts = list(ast.iter_child_nodes(node))
    last = max(n for n, part in enumerate(parts) if awaits(part))
    for part in parts[:last]:
        if isinstance(part, ast.Starred):
            part.value = at(ast.List([ast.Starred(part.value, ast.Load())], ast.Load()), part)
        elif isinstance(part, ast.FormattedValue):
            own = ast.FormattedValue(part.value, part.conversion, part.format_spec)
            part.value, part.conversion, part.format_spec = at(ast.JoinedStr([own]), part), -1, None


def _with_saveable_views(node: ast.expr) -> ast.expr:
    """A view of a dict, and the iterator of an `ab.List`, cannot be saved. Our iterators can."""
    match node:
        case ast.Call(func=ast.Attribute(value=held, attr=view), args=[]) if (
            view in trees.DICT_VIEWS
        ):
            return at(call_tool("iterate_view", held, ast.Constant(view)), node)
        case ast.Call(func=ast.Name(id="enumerate" | "zip" as name), args=arguments):
            for n, argument in enumerate(arguments[:1] if name == "enumerate" else arguments):
                if not isinstance(argument, ast.Starred):
                    arguments[n] = at(call_tool("iterate", _with_saveable_views(argument)), node)
    return node

"""Put the body of a helper that touches state in the place of its call."""

import ast
import inspect
import types
from collections.abc import Iterator
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.source import definition_of
from anabranch.cutting.trees import assign, at, call, load
from anabranch.programs.compiler.emitter import Emitter
from anabranch.shipping.hints import signature_of

MAX_INLINED = 500
_PLAIN = (int, float, str, bytes, bool, type(None))


class Inliner:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self._accesses, self._unit = emitter, emitter.accesses, emitter.unit
        self._open, self._count = self._unit.functions[:1], 0

    def inline(self, node: ast.expr) -> ast.expr | None:
        """Give what holds the result, if the node calls such a helper or reads such a property."""
        helper = self._accesses.helper
        name = trees.attribute_of_self(getattr(node, "func", node))
        is_property = isinstance(self._unit.subject.members.get(name or ""), property)
        if isinstance(node, ast.Call) and not is_property and (function := helper(node.func)):
            return self._expand(function, node)
        if function := helper(node):
            if not is_property:
                self._unit.refuse(
                    node,
                    f"passes on {function.__name__}, which touches state, without calling it.\n"
                    "Call it in a loop or a comprehension.",
                )
            return self._expand(function, at(ast.Call(node, [], []), node))
        return None

    def writes(self, node: ast.AST, seen: tuple[Any, ...] = ()) -> Iterator[tuple[str, int]]:
        """Give each field that it or its helpers write, and how many steps into it they do."""
        for part in ast.walk(node):
            target = trees.changed(part)
            if target is not None and (path := self._accesses.path(target)):
                yield path[0], path[1] + 1
            if trees.called(part) == "_assign_replicas":
                yield from filter(None, map(self._accesses.path, part.args[:1]))  # type: ignore[attr-defined]
            if (element := self._accesses.element(part)) and not isinstance(part.ctx, ast.Load):  # type: ignore[attr-defined]
                yield element.name, 0
            if (function := self._accesses.helper(part)) and function not in seen:
                for statement in self._unit.read(function, inlined=True)[0]:
                    yield from self.writes(statement, (*seen, function))

    def _expand(self, function: types.FunctionType, node: ast.Call) -> ast.expr:
        unit, emitter = self._unit, self._emitter
        self._count += 1
        if function in self._open or self._count > MAX_INLINED:
            how = "calls itself" if function in self._open else f"makes over {MAX_INLINED} calls"
            unit.refuse(
                node, f"{how} through {function.__name__}, which touches state.\nUse a loop."
            )
        for holder in (*node.args, *node.keywords):
            value = holder.value if isinstance(holder, ast.Starred | ast.keyword) else holder
            if self._accesses.whole(value):
                emitter.statement(assign("_", value, node))  # which refuses it
        for n, argument in enumerate(node.args):
            if isinstance(argument, ast.Starred):
                argument.value = emitter.atom(argument.value)
            else:
                node.args[n] = emitter.atom(argument)
        for keyword in node.keywords:
            keyword.value = emitter.atom(keyword.value)
        arguments = matched_arguments(function, node)
        # A parameter that is only read becomes its argument, so that keys stay the same keys.
        rebound = trees.bound(*definition_of(function).body)
        given = {
            name: value
            for name, value in (arguments or {}).items()
            if name not in rebound and isinstance(value, ast.Name | ast.Constant)
        }
        body, names = unit.read(function, inlined=True, given=given)
        self._accesses.check(body)
        if arguments is None:
            targets = ast.Tuple(
                [ast.Name(name, ast.Store()) for name in names.values()], ast.Store()
            )
            bind = call("_bind", unit.index_of(function), *node.args)
            bind.keywords = node.keywords
            emitter.out.append(at(ast.Assign([targets], bind), node))
        else:
            emitter.out += [
                assign(names[n], v, node) for n, v in arguments.items() if n not in given
            ]
        result = unit.fresh(function.__name__.strip("_"))
        self._open.append(function)
        emitter.out += emitter.block(_without_returns(body, result, unit.fresh("returned"), node))
        self._open.pop()
        return at(load(result), node)


def matched_arguments(function: types.FunctionType, node: ast.Call) -> dict[str, ast.expr] | None:
    """Give each parameter's argument, or None if only running the call can tell."""
    signature = signature_of(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        return None
    if any(isinstance(a, ast.Starred) for a in node.args) or not all(k.arg for k in node.keywords):
        return None
    try:
        found = signature.bind(None, *node.args, **{str(k.arg): k.value for k in node.keywords})
    except TypeError:
        return None
    found.apply_defaults()
    values = dict(list(found.arguments.items())[1:])
    if not all(isinstance(value, ast.expr) or type(value) in _PLAIN for value in values.values()):
        return None
    return {
        n: v if isinstance(v, ast.expr) else at(ast.Constant(v), node) for n, v in values.items()
    }


def _without_returns(
    body: list[ast.stmt], result: str, flag: str, origin: ast.AST
) -> list[ast.stmt]:
    """A return sets the result, and breaks out of each loop around it, and of one around it all."""

    def returns(node: ast.AST) -> bool:
        return any(isinstance(part, ast.Return) for part in trees.own_nodes(node))

    class ReturnsToBreaks(ast.NodeTransformer):
        def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
            value = assign(result, node.value, node)
            return [value, assign(flag, True, node), at(ast.Break(), node)]

        def visit_For(self, node: ast.stmt) -> list[Any]:
            check = [at(ast.If(load(flag), [ast.Break()], []), node)] * returns(node)
            return [self.generic_visit(node), *check]

        def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
            return node

        visit_While = visit_For

    last = body.pop() if body and isinstance(body[-1], ast.Return) else at(ast.Return(None), origin)
    assert isinstance(last, ast.Return)
    if not any(map(returns, body)):
        return [*body, assign(result, last.value, last)]
    once = at(ast.While(ast.Constant(True), [*body, last], []), origin)
    return [assign(flag, False, origin), ReturnsToBreaks().generic_visit(once)]  # type: ignore[list-item]

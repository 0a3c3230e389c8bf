"""Read the body of an `async def`, and refuse what cannot be cut at its awaits."""

import ast
import itertools
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from anabranch.cutting import trees
from anabranch.cutting.source import definition_of, refuse_at, resolve

TOOLS = "(tools)"
"""Our own variables have names that are no identifiers, so they cannot meet the user's."""
_REFUSED = {
    ast.Yield: "yields.\nReturn a list, or write a class with __aiter__ and __anext__.",
    ast.AsyncFunctionDef: "defines an async function, which could not be found after a restart."
    "\nMake that a method, or move it to the top level.",
    ast.ClassDef: "defines a class.\nMove that to the top level.",
}
_READ_ANY_VARIABLE = ("eval", "exec", "locals", "vars")


def tool(name: str) -> ast.expr:
    return ast.Attribute(trees.load(TOOLS), name, ast.Load())


def call_tool(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(tool(name), list(arguments), [])


def awaits(node: ast.AST) -> bool:
    return any(
        isinstance(part, ast.Await | ast.AsyncFor | ast.AsyncWith) or getattr(part, "is_async", 0)
        for part in ast.walk(node)
    )


def assigned(node: ast.AST) -> Iterator[str]:
    """Give the variables of the function around it that the node may set or delete."""
    own_targets = {
        name
        for part in trees.own_nodes(node)
        if isinstance(part, ast.comprehension)
        for name in ast.walk(part.target)
    }
    for part in trees.own_nodes(node):
        if isinstance(part, ast.Name):
            yield from () if part in own_targets else trees.bound(part)
        elif isinstance(part, ast.ExceptHandler | ast.FunctionDef):
            yield from filter(None, [part.name])
        elif isinstance(part, ast.alias | ast.pattern):
            yield from trees.bound(part)


class AsyncSource:
    def __init__(self, function: types.FunctionType) -> None:
        self.function = function
        self.tree = tree = definition_of(function)
        _Normaliser(_class_around(function.__code__.co_qualname)).generic_visit(tree)
        self.parameters = [parameter.arg for parameter in trees.parameters(tree.args)]
        nodes = [part for statement in tree.body for part in trees.own_nodes(statement)]
        self.declarations = [n for n in nodes if isinstance(n, ast.Global | ast.Nonlocal)]
        outer = {name for declaration in self.declarations for name in declaration.names}
        self.variables = {*self.parameters, *itertools.chain(*map(assigned, tree.body))} - outer
        for node in nodes:
            self._check(node)

    def refuse(self, node: ast.AST, what: str) -> NoReturn:
        code = self.function.__code__
        refuse_at(code.co_filename, getattr(node, "lineno", 0), f"{code.co_qualname} {what}")

    def resolve(self, node: ast.AST) -> Any:
        return resolve(self.function, node, self.variables)

    def _check(self, node: ast.AST) -> None:
        if type(node) in _REFUSED:
            self.refuse(node, _REFUSED[type(node)])
        match node:
            case ast.GeneratorExp(generators=[first, *later]):
                if first.is_async or any(map(awaits, [node.elt, *first.ifs, *later])):
                    self.refuse(node, "awaits in a generator expression.\nWrite a list: [...].")
            case ast.Await(value=ast.Call(func=called)):
                if str(getattr(self.resolve(called), "__module__", "")).startswith("asyncio"):
                    self.refuse(
                        node,
                        f"awaits {ast.unparse(called)}, but a vat has no event loop.\nUse "
                        f"ab.sleep, ab.gather, ab.first, ab.timeout or ab.Lock. Run outside work "
                        "as an effect: await ab.effect(function, ...).",
                    )
            case ast.Call(func=ast.Name(id=name)) if name in _READ_ANY_VARIABLE:
                is_harmless = name == "vars" and node.args
                if not is_harmless and name not in self.variables and awaits(self.tree):
                    self.refuse(
                        node, f"uses {name}, which hides what it needs.\nName the variables."
                    )
            case ast.TryStar() if awaits(node):
                self.refuse(node, "awaits in a try that has except*.\nUse a plain except.")
            case ast.ExceptHandler(type=ast.expr() as kind) if awaits(kind):
                self.refuse(node, "awaits the class of an error.\nAwait it before the try.")
            case ast.Lambda() | ast.FunctionDef() if awaits(node):
                self.refuse(node, "awaits a default value.\nAwait it on a line before.")


def _class_around(qualified_name: str) -> str:
    parts = itertools.pairwise(qualified_name.split("."))
    classes = [outer for outer, inner in parts if "<locals>" not in (outer, inner)]
    return classes[-1].lstrip("_") if classes else ""


class _Normaliser(ast.NodeTransformer):
    """Drops the annotations of variables, and spells private names as their class does."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.AnnAssign):
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            node = trees.at(plain, node)
        field = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}.get(type(node))
        name = getattr(node, field) if field else ""
        if field and self._class_name and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{self._class_name}{name}")
        return self.generic_visit(node)

"""Small tools for Python's syntax trees: making nodes, and seeing what they do with variables."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)
FUNCTIONS = (ast.Lambda, ast.FunctionDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)
DICT_VIEWS = ("items", "keys", "values")
MUTATORS = frozenset(
    "add append appendleft clear difference_update discard extend extendleft fill insert "  # noqa: SIM905
    "intersection_update pop popitem popleft remove reverse rotate setdefault sort subtract "
    "symmetric_difference_update update".split()
)
STORERS = ("append", "appendleft", "insert", "setdefault")
"""The mutators that keep their last argument itself."""
_MUTATING_FUNCTIONS = frozenset(
    "heapify heappop heappush heappushpop heapreplace insort insort_left insort_right "  # noqa: SIM905
    "shuffle".split()
)


def at(node: N, origin: ast.AST) -> N:
    """Give the node, with the origin's position wherever it has none."""
    for part in ast.walk(node):
        if "lineno" in part._attributes and not hasattr(part, "lineno"):  # noqa: SLF001
            ast.copy_location(part, origin)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: Any, origin: ast.AST) -> ast.Assign:
    value = value if isinstance(value, ast.AST) else ast.Constant(value)
    return at(ast.Assign([ast.Name(name, ast.Store())], value), origin)


def call(name: str, *arguments: Any) -> ast.Call:
    given = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments]
    return ast.Call(load(name), given, [])


def called(node: ast.AST) -> str | None:
    """Give the name of the function that this calls, if it is a plain one."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk in source order, but not into inner functions."""
    yield node
    if not isinstance(node, FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    a = arguments
    return [
        *a.posonlyargs,
        *a.args,
        *filter(None, [a.vararg]),
        *a.kwonlyargs,
        *filter(None, [a.kwarg]),
    ]


def bound(*nodes: ast.AST) -> set[str]:
    """Give the variables that these may bind or delete, those of comprehensions too."""
    names = set()
    for node in (part for whole in nodes for part in own_nodes(whole)):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.FunctionDef() | ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                names.update(filter(None, [node.name]))
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
    return names


def inner_variables(function: ast.Lambda | ast.FunctionDef) -> set[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
    return {parameter.arg for parameter in parameters(function.args)} | bound(*body)


def read(node: ast.AST) -> set[str]:
    """Give the names that it reads, less those that are its own."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set[str]().union(*map(read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    if isinstance(node, FUNCTIONS):
        return (names - inner_variables(node)) | read(node.args)
    if isinstance(node, COMPREHENSIONS):
        return names - bound(*(generator.target for generator in node.generators))
    return names


def flow(
    nodes: Iterable[ast.AST], known: frozenset[str] = frozenset()
) -> tuple[set[str], set[str]]:
    """Give the names that may be read before they are set, and those that are surely set."""
    needed, surely = set[str](), set(known)

    def branch(*parts: ast.AST, given: Iterable[str] = ()) -> set[str]:
        reads, sets = flow(parts, frozenset({*surely, *given}))
        needed.update(reads)
        return sets

    for node in nodes:
        if isinstance(node, ast.If):
            surely = branch(node.test, *node.body) & branch(node.test, *node.orelse)
        elif isinstance(node, ast.For):
            branch(node.iter, *node.orelse)
            branch(node.target, *node.body, given=bound(node.target))
        elif isinstance(node, ast.While):
            branch(node.test, *node.body)
            branch(*node.orelse)
        else:
            needed |= read(node) - surely
            if isinstance(node, ast.Assign | ast.AugAssign | ast.FunctionDef):
                surely |= bound(*getattr(node, "targets", [getattr(node, "target", node)]))
        for part in own_nodes(node):
            if isinstance(part, ast.Delete | ast.ExceptHandler):
                surely -= bound(part)
    return needed, surely


def root_of(node: ast.AST) -> ast.AST:
    """Follow subscripts and attributes back to a name, or to an attribute of `self`."""
    while isinstance(node, ast.Subscript | ast.Attribute) and not attribute_of_self(node):
        node = node.value
    return node


def attribute_of_self(node: ast.AST | None) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None


def changed(node: ast.AST) -> ast.expr | None:
    """Give the object that this one node plainly changes in place."""
    match node:
        case (
            ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del())
        ):
            return None if attribute_of_self(node) else node.value
        case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if name in MUTATORS:
            return None if attribute_of_self(node.func) else receiver
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[first, *_]):
            return first if name in _MUTATING_FUNCTIONS else None
    return None


def modified(*nodes: ast.AST) -> set[str]:
    """Give the variables that these rebind, or whose objects they plainly change."""
    objects = (changed(part) for node in nodes for part in ast.walk(node))
    roots = map(root_of, filter(None, objects))
    return bound(*nodes) | {root.id for root in roots if isinstance(root, ast.Name)}


def jumps(node: ast.AST) -> list[ast.stmt]:
    """Give its breaks and continues that belong to a loop around it."""
    if isinstance(node, ast.Break | ast.Continue):
        return [node]
    parts = node.orelse if isinstance(node, LOOPS) else ast.iter_child_nodes(node)
    return [jump for part in parts for jump in jumps(part)]

"""Emit one Python function for each task, with the user's own statements and line numbers.

In a method that was cut, a task returns (the next task's number, its key, its variables), or at
the end (None, None, the result). Otherwise the one task returns as the method did.
"""

import ast
import copy
from collections import Counter
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.flattening import as_load
from anabranch.cutting.source import definition_of
from anabranch.cutting.trees import assign, at, call, load
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut, CutTask
from anabranch.programs.compiler.source import SourceMethod

TOOLS = "_END _bind _keep _lend _numbers _replica _same _super _take _touch".split()  # noqa: SIM905
"""What the runtime gives the generated code, before an `_outer` for each function."""
_OWNED = ("copy", "most_common", "multiply", "pop", "popitem", "popleft", "row")
"""Methods whose result is no part of the state."""


class Generator:
    def __init__(
        self, cut: Cut, accesses: Accesses, names: dict[str, str], written_back: dict[Op, set[str]]
    ) -> None:
        self._written_back = written_back
        self._cut, self._accesses, self._unit, self._names = cut, accesses, accesses.unit, names
        self._definition = definition_of(self._unit.functions[0])
        self.checks_keys = False

    def module(self) -> ast.Module:
        """Its one function takes the tools, and gives `bind`, `route` and the tasks."""
        functions = [self._bind(), self._route(), *map(self._task, self._cut.tasks)]
        # The tools are a part of a method's version, so later ones are named only where used.
        tools = [*TOOLS, "_own"] if self._written_back else TOOLS
        return module_of(self._unit, tools, functions)

    def _bind(self) -> ast.FunctionDef:
        """It takes the arguments as the method does, and gives the first task's variables."""
        return with_signature(self._definition, {}, [ast.Return(_tuple(*map(load, self._names)))])

    def _route(self) -> ast.FunctionDef:
        place = self._cut.tasks[0].place
        body = [*self._cut.routing, ast.Return(place.key if place else None)]
        return with_signature(self._definition, self._names, body)

    def _task(self, task: CutTask) -> ast.FunctionDef:
        if task.first.gathers and task.ops:
            return self._part(task)
        entries = Counter(n for op in task.ops for n in op.next if n not in self._cut.starts)
        self._labels = [op for op in task.ops if entries[op] > (op is not task.first)]
        self._current = task
        body = self._chain(task.first) if task.ops else self._leave(task.first)
        if self._labels:
            cases: list[ast.stmt] = [] if task.first in self._labels else body
            for number, op in enumerate(self._labels, 1):
                test = ast.Compare(load("_label"), [ast.Eq()], [ast.Constant(number)])
                cases = [ast.If(test, self._chain(op), []), *cases]
            start = self._labels.index(task.first) + 1 if task.first in self._labels else 0
            body = [
                assign("_label", start, self._definition),
                ast.While(ast.Constant(True), cases, []),
            ]
        # Each of the method's variables stays a local one, even in a task that never sets it.
        read = set[str]().union(*map(trees.read, body))
        others = read & (self._unit.variables - {"self", *task.live})
        declared = [
            ast.AnnAssign(ast.Name(n, ast.Store()), ast.Constant(0), None, 1)
            for n in sorted(others)
        ]
        unset = [
            ast.If(
                ast.Compare(load(n), [ast.Is()], [load("_END")]),
                [ast.Delete([ast.Name(n, ast.Del())])],
                [],
            )
            for n in sorted(task.maybe_unset)
        ]
        return _function(["self", *task.live], [*declared, *unset, *body])

    def _part(self, task: CutTask) -> ast.FunctionDef:
        """What each worker does for a global access: it gives the function or the value."""
        argument = task.first.node.value.args[2:] or [None]
        return _function(["self", *part_variables(task)], [ast.Return(argument[0])])

    def _chain(self, op: Op) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        while True:
            rewriter = _Rewriter(self, self._accesses, self._cut, self._current)
            node = rewriter.visit(copy.deepcopy(op.node))
            if isinstance(node, ast.expr):
                yes, no = (self._jump(following) or self._chain(following) for following in op.next)
                return [*statements, at(ast.If(node, yes, no), node)]
            for name in sorted(self._written_back.get(op, ())):
                statements.append(at(ast.Expr(call("_own", load(name))), node))
            statements.append(node)
            if not op.next:
                return statements
            if jump := self._jump(op := op.next[0]):
                return statements + jump

    def _jump(self, op: Op) -> list[ast.stmt]:
        if op in self._cut.starts:
            return self._leave(op)
        if op in self._labels:
            return [assign("_label", self._labels.index(op) + 1, op.node), ast.Continue()]
        return []

    def _leave(self, op: Op) -> list[ast.stmt]:
        """If the key cannot be computed, the next task meets that error where the method would."""
        task = self._cut.starts[op]
        maybe = ast.Attribute(call("locals"), "get", ast.Load())
        values = [
            ast.Call(maybe, [ast.Constant(name), load("_END")], [])
            if name in task.maybe_unset
            else load(name)
            for name in task.live
        ]
        key = task.place and task.place.key
        number = ast.Constant(self._cut.tasks.index(task))
        leave = ast.Return(
            _tuple(number, load("_key") if key else ast.Constant(None), _tuple(*values))
        )
        if not key:
            return [at(leave, op.node)]
        failed = ast.ExceptHandler(load("Exception"), None, [assign("_key", load("_END"), op.node)])
        return [
            at(ast.Try([assign("_key", key, op.node)], [failed], [], []), op.node),
            at(leave, op.node),
        ]


def module_of(unit: SourceMethod, tools: list[str], functions: list[ast.FunctionDef]) -> ast.Module:
    """Give a module whose one function takes the tools and returns `functions`, which are renamed
    after their positions in the list."""
    for number, function in enumerate(functions):
        function.name = function_name(number)
    result = ast.Return(ast.List([load(function.name) for function in functions], ast.Load()))
    outers = [f"_outer{n}" for n in range(len(unit.functions))]
    build = _function([*tools, *outers], [*functions, result])
    return at(ast.Module([build], []), definition_of(unit.functions[0]))


def function_name(number: int) -> str:
    return f"_task{number}"


def with_signature(
    definition: ast.FunctionDef, names: dict[str, str], body: list[ast.stmt]
) -> ast.FunctionDef:
    """Give a function with the same parameters, less their defaults, which it knows by `names`."""
    renamed = [assign(new, load(old), definition) for old, new in names.items() if new != old]
    function = _function([], [*renamed, *body])
    function.args = arguments = copy.deepcopy(definition.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for parameter in trees.parameters(arguments):
        parameter.annotation = None
    trees.parameters(arguments)[0].arg = "self"
    return function


def part_variables(task: CutTask) -> list[str]:
    return sorted(trees.read(task.first.node.value) & set(task.live) - {"self"})


class _Rewriter(ast.NodeTransformer):
    """Adds the runtime's checks: of keys that might change, and of aliases in a cut method."""

    def __init__(self, generator: Generator, accesses: Accesses, cut: Cut, task: CutTask) -> None:
        self._generator, self._accesses, self._is_cut = generator, accesses, len(cut.tasks) > 1
        self._computed = task is cut.tasks[0] and bool(cut.routing)
        self._receivers: set[ast.AST] = set()
        self._unguarded: set[ast.AST] = set()

    def visit(self, node: Any) -> Any:
        accesses = self._accesses
        method = getattr(getattr(node, "func", None), "attr", None)
        key = accesses.key_of(node)
        guard = None if method in _OWNED else self._guard(node)
        is_cell = key is not None and key is not accesses.keyed(node)[1]  # type: ignore[index]
        stores = any(map(self._is_state, getattr(node, "targets", ()))) and hasattr(node, "value")
        keeps = method in trees.STORERS and node.args and self._is_state(node)
        self._note_parts(node)
        node = super().visit(node)
        if key is not None and (self._computed or not _is_names(key)):
            self._generator.checks_keys = True
            holder: Any = node.args if isinstance(node, ast.Call) else vars(node)
            index = {ast.Call: 0, ast.Compare: "left", ast.Subscript: "slice"}[type(node)]
            holder[index] = at(call("_same", holder[index], is_cell), node)
        if not self._is_cut:
            return node
        if stores:
            node.value = at(call("_keep", node.value), node)
        if keeps and not isinstance(node.args[-1], ast.Starred):
            node.args[-1] = at(call("_keep", node.args[-1]), node)
        return at(call(guard[0], node, guard[1]), node) if guard else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        nothing = ast.Constant(None)
        return at(ast.Return(_tuple(nothing, nothing, value) if self._is_cut else value), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        """It may change the old value in place."""
        old = as_load(node.target)
        calls = any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(old))
        if calls or not (self._is_cut and self._is_state(old)):
            return self.generic_visit(node)
        touch = ast.Expr(call("_touch", old, bool(self._accesses.element(old))))
        return at(ast.If(ast.Constant(True), [touch, self.generic_visit(node)], []), node)  # type: ignore[list-item]

    def _guard(self, node: Any) -> tuple[str, bool] | None:
        """A path into state is lent at its first step, since all the rest lies within that."""
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not is_read or node in self._unguarded or not self._is_state(node):
            return None
        _, steps = self._accesses.path(node) or ("", 0)
        if not steps and node in self._receivers:
            return "_touch", True
        return "_lend", steps > 1 or isinstance(getattr(node, "slice", None), ast.Slice)

    def _note_parts(self, node: ast.AST) -> None:
        match node:
            case ast.Call(func=ast.Name(id="len" | "_replica"), args=[part, *_]):
                self._unguarded.add(part)
            case ast.Call(func=part) | ast.Compare(comparators=[*_, part]):
                self._unguarded.add(part)
            case ast.Subscript(value=part) | ast.Attribute(value=part):
                (self._unguarded if self._accesses.whole(part) else self._receivers).add(part)

    def _is_state(self, node: ast.AST) -> bool:
        while isinstance(
            node, ast.Call | ast.Subscript | ast.Attribute
        ) and not trees.attribute_of_self(node):
            if trees.called(node) == "_replica":
                node = node.args[0]  # type: ignore[union-attr]
            else:
                node = node.func if isinstance(node, ast.Call) else node.value
        element = self._accesses.element(node)
        return element is not None and element.holds_objects


def _is_names(key: ast.AST) -> bool:
    return all(isinstance(n, ast.Name | ast.Constant | ast.Tuple | ast.Load) for n in ast.walk(key))


def _tuple(*parts: ast.expr) -> ast.Tuple:
    return ast.Tuple(list(parts), ast.Load())


def _function(names: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    (function,) = ast.parse(f"def _build({', '.join(names)}): pass").body
    assert isinstance(function, ast.FunctionDef)
    for part in ast.walk(function):
        for position in part._attributes:  # noqa: SLF001
            delattr(part, position)
    function.body = body
    return function

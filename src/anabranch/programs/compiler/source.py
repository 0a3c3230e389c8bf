"""Read a class and its functions, and give each variable a name that means one thing.

A method and the helpers that are inlined in it become one code object, which has one file. So each
function's lines are numbered from a multiple of `LINES`, and tracebacks are corrected afterwards.
"""

import ast
import builtins
import copy
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from anabranch.cutting import trees
from anabranch.cutting.source import definition_of, refuse_at, resolve
from anabranch.programs import fields
from anabranch.programs.elements import Element, element_of

LINES = 1_000_000
_MARKERS: dict[object, str] = {
    fields.replicas: "_replicas",
    fields.assign_replicas: "_assign_replicas",
}
_DYNAMIC_BUILTINS = {"eval", "exec", "globals", "locals", "vars", "super"}
_REFUSED = {
    ast.Yield: "yields",
    ast.YieldFrom: "yields",
    ast.Await: "awaits",
    ast.AsyncFunctionDef: "is async",
    ast.ClassDef: "defines a class",
    ast.Global: "assigns a global",
    ast.Nonlocal: "assigns a variable of an outer function",
}


class SourceClass:
    """The class that is being compiled."""

    def __init__(self, cls: type, make_constants: Callable[[], Mapping[str, Any]]) -> None:
        self.cls, self.elements = cls, dict[str, Element]()
        self.members = {n: m for base in cls.__mro__[-2::-1] for n, m in vars(base).items()}
        for name, member in self.members.items():
            if isinstance(member, fields.Field):
                if isinstance(element := element_of(member), str):
                    self.refuse(name, f"{cls.__name__}.{name}: {element}")
                self.elements[name] = element
        self.constants = dict(make_constants())
        for name in self.constants.keys() & self.elements.keys():
            self.refuse(
                "__init__",
                f"__init__ uses self.{name}, but it runs at each deployment, and the state lasts.\n"
                "Put the first value into the declaration: ab.partial(lambda: ...).",
            )

        for name, value in (self.members | self.constants).items():
            if isinstance(value, Iterator | random.Random) or _is_numpy_random(value):
                self.refuse(
                    "__init__" if name in self.constants else name,
                    f"self.{name} changes as it is used, and each worker would have its own copy."
                    "\nKeep a counter in a field, or make a generator in the method, seeded by "
                    "its key.",
                )

    def refuse(self, member: str, what: str) -> NoReturn:
        try:
            lines, first = inspect.getsourcelines(self.cls)
            words = (
                line.replace("def ", "").replace(":", " ").replace("(", " ").split()
                for line in lines
            )
            offset = next((n for n, found in enumerate(words) if found[:1] == [member]), 0)
            refuse_at(inspect.getsourcefile(self.cls) or "?", first + offset, what)
        except (OSError, TypeError):
            members = (self.members.get(member), *self.members.values())
            codes = (getattr(inspect.unwrap(m), "__code__", None) for m in members if m)
            code = next(filter(None, codes), None)
            file, line = (code.co_filename, code.co_firstlineno) if code else ("?", 0)
            refuse_at(file, line, what)

    def owner_of(self, function: types.FunctionType) -> type:
        def has(cls: type) -> bool:
            return any(
                inspect.unwrap(getattr(m, "fget", m)) is function for m in vars(cls).values()
            )

        return next(filter(has, self.cls.__mro__), self.cls)


def _is_numpy_random(value: object) -> bool:
    return type(value).__module__.startswith("numpy.random") and not callable(value)


class SourceMethod:
    """One public method, with all the functions that are inlined in it."""

    def __init__(
        self, subject: SourceClass, name: str, function: types.FunctionType, *, is_atomic: bool
    ) -> None:
        self.subject, self.name, self.is_atomic = subject, name, is_atomic
        self.functions = [function]
        self.atomic_helpers: set[types.FunctionType] = set()
        self.variables: set[str] = set()
        self._taken = {*function.__globals__, *dir(builtins), "self"}
        self._taken |= {n.id for n in ast.walk(definition_of(function)) if isinstance(n, ast.Name)}

    def refuse(self, node: ast.AST, what: str) -> NoReturn:
        index, line = divmod(getattr(node, "lineno", 0), LINES)
        function = self.functions[index]
        refuse_at(function.__code__.co_filename, line, f"{function.__name__} {what}")

    def fresh(self, like: str = "") -> str:
        name = next(n for i in itertools.count(1) if (n := f"{like}_{i}") not in self._taken)
        self._taken.add(name)
        self.variables.add(name)
        return name

    def index_of(self, function: types.FunctionType) -> int:
        if function not in self.functions:
            self.functions.append(function)
        return self.functions.index(function)

    def unmarked(self, member: Any, use: ast.AST) -> Any:
        """Give a helper without its `@ab.atomic`, which only an atomic method may call."""
        if (function := fields.atomic_function(member)) is None:
            return member
        if not self.is_atomic:
            self.refuse(
                use,
                f"calls {function.__name__}, which is atomic, and {self.name} is not.\n"
                f"Mark {self.name} with @ab.atomic too.",
            )
        self.atomic_helpers.add(function)
        return function

    def read(
        self,
        function: types.FunctionType,
        *,
        inlined: bool,
        given: Mapping[str, ast.expr] | None = None,
    ) -> tuple[list[ast.stmt], dict[str, str]]:
        """Give its body, and the new name of each parameter. Those in `given` are replaced."""
        index, tree = self.index_of(function), definition_of(function)
        ast.increment_lineno(tree, index * LINES)
        names = [parameter.arg for parameter in trees.parameters(tree.args)]
        for node in ast.walk(tree):
            if type(node) in _REFUSED:
                self.refuse(
                    node,
                    f"{_REFUSED[type(node)]}, which a task cannot do.\nKeep state in declared "
                    "fields, return lists, and move the rest out of the class.",
                )
        if not tree.args.posonlyargs + tree.args.args or names[0] in trees.bound(*tree.body):
            self.refuse(tree, "has no self, or rebinds it.\nGive it a plain first parameter.")
        scope: dict[str, Any] = {}
        for name in sorted(trees.inner_variables(tree)):
            scope[name] = self.fresh(name) if inlined or name in vars(builtins) else name
        self.variables.update(scope.values())
        self._taken.update(scope.values())
        scope |= {names[0]: "self", **(given or {})}
        renamer = _Renamer(self, function, index, scope)
        body = tree.body[bool(ast.get_docstring(tree)) :]
        return list(map(renamer.visit, body)), {name: scope[name] for name in names[1:]}


class _Renamer(ast.NodeTransformer):
    def __init__(
        self, unit: SourceMethod, function: types.FunctionType, index: int, scope: dict[str, Any]
    ) -> None:
        self._unit, self._function, self._index, self._scope = unit, function, index, scope
        self._owner = unit.subject.owner_of(function)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id
        if isinstance(known := self._scope.get(name), ast.expr):
            return ast.copy_location(copy.copy(known), node)
        if known is not None:
            return ast.copy_location(ast.Name(known, node.ctx), node)
        if marker := self._marker(node):
            return marker
        function, root = self._function, self._unit.functions[0]
        own = name in function.__code__.co_freevars or name in function.__globals__
        if not own and name in _DYNAMIC_BUILTINS:
            self._unit.refuse(
                node, f"uses {name} in a way that the compiler cannot follow.\nName things plainly."
            )
        at_home = function.__globals__ is root.__globals__ and name not in self._unit.variables
        if name in vars(builtins):
            plain = not own and name not in root.__globals__
        else:
            plain = at_home and name not in function.__code__.co_freevars
        outer = ast.Attribute(trees.load(f"_outer{self._index}"), name, ast.Load())
        return node if plain else trees.at(outer, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if marker := self._marker(node):
            return marker
        if node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self._owner.__name__.lstrip('_')}{node.attr}"
        if trees.called(node.value) == "super" and not node.value.args:  # type: ignore[attr-defined]
            order = self._unit.subject.cls.__mro__
            later = (vars(cls).get(node.attr) for cls in order[order.index(self._owner) + 1 :])
            if isinstance(found := next(filter(None, later), None), types.FunctionType):
                index = self._unit.index_of(self._unit.unmarked(found, node))
                return trees.at(trees.call("_super", index, trees.load("self")), node)
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(trees.at(plain, node))

    def visit_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> ast.AST:
        node.args = self.generic_visit(node.args)  # type: ignore[assignment]
        if isinstance(node, ast.FunctionDef):
            node.name = self._scope[node.name]
        arguments, node.args = node.args, ast.arguments([], [], None, [], [], None, [])
        inner = {p.arg for p in trees.parameters(arguments)} | trees.inner_variables(node)
        self._within({name: name for name in inner}, node)
        node.args = arguments
        return node

    visit_FunctionDef = visit_Lambda

    def visit_ListComp(self, node: Any) -> Any:
        first, node.generators[0].iter = self.visit(node.generators[0].iter), ast.Constant(None)
        own = sorted(trees.bound(*(generator.target for generator in node.generators)))
        self._within({name: self._unit.fresh(name) for name in own}, node)
        node.generators[0].iter = first
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_alias(self, node: ast.alias) -> ast.alias:
        name = node.asname or node.name.partition(".")[0]
        if self._scope[name] != name:
            if "." in node.name and not node.asname:
                self._unit.refuse(node, "imports a package.\nMove the import to the module.")
            node.asname = self._scope[name]
        return node

    def visit_ExceptHandler(self, node: Any) -> ast.AST:
        part = "rest" if isinstance(node, ast.MatchMapping) else "name"
        setattr(node, part, self._scope.get(getattr(node, part)))
        return self.generic_visit(node)

    visit_MatchAs = visit_MatchStar = visit_MatchMapping = visit_ExceptHandler

    def _within(self, names: dict[str, str], node: ast.AST) -> None:
        outer, self._scope = self._scope, self._scope | names
        self.generic_visit(node)
        self._scope = outer

    def _marker(self, node: ast.Name | ast.Attribute) -> ast.expr | None:
        found = resolve(self._function, node, self._scope)
        name = _MARKERS.get(found) if isinstance(found, types.FunctionType) else None
        return trees.at(trees.load(name), node) if name else None

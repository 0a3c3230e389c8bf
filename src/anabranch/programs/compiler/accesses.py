"""Find where code touches state, and refuse code whose meaning would change on workers."""

import ast
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from anabranch.cutting import trees
from anabranch.cutting.source import look_up
from anabranch.programs.compiler.source import LINES, SourceMethod
from anabranch.programs.elements import Element

_PURE_FUNCTIONS = {"abs", "bool", "frozenset", "int", "len", "max", "min", "round", "str", "tuple"}
_PURE_METHODS = {"casefold", "date", "lower", "lstrip", "rstrip", "strip", "upper"}
_PURE_NODES = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.Attribute, ast.Subscript, ast.Slice, ast.BinOp),
    *(ast.UnaryOp, ast.JoinedStr, ast.FormattedValue, ast.Load, ast.operator, ast.unaryop),
)
_ON_ALL_WORKERS = ("_replicas", "_assign_replicas", "_everywhere")
CONSUMERS = {"all", "any", "dict", "frozenset", "list", "max", "min", "next", "set", "sorted"}
CONSUMERS |= {"sum", "tuple", "Counter", "extend", "fsum", "join", "mean", "prod", "update"}
"""What uses up a generator, or a key function, before it returns."""


@dataclass(frozen=True)
class AccessPlace:
    """Where a statement must run. Two are the same if their keys read the same."""

    element: str
    access: Literal["partitioned", "local", "global"]
    text: str = ""
    key: ast.expr | None = field(default=None, compare=False)
    """The key's expression, of which `text` is the source. For a global access, it gives the
    number of one replica."""


NO_SINGLE_PLACE = AccessPlace("", "global")
"""Stands for what is no single place: a whole field, all replicas, or a helper."""


class Accesses:
    def __init__(self, unit: SourceMethod) -> None:
        self.unit, self._subject = unit, unit.subject
        self._stateful: dict[types.FunctionType, bool] = {}

    def element(self, node: ast.AST | None) -> Element | None:
        return self._subject.elements.get(trees.attribute_of_self(node) or "")

    def whole(self, node: ast.AST | None) -> Element | None:
        """If this node is `self.field` for a partitioned field, give its element."""
        element = self.element(node)
        return element if element and element.partitioned else None

    def keyed(self, node: ast.AST) -> tuple[Element, ast.expr] | None:
        """If this very node is an access by key, give the element and its index."""
        match node:
            case ast.Subscript(value=held, slice=index):
                pass
            case ast.Compare(left=index, ops=[ast.In() | ast.NotIn()], comparators=[held]):
                pass
            case ast.Call(func=ast.Attribute(value=held, attr=name), args=[index, *_]):
                element = self.whole(held)
                fits = element and name in element.keyed and not isinstance(index, ast.Starred)
                return (element, index) if element and fits else None
            case _:
                return None
        return (element, index) if (element := self.whole(held)) else None

    def key_of(self, node: ast.AST) -> ast.expr | None:
        """If this node is an access by key, give the key. That of a Matrix is its first index."""
        if (found := self.keyed(node)) is None:
            return None
        element, index = found
        if not element.is_matrix or isinstance(node, ast.Call):
            return index
        if (
            isinstance(index, ast.Tuple)
            and index.elts
            and not isinstance(index.elts[0], ast.Starred)
        ):
            return index.elts[0]
        return trees.at(ast.Subscript(index, ast.Constant(0), ast.Load()), index)

    def path(self, node: ast.AST) -> tuple[str, int] | None:
        """If this leads into a field, give its name and the number of steps."""
        steps = 0
        while not (element := self.element(node)):
            node = node.func if isinstance(node, ast.Call) else node
            if not isinstance(node, ast.Subscript | ast.Attribute):
                return None
            node, steps = node.value, steps + 1
        return element.name, steps

    def helper(self, node: ast.AST) -> types.FunctionType | None:
        """Give the method or property that this names, if it has to be inlined."""
        if trees.called(node) == "_super":
            inherited = self.unit.functions[node.args[0].value]  # type: ignore[attr-defined]
            return inherited if self._is_stateful(inherited) else None
        name = trees.attribute_of_self(node) or ""
        member = None if name in self._subject.constants else self._subject.members.get(name)
        member = self.unit.unmarked(member, node)
        function = getattr(member, "fget", None) or getattr(member, "func", None) or member
        if isinstance(member, staticmethod | classmethod) or not callable(function):
            return None
        inner = inspect.unwrap(function)
        if not isinstance(inner, types.FunctionType) or not self._is_stateful(inner):
            return None
        if inner is not member and not (type(member) is property and inner is member.fget):
            self.unit.refuse(
                node,
                f"uses {name}, which is decorated and touches state.\nThe decorator would be "
                "lost: move the access out of it.",
            )
        return inner

    def places(self, node: ast.AST) -> Iterator[AccessPlace]:
        if (key := self.key_of(node)) is not None:
            element, _ = self.keyed(node)  # type: ignore[misc]
            place = AccessPlace(element.name, "partitioned", ast.unparse(key), key)
            yield place if self.is_pure(key) else NO_SINGLE_PLACE
            held = node.func if isinstance(node, ast.Call) else None
            parts = [p for p in ast.iter_child_nodes(node) if p is not held and not self.whole(p)]
            parts += [p for p in getattr(node, "args", ()) if self.whole(p)]
        elif trees.called(node) == "_replica":
            replicated, number = node.args  # type: ignore[attr-defined]
            yield AccessPlace(replicated.attr, "global", number.id, number)
            return
        elif own := self.element(node):
            yield NO_SINGLE_PLACE if own.partitioned else AccessPlace(own.name, "local")
            return
        elif trees.called(node) in _ON_ALL_WORKERS or self.helper(node):
            yield NO_SINGLE_PLACE
            return
        else:
            parts = list(ast.iter_child_nodes(node))
        for part in parts:
            yield from self.places(part)

    def is_stateless(self, *nodes: ast.AST) -> bool:
        return not any(True for node in nodes for _ in self.places(node))

    def stays(self, *nodes: ast.AST) -> bool:
        """Can all of it run at one place, which is known before it starts?"""
        places = {place for node in nodes for place in self.places(node)}
        if len(places) > 1 or NO_SINGLE_PLACE in places:
            return False
        return not any(p.key and trees.read(p.key) & trees.modified(*nodes) for p in places)

    def is_pure(self, node: ast.AST) -> bool:
        """Does it give the same each time, as far as can be seen? The runtime checks the rest."""
        for part in ast.walk(node):
            method = getattr(getattr(part, "func", None), "attr", None)
            is_known = method in _PURE_METHODS or trees.called(part) in _PURE_FUNCTIONS
            if not (is_known or isinstance(part, _PURE_NODES)):
                return False
        return self.is_stateless(node)

    # What is refused

    def check(self, body: list[ast.stmt]) -> None:
        parents = {c: p for s in body for p in ast.walk(s) for c in ast.iter_child_nodes(p)}
        for node in (part for statement in body for part in ast.walk(statement)):
            parent = parents.get(node)
            if (
                isinstance(node, ast.Name)
                and node.id == "self"
                and trees.called(parent or node) != "_super"
            ):
                self._check_self(node, parent)
            if (target := trees.changed(node)) is not None:
                self._check_change(node, target)
            if isinstance(node, (*trees.FUNCTIONS, ast.GeneratorExp)) and not self.unit.is_atomic:
                self._check_deferred(node, parent, parents)

    def _check_self(self, node: ast.AST, parent: ast.AST | None) -> None:
        subject, name = self._subject, trees.attribute_of_self(parent)
        if name is None or (name.startswith("__") and name.endswith("__")):
            self.unit.refuse(
                node,
                "lets self escape, and the compiler could not see what is done with it.\nPass the "
                "values that are needed, or make the function a method.",
            )
        if name not in subject.elements and not isinstance(parent.ctx, ast.Load):  # type: ignore[union-attr]
            self.unit.refuse(
                node,
                f"assigns to self.{name}, which is not declared, so each worker would update its "
                f"own copy.\nDeclare it: {name} = ab.partial(int), or ab.partitioned(dict).",
            )
        if name not in subject.members and name not in subject.constants:
            self.unit.refuse(node, f"reads self.{name}, which does not exist.\nDeclare it.")
        self.helper(parent)  # type: ignore[arg-type]

    def _check_change(self, node: ast.AST, target: ast.expr) -> None:
        root, name = trees.root_of(target), ast.unparse(target)
        if attribute := trees.attribute_of_self(root):
            constant = attribute not in self._subject.elements and not self.helper(root)
        elif isinstance(root, ast.Name) and root.id not in self.unit.variables:
            name = name.partition(".")[2] if root.id.startswith("_outer") else name
            function = self.unit.functions[node.lineno // LINES]  # type: ignore[attr-defined]
            found = look_up(function, name.partition(".")[0].partition("[")[0])
            constant = found is not None and not isinstance(found, types.ModuleType)
            constant &= not (
                isinstance(found, type) and isinstance(node, ast.Call) and name.isidentifier()
            )
        else:
            return
        if constant:
            self.unit.refuse(
                node,
                f"changes {name}, which is not a declared field, so each worker would change its "
                "own copy.\nDeclare it in the class, with ab.partial or ab.partitioned.",
            )

    def _check_deferred(
        self, node: ast.AST, parent: ast.AST | None, parents: dict[ast.AST, ast.AST]
    ) -> None:
        """Code that runs later must not touch state, unless its call uses it up at once."""
        later = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.GeneratorExp):
            first, *rest = node.generators
            later = [node.elt, *first.ifs, *rest]
        user = parents.get(parent) if isinstance(parent, ast.keyword) else parent
        function = getattr(user, "func", None)
        at_once = getattr(function, "id", getattr(function, "attr", None)) in CONSUMERS | {"sort"}
        if isinstance(node, ast.GeneratorExp):
            fine = at_once or self.is_stateless(*later)
        else:
            own = trees.inner_variables(node)  # type: ignore[arg-type]
            keys = [p.key for p in self.places(node) if p.key]
            at_once &= isinstance(parent, ast.keyword) and not any(
                trees.read(k) & own for k in keys
            )
            fine = self.is_stateless(node) or (at_once and self.stays(node))
        if not fine:
            self.unit.refuse(
                node,
                "touches state in a lambda, an inner function or a generator, which could run at "
                "another place.\nRead the state first, as with a list or dict comprehension.",
            )

    def _is_stateful(self, function: types.FunctionType) -> bool:
        if function not in self._stateful:
            self._stateful[function] = False
            body, _ = self.unit.read(function, inlined=True)
            before = dict(self._stateful)
            self._stateful[function] = not self.is_stateless(*body)
            if self._stateful[function]:  # those that call it back were judged too early
                self._stateful = before | {function: True}
            else:
                self.check(body)
        return self._stateful[function]

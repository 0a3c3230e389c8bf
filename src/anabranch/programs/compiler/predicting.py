"""Find the keys of an atomic method that follow from its arguments, so that they can be fetched
before it runs. A key too many or too few costs only time."""

import ast
import copy
import types
from collections import Counter
from collections.abc import Mapping

from anabranch.cutting import trees
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.inlining import matched_arguments

Bodies = Mapping[types.FunctionType, tuple[list[ast.stmt], dict[str, str]]]
"""For the method and each of its helpers: what `SourceMethod.read` gave."""
Known = dict[str, ast.expr]
"""Variables, each as an expression of the method's parameters."""
_MOST_CALLS_FOLLOWED = 100


class Prediction:
    def __init__(self, accesses: Accesses, bodies: Bodies) -> None:
        self._accesses, self._bodies = accesses, bodies
        self.keys: dict[tuple[str, str], ast.expr] = {}
        """By (field, the key's text)."""
        self.is_complete = True
        self._calls = 0
        method = accesses.unit.functions[0]
        self._follow(method, {old: trees.load(new) for old, new in bodies[method][1].items()})

    def _follow(self, function: types.FunctionType, arguments: Known) -> None:
        body, names = self._bodies[function]
        changes = Counter(name for statement in body for name in trees.modified(statement))
        known = {names[old]: x for old, x in arguments.items() if not changes[names[old]]}
        for statement in body:
            for node in ast.walk(statement):
                self._note_key(node, known)
                self._note_call(node, known)
            for name, value in _assignments(statement):
                if changes[name] == 1 and (expanded := self._expanded(value, known)):
                    known[name] = expanded

    def _note_key(self, node: ast.AST, known: Known) -> None:
        if isinstance(node, ast.AugAssign) and self._accesses.keyed(node.target):
            node = node.target
        elif isinstance(getattr(node, "ctx", None), ast.Store) and self._is_in_a_mapping(node):
            return  # replacing an entry needs no fetch
        if (found := self._accesses.keyed(node)) and (key := self._accesses.key_of(node)):
            if expanded := self._expanded(key, known):
                self.keys[found[0].name, ast.unparse(expanded)] = expanded
            else:
                self.is_complete = False

    def _is_in_a_mapping(self, node: ast.AST) -> bool:
        found = self._accesses.keyed(node)
        return found is not None and getattr(found[0], "has_order", False)

    def _note_call(self, node: ast.AST, known: Known) -> None:
        if not isinstance(node, ast.Call) or not (helper := self._accesses.helper(node.func)):
            return
        self._calls += 1
        if self._calls > _MOST_CALLS_FOLLOWED:
            self.is_complete = False
            return
        given = matched_arguments(helper, node) or {}
        expanded = {name: self._expanded(value, known) for name, value in given.items()}
        self._follow(helper, {name: value for name, value in expanded.items() if value})

    def _expanded(self, node: ast.expr, known: Known) -> ast.expr | None:
        variables = trees.read(node) & (self._accesses.unit.variables - {"self"})
        if not (self._accesses.is_pure(node) and variables <= known.keys()):
            return None

        class Expand(ast.NodeTransformer):
            def visit_Name(self, name: ast.Name) -> ast.expr:
                return copy.deepcopy(known.get(name.id, name))

        expanded: ast.expr = Expand().visit(copy.deepcopy(node))
        return expanded


def _assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return [(name, value)]
    return []

"""Read an atomic method and its helpers, and refuse what a transaction cannot do safely."""

import ast
import types
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.source import definition_of, look_up, resolve
from anabranch.programs.compiler.accesses import CONSUMERS, Accesses
from anabranch.programs.compiler.aliases import AliasCheck, with_mutable_defaults
from anabranch.programs.compiler.source import LINES
from anabranch.shipping.hints import signature_of
from anabranch.vats import awaitables, schedules, verbs

_NEED_A_TURN: list[Any] = [verbs.after, verbs.cancel, verbs.destroy, verbs.export, verbs.first]
_NEED_A_TURN += [verbs.gather, verbs.promise, verbs.shield, verbs.spawn, verbs.timeout, verbs.wait]
_NEED_A_TURN += [verbs.when, awaitables.sleep, awaitables.start, schedules.every]


class TransactionReader:
    def __init__(self, accesses: Accesses) -> None:
        self._accesses, self._unit = accesses, accesses.unit
        self.bodies: dict[types.FunctionType, tuple[list[ast.stmt], dict[str, str]]] = {}
        self.aliases = AliasCheck(accesses)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._seen: set[tuple[types.FunctionType, bool]] = set()

    def read(self, function: types.FunctionType, *, may_be_caught: bool) -> None:
        """`may_be_caught` says that a handler of the transaction may be around its call."""
        if (function, may_be_caught) in self._seen:
            return
        self._seen.add((function, may_be_caught))
        if function not in self.bodies:
            body, names = self.bodies[function] = self._unit.read(function, inlined=False)
            self._accesses.check(body)
            self.aliases.check_uncut(body, with_mutable_defaults(function, names))
            self._refuse_promises(function)
        for statement in self.bodies[function][0]:
            self._visit(statement, may_be_caught)

    def _visit(self, node: ast.AST, may_be_caught: bool) -> None:
        if (element := self._accesses.element(node)) and not element.partitioned:
            self._unit.refuse(
                node,
                f"uses self.{element.name} in a transaction, but that field is partial, so each "
                "worker has another value.\nDeclare it with ab.partitioned(dict), and keep the "
                "value under a key.",
            )
        if element and not isinstance(node.ctx, ast.Load):  # type: ignore[attr-defined]
            self._unit.refuse(
                node,
                f"replaces all of self.{element.name}, which is spread over workers.\nChange it "
                f"in place, as with self.{element.name}.update(...) or .clear().",
            )
        if trees.called(node) in ("_replicas", "_assign_replicas"):
            self._unit.refuse(node, "uses replicas in a transaction.\nUse a partitioned field.")
        self._refuse_storing_what_is_shared(node)
        if helper := self._accesses.helper(node):
            may_be_caught |= not self._is_called_at_once(node)
            if may_be_caught and helper in self._unit.atomic_helpers:
                self._unit.refuse(
                    node,
                    f"calls {helper.__name__}, which is atomic, where its error could be caught. "
                    "A part of a transaction cannot be undone alone.\n"
                    "Check first whether it would fail, or "
                    "call a helper without the mark, whose writes then stay.",
                )
            self.read(helper, may_be_caught=may_be_caught)
        may_be_caught |= isinstance(node, (ast.Try, ast.TryStar, ast.With, *trees.FUNCTIONS))
        may_be_caught |= isinstance(node, ast.GeneratorExp) and not self._is_used_up(node)
        for child in ast.iter_child_nodes(node):
            self._parents[child] = node
            self._visit(child, may_be_caught)

    def _is_called_at_once(self, helper: ast.AST) -> bool:
        member = self._unit.subject.members.get(trees.attribute_of_self(helper) or "")
        return (
            isinstance(member, property) or getattr(self._parents[helper], "func", None) is helper
        )

    def _is_used_up(self, generator: ast.AST) -> bool:
        return trees.called(self._parents[generator]) in CONSUMERS

    def _refuse_storing_what_is_shared(self, node: ast.AST) -> None:
        """A change to it in the field would reach the constant too, and could not be undone."""
        match node:
            case ast.Assign(targets=targets, value=value) if any(map(self._accesses.path, targets)):
                pass
            case ast.Call(func=ast.Attribute(attr=name), args=[*_, value]):
                if name not in trees.STORERS or not self._accesses.path(node):
                    return
            case _:
                return
        if type(self._shared_value(value)).__hash__ is None:
            self._unit.refuse(
                node,
                "stores a constant, a global or a default value that can be changed in place, so a "
                "failed call could leave its changes in it.\nStore a copy, as with copy.deepcopy.",
            )

    def _shared_value(self, node: ast.expr) -> object:
        subject, function = self._unit.subject, self._unit.functions[node.lineno // LINES]
        if name := trees.attribute_of_self(node):
            return subject.constants.get(name, subject.members.get(name))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).startswith("_outer"):
            return look_up(function, node.attr)
        if not isinstance(node, ast.Name):
            return None
        if node.id not in self._unit.variables:
            return look_up(function, node.id)
        parameter = signature_of(function).parameters.get(node.id)
        return parameter and parameter.default

    def _refuse_promises(self, function: types.FunctionType) -> None:
        definition = definition_of(function)
        ast.increment_lineno(definition, self._unit.index_of(function) * LINES)
        variables = trees.inner_variables(definition)
        for node in (part for statement in definition.body for part in ast.walk(statement)):
            found = resolve(function, node.func, variables) if isinstance(node, ast.Call) else None
            if any(found is verb for verb in _NEED_A_TURN):
                self._unit.refuse(
                    node,
                    f"uses ab.{found.__name__} in a transaction, which may run more than once "  # type: ignore[union-attr]
                    "and cannot wait.\nCall a vat that does it. The call leaves after the commit.",
                )

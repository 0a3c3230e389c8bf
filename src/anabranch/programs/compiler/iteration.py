"""Flatten the expressions that go over many things: comprehensions, whole fields, all replicas."""

import ast
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.flattening import loops_of
from anabranch.cutting.trees import assign, at, call, load
from anabranch.programs.compiler.emitter import Emitter


class IterationFlattener:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self.accesses, self.unit = emitter, emitter.accesses, emitter.unit

    # Comprehensions

    def comprehension(self, node: Any) -> ast.expr:
        first, accesses = node.generators[0], self.accesses
        iterable, first.iter = first.iter, at(ast.Constant(None), node)
        over_replicas = trees.called(iterable) == "_replicas"
        if over_replicas and accesses.is_stateless(node) and not _modifies_outer_variables(node):
            return self._on_every_replica(node, self.partial_field(iterable, 1))
        if accesses.stays(node) and not over_replicas:
            first.iter = self._emitter.atom(at(call("_take", iterable), iterable))
            return node  # type: ignore[no-any-return]
        first.iter = iterable
        return self._emitter.as_loops(node)

    def search(self, node: ast.Call) -> ast.expr:
        """`any`, `all` and `next` stop at the first that decides."""
        kind, generator = trees.called(node), node.args[0]
        assert isinstance(generator, ast.GeneratorExp)
        default = self._emitter.atom(node.args[1]) if len(node.args) > 1 else None
        found = self._emitter.temporary(ast.Constant(False), node)
        hit: list[ast.stmt] = [assign(found.id, True, node), ast.Break()]
        if kind != "next":
            test = generator.elt if kind == "any" else ast.UnaryOp(ast.Not(), generator.elt)
            self._emitter.statement(loops_of(generator, [ast.If(test, hit, [])], found))
            return found if kind == "any" else at(ast.UnaryOp(ast.Not(), found), node)
        result = self._emitter.temporary(default or ast.Constant(None), node)
        self._emitter.statement(
            loops_of(generator, [assign(result.id, generator.elt, node), *hit], found)
        )
        if default is None:
            missing = ast.If(
                ast.UnaryOp(ast.Not(), found), [ast.Raise(load("StopIteration"), None)], []
            )
            self._emitter.out.append(at(missing, node))
        return result

    # All workers at once

    def everywhere(self, node: ast.expr) -> ast.expr | None:
        """Give `_everywhere(how, field, function)`, if the node is such an access."""
        whole = self.accesses.whole
        match node:
            case ast.Call(func=ast.Name(id="len"), args=[held]) if whole(held):
                return call("_everywhere", "count", held)
            case ast.Call(func=ast.Attribute(value=held, attr="clear"), args=[]) if whole(held):
                return call("_everywhere", "clear", held)
            case ast.Call(func=ast.Attribute(value=held, attr=name)) if whole(held):
                if name in trees.MUTATORS and not self.accesses.keyed(node):
                    self.unit.refuse(
                        node,
                        f"calls {name} on all of {ast.unparse(held)}, which is spread over "
                        "workers.\nLoop over the keys, and change one at a time.",
                    )
            case ast.Call(func=ast.Name(id="_replicas")):
                return call("_everywhere", "copies", self.partial_field(node, 1))
            case ast.Call(func=ast.Name(id="_assign_replicas")):
                return call(
                    "_everywhere",
                    "assign",
                    self.partial_field(node, 2),
                    self._emitter.atom(node.args[1]),
                )
        return call("_everywhere", "whole", node) if whole(node) else None

    def _on_every_replica(self, node: Any, held: ast.expr) -> ast.expr:
        first, replica = node.generators[0], self.unit.fresh("replica")
        first.iter = ast.List([load(replica)], ast.Load())
        pair = isinstance(node, ast.DictComp)
        each = ast.Tuple([node.key, node.value], ast.Load()) if pair else node.elt
        parameters = ast.arguments([], [ast.arg(replica)], None, [], [], None, [])
        function = ast.Lambda(parameters, ast.ListComp(each, node.generators))
        gathered = self._emitter.temporary(call("_everywhere", "map", held, function), node)
        wrap = {ast.DictComp: "dict", ast.SetComp: "set", ast.GeneratorExp: "iter"}.get(type(node))
        return at(call(wrap, gathered), node) if wrap else gathered

    def partial_field(self, node: Any, count: int) -> ast.expr:
        """Give the field in a call of `ab.replicas` or `ab.assign_replicas`, or refuse the call."""
        element = self.accesses.element(node.args[0]) if len(node.args) == count else None
        if element is None or element.partitioned or node.keywords:
            name = f"ab.{node.func.id[1:]}(self.field{', value' * (count - 1)})"
            self.unit.refuse(node, f"must spell it {name}.\nThe field is one of ab.partial.")
        held: ast.expr = node.args[0]
        return held


def _modifies_outer_variables(comprehension: Any) -> bool:
    own = trees.bound(*(generator.target for generator in comprehension.generators))
    return bool(trees.modified(comprehension) - own)

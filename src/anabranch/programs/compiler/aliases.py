"""Refuse what cannot cross a cut: a function, or a name for state through which it is changed.

Without types this sees only the plain cases. The runtime's guards find the rest.
"""

import ast
from collections.abc import Iterator

from anabranch.cutting import trees
from anabranch.cutting.dataflow import forward
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut

Aliases = frozenset[tuple[str, str, bool]]
"""(variable, attribute of self, whether changing it would now be lost)"""
_READERS = ("get", "setdefault", "items", "values")


class AliasCheck:
    def __init__(self, accesses: Accesses) -> None:
        self._accesses, self._unit = accesses, accesses.unit
        self.deep: set[str] = set()
        """The fields whose entries may be changed in place."""

    def check(self, ops: list[Op], cut: Cut, defaults: set[str]) -> None:
        """`defaults` are the parameters whose default value is mutable."""

        def step(op: Op, aliases: Aliases) -> Aliases:
            if op in cut.starts:
                aliases = frozenset((name, held, True) for name, held, _ in aliases)
            return self._after(op.node, aliases)

        forward(ops, frozenset((name, "", True) for name in defaults), step, frozenset.union)
        for op in ops:
            for node in trees.own_nodes(op.node):
                lazy = isinstance(getattr(node, "value", None), ast.Lambda | ast.GeneratorExp)
                if isinstance(node, ast.FunctionDef | ast.alias) or (
                    lazy and isinstance(node, ast.Assign)
                ):
                    for name in trees.bound(*getattr(node, "targets", [node])):
                        self._check_not_live_at_a_cut(name, node, cut)

    def _check_not_live_at_a_cut(self, name: str, node: ast.AST, cut: Cut) -> None:
        if any(name in task.live for task in cut.starts.values()):
            self._unit.refuse(
                node,
                "uses this function, generator or module after a cut, and it cannot travel.\nMove "
                "it out of the method, or to just before its use; make a generator a list.",
            )

    def _after(self, whole: ast.AST, aliases: Aliases) -> Aliases:
        for node in trees.own_nodes(whole):
            updated = node.target if isinstance(node, ast.AugAssign) else None
            for target in filter(None, [trees.changed(node), updated]):
                for held, lost in self._sources(target, aliases):
                    if not self._accesses.element(target):
                        self.deep.add(held)
                    if lost and target is not updated:
                        self._refuse(node, target, held)
            match node:
                case ast.Assign(targets=targets, value=value):
                    aliases = self._bind(targets, value, aliases)
                    for target in targets:
                        aliases |= self._stored(target, value)
                case ast.For(target=target, iter=value) | ast.NamedExpr(target=target, value=value):
                    aliases = self._bind([target], value, aliases)
                case ast.Call(func=ast.Attribute(value=target, attr=name), args=[*_, value]):
                    if name in trees.STORERS:
                        aliases |= self._stored(target, value)
        return aliases

    def _bind(self, targets: list[ast.expr], value: ast.expr, aliases: Aliases) -> Aliases:
        names, sources = trees.bound(*targets), list(self._sources(value, aliases))
        kept = {alias for alias in aliases if alias[0] not in names}
        return frozenset(kept | {(name, *source) for name in names for source in sources})

    def _stored(self, target: ast.expr, value: ast.expr) -> Aliases:
        element = self._accesses.element(trees.root_of(target))
        if element and element.holds_objects and isinstance(value, ast.Name):
            return frozenset({(value.id, element.name, False)})
        return frozenset()

    def _sources(self, node: ast.AST, aliases: Aliases) -> Iterator[tuple[str, bool]]:
        """Give the attributes of self of which this may be a part."""
        match node:
            case ast.Name(id=name):
                yield from ((held, lost) for alias, held, lost in aliases if alias == name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                element = self._accesses.element(node)
                if element is None or element.holds_objects:
                    yield name, element is None
            case ast.Subscript(slice=ast.Slice()):
                pass
            case ast.Subscript(value=inner) | ast.Attribute(value=inner):
                yield from self._sources(inner, aliases)
            case ast.Call(func=ast.Attribute(value=inner, attr=name)) if name in _READERS:
                yield from self._sources(inner, aliases)
            case ast.Call(func=ast.Name(id="_take" | "next" | "_replica"), args=[inner, *_]):
                yield from self._sources(inner, aliases)
            case ast.Call(
                func=ast.Name(id="_everywhere"), args=[ast.Constant(value="whole"), inner]
            ):
                yield from ((held, True) for held, _ in self._sources(inner, aliases))

    def _refuse(self, node: ast.AST, target: ast.AST, held: str) -> None:
        name = ast.unparse(trees.root_of(target))
        if held in self._unit.subject.elements:
            what = f"changes {name}, a part of self.{held}, after a cut, where it is only a copy."
            way_out = f"Change it through self.{held}, or before the next access; or copy it."
        else:
            shared = f"self.{held}" if held else "a default value"
            what = f"changes {name}, which may be {shared}, and each worker has its own."
            way_out = "Copy it first, or declare it as a field."
        self._unit.refuse(node, f"{what}\n{way_out}")

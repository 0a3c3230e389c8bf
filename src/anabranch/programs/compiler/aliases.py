"""Refuse what cannot cross a cut: a function, or a name for state through which it is changed.

Without types this sees only the plain cases. The runtime's guards find the rest.
"""

import ast
import types
from collections.abc import Iterator

from anabranch.cutting import trees
from anabranch.cutting.dataflow import forward
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.control import Op
from anabranch.programs.compiler.cutting import Cut
from anabranch.shipping.hints import signature_of
from anabranch.vats.containers.tracking import is_mutable

Aliases = frozenset[tuple[str, str, bool]]
"""(variable, attribute of self, whether changing it would now be lost)"""
_READERS = ("get", "setdefault", "items", "values")


class AliasCheck:
    def __init__(self, accesses: Accesses) -> None:
        self._accesses, self._unit = accesses, accesses.unit
        self.deep: set[str] = set()
        """The fields whose entries may be changed in place."""
        self.written_back: dict[Op, set[str]] = {}
        """The copies that each operation changes, and that the method then stores again."""
        self._op: Op | None = None

    def check_uncut(self, body: list[ast.stmt], defaults: set[str]) -> None:
        aliases = shared_defaults(defaults)
        for statement in body:
            aliases = self._after(statement, aliases)

    def check(self, ops: list[Op], cut: Cut, defaults: set[str]) -> None:
        """`defaults` are the parameters whose default value is mutable."""

        def step(op: Op, aliases: Aliases) -> Aliases:
            self._op = op
            if op in cut.starts:
                aliases = frozenset((name, held, True) for name, held, _ in aliases)
            return self._after(op.node, aliases)

        forward(ops, shared_defaults(defaults), step, frozenset.union)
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
                    if lost and target is not updated and not self._is_written_back(target, held):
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
        names = trees.bound(*targets)
        kept = {alias for alias in aliases if alias[0].partition("[")[0] not in names}
        return frozenset(kept).union(*(self._bound(target, value, aliases) for target in targets))

    def _bound(self, target: ast.expr, value: ast.expr, aliases: Aliases) -> Aliases:
        """In `a, b = x, y`, each name gets its own value. So it does after `pair = x, y`, where
        the parts are known as the variables `pair[0]` and `pair[1]`."""
        targets, values = _unstarred_parts(target), _unstarred_parts(value)
        if isinstance(target, ast.Name) and isinstance(value, ast.Tuple):
            targets = [ast.Name(f"{target.id}[{n}]", ast.Store()) for n in range(len(values))]
        elif isinstance(value, ast.Name):
            values = [trees.load(f"{value.id}[{n}]") for n in range(len(targets))]
        pairs = zip(targets, values, strict=True) if len(targets) == len(values) else ()
        sources = list(self._sources(value, aliases))
        whole = frozenset((name, *source) for name in trees.bound(target) for source in sources)
        return whole.union(*(self._bound(*pair, aliases) for pair in pairs))

    def _is_written_back(self, changed: ast.expr, field: str) -> bool:
        """Does every path from this operation store the variable in the field, before anything
        reads the field? Note it if so."""
        root, element = trees.root_of(changed), self._unit.subject.elements.get(field)
        if self._op is None or not isinstance(root, ast.Name) or not element:
            return False
        if not (element.partitioned and isinstance(self._op.node, ast.stmt)):
            return False
        pending = [self._op]
        for op in pending:
            stored = self._stored_variable(op.node, field)
            if stored == root.id:
                continue
            uses = any(trees.attribute_of_self(part) == field for part in ast.walk(op.node))
            returns = any(isinstance(part, ast.Return) for part in trees.own_nodes(op.node))
            if (uses and not stored) or returns or root.id in trees.bound(op.node) or not op.next:
                return False
            pending += [following for following in op.next if following not in pending]
        self.written_back.setdefault(self._op, set()).add(root.id)
        return True

    def _stored_variable(self, node: ast.AST, field: str) -> str | None:
        match node:
            case ast.Assign(targets=[ast.Subscript(value=held)], value=ast.Name(id=name)):
                return name if trees.attribute_of_self(held) == field else None
        return None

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
            way_out = (
                f"Mark {self._unit.name} with @ab.atomic. Or change it through self.{held}, or "
                f"before the next access, or write it back before self.{held} is read again."
            )
        else:
            shared = f"self.{held}" if held else "a default value"
            what = f"changes {name}, which may be {shared}, and each worker has its own."
            way_out = "Copy it first, or declare it as a field."
        self._unit.refuse(node, f"{what}\n{way_out}")


def shared_defaults(parameters: set[str]) -> Aliases:
    return frozenset((name, "", True) for name in parameters)


def with_mutable_defaults(function: types.FunctionType, names: dict[str, str]) -> set[str]:
    parameters = signature_of(function).parameters.values()
    return {names[p.name] for p in parameters if p.default is not p.empty and is_mutable(p.default)}


def _unstarred_parts(node: ast.expr) -> list[ast.expr]:
    parts = node.elts if isinstance(node, ast.Tuple | ast.List) else []
    return [] if any(isinstance(part, ast.Starred) for part in parts) else parts

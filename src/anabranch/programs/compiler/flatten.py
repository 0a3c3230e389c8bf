"""Rewrite a method so that each simple statement, and each test, touches at most one place.

The result is still structured Python. What already stays at one place is left as it was written;
the rest is taken apart in the order in which Python would evaluate it.
"""

import ast
from typing import Any

from anabranch.cutting import trees
from anabranch.cutting.flattening import as_load, slots_of
from anabranch.cutting.trees import at, call, load
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.emitter import Emitter
from anabranch.programs.compiler.inlining import Inliner
from anabranch.programs.compiler.iteration import IterationFlattener


class Flattener(Emitter):
    def __init__(self, accesses: Accesses) -> None:
        super().__init__(accesses)
        self._inliner, self._iteration = Inliner(self), IterationFlattener(self)

    # Statements

    def _other_statement(self, node: ast.stmt) -> None:
        self._compound(node)
        if not self.accesses.stays(node):
            self.unit.refuse(
                node,
                "has a try or a with that would span a cut: it touches state at more than "
                "one key or field.\nNarrow it to one access, and compute the key first.",
            )

    def _assign(self, node: ast.Assign) -> None:
        value, (first, *_) = node.value, node.targets
        viewed = (
            isinstance(value, ast.Call) and getattr(value.func, "attr", None) in trees.DICT_VIEWS
        )
        if element := self.accesses.whole(value.func.value if viewed else value):  # type: ignore[attr-defined]
            self.unit.refuse(
                node,
                f"gives another name to all of self.{element.name}, which is spread over workers."
                f"\nTake a copy, as with dict(self.{element.name}), or use it by key.",
            )
        if len(node.targets) == 1 and isinstance(first, ast.Name):
            node.value = self.expression(value)
            if not self.accesses.stays(node):  # it rebinds its own key
                node.value = self.atom(node.value)
            self.out.append(node)
            return
        self._store_in_each(node)

    def _augment(self, node: ast.AugAssign) -> None:
        """The update itself is one statement, and so atomic, unless the right side may change what
        it updates. Then the old value is read first, as Python does."""
        target: Any = self._target(node.target, later=node.value)
        old = as_load(target)
        if self._may_write(node.value, target) or trees.read(old) & self._rebinding:
            self._read_then_update(target, node)
            return
        node.target = target
        if not self.accesses.stays(node):
            self._read_now(old)
            node.value = self.atom(node.value)
        self.out.append(node)

    def _for(self, node: ast.For) -> None:
        if trees.called(node.iter) == "_replicas" or not self.accesses.is_stateless(node.target):
            item: ast.expr = load(name := self.unit.fresh())
            if trees.called(node.iter) == "_replicas":  # visit each in turn
                item = call("_replica", self._iteration.partial_field(node.iter, 1), item)
                node.iter = call("_numbers")
            node.body.insert(0, at(ast.Assign([node.target], item), node))
            node.target = ast.Name(name, ast.Store())
            at(node, node)
        node.iter = self.expression(node.iter)
        self._compound(node)
        if not self.accesses.stays(node):
            self.out.pop()
            node.iter = self.atom(at(call("_take", node.iter), node.iter))
            self.out.append(node)

    # Expressions

    def atom(self, node: ast.expr, *, copy_name: bool = False) -> ast.expr:
        node = self.expression(node)
        root = trees.root_of(node)
        if isinstance(node, ast.GeneratorExp) and not self.accesses.is_stateless(node):
            node = at(ast.ListComp(node.elt, node.generators), node)  # its call uses it all up
        if isinstance(node, ast.Constant | ast.Lambda | ast.GeneratorExp):
            return node
        if isinstance(node, ast.Name) and not copy_name and node.id not in self._rebinding:
            return node
        dotted = all(isinstance(n, ast.Name | ast.Attribute | ast.Load) for n in ast.walk(node))
        if (
            dotted
            and getattr(root, "id", None) not in self.unit.variables
            and self.accesses.is_stateless(node)
        ):
            return node  # a constant, a module or a function
        return self.temporary(node, node)

    def expression(self, node: ast.expr) -> ast.expr:
        """Give an expression that stays at one place, after statements that do the rest."""
        accesses = self.accesses
        if accesses.stays(node):
            return node
        if (inlined := self._inliner.inline(node)) is not None:
            return inlined
        if (gathered := self._iteration.everywhere(node)) is not None:
            return self.temporary(gathered, node)
        match node:
            case ast.Compare(
                ops=[ast.In() | ast.NotIn()],
                comparators=[ast.Call(func=ast.Attribute(attr="keys") as view)],
            ) if accesses.whole(view.value):
                node.comparators = [view.value]
                return self.expression(node)
            case ast.UnaryOp(op=ast.Not()):
                node.operand = self._test(node.operand)
                return node
            case ast.Call(func=ast.Name(id="any" | "all" | "next"), args=[ast.GeneratorExp(), *_]):
                return self._iteration.search(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._iteration.comprehension(node)
        return super().expression(node)

    def _test(self, node: ast.expr) -> ast.expr:
        """Only its truth matters, so a whole field need only be counted."""
        if self.accesses.whole(node):
            node = at(call("len", node), node)
        elif isinstance(node, ast.BoolOp):
            node.values = [
                at(call("len", v), v) if self.accesses.whole(v) else v for v in node.values
            ]
        return self.expression(node)

    def _operands(self, node: Any) -> None:
        """Evaluate its operands in order, up to the last that touches state. A path into state
        that it indexes, or calls a method of, is read again at the end, to be changed in place."""
        accesses, keyed = self.accesses, self.accesses.keyed(node)
        receiver = _receiver(node)
        slots = [s for s in slots_of(node) if not (keyed and s[0] is _field_of(node))]
        touches_state = bool(keyed)
        if receiver is not None and not keyed and self._is_path(receiver):
            later = [operand for operand, _ in slots[1:]]
            if not any(self._may_write(operand, receiver) for operand in later):
                _, replace_receiver = slots.pop(0)
                receiver = self._with_fixed_indexes(receiver, later)
                replace_receiver(receiver)
                if accesses.stays(node):
                    return
                self._read_now(receiver)
                touches_state = True
        key = accesses.key_of(node)
        to_hoist = [
            n
            for n, (o, _) in enumerate(slots)
            if not accesses.is_stateless(o) or trees.bound(o) & self._rebinding
        ]
        if key is not None and not self._is_stable(key, [operand for operand, _ in slots]):
            to_hoist, key = [0, *to_hoist], None
        for n, (operand, put) in enumerate(slots[: max(to_hoist, default=-1) + 1]):
            if operand is not key:
                last = (
                    n == max(to_hoist)
                    and not touches_state
                    and not trees.bound(node) & self._rebinding
                )
                put(self.expression(operand) if last else self.atom(operand))

    def _is_stable(self, key: ast.expr, others: list[ast.expr]) -> bool:
        """Will the key be the same after these have been evaluated?"""
        helpers = any(self.accesses.helper(part) for other in others for part in ast.walk(other))
        plain = isinstance(key, ast.Name | ast.Constant) or not helpers
        return (
            plain and self.accesses.is_pure(key) and not trees.read(key) & trees.modified(*others)
        )

    def _is_path(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return getattr(node.func, "attr", None) in ("get", "setdefault") and (
                bool(self.accesses.keyed(node)) or self._is_path(node.func.value)  # type: ignore[attr-defined]
            )
        if element := self.accesses.element(node):
            return not element.partitioned
        return isinstance(node, ast.Subscript | ast.Attribute) and (
            bool(self.accesses.keyed(node)) or self._is_path(node.value)
        )

    def _with_fixed_indexes(self, node: Any, later: list[ast.expr]) -> Any:
        """Evaluate a path's indexes now, unless they will give the same later."""
        if not self.accesses.element(node):
            held = _field_of(node) if self.accesses.keyed(node) else None
            for operand, put in slots_of(node):
                if operand is _receiver(node) and self._is_path(operand):
                    put(self._with_fixed_indexes(operand, later))
                elif operand is not held and not self._is_stable(operand, later):
                    if not self.accesses.is_stateless(operand) and held is None:
                        self._read_now(_receiver(node))
                    put(self.atom(operand))
        return node

    def _target(self, node: Any, later: ast.expr | None = None) -> ast.expr:
        if element := self.accesses.whole(node):
            self.unit.refuse(
                node,
                f"replaces all of self.{element.name}, which is spread over workers.\nChange it "
                f"key by key, or call self.{element.name}.clear().",
            )
        if isinstance(node, ast.Name | ast.Tuple | ast.List):  # these two touch no state by now
            return node
        return self._with_fixed_indexes(node, [later] if later else [])  # type: ignore[no-any-return]

    def _read_now(self, path: Any) -> None:
        """Read it at its turn too, for the error that it may raise or the default that it adds."""
        if not isinstance(path, ast.Name) and not self.accesses.element(path):
            self.out.append(at(ast.Expr(as_load(path)), path))

    def _may_write(self, node: ast.AST, path: ast.AST) -> bool:
        """Might the path lead to another object once the node has been evaluated?"""
        if (found := self.accesses.path(path)) is None:
            return any(map(self.accesses.helper, ast.walk(node)))
        return any(
            name == found[0] and steps <= found[1] for name, steps in self._inliner.writes(node)
        )


def _receiver(node: ast.AST) -> ast.expr | None:
    node = node.func if isinstance(node, ast.Call) else node
    return node.value if isinstance(node, ast.Subscript | ast.Attribute) else None


def _field_of(node: Any) -> ast.expr | None:
    """Give the field that an access by key indexes."""
    return node.comparators[0] if isinstance(node, ast.Compare) else _receiver(node)

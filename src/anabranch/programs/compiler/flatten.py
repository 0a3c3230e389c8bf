"""Rewrite a method so that each simple statement, and each test, touches at most one place.

The result is still structured Python. What already stays at one place is left as it was written;
the rest is taken apart in the order in which Python would evaluate it.
"""

import ast
import copy
import functools
from collections.abc import Callable
from typing import Any

from anabranch.programs.compiler import trees
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.emitter import Emitter
from anabranch.programs.compiler.inlining import Inliner
from anabranch.programs.compiler.iteration import IterationFlattener
from anabranch.programs.compiler.trees import assign, at, call, load

_WRAPPERS = (ast.Slice, ast.Starred, ast.FormattedValue, ast.keyword)
_VIEWS = ("items", "keys", "values")
Slot = tuple[ast.expr, Callable[[ast.expr], None]]


class Flattener(Emitter):
    def __init__(self, accesses: Accesses) -> None:
        super().__init__(accesses)
        self._inliner, self._iteration = Inliner(self), IterationFlattener(self)
        self._rebinding: set[str] = set()
        """Variables that `:=` sets in the statement at hand."""

    # Statements

    def statement(self, node: ast.stmt) -> None:
        walruses = [n.target for n in trees.own_nodes(node) if isinstance(n, ast.NamedExpr)]
        self._rebinding |= trees.bound(*walruses)
        if self.accesses.stays(node):
            self.out.append(node)
            return
        match node:
            case ast.Assign():
                self._assign(node)
            case ast.AugAssign():
                self._augment(node)
            case ast.Delete():
                for target in node.targets:
                    self.out.append(at(ast.Delete([self._target(target)]), node))
            case ast.Assert():
                error = call("AssertionError", *filter(None, [node.msg]))
                failed = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error, None)], [])
                self.statement(at(failed, node))
            case ast.If():
                node.test = self._test(node.test)
                self._compound(node)
            case ast.While():
                self._while(node)
            case ast.For():
                self._for(node)
            case ast.Match():
                self._match(node)
            case ast.Expr() | ast.Return() | ast.Raise():
                self._operands(node)
                does_nothing = isinstance(node, ast.Expr) and isinstance(node.value, ast.Name)
                if not does_nothing:
                    self.out.append(node)
            case _:
                self._compound(node)
                if not self.accesses.stays(node):
                    self.unit.refuse(
                        node,
                        "has a try or a with that would span a cut: it touches state at more than "
                        "one key or field.\nNarrow it to one access, and compute the key first.",
                    )

    def _compound(self, node: Any) -> None:
        for part in (node, *getattr(node, "handlers", ())):
            for name in ("body", "orelse", "finalbody"):
                if statements := getattr(part, name, None):
                    setattr(part, name, self.block(statements) or [at(ast.Pass(), node)])
        self.out.append(node)

    def _assign(self, node: ast.Assign) -> None:
        value, (first, *_) = node.value, node.targets
        viewed = isinstance(value, ast.Call) and getattr(value.func, "attr", None) in _VIEWS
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
        held = self.atom(value, copy_name=len(node.targets) > 1)
        for target in node.targets:
            self._store(target, held, node)

    def _store(self, target: ast.expr, value: ast.expr, origin: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List) and not self.accesses.is_stateless(target):
            names = [self.unit.fresh() for _ in target.elts]
            parts: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
            for n, part in enumerate(target.elts):
                if isinstance(part, ast.Starred):
                    parts[n] = ast.Starred(parts[n], ast.Store())
            self.out.append(at(ast.Assign([ast.Tuple(parts, ast.Store())], value), origin))
            for name, part in zip(names, target.elts, strict=True):
                self._store(
                    part.value if isinstance(part, ast.Starred) else part, load(name), origin
                )
        else:
            target = self._target(target)
            self.out.append(at(ast.Assign([target], value), origin))

    def _augment(self, node: ast.AugAssign) -> None:
        """The update itself is one statement, and so atomic, unless the right side may change what
        it updates. Then the old value is read first, as Python does."""
        target: Any = self._target(node.target, later=node.value)
        old = _as_load(target)
        if self._may_write(node.value, target) or trees.read(old) & self._rebinding:
            held = self.unit.fresh()
            self.out.append(assign(held, old, node))
            value = self.atom(node.value)
            self.out.append(at(ast.AugAssign(ast.Name(held, ast.Store()), node.op, value), node))
            self.out.append(at(ast.Assign([target], load(held)), node))
            return
        node.target = target
        if not self.accesses.stays(node):
            self._read_now(old)
            node.value = self.atom(node.value)
        self.out.append(node)

    def _while(self, node: ast.While) -> None:
        if self.accesses.stays(node.test):
            return self._compound(node)
        ended = self.unit.fresh("ended") if node.orelse else None
        leave: list[ast.stmt] = [*([assign(ended, True, node)] if ended else []), ast.Break()]
        check = at(ast.If(ast.UnaryOp(ast.Not(), node.test), leave, []), node)
        self.out += [assign(ended, False, node)] if ended else []
        self._compound(at(ast.While(ast.Constant(True), [check, *node.body], []), node))
        if ended:
            self.statement(at(ast.If(load(ended), node.orelse, []), node))
        return None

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

    def _match(self, node: ast.Match) -> None:
        node.subject, chosen = self.atom(node.subject), self.unit.fresh("case")
        bodies: list[ast.stmt] = []
        for number, case in reversed(list(enumerate(node.cases, 1))):
            test = ast.Compare(load(chosen), [ast.Eq()], [ast.Constant(number)])
            bodies = [at(ast.If(test, case.body, bodies), case.pattern)]
            case.body = [assign(chosen, number, case.pattern)]
        if not self.accesses.stays(node):
            self.unit.refuse(node, "touches state in the guard of a case.\nRead it before.")
        self.out += [assign(chosen, 0, node), node, *self.block(bodies)]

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
            case ast.BoolOp(values=[first, *rest]):
                more = rest[0] if len(rest) == 1 else at(ast.BoolOp(node.op, rest), node)
                held = self.temporary(self.expression(first), node)
                test = held if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), held)
                self.statement(at(ast.If(test, [assign(held.id, more, node)], []), node))
                return held
            case ast.IfExp():
                name = self.unit.fresh()
                yes, no = (assign(name, value, value) for value in (node.body, node.orelse))
                self.statement(at(ast.If(node.test, [yes], [no]), node))
                return at(load(name), node)
            case ast.Compare(ops=[op, *ops], comparators=[middle, *others]) if ops:
                left, middle = self.atom(node.left), self.atom(middle)
                pairs: list[ast.expr] = [
                    ast.Compare(left, [op], [middle]),
                    ast.Compare(middle, ops, others),
                ]
                return self.expression(at(ast.BoolOp(ast.And(), pairs), node))
            case ast.Compare(
                ops=[ast.In() | ast.NotIn()],
                comparators=[ast.Call(func=ast.Attribute(attr="keys") as view)],
            ) if accesses.whole(view.value):
                node.comparators = [view.value]
                return self.expression(node)
            case ast.NamedExpr():
                self.statement(assign(node.target.id, node.value, node))
                return at(load(node.target.id), node)
            case ast.UnaryOp(op=ast.Not()):
                node.operand = self._test(node.operand)
                return node
            case ast.Call(func=ast.Name(id="any" | "all" | "next"), args=[ast.GeneratorExp(), *_]):
                return self._iteration.search(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._iteration.comprehension(node)
        self._operands(node)
        return node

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
        slots = [s for s in _slots(node) if not (keyed and s[0] is _field_of(node))]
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
            for operand, put in _slots(node):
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
        if isinstance(node, ast.Name):
            return node
        return self._with_fixed_indexes(node, [later] if later else [])  # type: ignore[no-any-return]

    def _read_now(self, path: Any) -> None:
        """Read it at its turn too, for the error that it may raise or the default that it adds."""
        if not isinstance(path, ast.Name) and not self.accesses.element(path):
            self.out.append(at(ast.Expr(_as_load(path)), path))

    def _may_write(self, node: ast.AST, path: ast.AST) -> bool:
        """Might the path lead to another object once the node has been evaluated?"""
        if (found := self.accesses.path(path)) is None:
            return any(map(self.accesses.helper, ast.walk(node)))
        return any(
            name == found[0] and steps <= found[1] for name, steps in self._inliner.writes(node)
        )


def _as_load(node: Any) -> Any:
    node = copy.deepcopy(node)
    if hasattr(node, "ctx"):
        node.ctx = ast.Load()
    return node


def _receiver(node: ast.AST) -> ast.expr | None:
    node = node.func if isinstance(node, ast.Call) else node
    return node.value if isinstance(node, ast.Subscript | ast.Attribute) else None


def _field_of(node: Any) -> ast.expr | None:
    """Give the field that an access by key indexes."""
    return node.comparators[0] if isinstance(node, ast.Compare) else _receiver(node)


def _slots(node: Any) -> list[Slot]:
    """Give its operands in the order of evaluation, each with a function that replaces it."""
    positions: list[tuple[Any, Any]] = []
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            positions += [(value, n) for n in range(len(value))]
        else:
            positions.append((vars(node), name))
    if isinstance(node, ast.Dict):
        positions = [(side, n) for n in range(len(node.keys)) for side in (node.keys, node.values)]
    slots: list[Slot] = []
    for holder, index in positions:
        part = holder[index]
        method = (
            index == "func"
            and isinstance(part, ast.Attribute)
            and not trees.attribute_of_self(part)
        )
        cell = (
            index in ("slice", "left")
            and isinstance(part, ast.Tuple)
            and not isinstance(node, ast.BinOp)
        )
        if method or cell or isinstance(part, _WRAPPERS) or (index == "format_spec" and part):
            slots += _slots(part)
        elif isinstance(part, ast.expr):
            slots.append((part, functools.partial(holder.__setitem__, index)))
    return slots

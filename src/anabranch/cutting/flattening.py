"""Take statements apart until each cut lies between two of them.

The result is still structured Python. What needs no cut is left as it was written. The rest is
evaluated in the order in which Python would, with temporary variables for the results so far.
"""

import abc
import ast
import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from anabranch.cutting import trees
from anabranch.cutting.trees import assign, at, call, load

_WRAPPERS = (ast.Slice, ast.Starred, ast.FormattedValue, ast.keyword)
Slot = tuple[ast.expr, Callable[[ast.expr], None]]


class BaseFlattener(abc.ABC):
    """A subclass says what needs a cut, and how operands, assignments and loops come apart."""

    def __init__(self) -> None:
        self.out: list[ast.stmt] = []
        """The block that is being built."""
        self._rebinding: set[str] = set()
        """Variables that `:=` sets in the statement at hand, or in an earlier one."""

    @abc.abstractmethod
    def stays(self, node: ast.AST) -> bool:
        """Can it run without a cut?"""

    @abc.abstractmethod
    def is_plain(self, node: ast.AST) -> bool:
        """Can it run on either side of a cut?"""

    @abc.abstractmethod
    def fresh(self, origin: ast.AST, like: str = "") -> str:
        """Give the name of a new variable."""

    @abc.abstractmethod
    def refuse_guard(self, node: ast.Match) -> NoReturn: ...

    @abc.abstractmethod
    def atom(self, node: ast.expr, *, copy_name: bool = False) -> ast.expr:
        """Evaluate it now, and give a plain expression for the result."""

    @abc.abstractmethod
    def _operands(self, node: Any) -> None:
        """Evaluate its operands in order, up to the last that needs a cut."""

    @abc.abstractmethod
    def _target(self, node: Any) -> ast.expr:
        """Evaluate what a target of an assignment needs, and give the target."""

    @abc.abstractmethod
    def _assign(self, node: ast.Assign) -> None: ...

    @abc.abstractmethod
    def _augment(self, node: ast.AugAssign) -> None: ...

    @abc.abstractmethod
    def _for(self, node: ast.For) -> None: ...

    @abc.abstractmethod
    def _other_statement(self, node: ast.stmt) -> None: ...

    # Statements

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Flatten them into a block of their own."""
        outer, self.out = self.out, []
        for statement in statements:
            self.statement(statement)
        inner, self.out = self.out, outer
        return inner

    def statement(self, node: ast.stmt) -> None:
        """Flatten it, and add the statements that result to `out`."""
        walruses = [n.target for n in trees.own_nodes(node) if isinstance(n, ast.NamedExpr)]
        self._rebinding |= trees.bound(*walruses)
        if self.stays(node):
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
                self._other_statement(node)

    def _compound(self, node: Any) -> None:
        for part in (node, *getattr(node, "handlers", ())):
            for name in ("body", "orelse", "finalbody"):
                if statements := getattr(part, name, None):
                    setattr(part, name, self.block(statements) or [at(ast.Pass(), node)])
        self.out.append(node)

    def _store_in_each(self, node: ast.Assign) -> None:
        held = self.atom(node.value, copy_name=len(node.targets) > 1)
        for target in node.targets:
            self._store(target, held, node)

    def _store(self, target: ast.expr, value: ast.expr, origin: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List) and not self.is_plain(target):
            names = [self.fresh(part) for part in target.elts]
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

    def _read_then_update(self, target: ast.expr, node: ast.AugAssign) -> None:
        held = self.temporary(as_load(target), target).id
        value = self.atom(node.value)
        self.out.append(at(ast.AugAssign(ast.Name(held, ast.Store()), node.op, value), node))
        self.out.append(at(ast.Assign([target], load(held)), node))

    def _while(self, node: ast.While) -> None:
        if self.stays(node.test):
            return self._compound(node)
        ended = self.fresh(node, "ended") if node.orelse else None
        leave: list[ast.stmt] = [*([assign(ended, True, node)] if ended else []), ast.Break()]
        check = at(ast.If(ast.UnaryOp(ast.Not(), node.test), leave, []), node)
        self.out += [assign(ended, False, node)] if ended else []
        self._compound(at(ast.While(ast.Constant(True), [check, *node.body], []), node))
        if ended:
            self.statement(at(ast.If(load(ended), node.orelse, []), node))
        return None

    def _match(self, node: ast.Match) -> None:
        node.subject, chosen = self.atom(node.subject), self.fresh(node, "case")
        bodies: list[ast.stmt] = []
        for number, case in reversed(list(enumerate(node.cases, 1))):
            test = ast.Compare(load(chosen), [ast.Eq()], [ast.Constant(number)])
            bodies = [at(ast.If(test, case.body, bodies), case.pattern)]
            case.body = [assign(chosen, number, case.pattern)]
        if not self.stays(node):
            self.refuse_guard(node)
        self.out += [assign(chosen, 0, node), node, *self.block(bodies)]

    # Expressions

    def temporary(self, value: ast.expr, origin: ast.AST, like: str = "") -> ast.Name:
        """Assign the value to a new variable, and give that."""
        name = self.fresh(origin, like)
        self.out.append(assign(name, value, origin))
        return at(load(name), origin)

    def expression(self, node: ast.expr) -> ast.expr:
        """Give an expression that needs no cut, after statements that do the rest."""
        if self.stays(node):
            return node
        match node:
            case ast.BoolOp(values=[first, *rest]):
                more = rest[0] if len(rest) == 1 else at(ast.BoolOp(node.op, rest), node)
                held = self.temporary(self.expression(first), node)
                test = held if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), held)
                self.statement(at(ast.If(test, [assign(held.id, more, node)], []), node))
                return held
            case ast.IfExp():
                name = self.fresh(node)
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
            case ast.NamedExpr():
                self.statement(assign(node.target.id, node.value, node))
                return at(load(node.target.id), node)
        self._operands(node)
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """`expression`, where only its truth matters."""
        return self.expression(node)

    def as_loops(self, node: Any, like: str = "") -> ast.expr:
        """Write a comprehension as loops, and give the variable that they fill."""
        empty = {ast.SetComp: call("set"), ast.DictComp: ast.Dict([], [])}.get(type(node))
        result = self.temporary(empty or ast.List([], ast.Load()), node, like)
        if isinstance(node, ast.DictComp):
            method, arguments = "__setitem__", [node.key, node.value]
        else:
            method, arguments = "add" if empty else "append", [node.elt]
        add = ast.Call(ast.Attribute(result, method, ast.Load()), arguments, [])
        self.statement(loops_of(node, [ast.Expr(add)], None))
        return result


def loops_of(node: Any, body: list[ast.stmt], stop: ast.expr | None) -> ast.stmt:
    """Give a comprehension's loops around a body. Once `stop` is true, all of them end."""
    for depth, generator in enumerate(reversed(node.generators)):
        body += [ast.If(stop, [ast.Break()], [])] if stop and depth else []
        for test in reversed(generator.ifs):
            body = [ast.If(test, body, [])]
        loop = ast.AsyncFor if generator.is_async else ast.For
        body = [loop(generator.target, generator.iter, body, [])]
    return at(body[0], node)


def as_load(node: Any) -> Any:
    node = copy.deepcopy(node)
    if hasattr(node, "ctx"):
        node.ctx = ast.Load()
    return node


def slots_of(node: Any) -> list[Slot]:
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
            slots += slots_of(part)
        elif isinstance(part, ast.expr):
            slots.append((part, functools.partial(holder.__setitem__, index)))
    return slots

"""Find the variables that each await must save, from a graph of what sets and reads them."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anabranch.cutting import trees
from anabranch.cutting.awaits.reading import assigned
from anabranch.cutting.dataflow import forward, live_variables
from anabranch.cutting.flattening import as_load


class Saved(NamedTuple):
    live: set[str]
    """The variables that may be read after the await."""
    set_before: Callable[[], set[str]]
    """Gives those that may have been set on the way to it. That is slow, and seldom needed."""


@dataclass(eq=False)
class _Step:
    node: ast.AST | None
    next: list["_Step"] = field(default_factory=list)


@dataclass(frozen=True)
class _Exits:
    """Where each way of leaving a block leads."""

    on_return: _Step
    on_raise: _Step
    on_break: _Step | None = None
    on_continue: _Step | None = None


def is_await(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Assign) and isinstance(node.value, ast.Await)


def saved_at_awaits(
    body: list[ast.stmt], parameters: list[str], variables: set[str]
) -> dict[ast.AST, Saved]:
    """Give what is saved at each `Await` node of a body that has been split."""
    builder = _Builder(parameters[:1])
    end = builder.step(None)
    builder.step(None, builder.block(body, end, _Exits(end, end)))
    steps = builder.steps[::-1]
    live = live_variables(steps, builder.flow, variables)
    sets = functools.cache(lambda step: frozenset(assigned(step.node) if step.node else ()))

    def set_before(waits: list[_Step]) -> set[str]:
        def passed(step: _Step, before: frozenset[str]) -> frozenset[str]:
            return frozenset() if step in waits else before | sets(step)

        facts = forward(steps, frozenset(parameters), passed, frozenset.union)
        return set[str]().union(*(facts.get(step, ()) for step in waits))

    found = {}
    for node, waits in builder.waits.items():
        own = set[str]().union(*map(live.__getitem__, waits))
        found[node] = Saved(own, functools.cache(functools.partial(set_before, waits)))
    return found


class _Builder:
    """It works backwards, so that what follows a step is there when that is made."""

    def __init__(self, first_parameter: list[str]) -> None:
        self._first_parameter = first_parameter
        self.steps: list[_Step] = []
        self.waits: dict[ast.AST, list[_Step]] = {}
        """One in a `finally` has a step for each way in which that is reached."""

    def flow(self, step: _Step) -> tuple[set[str], set[str]]:
        known: set[str] = set()
        needed = _reads(step.node, known) if step.node else set()
        return needed.union(self._first_parameter if "super" in needed else ()), known

    def step(self, node: ast.AST | None, *following: _Step | None) -> _Step:
        self.steps.append(_Step(node, [step for step in following if step]))
        return self.steps[-1]

    def _may_raise(self, node: ast.AST | None, exits: _Exits, *following: _Step) -> _Step:
        return self.step(None, self.step(node, *following), exits.on_raise)

    def block(self, statements: list[ast.stmt], follow: _Step, exits: _Exits) -> _Step:
        for statement in reversed(statements):
            follow = self._statement(statement, follow, exits)
        return follow

    def _statement(self, node: Any, follow: _Step, exits: _Exits) -> _Step:
        match node:
            case ast.Break():
                return self.step(None, exits.on_break)
            case ast.Continue():
                return self.step(None, exits.on_continue)
            case ast.Return():
                return self._may_raise(node, exits, exits.on_return)
            case ast.Raise():
                return self._may_raise(node, exits, exits.on_raise)
            case ast.If():
                branches = (self.block(part, follow, exits) for part in (node.body, node.orelse))
                return self._may_raise(node.test, exits, *branches)
            case ast.While() | ast.For():
                return self._loop(node, follow, exits)
            case ast.Try() | ast.TryStar():
                return self._try(node, follow, exits)
            case ast.With():  # its manager may suppress an error
                inner = replace(exits, on_raise=self.step(None, follow, exits.on_raise))
                follow = self.block(node.body, follow, inner)
                for item in reversed(node.items):
                    follow = self._may_raise(item, exits, follow)
                return follow
            case ast.Match():
                return self._match(node, follow, exits)
            case ast.Assign(targets=[target], value=ast.Await() as awaited):
                self.waits.setdefault(awaited, []).append(self._may_raise(target, exits, follow))
                return self._may_raise(awaited, exits, self.waits[awaited][-1])
        return self._may_raise(node, exits, follow)

    def _loop(self, node: ast.While | ast.For, follow: _Step, exits: _Exits) -> _Step:
        ended, head = self.block(node.orelse, follow, exits), self.step(None)
        body = self.block(node.body, head, replace(exits, on_break=follow, on_continue=head))
        if isinstance(node, ast.For):
            head.next += [self._may_raise(node.target, exits, body), ended]
            return self._may_raise(node.iter, exits, head)
        is_endless = isinstance(node.test, ast.Constant) and node.test.value
        head.next += [body if is_endless else self._may_raise(node.test, exits, body, ended)]
        return head

    def _try(self, node: ast.Try | ast.TryStar, follow: _Step, exits: _Exits) -> _Step:
        if node.finalbody:
            ways = [follow, *vars(exits).values()]
            through = [way and self.block(node.finalbody, way, exits) for way in ways]
            follow, exits = through[0], _Exits(*through[1:])
        unhandled = exits.on_raise
        for handler in reversed(node.handlers):
            named = ast.Name(handler.name, ast.Store()) if handler.name else None
            after = self.step(None, follow, unhandled if isinstance(node, ast.TryStar) else None)
            caught = self.step(named, self.block(handler.body, after, exits))
            unhandled = self.step(handler.type, caught, unhandled)
        succeeded = self.block(node.orelse, follow, exits)
        return self.block(node.body, succeeded, replace(exits, on_raise=unhandled))

    def _match(self, node: ast.Match, follow: _Step, exits: _Exits) -> _Step:
        later = follow
        for case in reversed(node.cases):
            body = self.block(case.body, follow, exits)
            guarded = self._may_raise(case.guard, exits, body, later) if case.guard else body
            later = self.step(None, self._may_raise(case.pattern, exits, guarded), later)
        return self._may_raise(node.subject, exits, later)


def _reads(node: ast.AST, known: set[str]) -> set[str]:
    """Give the names that it may read before it has set them. Add to `known` those that it sets."""

    def in_order(parts: list[Any], known: set[str]) -> set[str]:
        return set[str]().union(*[_reads(part, known) for part in parts])

    match node:
        case ast.Name(ctx=ast.Store()) | ast.alias():
            known |= trees.bound(node)
            return set()
        case ast.Name():
            return {node.id} - known
        case ast.Assign():
            return in_order([node.value, *node.targets], known)
        case ast.NamedExpr():
            return in_order([node.value, node.target], known)
        case ast.AugAssign():
            return in_order([as_load(node.target), node.value], known)
        case ast.Lambda() | ast.FunctionDef() | ast.pattern():
            shared = [
                n for part in ast.walk(node) if type(part) is ast.Nonlocal for n in part.names
            ]
            needed = trees.read(node).union(shared) - known
            known |= trees.bound(node)
            return needed
        case ast.BoolOp(values=[first, *rest]) | ast.Compare(left=first, comparators=rest):
            return _reads(first, known) | in_order(rest, set(known))
        case ast.IfExp():
            return _reads(node.test, known).union(
                _reads(node.body, set(known)), _reads(node.orelse, set(known))
            )
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            loops = [part for own in node.generators for part in (own.iter, own.target, *own.ifs)]
            results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            return in_order([*loops, *results], set(known))
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return in_order([part for pair in pairs for part in pair if part], known)
    return in_order(list(ast.iter_child_nodes(node)), known)

"""Follow facts along a control-flow graph: a list of operations that starts at its entry."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar


class Operation(Protocol):
    @property
    def next(self) -> Sequence[Self]: ...


F = TypeVar("F")
Op = TypeVar("Op", bound=Operation)


def forward(
    ops: list[Op], first: F, step: Callable[[Op, F], F], meet: Callable[[F, F], F]
) -> dict[Op, F]:
    """Give what holds before each operation, on all paths taken together."""
    facts, pending = {ops[0]: first}, [ops[0]]
    while pending:
        after = step(op := pending.pop(), facts[op])
        for following in op.next:
            fact = meet(facts[following], after) if following in facts else after
            if following not in facts or fact != facts[following]:
                facts[following] = fact
                pending.append(following)
    return facts


def live_variables(
    ops: list[Op], flow: Callable[[Op], tuple[set[str], set[str]]], variables: set[str]
) -> dict[Op, set[str]]:
    """Give the variables that may still be read, before each operation.

    `flow` gives the names that an operation may read, and those that it surely sets.
    """
    uses = {op: flow(op) for op in ops}
    live, changing = {op: set[str]() for op in ops}, True
    while changing:
        changing = False
        for op in reversed(ops):
            needed, sets = uses[op]
            now = (needed & variables) | (set[str]().union(*map(live.__getitem__, op.next)) - sets)
            changing, live[op] = changing or now != live[op], now
    return live

"""The joins that need not keep both sides for ever. Kept records are pickled, so that reading them
is no change, and later steps cannot change them."""

import copy
import pickle
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from anabranch import operations
from anabranch.engines.live.keyed import IN_ORDER
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP, Operation
from anabranch.strategies import Keyed
from anabranch.strategies.joins import appended
from anabranch.streams import plan
from anabranch.vats.scope import thread


class TwoSided(Operation):
    inputs = ("left", "right")
    strategy = Keyed()
    why_no: ClassVar = {
        "merge": f"This join {IN_ORDER}",
        "keep": "With within=, or other than inner, a join needs strategies.Keyed().",
    }

    def __init__(self, step: plan.JoinStep) -> None:
        self.left_key, self.right_key = step.left_key, step.right_key
        self.key, self.is_left = step.left_key, True
        self.keeps = step.how in ("left", "outer"), step.how in ("right", "outer")

    def on(self, port: str) -> Self:
        side = copy.copy(self)
        side.is_left = port == "left"
        side.key = self.left_key if side.is_left else self.right_key
        return side


class FullJoin(operations.Join):
    """It keeps both sides, as `Join` does, but pickles a batch's records of one key together.

    Such an entry is a tuple of the pickled list. Any other is one pickled record.
    """

    def react_all(self, keyed: Any, get: Any, put: Any, ctx: Context) -> None:
        groups, own = defaultdict(list), not self.is_left
        for key, record in keyed:
            groups[key].append(record)
        pickled = thread.scope.dumps_each(groups.values())
        for (key, records), data in zip(groups.items(), pickled, strict=True):
            if (sides := get(key)) is None:
                put(key, sides := [[], []])
            sides[own] = appended(sides[own], [(data,)])
            if len(sides[not own]):
                self.meet(records, sides[not own], ctx)

    def _unpack(self, kept: Iterable[Any]) -> list[Any]:
        records: list[Any] = []
        for entry in kept:
            records += pickle.loads(entry[0]) if type(entry) is tuple else [pickle.loads(entry)]
        return records


class Lookup(TwoSided):
    """A key's state is its latest row."""

    shape = "a Lookup"

    def react(self, row: bytes | None, record: Any, ctx: Context) -> Any:
        if not self.is_left:
            return thread.scope.dumps(record)
        if row is not None or self.keeps[0]:
            ctx.emit((record, row and pickle.loads(row)))
        return row or DROP

    def view(self, row: bytes) -> Any:
        return pickle.loads(row)


class TableJoin(TwoSided):
    """The right side is there whole before the left starts. A key's state is [rows, matched]."""

    shape = "a Join"

    def __init__(self, step: plan.JoinStep) -> None:
        super().__init__(step)
        if not self.keeps[1]:
            self.finish = None  # type: ignore[method-assign,assignment]

    def react(self, held: list[Any] | None, record: Any, ctx: Context) -> Any:
        if not self.is_left:
            return [appended(held[0] if held else [], [thread.scope.dumps(record)]), False]
        if held is None:
            ctx.emit_all([(record, None)] * self.keeps[0])
            return DROP
        ctx.emit_all((record, pickle.loads(row)) for row in held[0])
        return [held[0], True]

    def finish(self, held: list[Any], ctx: Context) -> None:
        if not held[1]:
            ctx.emit_all((None, pickle.loads(row)) for row in held[0])

    def view(self, held: list[Any]) -> list[Any]:
        return list(map(pickle.loads, held[0]))

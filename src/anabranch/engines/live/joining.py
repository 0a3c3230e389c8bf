"""The joins that need not keep both sides for ever. Kept records are pickled, so that reading them
is no change, and later steps cannot change them."""

import copy
import math
import pickle
from typing import Any, ClassVar, Self

from anabranch.engines.live.keyed import IN_ORDER
from anabranch.engines.live.timed import KEY, arrival
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP, Operation
from anabranch.strategies import Keyed
from anabranch.strategies.joins import appended
from anabranch.streams import plan
from anabranch.vats.scope import thread


class _TwoSided(Operation):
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


class Lookup(_TwoSided):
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


class TableJoin(_TwoSided):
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


class TimedJoin(_TwoSided):
    """A key's state has a list for each side, of [when it is forgotten, time, record, matched]."""

    outputs = ("out", "late")
    shape = "a TimedJoin"
    holds = False

    def __init__(self, step: plan.TimedJoinStep) -> None:
        super().__init__(step)
        self.key = self.left_key = self.right_key = KEY
        self._least, self._most = step.bounds

    def react(self, sides: list[Any] | None, stamped: Any, ctx: Context) -> Any:
        _, time, _, record = stamped
        time = arrival(ctx) if time is None else time
        if time < ctx.watermark:
            ctx.late([record])
            return sides or DROP
        sides, is_left = sides or [[], []], self.is_left
        last = math.nextafter(time + (self._most if is_left else -self._least), math.inf)
        own = [last, time, thread.scope.dumps(record), False]
        for other in sides[is_left]:
            left, right = (own, other) if is_left else (other, own)
            if left[1] + self._least <= right[1] <= left[1] + self._most:
                own[3] = other[3] = True
                partner = pickle.loads(other[2])
                ctx.emit((record, partner) if is_left else (partner, record))
        sides[not is_left].append(own)
        ctx.wake_at(last)
        return sides

    def on_watermark(self, sides: list[Any], ctx: Context) -> Any:
        for is_right, entries in enumerate(sides):
            for last, _, kept, matched in entries:
                if last <= ctx.watermark and not matched and self.keeps[is_right]:
                    ctx.emit((None, pickle.loads(kept)) if is_right else (pickle.loads(kept), None))
            entries[:] = [entry for entry in entries if entry[0] > ctx.watermark]
        if not any(sides):
            return DROP
        ctx.wake_at(min(entry[0] for entries in sides for entry in entries))
        return sides

    def view(self, sides: list[Any]) -> tuple[list[Any], ...]:
        return tuple([pickle.loads(entry[2]) for entry in entries] for entries in sides)

"""The operations that run a `KeyLogic` from `streams/time`, waking each key when it is due.

Those in event time take (key, seconds, form, record).
"""

import math
import pickle
from collections.abc import Callable
from operator import itemgetter
from typing import Any, ClassVar

from anabranch.engines.live.diverting import divert
from anabranch.engines.live.joining import TwoSided
from anabranch.engines.live.keyed import IN_ORDER
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP, Operation
from anabranch.flows.runtime import skipping
from anabranch.flows.shortcuts import IN_TIME_ORDER, TimeOrdered
from anabranch.strategies import Keyed
from anabranch.streams import plan
from anabranch.streams.time.keyed_logic import Held, KeyLogic, Output
from anabranch.streams.time.pairing import Pairing
from anabranch.streams.time.processing import Processing
from anabranch.streams.time.stepping import Stepping
from anabranch.vats.scope import thread
from anabranch.vats.verbs import now

KEY, _RECORD = itemgetter(0), itemgetter(2)


def arrival(ctx: Context) -> float:
    return max(now(), ctx.watermark)


class _RunsLogic(Operation):
    strategy = Keyed()
    logic: KeyLogic

    def set_step(self, step: plan.Step, *more_outputs: str) -> None:
        self._label, self._on_error = step.label, getattr(step, "on_error", None)
        self.inherits_time = step.timed
        diverted = [self._on_error.id] if self._on_error else []
        self.outputs = ("out", *diverted, *more_outputs)  # type: ignore[misc]

    def react(self, state: Any, record: Any, ctx: Context) -> Any:
        """For a strategy that takes records one by one."""
        held = {ctx.key: state}
        self.react_all([(ctx.key, record)], held.get, held.__setitem__, ctx)  # type: ignore[attr-defined]
        return held[ctx.key] or DROP

    def output(self, ctx: Context) -> Output:
        def failed(error: Exception, record: Any) -> None:
            if self._on_error is None:
                raise error
            divert(ctx, self._on_error, self._label, error, record, None)

        return Output(failed)

    def emit(self, out: Output, ctx: Context) -> None:
        ctx.emit_all(out.records if self.inherits_time else map(_RECORD, out.records), "out")


class _InEventTime(_RunsLogic):
    def advance(self, held: Held, key: Any, out: Output, ctx: Context) -> Any:
        advanced = self.logic.advance(held, key, ctx.watermark, out)
        if advanced is not None and (due := self.logic.next_due(advanced)) < math.inf:
            ctx.wake_at(due, key, flush=self.must_flush(advanced))
        return advanced or DROP

    def must_flush(self, held: Held) -> bool:
        """Must the end of input bring the watermark to when this key is next due?"""
        return True

    def on_watermark(self, held: Held, ctx: Context) -> Any:
        advanced = self.advance(held, ctx.key, out := self.output(ctx), ctx)
        self.emit(out, ctx)
        return advanced


class _Ordering(_InEventTime, TimeOrdered):
    """It holds each record until the watermark has reached it."""

    logic: Stepping | Processing
    holds = True
    time_of = itemgetter(1)

    def waiting_records(self, held: Held) -> Any:
        """Each is (seconds, record). They wait here only after a move, or in some strategies."""
        return held[2]

    def on_watermark(self, held: Held, ctx: Context) -> Any:
        if skipping.error_to_skip() is None:
            return super().on_watermark(held, ctx)
        out = self._output_that_blames(held, ctx.key, DROP, ctx)
        advanced = self.advance(held, ctx.key, out, ctx)
        self.emit(out, ctx)
        return advanced

    def _output_that_blames(self, held: Held | None, key: Any, given: Any, ctx: Context) -> Output:
        """While an operator wants a record skipped. It must be the one that has failed."""
        waiting, usual = list(held[2] if held else ()), self.output(ctx)

        def failed(error: Exception, record: Any) -> None:
            index = next((n for n, other in enumerate(waiting) if other[-1] is record), None)
            if index is not None or record is not given:
                time = None if index is None else waiting[index][0]
                skipping.blame_state(error, skipping.InsideState(key, index, time))
            usual.failed(error, record)

        return Output(failed)

    def react_all(self, keyed: Any, get: Callable[..., Any], put: Any, ctx: Context) -> None:
        watermark, hold, out = ctx.watermark, self.logic.hold, self.output(ctx)
        if skipping.error_to_skip() is not None and len(keyed := list(keyed)) == 1:
            [(key, entry)] = keyed
            out = self._output_that_blames(get(key), key, entry[-1], ctx)
        if ctx.port == IN_TIME_ORDER:
            for key, held in self.logic.take_all(keyed, get, put, out).items():
                due = self.logic.next_due(held) if self.logic.is_alive(held) else watermark
                if due < math.inf:
                    ctx.wake_at(due, key, flush=self.must_flush(held))
            self.emit(out, ctx)
            return
        due_of = ctx.deadlines.get
        newest, its_key = watermark, None
        for key, (_, time, form, given) in keyed:
            if time < watermark:
                ctx.late([given])
                continue
            put(key, held := hold(get(key), time, form, given))
            if time == watermark:  # no other watermark need come
                self.advance(held, key, out, ctx)
            if time < due_of(key, math.inf):
                ctx.wake_at(time, key, flush=False)
            if time > newest:
                newest, its_key = time, key
        if self.flushes and newest > watermark:
            ctx.wake_at(newest, its_key)
        self.emit(out, ctx)

    def view(self, held: Held) -> Any:
        return self.logic.view(held)


class OrderedMap(_Ordering):
    why_no: ClassVar = {"merge": f"stateful_map {IN_ORDER}"}
    shape = "stateful_map with time="

    def __init__(self, step: plan.StatefulMapStep) -> None:
        self.key, self.logic = KEY, Stepping(step)
        self.set_step(step, "late")

    def must_flush(self, held: Held) -> bool:
        return bool(held[2])


class TimedProcess(_Ordering):
    why_no: ClassVar = {"merge": f"process {IN_ORDER}"}
    shape = "process in event time"
    flushes = False
    """The end of input brings it only as far as the newest time. `finish` does the rest."""

    def __init__(self, step: plan.ProcessStep) -> None:
        self.key, self.logic = KEY, Processing(step)
        self.set_step(step, "late")

    def must_flush(self, held: Held) -> bool:
        return False

    def finish(self, held: Held, ctx: Context) -> None:
        self.logic.end(held, ctx.key, ctx.watermark, out := self.output(ctx))
        self.emit(out, ctx)


class ClockProcess(_RunsLogic):
    """It takes bare records. The runtime has one timer for a key: the earliest of the key's own."""

    logic: Processing
    why_no: ClassVar = {"merge": f"process {IN_ORDER}"}
    shape = "process by the clock"
    holds = False

    def __init__(self, step: plan.ProcessStep) -> None:
        self.key, self.logic = step.key, Processing(step)
        self.set_step(step)

    def react_all(self, keyed: Any, get: Callable[..., Any], put: Any, ctx: Context) -> None:
        out, time = self.output(ctx), now()
        for key, held in self.logic.take_by_clock(keyed, get, put, time, out).items():
            self._set_timer(held, key, time, ctx)
            if held[0] is DROP:
                ctx.set_timer(0, key)  # only a hook for one key can remove it
        ctx.emit_all(out.records, "out")

    def on_timer(self, held: Held | None, ctx: Context) -> Any:
        out, time = self.output(ctx), now()
        if held := held and self.logic.advance(held, ctx.key, time, out):
            self._set_timer(held, ctx.key, time, ctx)
        ctx.emit_all(out.records, "out")
        return held or DROP

    def finish(self, held: Held, ctx: Context) -> None:
        self.logic.end(held, ctx.key, -math.inf, out := self.output(ctx))
        ctx.emit_all(out.records, "out")

    def view(self, held: Held) -> Any:
        return self.logic.view(held)

    def _set_timer(self, held: Held, key: Any, time: float, ctx: Context) -> None:
        if held[1]:
            ctx.set_timer(max(0, self.logic.next_due(held) - time), key)
        else:
            ctx.cancel_timer(key)


class TimedJoin(TwoSided, _InEventTime):
    logic: Pairing
    shape = "a TimedJoin"
    holds = False

    def __init__(self, step: plan.TimedJoinStep) -> None:
        super().__init__(step)
        self.key = self.left_key = self.right_key = KEY
        self.logic = Pairing(step, _pack, pickle.loads)
        self.set_step(step, "late", "late right")

    def react_all(self, keyed: Any, get: Callable[..., Any], put: Any, ctx: Context) -> None:
        watermark, arrived, out = ctx.watermark, arrival(ctx), self.output(ctx)
        newest = watermark
        add, side, touched = self.logic.add, int(not self.is_left), {}
        for key, (_, time, form, record) in keyed:
            time = arrived if time is None else time
            if time < watermark:
                ctx.late([record], "late right" if side else "late")
            else:
                touched[key] = held = add(get(key), side, time, form, record, out)
                put(key, held)
                newest = time if time > newest else newest
        for key, held in touched.items():
            ctx.wake_at(self.logic.next_due(held), key)
        if touched:  # the end of input must bring the watermark this far
            ctx.wake_at(self.logic.past_all(newest), key)
        self.emit(out, ctx)

    def finish(self, held: Held, ctx: Context) -> None:
        """Records are left only if `within` has grown since they came."""
        self.logic.end(held, ctx.key, ctx.watermark, out := self.output(ctx))
        self.emit(out, ctx)

    def view(self, held: Held) -> tuple[list[Any], ...]:
        return self.logic.records(held)


def _pack(record: Any) -> bytes:
    return bytes(thread.scope.dumps(record))

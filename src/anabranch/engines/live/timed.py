"""The steps that go by time. Each takes (key, seconds, form, record) from a `Stamp` before it.

Where the seconds are None, the time is that of arrival.
"""

import math
from itertools import repeat
from operator import itemgetter
from typing import Any

from anabranch.engines.live.chain import divert
from anabranch.engines.live.keyed import Collecting, StatefulMapBase
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP
from anabranch.flows.routing import keys_of
from anabranch.flows.timing import NEVER, Timing
from anabranch.operations import Stateless
from anabranch.streams import plan
from anabranch.streams.collecting.folding import Folding, SessionFolding
from anabranch.streams.planning.screening import try_collecting
from anabranch.streams.time.windows import NUMBER, Grid, Windows, read_time
from anabranch.vats.verbs import now

KEY = itemgetter(0)


class Stamp(Stateless):
    outputs = ("out", "late")

    def __init__(
        self, clock: plan.TimeSpec, key: plan.Function | None, windows: Windows | None
    ) -> None:
        self._time, self._key, self._windows = clock.time, key, windows
        self._zone = windows.zone if windows else None
        self.timing = Timing(clock.lateness, clock.idle) if clock.time else None

    def apply(self, batch: list[Any], ctx: Context) -> None:
        keys = keys_of(batch, self._key) if self._key else repeat(None)
        if self._time is None:
            return ctx.emit_all(zip(keys, repeat(None), repeat(NUMBER), batch))
        times, forms = self._read(batch, keys_of(batch, self._time))
        stamped = list(zip(keys, times, forms, batch, strict=False))
        if late := ctx.stamp(times):
            ctx.late([batch[index] for index in late])
            dropped = set(late)
            stamped = [entry for index, entry in enumerate(stamped) if index not in dropped]
        return ctx.emit_all(stamped)

    def _read(self, batch: list[Any], values: list[Any]) -> tuple[Any, Any]:
        plain = not self._zone and {int, float}.issuperset(map(type, values))
        if plain and abs(sum(values)) < math.inf:
            return values, repeat(NUMBER)
        read = []
        for record, value in zip(batch, values, strict=True):  # noqa: B007
            read.append(read_time(value, self._zone))
            if self._windows and not -6e10 < read[-1][0] < 2e11:
                self._windows.check(*read[-1])
        return [seconds for seconds, _ in read], [form for _, form in read]


def arrival(ctx: Context) -> float:
    return max(now(), ctx.watermark)


class _Windowing(Collecting):
    def __init__(self, step: plan.WindowedStep, folding: Folding) -> None:
        super().__init__(KEY, folding)
        self.windows, self._keyed = step.windows, step.key is not None
        self.shape = f"{step.windows}, {self.collector.shape}"
        self._label, self._on_error = step.label, step.on_error
        self.outputs = ("out", "late", *([step.on_error.id] if step.on_error else []))  # type: ignore[misc]

    def diverts(self, record: Any, ctx: Context) -> bool:
        """Divert it, if the user has asked for that and the collector cannot take it."""
        if self._on_error is not None:
            try:
                try_collecting(self.folding, record)
            except Exception as error:
                divert(ctx, self._on_error, self._label, error, record, None)
                return True
        return False

    def emit(self, ctx: Context, start: float, end: float, form: int, result: Any) -> None:
        window = self.windows.show(start, end, form)
        ctx.emit(((window, ctx.key) if self._keyed else window, result), "out")


class GridWindows(_Windowing):
    """A key's state is {(end, start, form): the collector's state}."""

    windows: Grid

    def __init__(self, step: plan.WindowedStep) -> None:
        super().__init__(step, Folding(step.collector))
        self._recent: tuple[float, float, int, list[Any]] = (0, 0, 0, [])
        """A stretch of time, and the windows that all of it is in."""

    def initial(self) -> dict[Any, Any]:
        return {}

    def react(self, windows: dict[Any, Any], record: Any, ctx: Context) -> Any:
        held = {ctx.key: windows}
        self.react_all([(ctx.key, record)], held.get, held.__setitem__, ctx)
        return windows or DROP

    def react_all(self, keyed: Any, get: Any, put: Any, ctx: Context) -> None:
        add, start, seeded = self.folding.add, self.collector.start, self.folding.seeders
        watermark, arrived, screened = ctx.watermark, arrival(ctx), self._on_error
        since, until, usual, spans = self._recent
        for key, (_, time, form, record) in keyed:
            if screened and self.diverts(record, ctx):
                continue
            time = arrived if time is None else time
            if not since <= time < until or form != usual:
                since, until, usual, spans = self._recent = self._around(time, form)
            if not spans or spans[0][0] <= watermark:
                if spans:
                    ctx.late([record])
                continue
            if (windows := get(key)) is None:
                put(key, windows := {})
            for span in spans:
                if (state := windows.get(span, DROP)) is DROP:
                    state = start()
                    ctx.wake_at(span[0], key)
                if seeded:
                    self.seed(ctx)
                windows[span] = add(state, record)

    def merge(self, left: dict[Any, Any], right: dict[Any, Any]) -> dict[Any, Any]:
        for span, state in right.items():
            left[span] = self.collector.combine(left[span], state) if span in left else state
        return left

    def report(self, windows: dict[Any, Any], ctx: Context) -> None:
        for end, _, _ in windows:
            ctx.wake_at(end)

    def on_watermark(self, windows: dict[Any, Any], ctx: Context) -> Any:
        for end, start, form in sorted(windows):
            if end > ctx.watermark:
                ctx.wake_at(end)
                return windows
            self.emit(ctx, start, end, form, self.collector.finish(windows.pop((end, start, form))))
        return DROP

    def next_watermark(self, watermark: float) -> float:
        return watermark if watermark == NEVER else self.windows.next_end(watermark)

    def view(self, windows: dict[Any, Any]) -> dict[Any, Any]:
        show, finish = self.windows.show, self.collector.finish
        return {show(s, e, form): finish(windows[e, s, form]) for e, s, form in sorted(windows)}

    def _around(self, time: float, form: int) -> tuple[float, float, int, list[Any]]:
        spans = self.windows.spans(time)
        return *self.windows.stretch(time), form, [(end, start, form) for start, end in spans]


class SessionWindows(_Windowing):
    """A key's state is [form, how many records it has had, its open sessions]."""

    folding: SessionFolding

    def __init__(self, step: plan.WindowedStep) -> None:
        super().__init__(step, SessionFolding(step.collector))

    def react(self, state: list[Any] | None, stamped: Any, ctx: Context) -> Any:
        _, time, form, record = stamped
        time = arrival(ctx) if time is None else time
        if self.diverts(record, ctx):
            return state or DROP
        if time < ctx.watermark:  # it might belong to a session that has closed
            ctx.late([record])
            return state or DROP
        state = state or [form, 0, []]
        state[1] += 1
        session = self.folding.take(state[2], (time, time + self.windows.size), state[1], record)
        ctx.wake_at(session[1])
        return state

    def merge(self, left: list[Any], right: list[Any]) -> list[Any]:
        self.folding.merge(left[2], right[2])
        return left

    def report(self, state: list[Any], ctx: Context) -> None:
        for _, end, _ in state[2]:
            ctx.wake_at(end)

    def on_watermark(self, state: list[Any], ctx: Context) -> Any:
        form, _, sessions = state
        closed = sum(end <= ctx.watermark for _, end, _ in sessions)
        for start, end, result in self.folding.results(sessions[:closed]):
            self.emit(ctx, start, end, form, result)
        del sessions[:closed]
        if not sessions:
            return DROP
        ctx.wake_at(sessions[0][1])
        return state

    def view(self, state: list[Any]) -> dict[Any, Any]:
        results = self.folding.results(state[2])
        return {self.windows.show(start, end, state[0]): result for start, end, result in results}


class OrderedMap(StatefulMapBase):
    """A key's state is [when it expires, the user's state or DROP, the records that wait]."""

    holds = True

    def __init__(self, step: plan.StatefulMapStep) -> None:
        super().__init__(step)
        self.key, self.outputs = KEY, (*self.outputs, "late")  # type: ignore[misc]

    def react(self, held: list[Any] | None, stamped: Any, ctx: Context) -> Any:
        _, time, _, record = stamped
        if time < ctx.watermark:
            ctx.late([record])
            return held or DROP
        held = held or [math.inf, DROP, []]
        held[2].append((time, record))
        if time == ctx.watermark:  # no other watermark need come
            return self.on_watermark(held, ctx)
        ctx.wake_at(time)
        return held

    def on_watermark(self, held: list[Any], ctx: Context) -> Any:
        expiry, state, waiting = held
        waiting.sort(key=KEY)
        due = sum(time <= ctx.watermark for time, _ in waiting)
        for time, record in waiting[:due]:
            state = self.step(
                self.fresh() if state is DROP or time >= expiry else state, record, ctx
            )
            expiry = math.inf if self.ttl is None else time + self.ttl
        if due < len(waiting):
            ctx.wake_at(waiting[due][0])
        elif expiry <= ctx.watermark:
            return DROP
        elif expiry < math.inf:
            ctx.wake_at(expiry, flush=False)
        return [expiry, state, waiting[due:]]

    def view(self, held: list[Any]) -> Any:
        return held[1]

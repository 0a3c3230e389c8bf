"""Windows. They take (key, seconds, form, record). If the seconds are None, it is by arrival."""

from operator import itemgetter
from typing import Any

from anabranch.base.seconds import plus
from anabranch.engines.live.combining import KeyCombiner, PaneCombiner
from anabranch.engines.live.diverting import divert
from anabranch.engines.live.keyed import Collecting
from anabranch.engines.live.ordered import KEY, arrival
from anabranch.engines.live.panes import PaneLogic, Panes
from anabranch.flows.context import Context
from anabranch.flows.operation import DROP
from anabranch.flows.runtime.blame import OnlyKey
from anabranch.flows.shortcuts import Combiner
from anabranch.flows.timing import NEVER
from anabranch.streams import plan
from anabranch.streams.collecting.folding import Folding, SessionFolding
from anabranch.streams.planning.screening import try_collecting
from anabranch.streams.time.placing import Placing, Span
from anabranch.streams.windows import NUMBER, Grid
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import thread

_ROUNDING = 5e-7
_RECORD = itemgetter(3)


class _Windowing(Collecting):
    def __init__(self, step: plan.WindowedStep, folding: Folding) -> None:
        super().__init__(KEY, folding)
        self.windows, self.placing = step.windows, Placing(step)
        self.inherits_time, self.early = step.timed, step.early
        if step.early is None:
            self.on_timer = None  # type: ignore[method-assign,assignment]
        else:
            self.needs_whole_keys("early=")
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

    def emit(self, ctx: Context, span: Span, result: Any) -> None:
        make = self.placing.timed_result if self.inherits_time else self.placing.result
        ctx.emit(make(span, ctx.key, result), "out")

    def note_change(self, key: Any, ctx: Context) -> None:
        if self.early is not None and key not in ctx.timers:
            ctx.set_timer(self.early, key)

    def on_timer(self, state: Any, ctx: Context) -> Any:
        """With `early`: emit the key's open windows as they are so far."""
        for span, result in self.open_results(thread.scope.copy(state)) if state else ():
            self.emit(ctx, span, result)
        return state or DROP

    def view(self, state: Any) -> dict[Any, Any]:
        return {self.placing.show(span): result for span, result in self.open_results(state)}

    def open_results(self, state: Any) -> list[tuple[Span, Any]]:
        raise NotImplementedError


class GridWindows(_Windowing):
    """A key's state is {(end, start, form): the collector's state}, or else its `Panes`."""

    windows: Grid

    def __init__(self, step: plan.WindowedStep) -> None:
        super().__init__(step, Folding(step.collector))
        self._panes = PaneLogic(self.collector, self.placing)
        self._overlap = self.windows.every < self.windows.size
        self._by_arrival = not (step.timed or step.clock.time)
        # A sender would lose the order of records that are in different panes.
        self.can_combine &= self.collector.commutative or self._by_arrival or not self._overlap

    def initial(self) -> dict[Any, Any]:
        return {}

    def react(self, windows: Any, record: Any, ctx: Context) -> Any:
        held = {ctx.key: windows}
        self.react_all([(ctx.key, record)], held.get, held.__setitem__, ctx)
        return held[ctx.key] or DROP

    def react_all(self, keyed: Any, get: Any, put: Any, ctx: Context) -> None:
        add, start, seeded = self.folding.add, self.collector.start, self.folding.seeders
        watermark, arrived, screened = ctx.watermark, arrival(ctx), self._on_error
        is_early, has_fractions = self.early is not None, self.windows.has_fractions
        since, until, usual, spans = 0.0, 0.0, 0, list[Span]()
        overlap = self._overlap
        for key, (_, time, form, record) in keyed:
            if screened and self.diverts(record, ctx):
                continue
            time = arrived if time is None else time
            if not since <= time < until or form != usual:
                since, until, usual, spans = self.placing.around(time, form)
            if not spans or spans[0][0] <= watermark:
                if spans:
                    ctx.late([record])
                continue
            if seeded:
                self.seed(ctx)
            if type(windows := get(key)) is list and windows[0][-1] == since and windows[2] == form:
                windows[1][-1] = add(windows[1][-1], record)
            elif overlap and (not windows or type(windows) is list):
                self._add_state(key, since, form, add(start(), record), get, put, ctx)
            else:
                if not windows:
                    put(key, windows := {})
                for span in spans:
                    if (state := windows.get(span, DROP)) is DROP:
                        state = self._take_inexact(windows, span) if has_fractions else start()
                        ctx.wake_at(span[0], key)
                    windows[span] = add(state, record)
            if is_early:
                self.note_change(key, ctx)

    def combiner(self, ceiling: float) -> Combiner:
        if self._by_arrival:
            return KeyCombiner(KEY, self.fold)
        return PaneCombiner(self.fold, self.placing, ceiling)

    def fold(self, records: list[Any], ctx: Context) -> list[Any]:
        bare = list(map(_RECORD, records))
        if self._on_error is not None:
            bare = [record for record in bare if not self.diverts(record, ctx)]
        return super().fold(bare, ctx) if bare else []

    def take_partial(
        self, key: Any, pane: Any, state: Any, get: Any, put: Any, ctx: Context
    ) -> None:
        since, _, form, spans = self.placing.around(*(pane or (arrival(ctx), NUMBER)))
        if spans and spans[0][0] <= ctx.watermark:  # only from a sender that an edit has removed
            ctx.late([{"key": key, "partial result": state}])
        elif spans:
            if type(windows := get(key)) is list and windows[0][-1] == since and windows[2] == form:
                windows[1][-1] = self.collector.combine(windows[1][-1], state)
            else:
                self._add_state(key, since, form, state, get, put, ctx)
            if self.early is not None:
                self.note_change(key, ctx)

    def diverts_partial(self, key: Any, state: Any, error: Exception, ctx: Context) -> bool:
        if self._on_error is not None:
            partial = {"key": key, "partial result": state}
            divert(ctx, self._on_error, self._label, error, partial, None)
        return self._on_error is not None

    def _add_state(
        self, key: Any, since: float, form: int, state: Any, get: Any, put: Any, ctx: Context
    ) -> None:
        """Add the state of some records of one pane."""
        spans, windows = self.placing.around(since, form)[3], get(key)
        if not windows:
            put(key, windows := self._panes.new(form) if self._overlap else {})
        if type(windows) is list:
            count = len(windows[0])
            if windows[2] == form and self._panes.add(windows, since, state):
                if len(windows[0]) > count:
                    ctx.wake_at(spans[0][0], key)
                if spans[-1][0] > ctx.last_deadline:  # the end of input must come this far
                    ctx.wake_at(spans[-1][0], key)
                return
            put(key, windows := self._by_window(windows))
        for span in spans:
            own = thread.scope.copy(state) if self._overlap and is_mutable(state) else state
            if span not in windows:
                ctx.wake_at(span[0], key)
                if not self.windows.has_fractions:
                    windows[span] = own
                    continue
                windows[span] = self._take_inexact(windows, span)
            windows[span] = self.collector.combine(windows[span], own)

    def _by_window(self, windows: Any) -> dict[Span, Any]:
        return dict(self._panes.windows(windows)) if type(windows) is list else windows

    def _take_inexact(self, windows: dict[Span, Any], span: Span) -> Any:
        """Store format 1 may have this window with rounding errors in its ends."""
        for old in windows if self.windows.every > 2 * _ROUNDING else ():
            if abs(old[0] - span[0]) < _ROUNDING and old[2] == span[2]:
                return windows.pop(old)
        return self.collector.start()

    def merge(self, left: Any, right: Any) -> Any:
        left = self._by_window(left)
        for span, state in self._by_window(right).items():
            left[span] = self.collector.combine(left[span], state) if span in left else state
        return left

    def report(self, windows: Any, ctx: Context) -> None:
        if type(windows) is list:
            ctx.wake_at(self._panes.next_window(windows)[0])
            windows = self.placing.around(windows[0][-1], windows[2])[3]
        for end, _, _ in windows:
            ctx.wake_at(end)

    def on_watermark(self, windows: Any, ctx: Context) -> Any:
        watermark, finish = ctx.watermark, self.collector.finish
        if type(windows) is list:
            while windows[0]:
                if (span := self._panes.next_window(windows))[0] > watermark:
                    ctx.wake_at(span[0], ctx.key)
                    return windows
                self._close(windows, span, ctx)
            return DROP
        for span in sorted(windows):
            if span[0] > watermark:
                ctx.wake_at(span[0])
                return windows
            self.emit(ctx, span, finish(windows.pop(span)))
        return DROP

    def _close(self, panes: Panes, span: Span, ctx: Context) -> None:
        try:
            state = self._panes.close(panes, span)
        except Exception as error:
            record = OnlyKey(ctx.key)  # noqa: F841 (an error's note names it)
            if not self.diverts_partial(ctx.key, {"window": self.placing.show(span)}, error, ctx):
                raise
        else:
            self.emit(ctx, span, self.collector.finish(state))

    def next_watermark(self, watermark: float) -> float:
        return watermark if watermark == NEVER else self.placing.next_end(watermark)

    def open_results(self, windows: Any) -> list[tuple[Span, Any]]:
        windows = self._by_window(windows)
        return [(span, self.collector.finish(windows[span])) for span in sorted(windows)]


class SessionWindows(_Windowing):
    """A key's state is [form, how many records it has had, its open sessions]."""

    folding: SessionFolding

    def __init__(self, step: plan.WindowedStep) -> None:
        super().__init__(step, SessionFolding(step.collector))
        self.can_combine = False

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
        span = time, plus(time, self.windows.size)
        ctx.wake_at(self.folding.take(state[2], span, state[1], record)[1])
        self.note_change(ctx.key, ctx)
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
            self.emit(ctx, (end, start, form), result)
        del sessions[:closed]
        if not sessions:
            return DROP
        ctx.wake_at(sessions[0][1])
        return state

    def open_results(self, state: list[Any]) -> list[tuple[Span, Any]]:
        results = self.folding.results(state[2])
        return [((end, start, state[0]), result) for start, end, result in results]

"""`process`: a key's records and timers, in the order of their times."""

import math
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from anabranch.base.drop import DROP
from anabranch.base.errors import UsageError
from anabranch.base.seconds import just_after
from anabranch.streams import plan
from anabranch.streams.time.keyed_logic import Held, KeyLogic, Output
from anabranch.streams.time.process_context import ProcessContext
from anabranch.streams.time.timers import changed, earliest
from anabranch.streams.time.waiting import first_time, split_at, with_added

_MOST_AT_ONE_TIME = 1000
"""How often a key's timers may set others for the same moment."""


class Processing(KeyLogic):
    """A key's state is [the user's state or DROP, its timers or None, the records that wait, form].

    By the clock no record waits, so it is only the first two, and outputs carry no time.
    """

    def __init__(self, step: plan.ProcessStep) -> None:
        self._on_record, self._on_timer = step.on_record, step.on_timer
        self._initial, self._is_timed = step.initial, step.timed

    def hold(self, held: Held | None, time: float, form: int, record: Any) -> Held:
        """Keep a record until the watermark reaches it."""
        held = held or [DROP, None, [], form]
        held[2] = with_added(held[2], time, record)
        return held

    def take(self, held: Held | None, key: Any, timed: tuple[float, int, Any], out: Output) -> Held:
        held = held or [DROP, None, [], timed[1]]
        self._run(held, key, [(timed[0], timed[2])], -math.inf, out)
        return held

    def take_all(self, keyed: Iterable[Any], get: Any, put: Any, out: Output) -> dict[Any, Held]:
        """For a live worker: run (key, (key, seconds, form, record)), each after all that are
        earlier. Give the keys that may now be due at another time."""
        (ctx, emitted, changes), on_record, initial = out.calls, self._on_record, self._initial
        changed_keys: dict[Any, Held] = {}
        quiet_until: dict[Any, float] = {}
        """For some keys: a time before which they have no timer, and no record that waits."""
        for key, (_, time, form, record) in keyed:
            if (held := get(key)) is None:
                put(key, held := [DROP, None, [], form])
            elif (held[1] or held[2]) and time >= quiet_until.get(key, time):
                self.advance(changed_keys.setdefault(key, held), key, time, out)
                quiet_until[key] = self.next_due(held)
            ctx.key, ctx.time, state = key, time, held[0]
            try:
                state = on_record(initial() if state is DROP else state, record, ctx)
            except Exception as error:
                del emitted[:], changes[:]
                out.failed(error, record)
            if changes or (state is DROP and held[1]):
                self._settle(held, state, changes)
                changed_keys[key], quiet_until[key] = held, time
            else:
                held[0] = state
                if state is DROP:
                    changed_keys[key] = held
            if emitted:
                out.records += [(time, held[3], output) for output in emitted]
                emitted.clear()
        return changed_keys

    def is_alive(self, held: Held) -> bool:
        return held[0] is not DROP or bool(self._is_timed and held[2])

    def advance(self, held: Held, key: Any, watermark: float, out: Output) -> Held | None:
        """A timer waits until the watermark is past it, since records of its time come first."""
        self._run(held, key, self._take_reached(held, watermark), watermark, out)
        return held if self.is_alive(held) else None

    def next_due(self, held: Held) -> float:
        timer = just_after(earliest(held[1])[1]) if held[1] else math.inf
        return min(timer, first_time(held[2])) if self._is_timed else timer

    def end(self, held: Held, key: Any, newest: float, out: Output) -> None:
        """Each timer that is left fires once, unless an earlier one cancels or moves it."""
        self._run(held, key, self._take_reached(held, math.inf), newest, out)
        while held[1]:
            self._fire(held, key, out, may_set=False)

    def view(self, held: Held) -> Any:
        return held[0]

    def take_by_clock(
        self,
        keyed: Iterable[tuple[Any, Any]],
        get: Callable[[Any], Held | None],
        put: Callable[[Any, Held], None],
        now: float,
        out: Output,
    ) -> dict[Any, Held]:
        """Run (key, record) pairs at once. Give the keys that are forgotten, or have timers."""
        on_record, initial, records = self._on_record, self._initial, out.records
        changes: list[Any] = []
        ctx, changed_keys = ProcessContext(records, changes), {}
        ctx.time = now
        for key, record in keyed:
            if (held := get(key)) is None:
                put(key, held := [DROP, None])
            elif held[1] and key not in changed_keys:
                self._run(held, key, (), now, out)
                changed_keys[key] = held
            ctx.key, count = key, len(records)
            try:
                state = on_record(initial() if held[0] is DROP else held[0], record, ctx)
            except Exception as error:
                del records[count:], changes[:]
                out.failed(error, record)
                state = held[0]
            if changes or state is DROP:
                self._settle(held, state, changes)
                changed_keys[key] = held
            else:
                held[0] = state
        return changed_keys

    def _take_reached(self, held: Held, watermark: float) -> list[tuple[float, Any]]:
        if not self._is_timed:
            return []
        reached, held[2] = split_at(held[2], watermark)
        return reached

    def _run(
        self, held: Held, key: Any, reached: Iterable[tuple[float, Any]], until: float, out: Output
    ) -> None:
        """Run these records, and the timers before each of them and before `until`."""
        (ctx, emitted, changes), on_record = out.calls, self._on_record
        ctx.key, append = key, out.records.append
        for time, argument in reached:
            if held[1]:
                self._fire_before(time, held, key, out)
            ctx.time = time
            try:
                state = on_record(self._initial() if held[0] is DROP else held[0], argument, ctx)
            except Exception as error:
                del emitted[:], changes[:]
                out.failed(error, argument)
                continue
            if changes or state is DROP:
                self._settle(held, state, changes)
            else:
                held[0] = state
            for output in emitted:
                append((time, held[3], output))
            emitted.clear()
        if held[1]:
            self._fire_before(until, held, key, out)

    def _fire_before(self, until: float, held: Held, key: Any, out: Output) -> None:
        last, repeats = None, 0
        while held[1] and (time := earliest(held[1])[1]) < until:
            repeats = repeats * (time == last) + self._fire(held, key, out, may_set=True)
            if repeats > _MOST_AT_ONE_TIME:
                raise UsageError(
                    f"The timers of the key {key!r:.100} keep setting timers for {time}, so time "
                    "cannot go on.\nIn on_timer, set a time after ctx.time."
                )
            last = time

    def _fire(self, held: Held, key: Any, out: Output, *, may_set: bool) -> bool:
        """Fire the earliest timer. Say whether it has set one for its own time."""
        assert self._on_timer is not None
        (ctx, emitted, changes), (tag, time) = out.calls, earliest(held[1])
        ctx.key, ctx.time, held[1] = key, time, changed(held[1], [(tag, None)])
        try:
            state = self._on_timer(held[0], tag, ctx)
        except Exception as error:
            del emitted[:], changes[:]
            out.failed(error, {"key": key, "timer": tag, "time": time})
            return False
        repeats = time in map(itemgetter(1), changes)
        self._settle(held, state, changes if may_set else [(own, None) for own, _ in changes])
        out.records.extend([(time, held[3], x) for x in emitted] if self._is_timed else emitted)
        del emitted[:], changes[:]
        return repeats

    def _settle(self, held: Held, state: Any, changes: list[tuple[Any, float | None]]) -> None:
        if state is DROP or self._on_timer is None:
            if any(time is not None for time in dict(changes).values()):
                why = "ab.DROP forgets the key and its timers. Return a state, such as None"
                why = "process has no on_timer=" if self._on_timer is None else why
                raise UsageError(f"A timer was set that would never fire: {why}.")
            held[0], held[1] = state, None
        else:
            held[0], held[1] = state, changed(held[1], changes)
        changes.clear()

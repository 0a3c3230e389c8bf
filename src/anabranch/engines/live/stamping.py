"""The nodes that tell the runtime the times of records, and add the keys of timed steps."""

import logging
import math
from itertools import repeat
from operator import itemgetter
from typing import Any

from anabranch.flows.context import Context
from anabranch.flows.routing import keys_of
from anabranch.flows.timing import Timing
from anabranch.operations import Stateless
from anabranch.streams import plan
from anabranch.streams.windows import (
    MILLISECONDS_FROM,
    NUMBER,
    Windows,
    milliseconds_warning,
    read_time,
)
from anabranch.vats.scope import thread
from anabranch.vats.verbs import now

_TIME, _FORM, _RECORD = itemgetter(0), itemgetter(1), itemgetter(2)


class WatchTime(Stateless):
    """`with_time`. Records come and go as (seconds, form, record)."""

    outputs = ("out", "late")

    def __init__(self, step: plan.WatchTimeStep) -> None:
        self._label, self.max_ahead = step.label, step.max_ahead
        self.timing = Timing(step.clock.lateness, step.clock.idle)

    def apply(self, batch: list[Any], ctx: Context) -> None:
        times = list(map(_TIME, batch))
        newest = max(times, default=0)
        if newest >= MILLISECONDS_FROM and not ctx.local.get("warned"):
            ctx.local["warned"] = True
            thread.scope.notify(logging.WARNING, milliseconds_warning(self._label))
        if self.max_ahead is not None and newest > (limit := now() + self.max_ahead):
            batch = _without(batch, [n for n, time in enumerate(times) if time > limit], ctx)
            times = list(map(_TIME, batch))
        late = ctx.stamp(times)
        ctx.emit_all(_without(batch, late, ctx) if late else batch)


def _without(batch: list[Any], late: list[int], ctx: Context) -> list[Any]:
    """Pass on as late the records at these indexes, each the last item of its tuple."""
    ctx.late([batch[index][-1] for index in late])
    dropped = set(late)
    return [entry for index, entry in enumerate(batch) if index not in dropped]


class AddKey(Stateless):
    """Turns (seconds, form, record) into (key, seconds, form, record)."""

    def __init__(self, key: plan.Function | None) -> None:
        self._key = key

    @property
    def key_and_time(self) -> tuple[plan.Function | None, None]:
        return self._key, None

    def apply(self, batch: list[Any], ctx: Context) -> None:
        records = list(map(_RECORD, batch))
        keys = keys_of(records, self._key) if self._key else repeat(None)
        ctx.emit_all(zip(keys, map(_TIME, batch), map(_FORM, batch), records, strict=False))


class Stamp(Stateless):
    """For a step with `time=`: turns a record into (key, seconds, form, record).

    For one that goes by arrival, the seconds are None.
    """

    outputs = ("out", "late")

    def __init__(
        self, clock: plan.TimeSpec, key: plan.Function | None, windows: Windows | None
    ) -> None:
        self._time, self._key, self._windows = clock.time, key, windows
        self._zone = windows.zone if windows else None
        self.timing = Timing(clock.lateness, clock.idle) if clock.time else None

    @property
    def key_and_time(self) -> tuple[plan.Function | None, plan.Function | None]:
        return self._key, self._time

    def apply(self, batch: list[Any], ctx: Context) -> None:
        keys = keys_of(batch, self._key) if self._key else repeat(None)
        if self._time is None:
            return ctx.emit_all(zip(keys, repeat(None), repeat(NUMBER), batch))
        times, forms = self._read(batch, keys_of(batch, self._time))
        stamped = list(zip(keys, times, forms, batch, strict=False))
        late = ctx.stamp(times)
        return ctx.emit_all(_without(stamped, late, ctx) if late else stamped)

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

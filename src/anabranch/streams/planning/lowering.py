"""Rewrite steps as those that batch engines run. They see all the data, so nothing is late."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from operator import itemgetter
from typing import Any

from anabranch.base.keys import PLAIN, canonical
from anabranch.base.seconds import plus
from anabranch.streams import plan
from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.collecting.folding import Folding, OpenSession, SessionFolding
from anabranch.streams.collecting.reductions import Reduce, ToList
from anabranch.streams.plan import Function, Label
from anabranch.streams.planning.screening import by_time_and_key, try_collecting
from anabranch.streams.time.carrying import TimedRecord, time_taken_off
from anabranch.streams.time.placing import Placing
from anabranch.streams.windows import Grid

_FIRST, _SECOND = itemgetter(0), itemgetter(1)


def divert_checks(step: plan.Step) -> Sequence[plan.Step]:
    """Give the steps that divert, ahead of this one, what it could not divert itself."""
    found = by_time_and_key(step)
    if found and isinstance(step, plan.WindowedStep):
        collect = partial(try_collecting, Folding(step.collector))
        found.append(plan.PeekStep(step.label, collect, step.on_error, timed=step.timed))
    return found


def lowered(step: plan.Step) -> Sequence[plan.Step] | None:
    label, silent = step.label, step.label.silent()
    match step:
        case plan.WindowedStep():
            steps = _windowed(step)
            zone = step.windows.zone
            return steps if step.timed else _with_own_time(label, step.clock, steps, zone)
        case plan.StatefulMapStep(clock=plan.TimeSpec(time=when)) if when:
            in_time = replace(step, clock=plan.BY_ARRIVAL, timed=True)
            return _with_own_time(label, step.clock, [in_time])
        case plan.TimedJoinStep(timed=False):
            other = step.other.then(_reading_time(label, step.clocks[1]))
            return _with_own_time(label, step.clocks[0], [replace(step, other=other, timed=True)])
        case plan.LookupStep():
            latest = ByKeyCollector[Any, Any, Any].of(
                "lookup", step.right_key, Reduce("", None, None)
            )
            table = step.other.then(plan.CollectStep(label, latest))
            return [
                plan.JoinStep(label, table, step.left_key, _FIRST, step.how),
                plan.MapStep(silent, _row),
            ]
    return None


def _with_own_time(
    label: Label, clock: plan.TimeSpec, steps: list[plan.Step], zone: tzinfo | None = None
) -> list[plan.Step]:
    """For a step with `time=`, or one that goes by arrival: carry the time through it alone."""
    return [_reading_time(label, clock, zone), *steps, time_taken_off(label)]


def _reading_time(label: Label, clock: plan.TimeSpec, zone: tzinfo | None = None) -> plan.Step:
    return plan.ReadTimeStep(label.silent(), clock.time or _arrival, zone=zone)


def _arrival(record: Any) -> float:
    return time.time()


def _windowed(step: plan.WindowedStep) -> list[plan.Step]:
    label, placing = step.label, Placing(step)
    if isinstance(step.windows, Grid):
        return [
            plan.FlatMapStep(label, partial(_in_windows, placing, step.key)),
            _grouped(label, _OfSecond(step.collector)),
            plan.MapStep(label.silent(), partial(_window_result, placing)),
        ]
    split = partial(_sessions, placing, step.windows.size, SessionFolding(step.collector))
    return [
        plan.MapStep(label, partial(_with_key, step.key)),
        _grouped(label, ToList("to_list", _SECOND)),
        plan.FlatMapStep(label.silent(), split),
    ]


class _OfSecond(Collector[Any, Any]):
    def __init__(self, inner: Collector[Any, Any]) -> None:
        self._inner, self.rebinds, self.name = inner, inner.rebinds, inner.name
        self.start, self.combine, self.finish = inner.start, inner.combine, inner.finish  # type: ignore[method-assign]

    def emit(self, code: Code, state: str, record: str) -> None:
        self._inner.emit(code, state, code.let(f"{record}[1]"))


def _grouped(label: Label, collector: Collector[Any, Any]) -> plan.Step:
    return plan.CollectStep(label, ByKeyCollector.of(collector.name, _FIRST, collector))


def _in_windows(placing: Placing, key: Function | None, timed: TimedRecord) -> list[Any]:
    seconds, form, record = timed
    own = key(record) if key else None
    own = own if type(own) in PLAIN else canonical(own)
    return [((span, own), record) for span in placing.around(seconds, form)[3]]


def _window_result(placing: Placing, group: Any) -> TimedRecord:
    (span, key), value = group
    return placing.timed_result(span, key, value)


def _with_key(key: Function | None, timed: TimedRecord) -> Any:
    return key(timed[2]) if key else None, timed


def _sessions(placing: Placing, gap: float, folding: SessionFolding, group: Any) -> Iterator[Any]:
    key, records = group
    sessions: list[OpenSession] = []
    for number, (seconds, _, record) in enumerate(records):
        folding.take(sessions, (seconds, plus(seconds, gap)), number, record)
    for start, end, value in folding.results(sessions):
        yield placing.timed_result((end, start, records[0][1]), key, value)


def _row(pair: Any) -> Any:
    return pair[0], pair[1] and pair[1][1]

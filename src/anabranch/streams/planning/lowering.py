"""Rewrite the steps that involve time as plain ones, for batch engines, which see all the data."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from anabranch.base.keys import canonical
from anabranch.streams import plan
from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.collecting.folding import Folding, OpenSession, SessionFolding
from anabranch.streams.collecting.reductions import Nothing, Reduce, ToList
from anabranch.streams.plan import Function, Label
from anabranch.streams.planning.screening import by_time_and_key, try_collecting
from anabranch.streams.tasks.fusion import check_pair
from anabranch.streams.time.windows import Grid, Windows, read_time

_FIRST, _SECOND = itemgetter(0), itemgetter(1)


def divert_checks(step: plan.Step) -> Sequence[plan.Step]:
    """Give the steps that divert, ahead of this one, what it could not divert itself."""
    found = (
        by_time_and_key(step) if isinstance(step, plan.WindowedStep | plan.StatefulMapStep) else []
    )
    if found and isinstance(step, plan.WindowedStep):
        collect = partial(try_collecting, Folding(step.collector))
        found.append(plan.PeekStep(step.label, collect, step.on_error))
    return found


def lowered(step: plan.Step) -> Sequence[plan.Step] | None:
    label, silent = step.label, step.label._replace(text="")
    match step:
        case plan.WindowedStep(windows=Grid() as grid):
            steps: list[plan.Step] = [
                plan.FlatMapStep(label, partial(_in_windows, grid, step.clock.time, step.key)),
                _grouped(label, _OfSecond(step.collector)),
            ]
            return steps if step.key else [*steps, plan.MapStep(silent, _without_key)]
        case plan.WindowedStep():
            stamp = partial(_stamp, step.clock.time, step.key or _no_key, None)
            split = partial(_sessions, step.windows, SessionFolding(step.collector))
            steps = [plan.MapStep(label, stamp), _grouped(label), plan.FlatMapStep(silent, split)]
            return steps if step.key else [*steps, plan.MapStep(silent, _without_key)]
        case plan.StatefulMapStep(clock=plan.TimeSpec(time=when)) if when:
            when, function, initial = partial(_seconds, when), step.function, step.initial
            if step.ttl is not None:
                function, initial = partial(_expiring, function, initial, when, step.ttl), _nothing
            plain = plan.StatefulMapStep(
                label, function, step.on_error, key=step.key, initial=initial
            )
            return [plan.SortedStep(label, when, False), plain]
        case plan.LookupStep():
            latest = ByKeyCollector[Any, Any, Any].of(
                "lookup", step.right_key, Reduce("", None, None)
            )
            table = step.other.then(plan.CollectStep(label, latest))
            return [
                plan.JoinStep(label, table, step.left_key, _FIRST, step.how),
                plan.MapStep(silent, _row),
            ]
        case plan.TimedJoinStep():
            left = plan.MapStep(label, partial(_stamp, step.clocks[0].time, step.left_key, 0))
            right = plan.MapStep(label, partial(_stamp, step.clocks[1].time, step.right_key, 1))
            pairs = plan.FlatMapStep(silent, partial(_pairs, step.bounds, step.how))
            return [left, plan.ConcatStep(label, step.other.then(right)), _grouped(label), pairs]
    return None


class _OfSecond(Collector[Any, Any]):
    def __init__(self, inner: Collector[Any, Any]) -> None:
        self._inner, self.rebinds, self.name = inner, inner.rebinds, inner.name
        self.start, self.combine, self.finish = inner.start, inner.combine, inner.finish  # type: ignore[method-assign]

    def emit(self, code: Code, state: str, record: str) -> None:
        self._inner.emit(code, state, code.let(f"{record}[1]"))


def _grouped(label: Label, collector: Collector[Any, Any] | None = None) -> plan.Step:
    collector = collector or ToList("to_list", _SECOND)
    return plan.CollectStep(label, ByKeyCollector.of(collector.name, _FIRST, collector))


def _no_key(record: Any) -> None:
    return None


def _nothing() -> Any:
    return Nothing


def _seconds(when: Function, record: Any) -> float:
    return read_time(when(record))[0]


def _stamp(when: Function | None, key: Function, side: int | None, record: Any) -> Any:
    return key(record), (*read_time(when(record) if when else time.time()), side, record)


def _in_windows(grid: Grid, when: Function | None, key: Function | None, record: Any) -> list[Any]:
    seconds, form = read_time(when(record) if when else time.time(), grid.zone)
    own = canonical(key(record)) if key else None
    if grid.zone:
        grid.check(seconds, form)
    return [((grid.show(*span, form), own), record) for span in grid.spans(seconds)]


def _without_key(result: Any) -> Any:
    return result[0][0], result[1]


def _sessions(windows: Windows, folding: SessionFolding, group: Any) -> Iterator[Any]:
    key, stamped = group
    sessions: list[OpenSession] = []
    for number, (seconds, _, _, record) in enumerate(stamped):
        folding.take(sessions, (seconds, seconds + windows.size), number, record)
    for start, end, result in folding.results(sessions):
        yield (windows.show(start, end, stamped[0][1]), key), result


def _expiring(
    step: Function, initial: Function, when: Function, ttl: float, held: Any, record: Any
) -> tuple[Any, Any]:
    now = when(record)
    state = initial() if held is Nothing or now >= held[0] + ttl else held[1]
    state, output = check_pair(step(state, record))
    return (now, state), output


def _row(pair: Any) -> Any:
    return pair[0], pair[1] and pair[1][1]


def _pairs(bounds: tuple[float, float], how: str, group: Any) -> Iterator[tuple[Any, Any]]:
    rights = sorted((entry for entry in group[1] if entry[2]), key=_FIRST)
    matched: set[int] = set()
    for seconds, _, _, record in (entry for entry in group[1] if not entry[2]):
        first = bisect_left(rights, seconds + bounds[0], key=_FIRST)
        found = range(first, bisect_right(rights, seconds + bounds[1], key=_FIRST))
        matched.update(found)
        yield from ((record, rights[index][3]) for index in found)
        if not found and how in ("left", "outer"):
            yield record, None
    if how in ("right", "outer"):
        yield from ((None, entry[3]) for index, entry in enumerate(rights) if index not in matched)

"""Rewrite a plan so that its records carry their times, for every engine alike.

After `with_time`, a record travels as (seconds, form, record), and each step that receives such
records is marked `timed`. The time is taken off before the records leave the plan, and before a
step whose results have none.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.streams import plan
from anabranch.streams.plan import Function, Label, Plan, Step

TimedRecord = tuple[float, int, Any]
_RECORD = itemgetter(2)


class _Time(NamedTuple):
    """What is known of the records at one point of a plan."""

    clocks: tuple[str, ...] = ()
    """The `with_time` steps that their times stem from. With none, they have no time."""
    lost_at: Label | None = None
    """The step after which they no longer have one."""


def with_carried_time(whole: Plan) -> Plan:
    return _rewritten(whole, _Time()).without_time() if whole.needs_carrying else whole


def time_taken_off(label: Label) -> Step:
    return plan.MapStep(label.silent(), _RECORD)


def takes_time_off(step: Step) -> bool:
    return isinstance(step, plan.MapStep) and step.function is _RECORD


def _rewritten(whole: Plan, time: _Time, is_wanted_after: bool = False) -> "_Rewriter":
    rewriter = _Rewriter(whole, time)
    for index, step in enumerate(whole.steps):
        rewriter.add(step, is_wanted_after or _uses_time(whole.steps[index + 1 :]))
    return rewriter


class _Rewriter:
    def __init__(self, whole: Plan, time: _Time) -> None:
        self._whole, self.time, self._steps = whole, time, list[Step]()

    def as_it_is(self) -> Plan:
        return self._whole._replace(steps=tuple(self._steps), needs_carrying=False)

    def without_time(self) -> Plan:
        self._take_off(self._whole.label)
        return self.as_it_is()

    def add(self, step: Step, is_wanted_after: bool) -> None:
        if isinstance(step, plan.ConcatStep | plan.JoinStep):
            wanted = is_wanted_after or _uses_time([step])
            self._add_two_sided(step, _rewritten(step.other, _Time(), wanted), is_wanted_after)
        elif isinstance(step, plan.TeeStep):
            self._keep(replace(step, branch=_rewritten(step.branch, self.time).without_time()))
        elif isinstance(step, plan.ReadTimeStep):
            self._take_off(step.label)
            self._steps.append(step)
        elif isinstance(step, plan.ForgetTimeStep):
            self._take_off(step.label)
            self.time = _Time()
        elif isinstance(step, plan.WatchTimeStep):
            self.time = _Time(step.clocks)
            self._keep(step)
        elif not self.time.clocks:
            if _would_go_by_the_clock(step):
                self.refuse_if_lost(step)
            self._steps.append(step)
        else:
            self._add_timed(step, is_wanted_after)

    def _add_timed(self, step: Step, is_wanted_after: bool) -> None:
        if isinstance(step, plan.WindowedStep | plan.StatefulMapStep):
            self.read_anew(step.label, step.clock, step.on_error)
            self._keep(replace(step, clock=plan.BY_ARRIVAL))
            if isinstance(step, plan.WindowedStep) and step.early is not None:
                self._take_off(step.label)  # a later window would count each update
        elif isinstance(step, plan.CollectStep) or (
            isinstance(step, plan.MapBatchesStep) and not is_wanted_after
        ):
            self._take_off(step.label)
            self._steps.append(step)
        elif isinstance(step, plan.DistinctStep | plan.SortedStep):
            self._keep(replace(step, key=key_of_timed(step.key)))
        elif isinstance(step, plan.ProcessStep | plan.WithEngineStep):
            self._keep(replace(step, clocks=self.time.clocks))
        else:
            self._keep(step)

    def _add_two_sided(
        self, step: plan.ConcatStep | plan.JoinStep, other: "_Rewriter", is_wanted_after: bool
    ) -> None:
        if isinstance(step, plan.TimedJoinStep):
            step = self._with_times_of_join(step, other)
        if self.time.clocks and other.time.clocks and not isinstance(step, plan.LookupStep):
            self.time = _Time(self.time.clocks + other.time.clocks)
            if type(step) is plan.JoinStep:
                self._add_join(step, other.as_it_is(), right_is_timed=True)
            else:
                self._keep(replace(step, other=other.as_it_is()))
        elif (
            self.time.clocks
            and isinstance(step, plan.JoinStep)
            and _has_table(step, is_wanted_after)
        ):
            self._add_join(step, other.without_time(), right_is_timed=False)
        else:
            self._take_off(step.label)
            self._steps.append(replace(step, other=other.without_time()))
            self.time = _Time(lost_at=self.time.lost_at or (other.time.lost_at and step.label))

    def _with_times_of_join(
        self, step: plan.TimedJoinStep, other: "_Rewriter"
    ) -> plan.TimedJoinStep:
        sides = list(zip((self, other), step.clocks, strict=True))
        is_timed = bool(self.time.clocks or other.time.clocks)
        for side, clock in sides:
            if is_timed:
                side.read_anew(step.label, clock, None)
            if clock.time is None and not side.time.clocks:
                side.refuse_if_lost(step)
                if is_timed:
                    raise UsageError(
                        f"The step {step.label} has a time on only one side.\n"
                        "Call .with_time(...) on the other stream too."
                    )
        return replace(step, clocks=(plan.BY_ARRIVAL, plan.BY_ARRIVAL)) if is_timed else step

    def _add_join(self, step: plan.JoinStep, other: Plan, *, right_is_timed: bool) -> None:
        right_key = key_of_timed(step.right_key) if right_is_timed else step.right_key
        keyed = replace(step, left_key=key_of_timed(step.left_key), right_key=right_key)
        self._keep(replace(keyed, other=other, right_is_timed=right_is_timed))
        pair = _pair_at_later_time if right_is_timed else _pair_at_left_time
        self._steps.append(plan.MapStep(step.label.silent(), pair))

    def read_anew(self, label: Label, clock: plan.TimeSpec, on_error: plan.Divert | None) -> None:
        for step in plan.with_time_steps(label, clock, on_error) if clock.time else ():
            self.add(step, True)

    def _keep(self, step: Step) -> None:
        self._steps.append(replace(step, timed=bool(self.time.clocks)))

    def _take_off(self, label: Label) -> None:
        if self.time.clocks:
            self._steps.append(time_taken_off(label))
            self.time = _Time(lost_at=label)

    def refuse_if_lost(self, step: Step) -> None:
        """Raise if the records have lost their times. The step would silently use the clock."""
        if self.time.lost_at is not None:
            raise UsageError(
                f"The step {step.label} needs the records' times, and they have none after "
                f"{self.time.lost_at}.\nCall .with_time(...) again after that step, or "
                ".with_time(None) to go by the clock."
            )


def _uses_time(steps: Sequence[Step]) -> bool:
    for step in steps:
        if isinstance(step, plan.ReadTimeStep | plan.ForgetTimeStep):
            return False
        if isinstance(step, plan.TeeStep) and _uses_time(step.branch.steps):
            return True
        if isinstance(step, plan.WindowedStep | plan.StatefulMapStep) and not step.clock.time:
            return True
        if isinstance(step, plan.TimedJoinStep) and not all(c.time for c in step.clocks):
            return True
        if isinstance(step, plan.ProcessStep):
            return True
    return False


def _would_go_by_the_clock(step: Step) -> bool:
    if isinstance(step, plan.StatefulMapStep):
        return step.ttl is not None and step.clock.time is None
    is_by_arrival = isinstance(step, plan.WindowedStep) and step.clock.time is None
    return is_by_arrival or isinstance(step, plan.ProcessStep)


def _has_table(step: plan.JoinStep, is_wanted_after: bool) -> bool:
    """Is the right side to be loaded first, so that each pair can have its left record's time?"""
    return isinstance(step, plan.LookupStep) or (is_wanted_after and step.how in ("inner", "left"))


def key_of_timed(key: Function | None) -> Function:
    return _RECORD if key is None else partial(_key_of_record, key)


def _key_of_record(key: Function, timed: TimedRecord) -> Any:
    return key(timed[2])


def _pair_at_left_time(pair: tuple[TimedRecord, Any]) -> TimedRecord:
    (time, form, left), right = pair
    return time, form, (left, right)


def _pair_at_later_time(pair: tuple[Any, Any]) -> TimedRecord:
    left, right = pair
    time, form, _ = max(filter(None, pair), key=itemgetter(0))
    return time, form, (left and left[2], right and right[2])

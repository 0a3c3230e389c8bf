"""Decide which steps of a job run on columns, and which fields its sources read.

A stage's inlet gives columns if its source can, or if an earlier stage sent them. They go on up to
the first step that is not translated. Workers take rows at any point too, so this plan is only what
they try first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from anabranch.columns.functions.fields import WHOLE, Use, field_names, use_of_item
from anabranch.columns.unused_fields import MOST_PARTITIONS, MOST_STAGES
from anabranch.streams.collecting.in_columns import ColumnCollector
from anabranch.streams.plan import FilterStep
from anabranch.streams.planning.column_mode import has_format, why_off, why_too_small
from anabranch.streams.planning.exchanges import (
    PositionExchange,
    RangeExchange,
    ShuffleExchange,
    SliceExchange,
)
from anabranch.streams.planning.feeds import SourceFeed
from anabranch.streams.planning.stages import InColumns, OutletWith, Stage
from anabranch.streams.planning.translated import explanation, outlet_of, translated
from anabranch.streams.planning.whole_plans import QueryFeed
from anabranch.streams.tasks import column_inlets, column_outlets, inlets, outlets

_CARRYING_COLUMNS = (PositionExchange, RangeExchange, ShuffleExchange, SliceExchange)
_AFTER_SHUFFLE: dict[Any, Callable[..., Any]] = {
    inlets.joined: column_inlets.joined_sides,
    inlets.grouped: column_inlets.grouped,
    inlets.in_order: column_inlets.in_order,
}
_WITH_USE: dict[Any, Callable[..., Any]] = {
    outlets.ScatterByKey: column_outlets.ScatterByKey,
    outlets.KeepAndSample: column_outlets.KeepAndSample,
    outlets.ScatterByRange: column_outlets.ScatterByRange,
}
_COLLECTING: dict[Any, Callable[..., Any]] = {
    outlets.Accumulate: column_outlets.Accumulate,
    outlets.AccumulateByKey: column_outlets.AccumulateByKey,
}


def plan_columns(stages: Sequence[Stage], *, to_explain: bool = False) -> dict[Stage, list[str]]:
    """Set `in_columns` of the stages, which are in running order. Give the lines of `explain`."""
    if reason := why_off():
        return {stage: [explanation("all steps", False, reason)] for stage in stages}
    plans = {stage: _StagePlan(stage, number) for number, stage in enumerate(stages, 1)}
    for plan in reversed(plans.values()):
        plan.find_use()
        for upstream in plan.stage.feed.upstream:
            plans[upstream].receiver = plan
    for plan in plans.values():
        plan.decide([plans[upstream] for upstream in plan.stage.feed.upstream], to_explain)
    return {stage: plan.lines for stage, plan in plans.items()}


class _StagePlan:
    def __init__(self, stage: Stage, number: int) -> None:
        self.stage, self._number, self._outlet = stage, number, outlet_of(stage)
        self._translations = translated(stage)
        inlet = stage.feed.inlet if isinstance(stage.feed, _CARRYING_COLUMNS) else None
        self.inlet_kind = inlet.func if isinstance(inlet, partial) else inlet
        self.receiver: _StagePlan | None = None
        """The stage that reads this one's output."""
        self._use = self._use_of_output = WHOLE
        self.sends_columns = False
        self.lines: list[str] = []
        self._why_rows: str | None = None
        """Why its inlet gives rows."""

    # From the last stage to the first

    def find_use(self) -> None:
        self._use = self._use_of_output = (
            self.receiver.use_of(self.stage) if self.receiver else WHOLE
        )
        for translation in reversed(self._translations):
            self._use = translation.use(self._use)

    def use_of(self, upstream: Stage) -> Use:
        if self.inlet_kind is inlets.joined and isinstance(self.stage.feed, ShuffleExchange):
            return use_of_item(self._use, self.stage.feed.side_of(upstream), 2)
        return self._use if self.inlet_kind in (inlets.from_blocks, inlets.in_order) else WHOLE

    # From the first stage to the last

    def decide(self, senders: list["_StagePlan"], to_explain: bool) -> None:
        stage, feed = self.stage, self.stage.feed
        is_source = isinstance(feed, SourceFeed)
        inlet = self._source_inlet(to_explain) if is_source else self._exchange_inlet(senders)
        has_columns, marks, inlet_lines = inlet is not None, [], len(self.lines)
        for step, (_, _, obstacle) in zip(stage.steps, self._translations, strict=False):
            marks.append(has_columns and not obstacle)
            if (step.label.text and step.label.is_shown) or (has_columns and obstacle):
                name = step.label.text or "the next step"
                self.lines.append(explanation(name, marks[-1], obstacle if has_columns else None))
            has_columns = not obstacle and (has_columns or has_format(step))
        obstacle = self._translations[-1].obstacle or self._obstacle_at_end()
        marks.append(has_columns and not obstacle)
        self.lines.append(
            explanation(stage.end.description, marks[-1], obstacle if has_columns else None)
        )
        if self._why_rows and not any(marks):
            self.lines = [explanation("all steps", False, self._why_rows)]
        elif inlet is None and not any(marks):
            del self.lines[inlet_lines:]
        self.sends_columns = marks[-1] and self._can_send_columns()
        outlet = self._column_outlet() if marks[-1] else stage.end.outlet
        stage.in_columns = InColumns(inlet or feed.inlet, outlet, tuple(marks))

    def _source_inlet(self, to_explain: bool) -> Callable[..., Any] | None:
        feed = self.stage.feed
        assert isinstance(feed, SourceFeed)
        name, reader = feed.description.partition("(")[0], feed.source.column_reader()
        has_origins = self._number < MOST_STAGES and (feed.partition_count or 0) < MOST_PARTITIONS
        misses_faults = feed.on_error and reader and not reader.checks_unused_fields
        fields = field_names(self._use) if has_origins and not misses_faults else None
        obstacle = reader.obstacle(fields) if reader else "the source gives Python's objects"
        small = why_too_small(feed)
        if obstacle or (small and not to_explain):
            self._why_rows = obstacle or small
            self.lines.append(explanation(name, False, self._why_rows))
            return None
        if small:
            self.lines.append(f"It all runs on rows, because {small}. With more input:")
        named = "all fields" if fields is None else ", ".join(fields) or "no fields"
        self.lines.append(explanation(f"{name}: {named}", True))
        steps = zip(self.stage.steps, self._translations, strict=False)
        leading = takewhile(lambda s: isinstance(s[0], FilterStep) and not s[1].obstacle, steps)
        filters = [] if feed.on_error else [step for step, _ in leading]
        number = self._number if has_origins else 0
        return partial(column_inlets.from_source, feed.source, fields, filters, number)

    def _exchange_inlet(self, senders: list["_StagePlan"]) -> Callable[..., Any] | None:
        feed, obstacle = self.stage.feed, None
        if isinstance(feed, QueryFeed):
            self.lines += feed.explain_columns()
            return None
        if not any(sender.sends_columns for sender in senders):
            obstacle = "the stage gets Python's objects"
        elif self.inlet_kind is inlets.joined and self._would_share_records():
            obstacle = "a later step could change a record that several pairs share"
        self._why_rows = obstacle
        self.lines.append(explanation(feed.description, not obstacle, obstacle))
        if obstacle or self.inlet_kind not in _AFTER_SHUFFLE:
            return None if obstacle else feed.inlet
        assert isinstance(feed.inlet, partial) and isinstance(feed, ShuffleExchange)
        if self.inlet_kind is inlets.joined and feed.inlet.args[0] in ("inner", "right"):
            _let_right_filter_left(feed, senders)
        return partial(_AFTER_SHUFFLE[self.inlet_kind], *feed.inlet.args)

    def _would_share_records(self) -> bool:
        """In rows, the pairs that a record is in all hold the same object."""
        is_whole = any(use_of_item(self._use, side, 2) is WHOLE for side in (0, 1))
        return is_whole and any(translation.obstacle for translation in self._translations)

    def _obstacle_at_end(self) -> str | None:
        kind, inlet = self._outlet.kind, self.receiver and self.receiver.inlet_kind
        if kind is outlets.Write:
            takes_columns = self._outlet.arguments[0].takes_columns
        else:
            is_taken = inlet in _AFTER_SHUFFLE or inlet is inlets.from_blocks
            takes_columns = is_taken or kind is outlets.Deliver or kind in _COLLECTING
        return None if takes_columns else "what comes next takes Python's objects"

    def _can_send_columns(self) -> bool:
        if self._outlet.kind is outlets.AccumulateByKey:
            return not ColumnCollector(self._outlet.arguments[0]).keeps_many
        return self._outlet.kind not in (outlets.Accumulate, outlets.Deliver)

    def _column_outlet(self) -> OutletWith:
        kind, arguments = self._outlet.kind, self._outlet.arguments
        if kind in _WITH_USE:
            return OutletWith(_WITH_USE[kind], self._use_of_output, *arguments)
        return OutletWith(_COLLECTING.get(kind, kind), *arguments)


def _let_right_filter_left(join: ShuffleExchange, senders: list[_StagePlan]) -> None:
    """Run the right side first, and drop the left records whose keys it lacks.

    That changes the order of the two sides, so the left must have no visible side effects.
    """
    stages = [sender.stage for sender in senders]
    left, right = ([stage for stage in stages if join.side_of(stage) == n] for n in (0, 1))
    if not all(sender.sends_columns for sender in senders) or not all(map(_only_computes, left)):
        return
    if sum(stage.feed.size for stage in left) >= sum(stage.feed.size for stage in right):
        join.filters_left = True
        for stage in right:
            assert stage.in_columns and isinstance(stage.in_columns.outlet, OutletWith)
            stage.in_columns.outlet.kind = column_outlets.ScatterAndListKeys


def _only_computes(stage: Stage) -> bool:
    runs_nothing_earlier = stage.feed.blocking or not stage.feed.upstream
    return runs_nothing_earlier and not stage.diverts and not any(map(has_format, stage.steps))

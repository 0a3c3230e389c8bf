"""Translate the functions of one stage, and find the fields of its input that it uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.columns.functions.expressions import Expression, Untranslatable
from anabranch.columns.functions.fields import WHOLE, Use, united, use_of_record
from anabranch.columns.functions.translating import translate
from anabranch.streams.collecting.in_columns import ColumnCollector
from anabranch.streams.plan import FilterStep, MapStep, RecordStep
from anabranch.streams.planning.column_mode import has_format
from anabranch.streams.planning.stages import OutletWith, Stage
from anabranch.streams.tasks import outlets
from anabranch.streams.tasks.column_steps import translate_step

_WITH_KEY = (outlets.ScatterByKey, outlets.KeepAndSample)
_WITH_COLLECTOR = (outlets.Accumulate, outlets.AccumulateByKey)


class Translation(NamedTuple):
    """Of a step or of the end of a stage."""

    expressions: list[Expression]
    use: Callable[[Use], Use]
    """From the use of its output, give that of its input."""
    obstacle: str | None = None


def _untranslated(obstacle: str | None) -> Translation:
    return Translation([], lambda _: WHOLE, obstacle)


def explanation(name: str, in_columns: bool, obstacle: str | None = None) -> str:
    """Give a line of `explain`."""
    reason = f", because {obstacle}" if obstacle else ""
    return f"{'columns' if in_columns else 'rows':<8}{name}{reason}"


def outlet_of(stage: Stage) -> OutletWith:
    outlet = stage.end.outlet
    return outlet if isinstance(outlet, OutletWith) else OutletWith(outlet)


def translated(stage: Stage) -> list[Translation]:
    """Give one for each step, and one for the end."""
    found = [
        *(_attempt(_of_step, step) for step in stage.steps),
        _attempt(_of_end, outlet_of(stage)),
    ]
    if not any(one.obstacle for one in found) and not any(map(has_format, stage.steps)):
        return found
    # On columns, a whole batch passes a step before any record reaches the next. So if some step
    # runs the user's code, a step that reads what that code could change must stay on rows.
    for index, one in enumerate(found):
        for name in filter(None, (expression.changeable for expression in one.expressions)):
            found[index] = _untranslated(f"it reads {name}, which another step could change")
    return found


def _attempt(function: Callable[[Any], Translation], argument: Any) -> Translation:
    try:
        return function(argument)
    except Untranslatable as obstacle:
        return _untranslated(str(obstacle))


def _of_step(step: RecordStep) -> Translation:
    if step.timed:
        raise Untranslatable("its records carry their times")
    if has_format(step):
        return _untranslated("on_error= tries its records apart" if step.on_error else None)
    if not isinstance(step, MapStep | FilterStep):
        raise Untranslatable("this kind of step takes Python's objects")
    expression = translate_step(step)

    def use(later: Use) -> Use:
        if step.on_error:  # a diverted record is written with all its fields
            return WHOLE
        if isinstance(step, FilterStep):
            return united(use_of_record(expression), later)
        return use_of_record(expression, later)

    return Translation([expression], use)


def _of_end(outlet: OutletWith) -> Translation:
    if outlet.kind in _WITH_KEY:
        key = translate(outlet.arguments[0])
        return Translation([key], lambda later: united(use_of_record(key), later))
    if outlet.kind in _WITH_COLLECTOR:
        collector = ColumnCollector(outlet.arguments[0])
        return Translation(collector.expressions, lambda _: collector.use())
    return Translation([], lambda later: later)

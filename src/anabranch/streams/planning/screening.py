"""Find the records that a step after a shuffle would fail on, while they can still be diverted."""

import operator
from functools import partial
from typing import Any

from anabranch.base.keys import canonical
from anabranch.streams import plan
from anabranch.streams.collecting.folding import Folding
from anabranch.streams.windows import Windows, read_time


def by_time_and_key(step: plan.Step) -> list[plan.PeekStep]:
    """If the step has `on_error`, give a step that diverts records with a bad time or key."""
    keyed = plan.WindowedStep | plan.StatefulMapStep | plan.ProcessStep
    if not isinstance(step, keyed) or step.on_error is None:
        return []
    windows = step.windows if isinstance(step, plan.WindowedStep) else None
    when = None if isinstance(step, plan.ProcessStep) else step.clock.time
    check = partial(_check, when, step.key, windows)
    return [plan.PeekStep(step.label, check, step.on_error, timed=step.timed)]


def is_screening(step: plan.PeekStep) -> bool:
    return getattr(step.function, "func", None) is _check


def try_collecting(folding: Folding, record: Any) -> None:
    state = folding.add(folding.collector.start(), record)
    for value in folding.collector.compared_values(state):
        operator.lt(value, value)  # raises for None


def _check(when: Any, key: Any, windows: Windows | None, record: Any) -> None:
    if key is not None:
        canonical(key(record))
    if when is not None:
        time = read_time(when(record), windows.zone if windows else None)
        if windows is not None:
            windows.check(*time)

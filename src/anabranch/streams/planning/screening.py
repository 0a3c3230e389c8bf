"""Find the records that a step after a shuffle would fail on, while they can still be diverted."""

from functools import partial
from typing import Any

from anabranch.base.keys import canonical
from anabranch.streams import plan
from anabranch.streams.collecting.folding import Folding
from anabranch.streams.time.windows import Windows, read_time


def by_time_and_key(step: plan.WindowedStep | plan.StatefulMapStep) -> list[plan.PeekStep]:
    if step.on_error is None:
        return []
    windows = step.windows if isinstance(step, plan.WindowedStep) else None
    check = partial(_check, step.clock and step.clock.time, step.key, windows)
    return [plan.PeekStep(step.label, check, step.on_error)]


def try_collecting(folding: Folding, record: Any) -> None:
    folding.add(folding.collector.start(), record)


def _check(when: Any, key: Any, windows: Windows | None, record: Any) -> None:
    if key is not None:
        canonical(key(record))
    if when is not None:
        time = read_time(when(record), windows.zone if windows else None)
        if windows is not None:
            windows.check(*time)

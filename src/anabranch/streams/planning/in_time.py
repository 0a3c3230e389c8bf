"""Plan the batch steps that take each key's records in the order of their times."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anabranch.connectors.sink import Sink, Writer
from anabranch.streams import plan
from anabranch.streams.plan import Function
from anabranch.streams.planning.exchanges import ShuffleExchange
from anabranch.streams.planning.stages import Stage, StageRunner, Wave
from anabranch.streams.tasks import keyed_inlets
from anabranch.streams.time.carrying import TimedRecord
from anabranch.streams.time.keyed_logic import KeyLogic
from anabranch.streams.time.pairing import Pairing
from anabranch.streams.time.processing import Processing
from anabranch.streams.time.stepping import Stepping

KeyedStep = plan.StatefulMapStep | plan.ProcessStep | plan.TimedJoinStep


class KeyLogicExchange(ShuffleExchange):
    """Its tasks run the step's logic, and are told the newest time of the whole input."""

    def __init__(self, step: KeyedStep, senders: list[Stage]) -> None:
        self.on_error = getattr(step, "on_error", None)
        self._clocks = step.clocks if isinstance(step, plan.ProcessStep) else ()
        run: Function = keyed_inlets.in_time_order if step.timed else keyed_inlets.by_the_clock
        inlet = partial(run, _logic_of(step), step.label, self.on_error)
        super().__init__(step.label, f"records by key -> {step.label.text}", inlet, [senders])

    def _run_upstream(self, job: StageRunner) -> Wave:
        tasks = super()._run_upstream(job)
        newest = job.newest_time(self._clocks)
        return [task._replace(inlet_arguments=(newest,)) for task in tasks]


def _logic_of(step: KeyedStep) -> KeyLogic:
    if isinstance(step, plan.TimedJoinStep):
        return Pairing(step)
    return Processing(step) if isinstance(step, plan.ProcessStep) else Stepping(step)


def marking_side(step: plan.TimedJoinStep, side: int) -> plan.RecordStep:
    """Give the step that makes each record of one side (side, record)."""
    return plan.MapStep(step.label.silent(), partial(_with_side, side))


def _with_side(side: int, timed: TimedRecord) -> TimedRecord:
    return timed[0], timed[1], (side, timed[2])


def key_of_sides(keys: tuple[Function, Function], marked: tuple[int, Any]) -> Any:
    return keys[marked[0]](marked[1])


def diverting_ahead(step: plan.WatchTimeStep) -> plan.WatchTimeStep:
    """Give the step an `on_error` that takes the records beyond `max_ahead`."""
    if step.max_ahead is None:
        return step
    return replace(step, on_error=plan.Divert(step.clock.late or _LateLog(step.label)))


class _LateLog(Sink[Any], Writer[Any]):
    def __init__(self, label: plan.Label) -> None:
        self._label, self._count, self._example = label, 0, None

    def writer(self, ticket: Any) -> Writer[Any]:
        return self

    def write(self, records: Sequence[Any]) -> None:
        self._count, self._example = self._count + len(records), records[0]

    def close(self) -> None:
        """There is no receipt."""

    def commit(self, ticket: Any, receipts: list[Any]) -> None:
        if self._count:
            logging.getLogger("anabranch").warning(
                "The step %s has dropped %d records beyond max_ahead=, such as %.300r. Keep them "
                "with late=.",
                *(self._label, self._count, self._example),
            )

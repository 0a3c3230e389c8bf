"""Skip the record that has paused a job, when an operator asks for that.

The request is a setting in the store, which the paused worker reads when it is loaded again. It
then gives each record a turn for each node. The turn that fails is undone, and its record is
written to the store's table `skipped` instead. A sink, a call and `map_async` find their own bad
record, and pass it to `skips`. One request skips one record.
"""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.connectors.diverting import diverted_entry
from anabranch.connectors.source import Place
from anabranch.flows.runtime.state import SkipRequest
from anabranch.flows.runtime.supply import DeployedNode
from anabranch.flows.runtime.turn_taking import TurnTaker
from anabranch.flows.shortcuts import IN_TIME_ORDER
from anabranch.vats.core.outcomes import Undo, UndoAndRepeat
from anabranch.vats.references import vat_of
from anabranch.vats.scope import thread

_MOST_TURNS = 100_000
"""A request ends after this many, since the code may have been mended meanwhile."""
_RECORD_HOOKS = ("deliver", "process")
_INSIDE_STATE = "_anabranch_inside_state"


class InsideState(NamedTuple):
    """What has failed is part of a key's state."""

    key: Any
    number: int | None
    """Among the operation's `waiting_records(state)`. None is for a timer."""
    time: float | None
    """That of the waiting record."""


class SkippingWorker(TurnTaker):
    _turns_to_skip_in = 0
    _last_skip_asked_at = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._supply()  # without the code, sleep now rather than fail in a turn
        found = thread.scope.host.store.setting(setting_for(thread.scope.id))
        if found and (request := SkipRequest(*found)).asked_at > self._last_skip_asked_at:
            self._last_skip_asked_at, self._turns_to_skip_in = request.asked_at, _MOST_TURNS
            self.skip_request = request

    def skips(self, step: str, record: Any, error: BaseException, place: Place | None) -> bool:
        if self.skip_request is None or type(error).__name__ != self.skip_request.error:
            return False
        self.note_skipped(diverted_entry(step, error, record, place))
        return True

    def note_skipped(self, entry: dict[str, Any]) -> None:
        """Keep the entry for the operator. That ends the request."""
        vat, job, self.skip_request = thread.scope, vat_of(self._supply().controller), None
        vat.host.group.skipped.append((job, vat.host.arrival_time(), json.dumps(entry)))
        text = f"The job {self.job!r} has skipped a record at {entry['step']!r}, as asked."
        vat.notify(logging.WARNING, f"{text} See anabranch show.")

    def _run_first_batch(self, address: str, node: DeployedNode, input: str | None) -> None:
        if self.skip_request is None:
            super()._run_first_batch(address, node, input)
            return
        batches, failures = self.backlogs[address].batches, thread.scope.host.failed_batches
        first, backlog = batches[0], (thread.scope.id, address)
        batch, (failed_records, error) = first.batch(), failures.pop(backlog, (None, None))
        has_failed = failed_records == first.records
        if has_failed and (inside := vars(error).get(_INSIDE_STATE)):
            if self._skip_waiting_record(node, InsideState(*inside), error):
                return  # the batch runs in the next turn, so that an error of its own keeps this
        elif has_failed and first.hook in _RECORD_HOOKS:
            record, is_input = batch.records[0], first.port in (*node.spec.inputs, IN_TIME_ORDER)
            if is_input and node.spec.takes_wrapped and type(record) is tuple:
                record = record[-1]
            if self.skips(node.spec.name, record, error, batch.locate(0)):
                batches.pop(0).resolver.resolve()
                return
        try:
            super()._run_first_batch(address, node, input)
        except Undo as undo:
            if len(batch.records) != 1 or has_failed or undo.__cause__ is None:
                raise
            failures[backlog] = first.records, undo.__cause__
            raise UndoAndRepeat from None
        self._turns_to_skip_in -= 1
        if self._turns_to_skip_in <= 0:
            self.skip_request = None

    def _skip_waiting_record(
        self, node: DeployedNode, inside: InsideState, error: Exception
    ) -> bool:
        if inside.number is None or (held := self.state.get(inside.key)) is None:
            return False
        waiting = node.spec.operation.waiting_records(held)
        if inside.number >= len(waiting) or waiting[inside.number][0] != inside.time:
            return False
        if not self.skips(node.spec.name, waiting[inside.number][-1], error, None):
            return False
        del waiting[inside.number]
        self.state[inside.key] = held
        return True


def blame_state(error: Exception, inside: InsideState) -> None:
    """For an operation: say that the record which it was given is not the one at fault."""
    vars(error)[_INSIDE_STATE] = tuple(inside)  # the error may be stored


def setting_for(vat: int) -> str:
    return f"skip {vat}"


def error_to_skip() -> str | None:
    """If an operator has asked this turn's worker to skip a record: the name of its error."""
    request: SkipRequest | None = getattr(thread.scope.root, "skip_request", None)
    return request.error if request else None


def skipper() -> Callable[[object, Any, BaseException, Place | None], bool]:
    """Give `skip(step, record, error, place)` for this turn, which says if it has skipped.

    It skips each failure of the kind that was asked for, since they all stem from one record.
    """
    worker = thread.scope.root
    request = worker.skip_request

    def skip(step: object, record: Any, error: BaseException, place: Place | None) -> bool:
        worker.skip_request = worker.skip_request or request
        return bool(worker.skips(str(step), record, error, place))

    return skip

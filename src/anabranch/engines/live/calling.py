"""`map_async` in a live job. One worker queues the records, and effects wait for their calls.

The calls run on the host's event loop. An effect starts a group of them, and waits only briefly.
One more effect waits for all the groups that take longer, so a slow service keeps only one of the
host's threads from other jobs.
"""

import functools
import pickle
from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from anabranch.base.chunks import send_in_pieces
from anabranch.base.errors import MessageTooLargeError
from anabranch.base.text import shown_record
from anabranch.connectors.diverting import diverted_entry
from anabranch.flows.context import Batch, Context
from anabranch.flows.operation import Operation
from anabranch.flows.runtime import skipping
from anabranch.flows.runtime.supply import JobCode, attempt_of, supply_name
from anabranch.flows.strategy import Single
from anabranch.streams import plan
from anabranch.streams.tasks.context import FailedCall
from anabranch.vats import verbs
from anabranch.vats.containers import Dict, List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import MAX_MESSAGE, thread
from anabranch.vats.supplies import supplied

_GROUPS = 6
"""How many groups of calls one step has under way. Later ones go on behind a slow call."""
_LEAST_GROUP = 64
_GROUP_BYTES = MAX_MESSAGE // 16
_FIRST_WAIT, _LATER_WAIT = 0.1, 0.5
_POSITION = "_anabranch_position"
"""An attribute of a call's error: the numbers of its group, its piece and its record."""

Piece = tuple[bytes, int, Ref[Any]]
"""Pickled records, their number, and the resolver of their results."""


class PieceOutcome(NamedTuple):
    results: list[Any]
    diverted: list[dict[str, Any]]


Pieces = dict[int, list[bytes]]
"""The pickled records of some groups, by their numbers."""
Finished = tuple[dict[int, list[PieceOutcome]], str | None]
"""The outcomes of the groups that are done, and why others are waiting for the service."""


class Queued(Single):
    """Its one worker has a `CallQueue`, so `concurrency` holds for the whole job."""

    requires = ("resume",)

    def process(self, ctx: Context, batch: Batch, queue: Any, role: str) -> Any:
        worker = thread.scope.root
        queue = queue or CallQueue(worker.job, worker.node)
        size = ctx.operation.group_size
        for start in range(0, len(batch), size):
            for promise in send_in_pieces(batch[start : start + size], queue.add):
                ctx.then(promise, None)
        queue.start_groups()
        return queue


class MapAsync(Operation):
    strategy = Queued()
    shape = "map_async"

    def __init__(self, step: plan.MapAsyncStep) -> None:
        self._step, self.group_size = step, max(step.concurrency, _LEAST_GROUP)
        self.outputs = ("out", *([step.on_error.id] if step.on_error else []))  # type: ignore[misc]
        self._start()

    def _start(self) -> None:
        from anabranch.streams.tasks.async_calls import AsyncCalls  # asyncio is slow to import

        self._calls = AsyncCalls(self._step, waits_out_outages=True)
        self._groups: dict[int, tuple[list[list[Any]], Future[list[Any]]]] = {}
        """In a host: the records of each group that is under way, and their results."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": None, "_groups": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def resume(self, payload: None, outcome: PieceOutcome, ctx: Context) -> None:
        ctx.emit_all(outcome.results, "out")
        if outcome.diverted and self._step.on_error is None:
            raise Undo("map_async has records to divert. Put its on_error= back")
        for entry in outcome.diverted:
            assert self._step.on_error is not None
            ctx.emit(entry, self._step.on_error.id)

    def await_groups(self, groups: Pieces, seconds: float) -> Finished:
        """In an effect: begin those that have not begun, and wait until one is done."""
        for number, pieces in groups.items():
            if number not in self._groups:
                batches = list(map(pickle.loads, pieces))
                records = [self.bare(x) for batch in batches for x in batch]
                self._groups[number] = batches, self._calls.submit(records)
        wait([self._groups[number][1] for number in groups], seconds, FIRST_COMPLETED)
        outcomes = {}
        for number in groups:
            if self._groups[number][1].done():
                batches, future = self._groups.pop(number)
                results = iter(future.result())
                outcomes[number] = [
                    self._outcome(batch, results, (number, piece))
                    for piece, batch in enumerate(batches)
                ]
        return outcomes, self._calls.outage

    def bare(self, record: Any) -> Any:
        return record[2] if self._step.timed else record

    def _outcome(self, batch: list[Any], results: Any, piece: tuple[int, int]) -> PieceOutcome:
        step, outcome = self._step, PieceOutcome([], [])
        for index, (given, result) in enumerate(zip(batch, results, strict=False)):
            if type(result) is not FailedCall:
                outcome.results.append((*given[:2], result) if step.timed else result)
            elif step.on_error is not None:
                outcome.diverted.append(diverted_entry(step.label, result.error, result.record))
            else:
                result.error.add_note(
                    f"In the step {step.label}\n  record: {shown_record(result.record)}"
                )
                vars(result.error)[_POSITION] = (*piece, index)
                raise result.error
        return outcome


class CallQueue:
    def __init__(self, job: str, node: str) -> None:
        self._job, self._node, self._count = job, node, 0
        self._waiting: List[Piece] = List()
        self._running: Dict[int, tuple[Piece, ...]] = Dict()
        self._slow: list[int] = []
        """The running groups that no effect is waiting for."""
        self._is_watching = False
        """Whether an effect is waiting for slow groups."""

    def add(self, records: list[Any]) -> Promise[PieceOutcome]:
        data = thread.scope.pack(records, "A batch of map_async", "records")
        if len(records) > 1 and len(data) > _GROUP_BYTES:
            raise MessageTooLargeError("The results need room too.")
        thread.scope.root.counters.add(self._node, "sent", len(records))
        promise, resolver = verbs.promise()
        self._waiting.append((data, len(records), resolver))
        return promise

    def start_groups(self) -> None:
        """Small pieces share an effect, so that few effects still make many calls at once."""
        operation = _operation(self._job, self._node)
        most = operation.group_size if operation else 0
        while len(self._waiting) and len(self._running) < _GROUPS:
            count = records = size = 0
            for data, length, _ in self._waiting:
                records, size = records + length, size + len(data)
                if count and (records > 2 * most or size > _GROUP_BYTES):
                    break
                count += 1
            self._count += 1
            self._running[self._count] = tuple(self._waiting[:count])
            del self._waiting[:count]
            self._ask([self._count], is_slow=False)

    def _ask(self, numbers: list[int], *, is_slow: bool) -> None:
        groups = {number: [data for data, _, _ in self._running[number]] for number in numbers}
        seconds = _LATER_WAIT if is_slow else _FIRST_WAIT
        answer = verbs.effect(await_calls, self._job, self._node, groups, seconds, retries=0)
        verbs.when(
            answer,
            functools.partial(self._answered, numbers, is_slow),
            functools.partial(self._failed, numbers, is_slow, attempt_of(self._job)),
        )

    def _answered(self, numbers: list[int], was_slow: bool, answer: Finished) -> None:
        outcomes, outage = answer
        counters = thread.scope.root.counters
        counters.note_trouble(self._job, self._node, outage)
        if min(self._running) in outcomes:
            counters.asked_at.pop(self._node, None)
        elif min(self._running) in numbers:  # the status says so if the oldest takes too long
            counters.asked_at.setdefault(self._node, verbs.now())
        for number, own in outcomes.items():
            for (_, count, resolver), outcome in zip(self._running.pop(number), own, strict=True):
                counters.add(self._node, "processed", count)
                resolver.resolve(outcome)
        self._slow = sorted([*self._slow, *(n for n in numbers if n not in outcomes)])
        self._is_watching &= not was_slow
        if self._slow and not self._is_watching:
            self._ask(self._slow, is_slow=True)
            self._slow, self._is_watching = [], True
        self.start_groups()

    def _failed(
        self, numbers: list[int], was_slow: bool, attempt: Hashable, error: Exception
    ) -> None:
        """Pause until the job is retried or deployed again, and then make the calls again."""
        if attempt == attempt_of(self._job):
            raise Undo(f"the job {self._job!r} met an error") from error
        if (position := vars(error).get(_POSITION)) and skipping.error_to_skip():
            self._skip(position, error)
        self._ask(numbers, is_slow=was_slow)

    def _skip(self, position: tuple[int, int, int], error: Exception) -> None:
        group, piece, index = position
        pieces, worker = list(self._running[group]), thread.scope.root
        data, count, resolver = pieces[piece]
        records, operation = thread.scope.loads(data), _operation(self._job, self._node)
        record = records.pop(index)
        if operation and worker.skips(self._node, operation.bare(record), error, None):
            pieces[piece] = thread.scope.dumps(records), count - 1, resolver
            self._running[group] = tuple(pieces)
            worker.counters.add(self._node, "processed", 1)


def await_calls(job: str, node: str, groups: Pieces, seconds: float) -> Finished:
    if operation := _operation(job, node):
        return operation.await_groups(groups, seconds)
    return {n: [PieceOutcome([], []) for _ in pieces] for n, pieces in groups.items()}, None


def _operation(job: str, node: str) -> MapAsync | None:
    """Give None if the node was dropped."""
    supply: JobCode = supplied(supply_name(job))
    return supply.nodes[node].spec.operation if node in supply.nodes else None

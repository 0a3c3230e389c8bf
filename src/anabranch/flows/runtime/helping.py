"""Let other hosts parse a reader's text and run its first steps, with the results unchanged.

A helper has no state. It runs a turn on a copy of what the reader would go by, and instead of
sending anything it answers with the messages and the encoded records, as bytes. The reader passes
those on in the order of the file. If the copy proves to have been out of date, or anything else
went wrong, the reader runs those lines itself. So order, late records and errors are as ever.
"""

import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

from anabranch.base import stored
from anabranch.connectors.following import TrackRecords
from anabranch.flows.context import Worker
from anabranch.flows.runtime.entering import enter
from anabranch.flows.runtime.outbox import Sender
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode, Routes, reading_name, supply_name
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.waiting import Pickles
from anabranch.flows.runtime.watermarks import Times
from anabranch.flows.status.counters import Counters, NodeCounts
from anabranch.flows.timing import NEVER
from anabranch.vats.core.outcomes import Fatal
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_LONGEST_TURN = 0.5


class Request(NamedTuple):
    node: str
    reader: Worker
    deployment: int
    settings: bytes
    """The reader's `ctx.local` for each node, and its sinks' memos. They must not change."""
    ceilings: dict[str, tuple[int, float]]
    newest: Times
    late: NodeCounts
    """How many late records it has counted, which says whether to warn of more."""
    routes: Routes


class Prepared(NamedTuple):
    request: Request
    records: int
    seconds: float
    size: int
    messages: list[tuple[Any, ...]]
    """The arguments of each for `Turn.post`."""
    encoded: list[tuple[str, bytes, int]]
    counters: Counters
    times: Times
    lowest: Times


def request_of(reader: WorkerState, deployment: int, pieces: list[TrackRecords]) -> Request:
    origins = {(reader.identity.number, piece.track) for piece in pieces}
    stampers = supplied(supply_name(reader.job)).nodes[reader.node].spec.timings
    marks = ((node, origin) for node in stampers for origin in origins)
    newest = {mark: reader.newest[mark] for mark in marks if mark in reader.newest}
    late = {key: count for key, count in reader.counters.counts.items() if key[1] == "late"}
    settings, ceilings = _settings(reader), dict(reader.ceilings)
    known = settings, ceilings, newest, late, dict(reader.routes)
    return Request(reader.node, reader.identity, deployment, *known)


def still_holds(prepared: Prepared, reader: WorkerState, supply: JobCode) -> bool:
    """Would the reader, as it is now, have done the same?"""
    request, lowest = prepared.request, prepared.lowest
    if request.deployment != supply.number or not _has_settings(reader, request.settings):
        return False
    if request.routes != dict(reader.routes):
        return False
    for mark, time in lowest.items():
        if (
            time
            < reader.newest.get(mark, NEVER) - supply.nodes[mark[0]].spec.operation.timing.lateness
        ):
            return False
    ceiling = max((watermark for _, watermark in reader.ceilings.values()), default=NEVER)
    return request.ceilings == reader.ceilings or min(lowest.values(), default=ceiling) >= ceiling


def pass_on(prepared: Prepared, turn: Turn) -> None:
    reader, before = turn.worker, len(turn.promises)
    for message in prepared.messages:
        turn.post(*message)
    for entry in prepared.encoded:
        turn.append(*entry)
    turn.count_in_flight(reader.node, prepared.size, turn.promises[before:])
    reader.counters.take_over(prepared.counters)
    for mark, time in prepared.times.items():
        reader.newest[mark] = max(reader.newest.get(mark, NEVER), time)
        turn.times[mark] = max(turn.times.get(mark, NEVER), time)


def _settings(worker: WorkerState) -> bytes:
    local = {node: own for node, own in worker.local.items() if own[1]}
    return stored.dumps((sorted(local.items()), sorted(worker.memos().items())))


def _has_settings(worker: WorkerState, settings: bytes) -> bool:
    own = _settings(worker)
    return own == settings or bool(pickle.loads(own) == pickle.loads(settings))


class Helper:
    """A vat."""

    def __init__(self, job: str) -> None:
        self._job = job

    def prepare(self, request: Request, pieces: list[TrackRecords]) -> Prepared | None:
        """Give None if the reader must do it."""
        try:
            return None if thread.scope.host.is_suspect else self._prepare(request, pieces)
        except (Fatal, KeyboardInterrupt):
            raise
        except BaseException:  # the reader will meet it too, and can pause
            return None

    def _prepare(self, request: Request, pieces: list[TrackRecords]) -> Prepared | None:
        supply: JobCode = supplied(supply_name(self._job)).routed(request.routes)
        source = supplied(reading_name(self._job, request.reader.number)).source
        copy, ticks = self._copy_of_reader(request), thread.scope.host.clock.ticks
        turn, start, count = _HelperTurn(copy, supply), ticks(), 0
        if supply.number != request.deployment:
            return None
        for piece in pieces:
            turn.origin = request.reader.number, piece.track
            count += enter(turn, supply.nodes[request.node], source, piece.batches)
        turn.send_rest()
        if not _has_settings(copy, request.settings):
            return None
        for key, earlier in request.late.items():
            copy.counters.add(*key, -earlier)
        outputs = turn.messages, turn.encoded, copy.counters, turn.times, turn.lowest
        return Prepared(request, count, ticks() - start, turn.size, *outputs)

    def _copy_of_reader(self, request: Request) -> WorkerState:
        copy = WorkerState(self._job, request.node, request.reader)
        local, memos = pickle.loads(request.settings)
        copy.local, copy.ceilings = dict(local), request.ceilings
        copy.newest.update(request.newest)
        copy.counters.counts.update(request.late)
        for sink, (shape, memo) in memos:
            outbox = copy.outbox(sink)
            outbox.shape, outbox.memo = shape, memo
        return copy


class _CannotHelpError(Exception):
    pass


class _HelperTurn(Turn):
    """It keeps what a turn would send."""

    lowest: Times

    def __init__(self, worker: WorkerState, supply: JobCode) -> None:
        super().__init__(worker, supply)
        self.messages: list[tuple[Any, ...]] = []
        self.encoded: list[tuple[str, bytes, int]] = []
        self.lowest, self.size = {}, 0
        self._ends_at = self._ticks() + _LONGEST_TURN

    def post(
        self, node: str, worker: int, port: str | None, data: Pickles, origin: Hashable, count: int
    ) -> None:
        self.messages.append((node, worker, port, data, origin, count))
        self._note_bytes(sum(map(len, data)))

    def append(self, sink: str, data: bytes, count: int) -> None:
        self.encoded.append((sink, data, count))
        self._note_bytes(len(data))

    def hand_over(self, sink: str, sender: Sender, records: list[Any]) -> None:
        raise _CannotHelpError

    def count_in_flight(self, address: str, size: int, promises: list[Promise[Any]]) -> None:
        """The reader does that."""

    def _put_off(
        self, node: DeployedNode, hook: str, port: str | None, records: list[Any], *, first: bool
    ) -> bool:
        raise _CannotHelpError

    def _note_bytes(self, size: int) -> None:
        self.size += size
        self._bytes_written += size
        if self.size > self._limits.step_bytes:
            raise _CannotHelpError

"""What a reader does with the records that it has read.

It passes them on, learns when all that they caused is done, and then reports how far their times
have come. `reader.py` decides when and how to read.
"""

import functools
import logging
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from anabranch.connectors.following import PollResult, Positions
from anabranch.flows.context import Worker
from anabranch.flows.runtime import helping
from anabranch.flows.runtime.entering import enter
from anabranch.flows.runtime.helping import Prepared
from anabranch.flows.runtime.read_ahead import ReadAhead
from anabranch.flows.runtime.supply import DeployedNode, ReaderInput, reading_name
from anabranch.flows.runtime.throttle import Throttle
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.watermarks import ReaderTimes, TimeReport, Times, times_in
from anabranch.flows.runtime.worker import WorkerVat
from anabranch.vats import verbs
from anabranch.vats.containers import Dict, Set
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_WARNINGS_AT_ONCE = 20


class ReadTurn(NamedTuple):
    """One turn's reading."""

    number: int
    at: float
    records: int
    new: list[Hashable]
    behind: list[Hashable] | None
    """None if that is not known."""
    gone: list[Hashable]
    read: Sequence[Hashable] = ()
    """The tracks that gave records."""


class ReaderBase(WorkerVat):
    _ahead: ReadAhead | None = None
    """None unless other hosts may help it."""
    _catching_up: tuple[int, Ref[Any]] | None = None
    """A turn's number, and the resolver to call when that and those before it are done."""

    def __init__(self, job: str, node: str, identity: Worker, positions: Positions | None) -> None:
        super().__init__(job, node, identity, None)
        self._positions: Dict[Hashable, Any] = Dict(positions or {})
        self._throttle, self._progress = Throttle(), ReaderTimes()
        self._total = self._turns_started = self._turns_done = 0
        self._early: dict[int, tuple[ReadTurn, Times]] = {}
        """Turns that finished before an earlier one."""
        self._ended = False
        self._resolver: Ref[Any] | None = None
        self._loaded: Ref[Any] | None = None
        self._loading: set[Hashable] | None = None
        self._reported: dict[str, TimeReport] = {}
        self._reporting_since: float | None = None

    def catch_up(self) -> Promise[Any] | None:
        if self._turns_done == self._turns_started:
            return None
        done, resolver = verbs.promise()
        self._catching_up = self._turns_started, resolver
        return done

    def _go_on(self) -> None:
        """Read more, if there is room."""
        raise NotImplementedError

    def _pass_on(self, all_polled: Any, prepared: Prepared | None = None) -> None:
        """Pass records on, and note when all that they caused is done."""
        before, at, new, gone = self._total, verbs.now(), list[Hashable](), list[Hashable]()
        read: dict[Hashable, None] = {}
        behind: Any = None

        def work(turn: Turn, node: DeployedNode) -> None:
            nonlocal behind
            if prepared is not None:
                helping.pass_on(prepared, turn)
                self._total += prepared.records
            for polled in all_polled:
                if isinstance(polled, Exception):
                    raise polled
                for track, position, batches, last in polled.pieces:
                    turn.origin = self.identity.number, track
                    new.extend([track] * (track not in self._positions))
                    if prepared is None:
                        self._total += enter(turn, node, self._reading().source, batches)
                    if batches and node.spec.timings:
                        read[track] = None
                    self._positions[track] = position
                    gone.extend([track] * last)
                    if last and position is None:
                        del self._positions[track]
                self._warn(polled)
                behind = None if polled.behind is None or polled.trouble else list(polled.behind)
                self._ended |= polled.ended or turn.satisfied

        done = self._take_turn(work)
        self.counters.note_lag(self.node, at, is_behind=bool(behind) and not self._ended)
        self._turns_started += 1
        self._throttle.in_flight += (count := self._total - before)
        self.suspect_records = max(0, self.suspect_records - count)
        if self._ahead is not None:
            seconds = prepared.seconds if prepared else verbs.now() - at
            self._ahead.note_speed(count, seconds, was_shared=prepared is not None)
        read_turn = ReadTurn(self._turns_started, at, count, new, behind, gone, list(read))
        if done is None:
            self._turn_done(read_turn, None, False)
        else:
            verbs.when(done, functools.partial(self._turn_done, read_turn))

    def _warn(self, polled: PollResult) -> None:
        if polled.gaps:
            self.counters.add(self.node, "gaps", len(polled.gaps))
        for texts in (polled.gaps, polled.warnings):
            for number, text in enumerate(texts[:_WARNINGS_AT_ONCE], 1):
                if number == _WARNINGS_AT_ONCE < len(texts):
                    text += f" There are {len(texts) - number:,} more of these."
                thread.scope.notify(logging.WARNING, f"In the job {self.job!r}: {text}")

    def _turn_done(self, read_turn: ReadTurn, answer: Any, go_on: bool = True) -> None:
        self._throttle.finished(read_turn.records, verbs.now() - read_turn.at)
        # A record right at the watermark makes its node emit at once. Those times have no track.
        stamped = sorted(times_in(answer).items(), key=itemgetter(1))  # so that the newest stays
        times = {(node, at[1]): time for (node, at), time in stamped if at is not None}
        self._early[read_turn.number] = read_turn, times
        timings = self._node().spec.timings if self.node in self._supply().nodes else {}
        while self._turns_done + 1 in self._early:
            self._turns_done += 1
            read_turn, times = self._early.pop(self._turns_done)
            if timings:
                if read_turn.behind is None:
                    self._progress.begin(read_turn.new, read_turn.at)
                read = set(read_turn.read)
                # A track that was read is busy only for the nodes that its records reached.
                busy = [*read_turn.new, *(t for t in read_turn.behind or () if t not in read)]
                self._progress.note(timings, times, busy, read_turn.gone, read_turn.at)
            if read_turn.behind is not None:
                if self._loading is None:
                    self._loading = Set(read_turn.behind)
                else:
                    self._loading.difference_update(set(self._loading).difference(read_turn.behind))
        if self._catching_up is not None and self._turns_done >= self._catching_up[0]:
            self._catching_up[1].resolve()
            self._catching_up = None
        if self._loaded is not None and self._loading == set():
            self._loaded.resolve(self._total)
            self._loaded = None
        self._report()
        if go_on:
            self._go_on()

    def _report(self, final: bool = False) -> None:
        supply, known = self._supply(), self._loading is not None or (final and self._ended)
        if not known or self.node not in supply.nodes or (self._reporting_since and not final):
            return
        spec, ended = self._node().spec, self._ended and self._turns_started == self._turns_done
        reports = {
            node: self._progress.report(node, timing, spec.label, ended)
            for node, timing in spec.timings.items()
        }
        if reports != self._reported:
            self._reported, self._reporting_since = reports, verbs.now()
            verbs.when(
                supply.controller.report(self.identity.number, reports), self._report_answered
            )

    def _report_answered(self, result: object) -> None:
        self._reporting_since = None
        if self._resolver is not None:
            self._report()
            self._go_on()

    def _node(self) -> DeployedNode:
        return self._supply().nodes[self.node]

    def _reading(self) -> ReaderInput:
        reading: ReaderInput = supplied(reading_name(self.job, self.identity.number))
        return reading

"""The vat that reads a source. Its positions are committed with what the records caused.

Records reach it in one of three ways: it *scans* them in its own turns, it *polls* for them in
effects, or the client *pushes* them.
"""

import functools
import itertools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from anabranch.base import retrying
from anabranch.base.errors import MessageTooLargeError, ReadError
from anabranch.connectors.cursor import Scan
from anabranch.connectors.following import PollResult, Positions
from anabranch.connectors.items import Items
from anabranch.connectors.source import SourceBatch, joined, sliced
from anabranch.flows.context import Worker
from anabranch.flows.runtime import fetching
from anabranch.flows.runtime.supply import DeployedNode, ReaderInput, reading_name
from anabranch.flows.runtime.throttle import Throttle
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.watermarks import ReaderTimes, TimeReport, Times, times_in
from anabranch.flows.runtime.worker import WorkerVat
from anabranch.vats import verbs
from anabranch.vats.containers import Dict, Set
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_READING_SECONDS = 0.02
_REST_SECONDS = 0.25
_WARNINGS_AT_ONCE = 20
_MARKING_SECONDS = 0.5
"""Reading waits for a watermark that takes longer, or what it closes could pile up."""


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


class ReaderVat(WorkerVat):
    _scanned_tracks = (0, 0)
    """A deployment's number, and how many of its tracks this run has read to their ends. The scan
    itself is not saved, and would otherwise begin anew each time that the vat is loaded."""

    def __init__(self, job: str, node: str, identity: Worker, positions: Positions | None) -> None:
        super().__init__(job, node, identity, None)
        self._positions: Dict[Hashable, Any] = Dict(positions or {})
        self._throttle, self._progress = Throttle(), ReaderTimes()
        self._total = self._turns_started = self._turns_done = self._fetches = 0
        self._early: dict[int, tuple[ReadTurn, Times]] = {}
        """Turns that finished before an earlier one."""
        self._halted = self._ended = self._asked = self._following = False
        self._resolver: Ref[Any] | None = None
        self._pusher: tuple[int, Ref[Any]] | None = None
        self._loaded: Ref[Any] | None = None
        self._loading: set[Hashable] | None = None
        self._reported: dict[str, TimeReport] = {}
        self._reporting_since: float | None = None
        self._scan: tuple[ReaderInput, Scan] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scan": None}

    def read(self) -> Promise[int | None]:
        """Answer when nothing is in flight: with the count of records, or None if it was halted."""
        self._halted = self._ended = self._following = False
        self._scan, self._loading, self._reported = None, None, {}
        self._scanned_tracks = (0, 0)
        self._throttle.begin(self._node().spec.least_in_flight)
        if self._node().spec.timings:
            tracks = [*self._positions, *(name for name, _ in self._reading().tracks)]
            self._progress.begin(tracks, verbs.now())
        done, self._resolver = verbs.promise()
        self._go_on()
        return done

    def loaded(self) -> Promise[int | None]:
        """Right after `read`: answer once each track has caught up, or with None if halted."""
        done, self._loaded = verbs.promise()
        return done

    def halt(self) -> None:
        self._halted = True
        self._go_on()

    def end(self) -> None:
        """No more records are wanted."""
        self._ended = True
        self._go_on()

    # The three ways

    def pull(self) -> None:
        self._asked = False
        if not (self._halted or self._ended):
            self._pass_on(self._scanned())
        self._go_on()

    def offer(self, deployment: int, polled: PollResult | Exception | None) -> Promise[Any] | None:
        """Answer when more is wanted, with how much and the positions, which show whether the
        polled was taken. A client of an earlier deployment gets None."""
        if deployment != self._supply().number:
            return None
        if polled is not None and not (self._halted or self._ended):
            self._pass_on([polled])
        if self._pusher:
            self._pusher[1].resolve()
        wanted, resolver = verbs.promise()
        self._pusher = deployment, resolver
        self._go_on()
        return wanted

    def _fetch(self, count: int) -> None:
        self._fetches += 1
        self.counters.asked_at[self.node] = verbs.now()
        positions = None if self._following else dict(self._positions)
        polled = verbs.effect(fetching.fetch, *self._address(), positions, count, retries=0)
        then = functools.partial(self._fetched, self._supply().number, verbs.now(), count)
        verbs.when(polled, then, then)

    def _fetched(self, deployment: int, since: float, count: int, polled: Any) -> None:
        self.counters.asked_at.pop(self.node, None)
        current = deployment == self._supply().number and not self._ended
        self._following = current and isinstance(polled, PollResult) and polled.behind is not None
        rest = 0.0
        if isinstance(polled, MessageTooLargeError) and count > 1:
            self._fetch(count // 2)
            return
        if current and polled is not None:
            self._pass_on([polled])
            self.counters.note_trouble(self.job, self.node, polled.trouble)
            if not (polled.pieces or polled.ended):  # it should have waited
                pause = _REST_SECONDS if self._following else retrying.CONNECTOR.first
                rest = since + pause - verbs.now()
        if rest > _REST_SECONDS / 2 and not (self._halted or (self._following and polled.behind)):
            verbs.after(rest, self._rested)
        else:
            self._rested()

    def _rested(self) -> None:
        self._asked = False
        self._go_on()

    def _scanned(self) -> Any:
        """With a wide window, several batches share the cost of a turn and of its promise."""
        reading, spec = self._reading(), self._node().spec
        deployment = self._supply().number
        if self._scan is None or self._scan[0] is not reading:
            done = self._scanned_tracks[1] if self._scanned_tracks[0] == deployment else 0
            self._scan = reading, Scan(reading.source, reading.tracks[done:], self._positions)
        scan = self._scan[1]
        until, size = verbs.now() + _READING_SECONDS, spec.batch_size
        for _ in range(max(1, self._throttle.share(size, 16) // size)):
            yield scan.read(self._wanted(size), lambda: verbs.now() > until)
            self._scanned_tracks = deployment, len(reading.tracks) - scan.tracks_left
            if self._ended or verbs.now() > until:
                return

    # Passing records on

    def _go_on(self) -> None:
        if self._resolver is None:
            return
        if self._halted or self._ended:
            if not self._asked and self._turns_started == self._turns_done:
                self._close()
            return
        marking = verbs.now() - (self._reporting_since or verbs.now())
        if self._asked or not self._throttle.is_open or marking > _MARKING_SECONDS:
            return
        read_mode, most = self._reading().read_mode, 8 * self._node().spec.batch_size
        if read_mode == "pushed":
            if self._pusher and self._pusher[0] == self._supply().number:
                self._pusher[1].resolve((self._wanted(most), dict(self._positions)))
                self._pusher = None
            return
        self._asked = True
        if read_mode == "polled":
            self._fetch(self._wanted(most))
        else:
            verbs.export(self).pull()

    def _wanted(self, most: int) -> int:
        spec = self._node().spec
        return -(-min(most, self._throttle.share(spec.batch_size, 4)) // spec.unit) * spec.unit

    def _close(self) -> None:
        total = self._total if self._ended else None
        self.counters.note_trouble(self.job, self.node, None)
        self._report(final=True)
        if self._following:
            self._fetches, self._following = self._fetches + 1, False
            verbs.effect(fetching.close_follower, *self._address(), retries=0)
        for resolver in filter(None, (self._loaded, self._resolver)):
            resolver.resolve(total)
        self._loaded = self._resolver = self._scan = None

    def _pass_on(self, all_polled: Any) -> None:
        """Pass records on, and note when all that they caused is done."""
        before, at, new, gone = self._total, verbs.now(), list[Hashable](), list[Hashable]()
        read: dict[Hashable, None] = {}
        behind: Any = None

        def work(turn: Turn, node: DeployedNode) -> None:
            nonlocal behind
            for polled in all_polled:
                if isinstance(polled, Exception):
                    raise polled
                for track, position, batches, last in polled.pieces:
                    turn.origin = self.identity.number, track
                    new.extend([track] * (track not in self._positions))
                    self._deliver(turn, node, batches)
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
        self._turns_started += 1
        self._throttle.in_flight += (count := self._total - before)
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

    def _deliver(self, turn: Turn, node: DeployedNode, batches: Any) -> None:
        size = -(-node.spec.batch_size // node.spec.unit) * node.spec.unit
        for unreadable, run in itertools.groupby(batches, lambda b: isinstance(b, ReadError)):
            if turn.satisfied:
                return
            if unreadable:
                errors: list[Any] = list(run)
                if "unreadable" not in node.spec.links:
                    raise errors[0]
                self._total += len(errors)
                turn.forward(node, "unreadable", errors)
                continue
            whole = joined(list(run))
            for start in range(0, len(whole.records), size):
                self._deliver_batch(turn, node, sliced(whole, start, size))

    def _deliver_batch(self, turn: Turn, node: DeployedNode, batch: SourceBatch) -> None:
        records = batch.records
        # Items are read again after an undone turn, so an operation must not change the originals.
        if isinstance(self._reading().source, Items) and any(map(is_mutable, records)):
            records = list(thread.scope.copy(records))
        self._total += len(records)
        turn.read = SourceBatch(records, batch.locate)
        try:
            turn.deliver(node, "in", records)
        except Exception as error:
            culprits = list(map(id, turn.culprit or ()))
            index = next((n for n, record in enumerate(records) if id(record) in culprits), None)
            if index is not None and (place := batch.locate(index)):
                error.add_note(f"  from: {place}")
            raise

    def _turn_done(self, read_turn: ReadTurn, answer: Any, go_on: bool = True) -> None:
        self._throttle.finished(read_turn.records, verbs.now() - read_turn.at)
        times = {(node, at[1]): t for (node, at), t in times_in(answer).items()}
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

    def _address(self) -> tuple[str, int, int]:
        return self.job, self.identity.number, self._fetches

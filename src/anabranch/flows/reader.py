"""The vat that reads a source. Its positions are committed with what the records caused.

Records reach it in one of three ways: it *scans* them in its own turns, it *polls* for them in
effects, or the client *pushes* them.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from anabranch.base.errors import MessageTooLargeError, ReadError
from anabranch.connectors.cursor import Scan
from anabranch.connectors.following import News
from anabranch.connectors.items import Items
from anabranch.connectors.source import Batch, joined, sliced
from anabranch.flows import fetching
from anabranch.flows.strategy import Worker
from anabranch.flows.supply import Deployed, Reading, reading_name
from anabranch.flows.throttle import Throttle
from anabranch.flows.turn import Turn
from anabranch.flows.watermarks import Progress, Report, Times, times_in
from anabranch.flows.worker import WorkerVat
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_READING_SECONDS = 0.02
_RETRY_SECONDS, _REST_SECONDS = 1.0, 0.25
_MARKING_SECONDS = 0.5
"""Reading waits for a watermark that takes longer, or what it closes could pile up."""


class Flight(NamedTuple):
    """One turn's reading."""

    number: int
    at: float
    records: int
    new: list[Hashable]
    behind: list[Hashable] | None
    """None if that is not known."""
    gone: list[Hashable]


class ReaderVat(WorkerVat):
    def __init__(self, job: str, node: str, identity: Worker, state: None) -> None:
        super().__init__(job, node, identity, state)
        self._positions: Dict[Hashable, Any] = Dict()
        self._throttle, self._progress = Throttle(), Progress()
        self._total = self._flights = self._landings = self._fetches = 0
        self._early: dict[int, tuple[Flight, Times]] = {}
        """Flights that landed before an earlier one."""
        self._halted = self._ended = self._asked = self._following = False
        self._resolver: Ref[Any] | None = None
        self._pusher: tuple[int, Ref[Any]] | None = None
        self._loaded: Ref[Any] | None = None
        self._loading: set[Hashable] | None = None
        self._reported: dict[str, Report] = {}
        self._reporting_since: float | None = None
        self._scan: tuple[Reading, Scan] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scan": None}

    def read(self) -> Promise[int | None]:
        """Answer when nothing is in flight: with the count of records, or None if it was halted."""
        self._halted = self._ended = self._following = False
        self._scan, self._loading, self._reported = None, None, {}
        self._throttle.begin()
        if self._node().step.timings:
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
            self._fly(self._scanned())
        self._go_on()

    def offer(self, deployment: int, news: News | Exception | None) -> Promise[Any] | None:
        """Answer when more is wanted, with how much and the positions, which show whether the
        news was taken. A client of an earlier deployment gets None."""
        if deployment != self._supply().number:
            return None
        if news is not None and not (self._halted or self._ended):
            self._fly([news])
        if self._pusher:
            self._pusher[1].resolve()
        wanted, resolver = verbs.promise()
        self._pusher = deployment, resolver
        self._go_on()
        return wanted

    def _fetch(self, count: int) -> None:
        self._fetches += 1
        self.tally.asked_at[self.node] = verbs.now()
        positions = None if self._following else dict(self._positions)
        news = verbs.effect(fetching.fetch, *self._address(), positions, count, retries=0)
        then = functools.partial(self._fetched, self._supply().number, verbs.now(), count)
        verbs.when(news, then, then)

    def _fetched(self, deployment: int, since: float, count: int, news: Any) -> None:
        self.tally.asked_at.pop(self.node, None)
        current = deployment == self._supply().number and not self._ended
        self._following = current and isinstance(news, News) and news.behind is not None
        rest = 0.0
        if isinstance(news, MessageTooLargeError) and count > 1:
            self._fetch(count // 2)
            return
        if current and news is not None:
            self._fly([news])
            self.note_trouble(self.node, news.trouble)
            if not (news.pieces or news.ended):  # it should have waited
                rest = since + (_REST_SECONDS if self._following else _RETRY_SECONDS) - verbs.now()
        if rest > _REST_SECONDS / 2 and not (self._halted or (self._following and news.behind)):
            verbs.after(rest, self._rested)
        else:
            self._rested()

    def _rested(self) -> None:
        self._asked = False
        self._go_on()

    def _scanned(self) -> Any:
        """With a wide window, several batches share the cost of a turn and of its promise."""
        reading, step = self._reading(), self._node().step
        if self._scan is None or self._scan[0] is not reading:
            self._scan = reading, Scan(reading.source, reading.tracks, self._positions)
        until, size = verbs.now() + _READING_SECONDS, step.batch_size
        for _ in range(max(1, self._throttle.share(size, 16) // size)):
            yield self._scan[1].read(self._wanted(size), lambda: verbs.now() > until)
            if self._ended or verbs.now() > until:
                return

    # Flights

    def _go_on(self) -> None:
        if self._resolver is None:
            return
        if self._halted or self._ended:
            if not self._asked and self._flights == self._landings:
                self._close()
            return
        marking = verbs.now() - (self._reporting_since or verbs.now())
        if self._asked or not self._throttle.is_open or marking > _MARKING_SECONDS:
            return
        way, most = self._reading().way, 8 * self._node().step.batch_size
        if way == "pushed":
            if self._pusher and self._pusher[0] == self._supply().number:
                self._pusher[1].resolve((self._wanted(most), dict(self._positions)))
                self._pusher = None
            return
        self._asked = True
        if way == "polled":
            self._fetch(self._wanted(most))
        else:
            verbs.export(self).pull()

    def _wanted(self, most: int) -> int:
        step = self._node().step
        return -(-min(most, self._throttle.share(step.batch_size, 4)) // step.unit) * step.unit

    def _close(self) -> None:
        total = self._total if self._ended else None
        self.note_trouble(self.node, None)
        self._report(final=True)
        if self._following:
            self._fetches, self._following = self._fetches + 1, False
            verbs.effect(fetching.hang_up, *self._address(), retries=0)
        for resolver in filter(None, (self._loaded, self._resolver)):
            resolver.resolve(total)
        self._loaded = self._resolver = self._scan = None

    def _fly(self, all_news: Any) -> None:
        """Pass records on, and note when all that they caused is done."""
        before, at, new, gone = self._total, verbs.now(), list[Hashable](), list[Hashable]()
        behind: Any = None

        def work(turn: Turn, node: Deployed) -> None:
            nonlocal behind
            for news in all_news:
                if isinstance(news, Exception):
                    raise news
                for track, position, batches, last in news.pieces:
                    turn.origin = self.identity.number, track
                    new.extend([track] * (track not in self._positions))
                    self._deliver(turn, node, batches)
                    self._positions[track] = position
                    gone.extend([track] * last)
                    if last and position is None:
                        del self._positions[track]
                behind = None if news.behind is None or news.trouble else list(news.behind)
                self._ended |= news.ended or turn.satisfied

        done = self._take_turn(work)
        self._flights += 1
        self._throttle.flying += (count := self._total - before)
        flight = Flight(self._flights, at, count, new, behind, gone)
        if done is None:
            self._landed(flight, None, False)
        else:
            verbs.when(done, functools.partial(self._landed, flight))

    def _deliver(self, turn: Turn, node: Deployed, batches: Any) -> None:
        size = -(-node.step.batch_size // node.step.unit) * node.step.unit
        for unreadable, run in itertools.groupby(batches, lambda b: isinstance(b, ReadError)):
            if turn.satisfied:
                return
            if unreadable:
                errors: list[Any] = list(run)
                if "unreadable" not in node.step.links:
                    raise errors[0]
                self._total += len(errors)
                turn.forward(node, "unreadable", errors)
                continue
            whole = joined(list(run))
            for start in range(0, len(whole.records), size):
                self._deliver_batch(turn, node, sliced(whole, start, size))

    def _deliver_batch(self, turn: Turn, node: Deployed, batch: Batch) -> None:
        records = batch.records
        # Items are read again after an undone turn, so an operation must not change the originals.
        if isinstance(self._reading().source, Items) and any(map(is_mutable, records)):
            records = list(thread.scope.copy(records))
        self._total += len(records)
        turn.read = Batch(records, batch.locate)
        try:
            turn.deliver(node, "in", records)
        except Exception as error:
            culprits = list(map(id, turn.culprit or ()))
            index = next((n for n, record in enumerate(records) if id(record) in culprits), None)
            if index is not None and (place := batch.locate(index)):
                error.add_note(f"  from: {place}")
            raise

    def _landed(self, flight: Flight, answer: Any, go_on: bool = True) -> None:
        self._throttle.landed(flight.records, verbs.now() - flight.at)
        times = {(node, at[1]): t for (node, at), t in times_in(answer).items()}
        self._early[flight.number] = flight, times
        timings = self._node().step.timings if self.node in self._supply().nodes else {}
        while self._landings + 1 in self._early:
            self._landings += 1
            flight, times = self._early.pop(self._landings)
            if timings:
                if flight.behind is None:
                    self._progress.begin(flight.new, flight.at)
                busy = [*flight.new, *(flight.behind or ())]
                self._progress.note(timings, times, busy, flight.gone, flight.at)
            if flight.behind is not None:
                behind = set(flight.behind)
                self._loading = behind if self._loading is None else self._loading & behind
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
        step, ended = self._node().step, self._ended and self._flights == self._landings
        reports = {
            node: self._progress.report(node, timing, step.label, ended)
            for node, timing in step.timings.items()
        }
        if reports != self._reported:
            self._reported, self._reporting_since = reports, verbs.now()
            verbs.when(supply.controller.report(self.identity.number, reports), self._heard)

    def _heard(self, result: object) -> None:
        self._reporting_since = None
        if self._resolver is not None:
            self._report()
            self._go_on()

    def _node(self) -> Deployed:
        return self._supply().nodes[self.node]

    def _reading(self) -> Reading:
        reading: Reading = supplied(reading_name(self.job, self.identity.number))
        return reading

    def _address(self) -> tuple[str, int, int]:
        return self.job, self.identity.number, self._fetches

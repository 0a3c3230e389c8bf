"""The vat that reads a source. Its positions are committed with what the records caused.

Records reach it in one of three ways: it *scans* them in its own turns, it *polls* for them in
effects, or the client *pushes* them.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import MessageTooLargeError
from anabranch.connectors.cursor import Scan
from anabranch.connectors.following import PollResult, Positions
from anabranch.flows.context import Worker
from anabranch.flows.runtime import fetching, helping
from anabranch.flows.runtime.helping import Prepared
from anabranch.flows.runtime.places import as_data
from anabranch.flows.runtime.read_ahead import ReadAhead
from anabranch.flows.runtime.reader_base import ReaderBase
from anabranch.flows.runtime.supply import ReaderInput, attempt_of
from anabranch.flows.shortcuts import combines
from anabranch.vats import verbs
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.references import Promise, Ref, vat_of
from anabranch.vats.scope import thread

_READING_SECONDS, _COMBINING_SECONDS = 0.02, 0.08
"""A reader that is behind reads for this long in a turn. What is combined gains by more."""
_REST_SECONDS = 0.25
_QUIET_SECONDS = 300
"""A source without news is heard from this seldom."""
_MARKING_SECONDS = 0.5
"""Reading waits for a watermark that takes longer, or what it closes could pile up."""


class ReaderVat(ReaderBase):
    _scanned_tracks = (0, 0)
    """A deployment's number, and how many of its tracks this run has read to their ends. The scan
    itself is not saved, and would otherwise begin anew each time that the vat is loaded."""
    _ahead_deployment, _stale_fetch = 0, -1
    _is_quiet = False
    """Whether its last poll had no news."""

    def __init__(self, job: str, node: str, identity: Worker, positions: Positions | None) -> None:
        super().__init__(job, node, identity, positions)
        self._fetches = 0
        self._halted = self._asked = self._following = False
        self._pusher: tuple[int, Ref[Any]] | None = None
        self._scan: tuple[ReaderInput, Scan] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scan": None}

    def read(self) -> Promise[int | None]:
        """Answer when nothing is in flight: with the count of records, or None if it was halted."""
        self._halted = self._ended = self._following = False
        self._scan, self._loading, self._reported = None, None, {}
        self._scanned_tracks, self._is_quiet, self.suspect_records = (0, 0), False, 0
        self._ahead = ReadAhead() if self._reading().is_shared else None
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
        self.interrupt()
        self._go_on()

    def end(self) -> None:
        """No more records are wanted."""
        self._ended = True
        self.interrupt()
        self._go_on()

    def interrupt(self) -> None:
        """Have the fetch that is under way answer soon, even if it has no news."""
        if self._asked and self.node in self._supply().nodes:
            with contextlib.suppress(NotSupplied):
                self._reading().interrupted = self._fetches

    # The three ways

    def pull(self) -> None:
        self._asked = False
        self._drop_stale_pieces()
        if not (self._halted or self._ended):
            if thread.scope.host.is_suspect:
                # This turn may only find its place in the file again, so later ones must take care.
                self.suspect_records = self._wanted(16 * self._node().spec.batch_size)
            ahead = self._ahead
            if ahead is not None and (
                ahead.pieces or not (ahead.is_paused or self.suspect_records)
            ):
                self._run_turn(lambda turn: self._read_ahead(self._scan_piece(ahead)))
            else:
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
        quiet = fetching.Quiet(self._quiet_seconds(), self.counters.troubles.get(self.node))
        self.counters.asked_at[self.node] = verbs.now() + quiet.seconds
        positions = None if self._following else dict(self._positions)
        polled = verbs.effect(fetching.fetch, *self._address(), positions, count, quiet, retries=0)
        then = functools.partial(self._fetched, self._supply().number, verbs.now(), count)
        verbs.when(polled, then, functools.partial(then, attempt=attempt_of(self.job)))

    def _quiet_seconds(self) -> float:
        """Say for how long it need not hear that the source has no news."""
        if not self._is_quiet or self._turns_started != self._turns_done or self._has_pieces():
            return 0
        until_quiet = self._progress.until_next_quiet(self._node().spec.timings, verbs.now())
        return max(0, min(_QUIET_SECONDS, until_quiet))

    def _fetched(
        self, deployment: int, since: float, count: int, polled: Any, attempt: Hashable = None
    ) -> None:
        """An error comes with its `attempt`."""
        self.counters.asked_at.pop(self.node, None)
        self._drop_stale_pieces()
        current = deployment == self._supply().number and not self._ended
        current &= self._stale_fetch != self._fetches
        current &= attempt is None or attempt == attempt_of(self.job)
        self._following = current and isinstance(polled, PollResult) and polled.behind is not None
        self._is_quiet, rest = self._following and fetching.is_quiet(polled), 0.0
        if isinstance(polled, MessageTooLargeError) and count > 1:
            self._drop_pieces()
            self._fetch(count // 2)
            return
        if current and polled is not None:
            self._read_ahead(polled)
            if isinstance(polled, Exception):  # it comes again, after what was read before it
                self._rested()
                return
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

    def _scanned(self) -> Iterator[PollResult]:
        """With a wide window, several batches share the cost of a turn and of its promise."""
        scan, size = self._open_scan(), self._node().spec.batch_size
        shortcut = self._node().spec.text_shortcut
        size = max(size, shortcut.lines_wanted) if shortcut else size
        specs = (node.spec for node in self._supply().nodes.values())
        is_combining = any(combines(spec.operation, spec.strategy) for spec in specs)
        until = verbs.now() + (_COMBINING_SECONDS if is_combining else _READING_SECONDS)
        for _ in range(max(1, self._throttle.share(size, 8 if is_combining else 16) // size)):
            yield scan.read(self._wanted(size), lambda: verbs.now() > until)
            self._note_scanned_tracks()
            if self._ended or verbs.now() > until or self._has_backlog():
                return

    def _scan_piece(self, ahead: ReadAhead) -> PollResult:
        size, until = (
            ahead.piece_size(8 * self._node().spec.batch_size),
            verbs.now() + _READING_SECONDS,
        )
        return self._open_scan().read(self._wanted(size), lambda: verbs.now() > until)

    def _open_scan(self) -> Scan:
        reading, (deployment, done) = self._reading(), self._scanned_tracks
        if self._scan is None or self._scan[0] is not reading:
            tracks = reading.tracks[done if deployment == self._supply().number else 0 :]
            self._scan = reading, Scan(reading.source, tracks, self._positions)
        return self._scan[1]

    def _note_scanned_tracks(self) -> None:
        if self._scan is not None:
            reading, scan = self._scan
            self._scanned_tracks = self._supply().number, len(reading.tracks) - scan.tracks_left

    # Reading ahead

    def _helpers_found(self, helpers: Sequence[Ref[Any]]) -> None:
        """The one on its own host comes last, since that host has the reading to do."""
        host = thread.scope.host.incarnation
        if self._ahead is not None:
            self._ahead.helpers = sorted(
                helpers, key=lambda helper: host.placement.peer_of(vat_of(helper)) == host.host
            )

    def _read_ahead(self, polled: PollResult | Exception) -> None:
        """Give it to a helper if that is worth it. In any case it follows what was read before."""
        ahead, least = self._ahead, thread.scope.host.limits.shared_seconds
        if isinstance(polled, Exception) and self._has_pieces():
            return
        if ahead is None or isinstance(polled, Exception):
            self._pass_on([polled])
            return
        self._ahead_deployment = self._supply().number
        is_worth_it = ahead.is_worth_sharing(polled, least)
        if is_worth_it and ahead.helpers is None:
            ahead.helpers = ()
            verbs.when(self._supply().controller.helpers(), self._helpers_found)
        piece = ahead.add(polled, share=is_worth_it)
        if piece.helper is not None:
            pieces = [p._replace(batches=list(map(as_data, p.batches))) for p in polled.pieces]
            request = helping.request_of(self, self._ahead_deployment, pieces)
            then = functools.partial(self._helper_answered, self._ahead_deployment, piece.number)
            try:
                verbs.when(piece.helper.prepare(request, pieces), then, then)
            except MessageTooLargeError:
                ahead.answered(piece.number, None)
        self._pass_on_pieces()

    def _helper_answered(self, deployment: int, number: int, answer: Any) -> None:
        if self._ahead is not None and deployment == self._ahead_deployment:
            self._ahead.answered(number, answer if isinstance(answer, Prepared) else None)
        self._go_on()

    def _pass_on_pieces(self) -> None:
        """Pass on those at the front that no helper is working on."""
        ahead = self._ahead
        while ahead and ahead.pieces and ahead.pieces[0].helper is None and not self._has_backlog():
            piece = ahead.pieces.popleft()
            prepared = piece.prepared
            if prepared is not None and not helping.still_holds(prepared, self, self._supply()):
                prepared = None
                ahead.failed()
            self._pass_on([piece.polled], prepared)
            if not ahead.pieces:
                self._note_scanned_tracks()

    def _drop_stale_pieces(self) -> None:
        """They are stale if the job was deployed again, or if the vat was, and has lost them."""
        if (ahead := self._ahead) is None:
            return
        if ahead.was_lost:
            ahead.failed()
        is_replaced = self._ahead_deployment != self._supply().number
        if ahead.was_lost or (ahead.pieces and (is_replaced or self._ended)):
            self._stale_fetch = self._fetches
            self._drop_pieces()

    def _drop_pieces(self) -> None:
        if self._ahead is not None:
            self._ahead.pieces.clear()
            self._ahead.was_lost = self._following = False
            self._scan = None

    def _has_pieces(self) -> bool:
        return self._ahead is not None and bool(self._ahead.pieces)

    def _has_backlog(self) -> bool:
        return any(map(self.is_blocked, self.backlogs))

    # Deciding what to do next

    def _go_on(self) -> None:
        if self._resolver is None:
            return
        self._drop_stale_pieces()
        self._pass_on_pieces()
        if self._halted or self._ended:
            is_busy = self._asked or self._turns_started != self._turns_done or self._has_pieces()
            if not is_busy:
                self._close()
            return
        marking = verbs.now() - (self._reporting_since or verbs.now())
        if self._asked or not self._throttle.is_open or marking > _MARKING_SECONDS:
            return
        if self._has_backlog() or not self._may_read_ahead():
            return
        read_mode, most = self._reading().read_mode, 8 * self._node().spec.batch_size
        if read_mode == "pushed":
            if self._pusher and self._pusher[0] == self._supply().number:
                self._pusher[1].resolve((self._wanted(most), dict(self._positions)))
                self._pusher = None
            return
        self._asked = True
        if read_mode == "polled":
            self._fetch(self._wanted(self._ahead.piece_size(most) if self._has_pieces() else most))  # type: ignore[union-attr]
        else:
            verbs.export(self).pull()

    def _may_read_ahead(self) -> bool:
        """A follower that was closed would start again from the positions, behind the pieces."""
        if self._ahead is None or not self._ahead.pieces:
            return True
        can_go_on = self._following or self._reading().read_mode == "scanned"
        return can_go_on and not (self._ahead.is_full or self._ahead.pieces[-1].polled.ended)

    def _unblocked(self) -> None:
        self._go_on()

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

    def _address(self) -> tuple[str, int, int]:
        return self.job, self.identity.number, self._fetches

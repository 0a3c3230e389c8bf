"""The controller's part in event time: work out each node's watermark, and send it round.

One round is under way at a time. It goes node by node and role by role, each when all that the one
before caused is done.
"""

import functools
import math
from typing import Any, NamedTuple

from anabranch.flows.layout import Layout
from anabranch.flows.runtime.rerouting import Refs, Rerouting
from anabranch.flows.runtime.ticks import Ticks
from anabranch.flows.runtime.watermarks import (
    StampingNode,
    TimeOrigin,
    TimeReport,
    Times,
    Watermarks,
    times_in,
)
from anabranch.flows.timing import NEVER, Timing
from anabranch.vats import verbs
from anabranch.vats.references import Promise


class TimedNode(NamedTuple):
    """A node that takes watermarks."""

    stampers: list[str]
    roles: list[Refs]
    timings: dict[str, Timing]


class Rounds(Rerouting):
    _ticks: Ticks | None = None
    _heard_at = NEVER
    """The time of the last report or tick. Rounds go by it, or each would be cause for another."""
    _change_goes_first = False

    # `JobController` has these
    _run_number: int
    _readers: Refs
    _marks: Watermarks
    _timed: dict[str, TimedNode]
    _round: Promise[Any] | None

    def expect(self, node: str, worker: int, watermark: float) -> None:
        """Hear at which watermark a worker next has work."""
        if self._ticks is not None:
            self._ticks.expect(node, worker, watermark)
            self._plan_tick()

    def report(self, reader: int, reports: dict[str, TimeReport]) -> Promise[Any] | None:
        """Answer when the watermark that is going round is done."""
        self._marks.hear(reader, reports, verbs.now())
        self._advance()
        return self._round

    def timers_emitted(self, node: str, times: Times) -> None:
        self._note_emitted(node, times)
        self._advance()

    def _begin_time(self, layouts: dict[str, Layout]) -> None:
        stamping: dict[str, StampingNode] = {}
        for node, layout in layouts.items():
            origins: list[TimeOrigin] = [worker.number for worker in layout.readers] or [node]
            for name, timing in layout.timings.items():
                links = layouts[name].time_links
                own = stamping.setdefault(name, StampingNode([], [], links.earlier, timing.idle))
                own.origins.extend(origins)
                own.awaited.extend(origins if node in links.waits_for else ())
        self._timed = {
            node: TimedNode(x.stampers[:], self._roles(x), dict(x.timings))
            for node, x in layouts.items()
            if x.stampers is not None
        }
        time_from = {node: timed.stampers[:] for node, timed in self._timed.items()}
        self._marks.begin(stamping, time_from, verbs.now())
        self._ticks = Ticks()
        self._heard_at = NEVER

    def _goes_by_clock(self, node: str) -> bool:
        """Can time alone move the node's watermark?"""
        return node in self._timed and (not self._timed[node].stampers or self._marks.has_idle)

    def _plan_tick(self) -> None:
        time_from = {
            n: timed.stampers for n, timed in self._timed.items() if self._goes_by_clock(n)
        }
        ticks, now = self._ticks, verbs.now()
        if ticks and self._round is None and ticks.plan(time_from, self._marks, now):
            verbs.after(ticks.planned - now, self._tick, self._run_number, ticks.planned)

    def _tick(self, run_number: int, planned: float | None = None) -> None:
        if run_number == self._run_number and self._ticks and planned == self._ticks.planned:
            self._ticks.planned = math.inf
            for reader in self._readers if self._marks.has_idle else ():
                reader.interrupt()  # only a reader can say that its source is still quiet
            self._advance()

    def _advance(self) -> None:
        self._heard_at = verbs.now()
        self._start_round()

    def _start_round(self) -> None:
        """Watermarks and a change take turns."""
        if self._round is None:
            may_begin = self._is_steady()
            chain = self._round_of_change(may_begin=may_begin) if self._change_goes_first else None
            self._change_goes_first = chain is None
            if chain is None:
                chain = self._round_of_watermarks()
            if chain is None:
                chain = self._round_of_change(may_begin=may_begin)
                self._change_goes_first = False
            if chain is not None:
                self._round = verbs.when(chain, self._round_done)
        self._plan_tick()

    def _round_of_watermarks(self) -> Promise[Any] | None:
        chain, now = None, self._heard_at
        for node, timed in self._timed.items():
            mark = self._marks.target(timed.stampers, now).low if timed.stampers else now
            reached, following = self._marks.reached[node]
            if mark > reached and mark >= following:
                roles = self._rerouted_roles.get(node, timed.roles)
                chain = self._mark(chain, node, timed._replace(roles=roles), mark)
        return chain

    def _round_done(self, result: object) -> None:
        self._round = None
        self._start_round()

    def _flush(self, node: str, roles: list[Refs], frozen: list[list[float]]) -> Promise[Any]:
        layout = self._layouts.get(node)
        clocks, timings = (layout.time_links.clocks, dict(layout.timings)) if layout else ((), {})
        reached, newest = self._marks.reached[node][0], self._marks.newest(clocks)
        mark = max([reached, newest, *(answer[0] for answer in frozen)])
        return self._mark(None, node, TimedNode([], roles, timings), mark)

    def _mark(self, chain: Any, node: str, timed: TimedNode, mark: float) -> Promise[Any]:
        if senders := self._combining_senders(node):
            chain = _call_after(chain, senders, "raise_ceiling", (node, self._deployments, mark))
        for refs in timed.roles:
            chain = _call_after(chain, refs, "advance", (mark,))
            chain = verbs.when(
                chain, functools.partial(self._watermark_taken, node, timed.timings, mark)
            )
        return verbs.gather([chain])

    def _watermark_taken(
        self, node: str, timings: Any, mark: float, answers: list[list[Any]]
    ) -> None:
        if answers:
            self._marks.reached[node] = mark, min(answer[0] for answer in answers)
            self._marks.emitted(node, timings, times_in(answers), verbs.now())

    def _note_emitted(self, node: str, times: Times) -> None:
        if node in self._layouts:
            self._marks.emitted(node, self._layouts[node].timings, times, verbs.now())

    def _combining_senders(self, node: str) -> Refs:
        names = self._layouts[node].combined_by if node in self._layouts else ()
        layouts = [self._layouts[name] for name in names if name in self._layouts]
        return self._find([worker for x in layouts for worker in (*x.all_workers, *x.readers)])


def call_all(refs: Refs, method: str, arguments: tuple[Any, ...], result: object) -> Promise[Any]:
    return verbs.gather(getattr(ref, method)(*arguments) for ref in refs)


def _call_after(chain: Any, refs: Refs, method: str, arguments: tuple[Any, ...]) -> Promise[Any]:
    call = functools.partial(call_all, refs, method, arguments)
    return call(None) if chain is None else verbs.when(chain, call)

"""Work out how far event time has come.

A node that *stamps* records notes the newest time of each track in the answer that travels back to
the reader. So a reader hears of a time only when all that came before it is done, through to the
sinks, and a watermark never overtakes a record. The controller takes the least over all readers.
A node that *holds* records, and emits them at watermarks, stands in for the readers behind it.
Both are *origins*.

A watermark goes on from node to node. A node that has taken one, and whose output is done, will
emit nothing earlier. So a later node that *inherits* time takes the same watermark, and one that
stamps anew goes by the newest time that it has stamped, but never beyond that watermark.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from anabranch.base.seconds import plus, whole_microseconds
from anabranch.flows.timing import NEVER, Timing
from anabranch.vats.containers import Dict

Times = dict[tuple[str, Any], float]
"""By (stamping node, where the records came from)."""
TimeOrigin = int | str
"""A reader's number, or a holding node's name."""
_NOT_STARTED = "a source that has not started"


class TimeReport(NamedTuple):
    """One origin's word for one stamping node. Its lateness has been taken off."""

    low: float = NEVER
    """The least among the tracks that are neither quiet nor ended."""
    high: float = NEVER
    overdue: float = math.inf
    """If all are quiet: for how many seconds beyond `idle`."""
    holder: str = ""
    newest: float = NEVER
    """`high`, with its lateness."""
    since: float = 0.0
    """By the clock: when it last moved on. The controller sets this."""


def _less(time: float, timing: Timing) -> float:
    return time if math.isinf(time) else plus(time, -timing.lateness)


def times_in(answer: Any) -> Times:
    """Gather the times from the nested answers of turns."""
    times: Times = {}
    pending = [answer]
    for part in pending:
        if type(part) is list:
            pending += part
        elif type(part) is dict:
            times.update((key, t) for key, t in part.items() if t > times.get(key, NEVER))
    return times


class ReaderTimes:
    """A reader's side. It is told of its turns in their order, each once it is done."""

    def __init__(self) -> None:
        self._tracks: Dict[Hashable, dict[str, tuple[float, float]]] = Dict()
        """For each stamping node: the newest time, and when the track was last busy."""
        self._highs: dict[str, float] = {}
        self._since = self._now = 0.0

    def begin(self, tracks: Iterable[Hashable], now: float) -> None:
        """While the job was stopped, or its source was down, no track was quiet."""
        self._since = self._now = now
        for track in tracks:
            self._tracks.setdefault(track, {})

    def note(
        self,
        timings: Mapping[str, Timing],
        times: Times,
        busy: Iterable[Hashable],
        gone: Iterable[Hashable],
        now: float,
    ) -> None:
        self._now = now
        for track in busy:
            own = self._tracks.setdefault(track, {})
            own.update({node: (own.get(node, (NEVER,))[0], now) for node in timings})
        for (node, track), time in times.items():
            own = self._tracks.setdefault(track, {})
            own[node] = max(time, own.get(node, (NEVER,))[0]), now
            self._highs[node] = max(time, self._highs.get(node, NEVER))
        for track in gone:
            self._tracks.pop(track, None)

    def until_next_quiet(self, timings: Mapping[str, Timing], now: float) -> float:
        """Give the seconds until one more track would count as quiet."""
        ends = (
            max(own.get(node, (NEVER, 0.0))[1], self._since) + timing.idle
            for node, timing in timings.items()
            if timing.idle is not None
            for own in dict.values(self._tracks)
        )
        return min((end for end in ends if end >= self._now), default=math.inf) - now

    def report(self, node: str, timing: Timing, source: str, ended: bool) -> TimeReport:
        idle = math.inf if timing.idle is None else timing.idle
        low, holder, quiet = math.inf, "", math.inf
        for track, own in () if ended else dict.items(self._tracks):
            newest, heard = own.get(node, (NEVER, 0.0))
            quiet = min(quiet, silence := self._now - max(heard, self._since))
            if silence <= idle and newest < low:
                low, holder = newest, f"{track!r:.100} of {source}"
        overdue = quiet - idle if idle < quiet else math.inf
        high = self._highs.get(node, NEVER)
        return TimeReport(_less(low, timing), _less(high, timing), overdue, holder, high)


class StampingNode(NamedTuple):
    origins: list[TimeOrigin]
    awaited: list[TimeOrigin]
    """Those whose slowest partition counts. Of the others, only the newest time does."""
    earlier: tuple[str, ...]
    idle: float | None


class Watermarks:
    """The controller's side."""

    # A run that store format 1 began has none of these.
    _stamping: Mapping[str, StampingNode] = MappingProxyType({})
    _time_from: Mapping[str, list[str]] = MappingProxyType({})
    _closing: frozenset[str] = frozenset()
    _ended: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self.reached: dict[str, tuple[float, float]] = {}
        """For each timed node: its watermark, and the next that would matter to it."""
        self._reports: dict[str, dict[TimeOrigin, TimeReport]] = {}

    def begin(
        self, stamping: dict[str, StampingNode], time_from: dict[str, list[str]], now: float
    ) -> None:
        def first_report(node: str, origin: TimeOrigin) -> TimeReport:
            """A reader will say again how far it had come, but a node will not."""
            last = self._reports.get(node, {}).get(origin) if isinstance(origin, str) else None
            high, newest = (last.high, last.newest) if last else (NEVER, NEVER)
            holder = f"the node {origin!r}" if isinstance(origin, str) else _NOT_STARTED
            return TimeReport(NEVER, high, math.inf, holder, newest, now)

        self.reached = {node: (self.reached.get(node, (NEVER,))[0], NEVER) for node in time_from}
        self._reports = {
            node: {origin: first_report(node, origin) for origin in own.origins}
            for node, own in stamping.items()
        }
        self._stamping, self._time_from = stamping, time_from
        self._closing = self._ended = frozenset()

    @property
    def has_idle(self) -> bool:
        return any(own.idle is not None for own in self._stamping.values())

    def next_quiet(self, now: float) -> float:
        """Say when one more node's output would count as quiet. No reader would say so."""
        ends = (
            report.since + own.idle
            for node, own in self._stamping.items()
            if own.idle is not None and any(isinstance(origin, str) for origin in own.origins)
            for report in self._reports[node].values()
        )
        return min((end for end in ends if end >= now), default=math.inf)

    def hear(self, origin: TimeOrigin, reports: Mapping[str, TimeReport], now: float) -> None:
        for node, report in reports.items():
            if (last := self._reports.get(node, {}).get(origin)) is not None:
                is_awaited = node not in self._stamping or origin in self._stamping[node].awaited
                has_moved = report.low != last.low if is_awaited else report.high != last.high
                self._reports[node][origin] = report._replace(
                    since=now if has_moved else last.since
                )

    def emitted(self, origin: str, timings: Mapping[str, Timing], times: Times, now: float) -> None:
        for (node, _), time in times.items():
            if node in timings and (last := self._reports.get(node, {}).get(origin)) is not None:
                mark = max(_less(time, timings[node]), last.high)
                holder, newest = f"the node {origin!r}", max(time, last.newest)
                self._reports[node][origin] = TimeReport(mark, mark, math.inf, holder, newest, now)

    def closing(self, node: str) -> None:
        """Its input has ended, and it is about to emit all that it holds."""
        self._closing |= {node}

    def ended(self, node: str) -> None:
        self._ended |= {node}
        for known in self._reports.values():
            if node in known:
                known[node] = known[node]._replace(low=math.inf)

    def newest(self, stampers: Iterable[str]) -> float:
        reports = (report for node in stampers for report in self._reports.get(node, {}).values())
        return max((report.newest for report in reports), default=NEVER)

    def target(self, time_from: Iterable[str], now: float) -> TimeReport:
        """Give the watermark as `low`, and what holds it. If all is quiet, it follows the clock,
        and has an `overdue`."""
        reports: list[TimeReport] = []
        limits: list[TimeReport] = []
        for node in time_from:
            if node in self._stamping:
                reports += self._of_stamping_node(node, now)
                limits += (self._passed_on(other, now) for other in self._stamping[node].earlier)
            else:
                reports += self._reports.get(node, {}).values() or [self._passed_on(node, now)]
        slowest = min(reports, default=TimeReport())
        if slowest.low == math.inf:
            overdue = min(report.overdue for report in reports)
            newest = max(report.high for report in reports)
            slowest = TimeReport(newest + (overdue if overdue < math.inf else 0), overdue=overdue)
        return min([slowest, *limits], key=attrgetter("low"))

    def _of_stamping_node(self, node: str, now: float) -> list[TimeReport]:
        own, known = self._stamping[node], self._reports[node]
        idle = math.inf if own.idle is None else own.idle

        def unless_quiet(report: TimeReport) -> TimeReport:
            overdue = now - report.since - idle
            is_quiet = overdue > 0 and report.low < math.inf
            return report._replace(low=math.inf, overdue=overdue) if is_quiet else report

        reports = [
            unless_quiet(report) if isinstance(origin, str) and report.high > NEVER else report
            for origin, report in known.items()
            if origin in own.awaited
        ]
        others = {origin: report for origin, report in known.items() if origin not in own.awaited}
        if not others:
            return reports
        # A node that emits at its timers counts only once the input before it has ended.
        has_input = any(min(report.low, report.overdue) < math.inf for report in reports)
        has_input = has_input or not self._ended.issuperset(own.earlier)
        with_timers = [] if has_input else [x for x in others if isinstance(x, str)]
        running = [other for other in (*own.earlier, *with_timers) if other not in self._ended]
        high = max(report.high for report in (*others.values(), *(reports if with_timers else ())))
        since = max(report.since for report in others.values())
        low, holder = (high, f"the output of {running[0]!r}") if running else (math.inf, "")
        merged = TimeReport(low, high, holder=holder, since=since)
        return [*reports, merged if with_timers else unless_quiet(merged)]

    def _passed_on(self, node: str, now: float) -> TimeReport:
        """Give a time before which the node will emit nothing more."""
        time_from = self._time_from.get(node)
        if node in self._ended:
            return TimeReport(math.inf, self.target(time_from, now).low if time_from else NEVER)
        if not time_from or node in self._closing:
            return TimeReport(holder=f"the node {node!r}, until its input ends")
        target, (reached, following) = self.target(time_from, now), self.reached[node]
        mark = whole_microseconds(
            target.low if target.low < following else min(target.low, reached)
        )
        return target._replace(low=mark, high=mark)

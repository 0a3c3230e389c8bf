"""Work out how far event time has come.

A node that *stamps* records notes the newest time of each track in the answer that travels back to
the reader. So a reader hears of a time only when all that came before it is done, through to the
sinks, and a watermark never overtakes a record. The controller takes the least over all readers.
A node that *holds* records, and emits them at watermarks, stands in for the readers behind it.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from anabranch.flows.timing import NEVER, Timing
from anabranch.vats.containers import Dict

Times = dict[tuple[str, Any], float]
"""By (stamping node, where the records came from)."""
TimeOrigin = int | str
"""A reader's number, or a holding node's name."""


class TimeReport(NamedTuple):
    """One origin's word for one stamping node. Its lateness has been taken off."""

    low: float = NEVER
    """The least among the tracks that are neither quiet nor ended."""
    high: float = NEVER
    overdue: float = math.inf
    """If all are quiet: for how many seconds beyond `idle`."""
    holder: str = ""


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
        return TimeReport(low - timing.lateness, high - timing.lateness, overdue, holder)


class Watermarks:
    """The controller's side."""

    def __init__(self) -> None:
        self.reached: dict[str, tuple[float, float]] = {}
        """For each timed node: its watermark, and the next that would matter to it."""
        self._reports: dict[str, dict[TimeOrigin, TimeReport]] = {}

    def begin(self, origins: dict[str, list[TimeOrigin]], timed: Collection[str]) -> None:
        self.reached = {node: (self.reached.get(node, (NEVER,))[0], NEVER) for node in timed}
        self._reports = {
            node: {origin: TimeReport(holder="a source that has not started") for origin in own}
            for node, own in origins.items()
        }

    def hear(self, origin: TimeOrigin, reports: Mapping[str, TimeReport]) -> None:
        for node, report in reports.items():
            if origin in (known := self._reports.get(node, {})):
                known[origin] = report

    def emitted(self, origin: str, timings: Mapping[str, Timing], times: Times) -> None:
        for (node, _), time in times.items():
            if node in timings and origin in (known := self._reports.get(node, {})):
                mark = max(time - timings[node].lateness, known[origin].high)
                known[origin] = TimeReport(mark, mark, holder=f"the node {origin!r}")

    def ended(self, origin: str) -> None:
        for known in self._reports.values():
            if origin in known:
                known[origin] = TimeReport(math.inf, known[origin].high)

    def target(self, stampers: Iterable[str]) -> tuple[float, str]:
        """Give the watermark, and what holds it. When all is quiet, it goes on with the clock."""
        reports = [r for node in stampers for r in self._reports.get(node, {}).values()]
        slowest = min(reports, default=TimeReport())
        if slowest.low < math.inf:
            return slowest.low, slowest.holder
        overdue = min(report.overdue for report in reports)
        return max(report.high for report in reports) + (overdue if overdue < math.inf else 0), ""

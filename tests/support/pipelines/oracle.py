"""What steps mean, in plain Python. It follows the manual, and never imports anabranch.

The oracle runs once on the whole input, for the final results, and once for each stage, on the
input so far. What it gives then is *due*: it must come out while the input is still open.
"""

import copy
import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pipelines import functions


@functools.cache
def function(code):
    """Give the function that this text names in a script."""
    return eval(code, vars(functions))


@dataclass
class World:
    """One run of the oracle. `stage` is the last that has been fed, or None after the end."""

    stage: int | None
    outputs: dict[str, list] = field(default_factory=lambda: defaultdict(list))
    notes: set[str] = field(default_factory=set)


class Item(NamedTuple):
    partition: Any
    record: Any
    time: Any = None
    """In ticks, once a step has read it."""


@dataclass(frozen=True)
class Flow:
    """The records that have passed some point of a pipeline."""

    world: World
    items: list[Item]
    ended: bool
    open_partitions: frozenset
    """The partitions that may still grow."""
    reached: float = -math.inf
    """The watermark of the time that was last read."""
    newest: float = -math.inf
    """The newest time that was then read."""
    earlier: float | None = None
    """The watermark of the last step that went by time, if there is one."""

    @property
    def watermark(self):
        return math.inf if self.ended else self.reached

    def after_timed_step(self, items):
        return replace(self, items=list(items), earlier=self.watermark)

    @property
    def records(self):
        return [item.record for item in self.items]

    def of(self, items):
        return replace(self, items=list(items))

    def of_records(self, records):
        return self.of(Item(None, record) for record in records)

    def beside(self, other, items):
        earlier = [
            side.earlier for side in (self, other) if side.earlier is not None and not side.ended
        ]
        return Flow(
            self.world,
            list(items),
            self.ended and other.ended,
            self.open_partitions | other.open_partitions,
            min(self.watermark, other.watermark),
            max(self.newest, other.newest),
            min(earlier, default=None),
        )

    def write(self, output, records):
        if output is not None:
            self.world.outputs[output] += functions.plain(list(records))


def grouped(records, key):
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def each(flow, outputs_of, diverted=None):
    items = []
    for item in flow.items:
        try:
            items += [item._replace(record=x) for x in outputs_of(copy.copy(item.record))]
        except ValueError:
            flow.write(diverted, [item.record])
    return flow.of(items)


def screened(flow, check, diverted):
    """Divert the records on which `check` fails."""

    def passed(record):
        check(record)
        return [record]

    return each(flow, passed, diverted)


def at_end(flow, results_of):
    return flow.of_records(results_of(flow.records) if flow.ended else [])


def rearranged_at_end(flow, key=lambda record: 0, reverse=False):
    items = sorted(flow.items, key=lambda item: key(item.record), reverse=reverse)
    held = [item._replace(partition=None) for item in items if flow.ended]
    return replace(flow, items=held, reached=-math.inf)


def distinct(flow, key):
    firsts = {}
    for item in flow.items:
        firsts.setdefault(key(item.record), item)
    return flow.of(firsts.values())


def limit(flow, count, ends):
    limited = flow.of(flow.items[:count])
    if ends and len(flow.items) >= count:
        return replace(limited, ended=True, open_partitions=frozenset())
    return limited


def stateful_map(flow, key, step, diverted, ttl=math.inf):
    states, last_times, items = {}, {}, []
    for item in flow.items:
        own, time = key(item.record), item.time or 0
        alive = own in states and time - last_times[own] < ttl
        try:
            states[own], output = step(states[own] if alive else 0, copy.copy(item.record))
        except ValueError:
            flow.write(diverted, [item.record])
        else:
            last_times[own] = time
            items.append(item._replace(record=output))
    return flow.of(items)


def lookup(flow, table, key, how):
    rows = {key(row): row for row in table.records}
    items = [
        Item(partition, (record, rows.get(key(record))), time)
        for partition, record, time in flow.items
        if how == "left" or key(record) in rows
    ]
    return replace(flow, items=items, ended=flow.ended and table.ended, reached=flow.watermark)


def join(left, right, how, matches, left_is_done, right_is_done, reach=(0, 0)):
    """An item is done when nothing that may still come could match it."""

    def later(*items):
        return max((item.time for item in items if item.time is not None), default=None)

    def alone(item, pair, reach):
        return item._replace(
            record=pair, time=None if item.time is None else item.time + max(0, reach)
        )

    items = []
    for item in left.items:
        partners = [other for other in right.items if matches(item, other)]
        items += [Item(item.partition, (item.record, x.record), later(item, x)) for x in partners]
        if not partners and how in ("left", "outer") and left_is_done(item):
            items.append(alone(item, (item.record, None), reach[1]))
    for other in right.items if how in ("right", "outer") else ():
        if right_is_done(other) and not any(matches(item, other) for item in left.items):
            items.append(alone(other._replace(partition=None), (None, other.record), -reach[0]))
    return left.beside(right, items)


def without_time(flow):
    items = [item._replace(time=None) for item in flow.items]
    return replace(flow, items=items, reached=math.inf, newest=-math.inf)


# Time. It is counted in ticks, `functions.seconds`, whatever unit the pipeline sees.


def read_time(flow, lateness, *, judges, idle, late):
    """The watermark is the newest time of the slowest partition, less `lateness`. With `idle`, it
    goes on with the clock, and so passes everything in the end. After a step that went by time,
    partitions no longer count, and it is never ahead of that step's."""
    newest, items = {}, []
    for item in flow.items:
        time = functions.seconds(item.record)
        if judges and time < newest.get(item.partition, time) - lateness:
            flow.write(late, [item.record])
        else:
            items.append(item._replace(time=time))
        newest[item.partition] = max(time, newest.get(item.partition, time))
    top = max(newest.values(), default=-math.inf)
    slowest = min((newest.get(x, -math.inf) for x in flow.open_partitions), default=top)
    reached = math.inf if idle else (slowest if flow.earlier is None else top) - lateness
    if flow.earlier is not None:
        reached = min(reached, flow.earlier)
    return replace(flow, items=items, reached=reached, newest=top)


def in_time_order(flow):
    """Give the items that the watermark has reached."""
    reached = [item for item in flow.items if item.time <= flow.watermark]
    return flow.after_timed_step(sorted(reached, key=lambda item: item.time))


def grid(items, size, every, offset):
    """Give {(start, end): records}."""
    windows = defaultdict(list)
    for _, record, time in items:
        for start in range(math.floor(time) - size + 1, math.floor(time) + 1):
            if (start - offset) % every == 0:
                windows[start, start + size].append(record)
    return windows


def sessions(items, gap):
    spans = []
    for time in sorted(item.time for item in items):
        if spans and time < spans[-1][1]:
            spans[-1][1] = time + gap
        else:
            spans.append([time, time + gap])
    return {
        (start, end): [item.record for item in items if start <= item.time < end]
        for start, end in spans
    }


class Calls:
    """The `ctx` of one key of `process`."""

    drop = object()

    def __init__(self, key, flow, diverted, items):
        self.key, self.state, self.timers = key, None, {}
        self._flow, self._diverted, self._items = flow, diverted, items

    def emit(self, record):
        self._items.append(Item(None, record, Fraction(round(self.time * 10**6), 10**6)))

    def at(self, time, tag=None):
        self.cancel(tag)
        if self._may_set:
            self.timers[tag] = max(time, self.time)

    def cancel(self, tag=None):
        self.timers.pop(tag, None)

    def call(self, function, time, argument, may_set=True):
        self.time, self._may_set = time, may_set
        try:
            self.state = function(self.state, argument, self)
        except ValueError:
            self._flow.write(self._diverted, [argument])
        if self.state is self.drop:
            self.state, self.timers = None, {}

    def fire(self, on_timer, before, may_set=True):
        while self.timers and min(self.timers.values()) < before:
            tag = min(self.timers, key=self.timers.get)
            self.call(on_timer, self.timers.pop(tag), tag, may_set)


def process(flow, key, on_record, on_timer, diverted):
    """Without times, it is as if all records came at time 0."""
    items = []
    for own, group in grouped(flow.items, lambda item: key(item.record)).items():
        calls = Calls(own, flow, diverted, items)
        for item in group:
            calls.fire(on_timer, float(item.time or 0))
            calls.call(on_record, float(item.time or 0), item.record)
        calls.fire(on_timer, flow.newest if flow.ended else flow.watermark)
        if flow.ended:
            calls.fire(on_timer, math.inf, may_set=False)
    return flow.of(items)


HOUR_ZERO = datetime(2026, 10, 24, tzinfo=UTC)


def calendar_days(items, days, zone):
    """Windows of so many days, of which one starts each day."""
    windows = defaultdict(list)
    for _, record, time in items:
        local = (HOUR_ZERO + timedelta(hours=math.floor(time))).astimezone(ZoneInfo(zone))
        for back in range(days):
            start = local.replace(hour=0, fold=0) - timedelta(days=back)
            ends = start, start + timedelta(days=days)
            windows[tuple((end - HOUR_ZERO) // timedelta(hours=1) for end in ends)].append(record)
    return windows


def quantile(values, share):
    values = sorted(values)
    position = share * (len(values) - 1)
    low, high = values[math.floor(position)], values[math.ceil(position)]
    return low + (high - low) * (position - math.floor(position))

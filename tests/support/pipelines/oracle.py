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


@dataclass(frozen=True)
class Flow:
    """The records that have passed some point of a pipeline."""

    world: World
    items: list[Item]
    ended: bool
    open_partitions: dict[Any, float]
    """The newest time that has been read from each partition that may still grow."""

    @property
    def records(self):
        return [item.record for item in self.items]

    def of(self, items):
        return replace(self, items=list(items))

    def of_records(self, records):
        return self.of(Item(None, record) for record in records)

    def beside(self, other, items):
        partitions = self.open_partitions | other.open_partitions
        return Flow(self.world, list(items), self.ended and other.ended, partitions)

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
    for partition, record in flow.items:
        try:
            items += [Item(partition, output) for output in outputs_of(copy.copy(record))]
        except ValueError:
            flow.write(diverted, [record])
    return flow.of(items)


def screened(flow, check, diverted):
    """Divert the records on which `check` fails."""

    def passed(record):
        check(record)
        return [record]

    return each(flow, passed, diverted)


def at_end(flow, results_of):
    return flow.of_records(results_of(flow.records) if flow.ended else [])


def distinct(flow, key):
    firsts = {}
    for item in flow.items:
        firsts.setdefault(key(item.record), item)
    return flow.of(firsts.values())


def limit(flow, count, ends):
    limited = flow.of(flow.items[:count])
    if ends and len(flow.items) >= count:
        return replace(limited, ended=True, open_partitions={})
    return limited


def stateful_map(flow, key, step, diverted, ttl=math.inf):
    states, last_times = {}, {}

    def outputs_of(record):
        own, time = key(record), functions.seconds(record)
        alive = own in states and time - last_times[own] < ttl
        states[own], output = step(states[own] if alive else 0, record)
        last_times[own] = time
        return [output]

    return each(flow, outputs_of, diverted)


def lookup(flow, table, key, how):
    rows = {key(row): row for row in table.records}
    items = [
        Item(partition, (record, rows.get(key(record))))
        for partition, record in flow.items
        if how == "left" or key(record) in rows
    ]
    return replace(flow, items=items, ended=flow.ended and table.ended)


def join(left, right, how, matches, left_is_done, right_is_done):
    """A record is done when nothing that may still come could match it."""
    items = []
    for partition, record in left.items:
        partners = [other for other in right.records if matches(record, other)]
        if not partners and how in ("left", "outer") and left_is_done(record):
            partners = [None]
        items += [Item(partition, (record, partner)) for partner in partners]
    for other in right.records if how in ("right", "outer") else ():
        if right_is_done(other) and not any(matches(record, other) for record in left.records):
            items.append(Item(None, (None, other)))
    return left.beside(right, items)


# Time. It is counted in whole ticks, `functions.seconds`, whatever unit the pipeline sees.


def without_late(flow, lateness, late):
    newest, items = {}, []
    for item in flow.items:
        time = functions.seconds(item.record)
        if time < newest.get(item.partition, time) - lateness:
            flow.write(late, [item.record])
        else:
            items.append(item)
        newest[item.partition] = max(time, newest.get(item.partition, time))
    return flow.of(items)


def watermark(flow, lateness, idle):
    """The newest time of the slowest partition, less `lateness`. With `idle`, it goes on with the
    clock, and so passes everything in the end."""
    if flow.ended or idle:
        return math.inf
    newest = []
    for partition, newest_read in flow.open_partitions.items():
        times = [functions.seconds(i.record) for i in flow.items if i.partition == partition]
        if not times and newest_read > -math.inf:
            flow.world.notes.add("emptied partition")
        newest.append(max(times, default=newest_read))
    return min(newest, default=-math.inf) - lateness


def grid(records, size, every, offset):
    """Give {(start, end): records}."""
    windows = defaultdict(list)
    for record in records:
        time = functions.seconds(record)
        for start in range(time - size + 1, time + 1):
            if (start - offset) % every == 0:
                windows[start, start + size].append(record)
    return windows


def sessions(records, gap):
    spans = []
    for time in sorted(map(functions.seconds, records)):
        if spans and time < spans[-1][1]:
            spans[-1][1] = time + gap
        else:
            spans.append([time, time + gap])
    return {
        (start, end): [record for record in records if start <= functions.seconds(record) < end]
        for start, end in spans
    }


HOUR_ZERO = datetime(2026, 10, 24, tzinfo=UTC)


def calendar_days(records, days, zone):
    """Windows of so many days, of which one starts each day."""
    windows = defaultdict(list)
    for record in records:
        local = functions.hours(record).astimezone(ZoneInfo(zone))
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

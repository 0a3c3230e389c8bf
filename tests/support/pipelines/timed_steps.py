"""The steps of a stream that go by time."""

import math
from typing import NamedTuple

from pipelines import collecting, oracle
from pipelines.building import STEPS, Step
from pipelines.cases import DISORDER
from pipelines.functions import digit, seconds
from pipelines.inputs import other_stream
from pipelines.oracle import function
from pipelines.steps import has_room_for_other, may_be_endless, pairs_of

_NEVER_LATE = 1000
_UNITS = {"seconds": 1, "quarters": 0.25, "tenths": 0.1, "hours": 3600}


class Clock(NamedTuple):
    """How a step reads time. Its lengths are in ticks, and `time` says how long one is."""

    time: str
    lateness: int
    judges: bool
    """Whether it finds records late, which a batch engine never does."""
    idle: bool
    late: str | None
    options: str

    def length(self, ticks):
        if self.time == "hours":
            return f"timedelta(hours={ticks})"
        return str(round(ticks * _UNITS[self.time], 6))

    def moment(self, ticks):
        zero = oracle.HOUR_ZERO.timestamp() if self.time == "hours" else 0
        return zero + ticks * _UNITS[self.time]

    def on_time(self, flow):
        return oracle.without_late(flow, self.lateness, self.late) if self.judges else flow

    def watermark(self, flow):
        return oracle.watermark(flow, self.lateness, self.idle)


def _clock(draw, *shapes):
    time = draw.pick("seconds", "seconds", "seconds", "quarters", "tenths", "hours")
    known = {shape.time for shape in shapes}
    if not draw.shape.live or known == {"exact"}:
        lateness = draw.pick(0, 2, 4, DISORDER)
    else:
        lateness = _NEVER_LATE if None in known else DISORDER
    # Whether a record that comes after a quiet time is late is chance, so none does.
    all_at_once = len(draw.case.stages) == 1 and draw.case.target == "simulator"
    idle = all_at_once and None not in known and time == "seconds" and draw.chance(0.6)
    late, options = None, ", idle=1" * idle
    if draw.may_write and all(shape.records != "any" for shape in shapes) and draw.chance(0.6):
        late, sink = draw.output("late")
        options += f", late={sink}"
    draw.note("acts at the end")
    draw.note(f"time in {time}")
    if draw.shape.live and any(x.timed for x in shapes) and any(x.endless for x in shapes):
        draw.note("timed step after a timed step")
    clock = Clock(time, lateness, draw.shape.live, idle, late, "")
    return clock._replace(options=f", lateness={clock.length(lateness)}{options}")


def _windows(draw, clock):
    """Give the code of some windows, and a function from records to {(start, end): records}."""
    kind = draw.pick("tumbling", "sliding", "session")
    if kind == "session":
        gap = draw.pick(2, 3, 6)
        return f"ab.session({clock.length(gap)})", lambda records: oracle.sessions(records, gap)
    if clock.time == "hours" and draw.chance(0.7):
        zone = draw.pick("Europe/Berlin", "America/New_York")
        days, every = (1, "") if kind == "tumbling" else (2, ", every=86400")
        code = f'ab.{kind}(days={days}{every}, tz="{zone}")'
        return code, lambda records: oracle.calendar_days(records, days, zone)
    size, offset = draw.pick(3, 4, 12), draw.pick(0, 0, 1)
    every = size if kind == "tumbling" else draw.pick(2, 3, 6)  # each divides a day of hours
    lengths = [size] if kind == "tumbling" else [size, every]
    code = f"ab.{kind}({', '.join(map(clock.length, lengths))}, offset={clock.length(offset)})"
    return code, lambda records: oracle.grid(records, size, every, offset)


def _collecting(draw):
    """Give the code that follows `window`, its key function or None, and a group's result."""
    strategy, splits = collecting.any_strategy(draw)
    options = strategy + draw.name()
    if draw.chance(0.6):
        key = draw.key()
        inner = collecting.collector(draw, collecting.needs_of(draw, key, splits))
        return f".group_by({key}, {inner.code}{options})", key, inner.meaning
    found = collecting.collector(draw, collecting.needs_of(draw, None, splits))

    def result(records):
        return next(iter(found.meaning(records).values())) if found.key else found.meaning(records)

    return f".collect_to_stream({found.code}{options})", found.key, result


def _results(flow, key, windows_of, result, show_window, watermark):
    groups = oracle.grouped(flow.records, function(key) if key else lambda record: None)
    return flow.of_records(
        ((show_window(span), value) if key else show_window(span), result(records))
        for value, group in groups.items()
        for span, records in windows_of(group).items()
        if span[1] <= watermark
    )


@STEPS.entry(weight=8)
def window(draw):
    clock = _clock(draw, draw.shape)
    windows, windows_of = _windows(draw, clock)
    time, on_error, diverted = draw.divert(clock.time)
    collect, key, result = _collecting(draw)
    bad_value = diverted and draw.chance(0.4)
    if bad_value:
        time, collect = clock.time, f".group_by(key, c.sum(picky(digit)){draw.name()})"
        key, result = "key", lambda records: sum(map(digit, records))

    def meaning(flow):
        flow = clock.on_time(oracle.screened(flow, function(time), diverted))
        watermark = clock.watermark(flow)
        if bad_value:
            flow = oracle.screened(flow, function("picky(digit)"), diverted)
        return _results(
            flow, key, windows_of, result, lambda span: tuple(map(clock.moment, span)), watermark
        )

    code = f".window({windows}, time={time}{clock.options}{on_error}){collect}"
    return Step(code, meaning, draw.shape.results(timed=True))


@STEPS.entry(weight=0.5)
def window_by_arrival(draw):
    """One window holds the next two centuries, so only the end of input closes it."""
    collect, key, result = _collecting(draw)
    draw.note("acts at the end")

    def meaning(flow):
        watermark = math.inf if flow.ended else 0
        return _results(flow, key, lambda group: {(0, 10**10): group}, result, tuple, watermark)

    return Step(f".window(ab.tumbling(10**10)){collect}", meaning, draw.shape.results(timed=True))


@STEPS.entry(weight=3)
def stateful_map_by_time(draw):
    clock, key, ttl = _clock(draw, draw.shape), draw.key(), draw.pick(None, 3, 8)
    in_order = draw.shape.has_order_for(key)
    step, on_error, diverted = draw.divert("chain" if in_order else "gap")
    if not in_order and key != "key":  # `gap` would give the key of one record of a tie
        return None
    if ttl and diverted:
        draw.note("ttl and divert")

    def meaning(flow):
        flow = clock.on_time(flow)
        watermark = clock.watermark(flow)
        reached = [item for item in flow.items if seconds(item.record) <= watermark]
        flow = flow.of(sorted(reached, key=lambda item: seconds(item.record)))
        return oracle.stateful_map(flow, function(key), function(step), diverted, ttl or math.inf)

    options = f"{clock.options}{on_error}" + (f", ttl={clock.length(ttl)}" if ttl else "")
    options += collecting.keyed_strategy(draw) + draw.name()
    return Step(
        f".stateful_map({key}, {step}, initial=int, time={clock.time}{options})",
        meaning,
        draw.shape.results(order="key" if key == "key" else None, records="tuples", timed=True),
    )


@STEPS.entry(weight=4)
def join_within(draw):
    if not has_room_for_other(draw):
        return None
    other = other_stream(draw, endless=may_be_endless(draw) and draw.chance(0.8))
    clock, key = _clock(draw, draw.shape, other.shape), draw.key()
    how, key_of = draw.pick("inner", "left", "right", "outer"), function(key)
    least, most = draw.pick((0, 0), (-2, 2), (0, 3), (1, 5), (-4, -1))
    within = clock.length(most)
    if least != -most:
        within = f"({clock.length(least)}, {within})"
    time = draw.pick(clock.time, f"({clock.time}, {clock.time})")

    def matches(left, right):
        return least <= seconds(right) - seconds(left) <= most and key_of(left) == key_of(right)

    def meaning(left):
        left, right = clock.on_time(left), clock.on_time(other.meaning(left.world))
        watermark = min(clock.watermark(left), clock.watermark(right))
        return oracle.join(
            left,
            right,
            how,
            matches,
            left_is_done=lambda record: seconds(record) + most < watermark,
            right_is_done=lambda record: seconds(record) - least < watermark,
        )

    options = f"{clock.options}{collecting.keyed_strategy(draw)}{draw.name()}"
    return Step(
        f'.join({other.code}, {key}, {key}, "{how}", within={within}, time={time}{options})',
        meaning,
        draw.shape.results(
            records=pairs_of(draw.shape, other.shape),
            endless=draw.shape.endless or other.shape.endless,
            timed=True,
        ),
    )

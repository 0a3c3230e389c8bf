"""The steps of a stream that go by time."""

import math
from fractions import Fraction
from typing import NamedTuple

from pipelines import collecting, functions, oracle
from pipelines.building import STEPS, Step
from pipelines.cases import DISORDER
from pipelines.functions import digit
from pipelines.inputs import other_stream
from pipelines.oracle import Item, function
from pipelines.steps import (
    has_room_for_other,
    have_one_unit,
    may_be_endless,
    pairs_of,
    updates,
    without_repeats,
)

_NEVER_LATE = 1000
_UNITS = {"seconds": 1, "quarters": Fraction(1, 4), "tenths": Fraction(1, 10), "hours": 3600}


class Clock(NamedTuple):
    """How a step comes by its time. Its lengths are in ticks, and `time` says how long one is."""

    time: str
    lateness: int | None = None
    """None if the step takes the time that its records carry."""
    judges: bool = False
    """Whether it finds records late, which a batch engine never does."""
    idle: bool = False
    late: str | None = None
    options: str = ""

    @property
    def reads(self):
        return self.lateness is not None

    def arguments(self, time=None):
        return f", time={time or self.time}{self.options}" * self.reads

    def length(self, ticks):
        if self.time == "hours":
            return f"timedelta(hours={ticks})"
        return str(functions.plain(float(ticks * _UNITS[self.time])))

    def moment(self, ticks):
        zero = oracle.HOUR_ZERO.timestamp() if self.time == "hours" else 0
        return zero + float(ticks * _UNITS[self.time])

    def last_instant(self, end):
        return end - Fraction(1, 10**6) / _UNITS[self.time]

    def read(self, flow):
        if not self.reads:
            return flow
        return oracle.read_time(
            flow, self.lateness, judges=self.judges, idle=self.idle, late=self.late
        )

    def leaves(self, shape, *others, **changes):
        """Give the shape after the step. Its results carry a time if any of its inputs did."""
        for other in others:
            shape = shape.beside(other, carries=shape.carries or other.carries)
        return shape.results(
            carries=shape.carries and self.time,
            timed=shape.timed | {self.time},
            ends_by_chance=shape.ends_by_chance or self.idle,
            **changes,
        )


def _clock(draw, *shapes):
    carried = {shape.carries for shape in shapes}
    if len(carried) == 1 and None not in carried and draw.chance(0.85):
        draw.note("acts at the end")
        return Clock(carried.pop())
    return _reading(draw, *shapes)


def _reading(draw, *shapes):
    earlier = frozenset().union(*(shape.timed for shape in shapes))
    time = draw.pick("seconds", "seconds", "seconds", "quarters", "tenths", "hours")
    time = draw.shape.carries or min(earlier, default=time)
    known = {shape.time if earlier <= {time} else None for shape in shapes}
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
    judges = draw.shape.live and known == {"exact"}
    clock = Clock(time, lateness, judges, idle, late)
    return clock._replace(options=f", lateness={clock.length(lateness)}{options}")


@STEPS.entry(weight=14)
def with_time(draw):
    if draw.shape.carries and not draw.label.endswith("ru") and draw.chance(0.8):
        return None
    clock = _reading(draw, draw.shape)
    time, on_error, diverted = draw.divert(clock.time)
    far = ", max_ahead=10**9" * (draw.chance(0.2) and clock.time != "hours" and draw.may_write)
    chance = draw.shape.ends_by_chance or clock.idle
    return Step(
        f".with_time({time}{clock.options}{far}{on_error})",
        lambda flow: clock.read(oracle.screened(flow, function(time), diverted)),
        draw.shape.but(carries=clock.time, had_time=True, ends_by_chance=chance),
    )


def _windows(draw, clock, kinds=("tumbling", "sliding", "session")):
    """Give the code of some windows, and a function from items to {(start, end): records}."""
    kind = draw.pick(*kinds)
    if kind == "session":
        gap = draw.pick(2, 3, 6)
        return f"ab.session({clock.length(gap)})", lambda items: oracle.sessions(items, gap)
    if clock.time == "hours" and draw.chance(0.7):
        zone = draw.pick("Europe/Berlin", "America/New_York")
        days, every = (1, "") if kind == "tumbling" else (2, ", every=86400")
        code = f'ab.{kind}(days={days}{every}, tz="{zone}")'
        return code, lambda items: oracle.calendar_days(items, days, zone)
    size, offset = draw.pick(3, 4, 12), draw.pick(0, 0, 1)
    every = size if kind == "tumbling" else draw.pick(2, 3, 6)  # each divides a day of hours
    lengths = [size] if kind == "tumbling" else [size, every]
    code = f"ab.{kind}({', '.join(map(clock.length, lengths))}, offset={clock.length(offset)})"
    return code, lambda items: oracle.grid(items, size, every, offset)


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


def _results(flow, key, windows_of, result, clock, watermark):
    groups = oracle.grouped(flow.items, lambda item: function(key)(item.record) if key else None)
    items = []
    for value, group in groups.items():
        for span, records in windows_of(group).items():
            if span[1] <= watermark:
                shown = tuple(map(clock.moment, span))
                record = (shown, value) if key else shown, result(records)
                items.append(Item(None, record, clock.last_instant(span[1])))
    return flow.after_timed_step(items)


@STEPS.entry(weight=9)
def window(draw):
    clock = _clock(draw, draw.shape)
    windows, windows_of = _windows(draw, clock)
    time, on_error, diverted = draw.divert(clock.time)
    collect, key, result = _collecting(draw)
    bad_value = diverted and (draw.chance(0.4) or not clock.reads)
    if bad_value:
        time, collect = clock.time, f".group_by(key, c.sum(picky(digit)){draw.name()})"
        key, result = "key", lambda records: sum(map(digit, records))

    def meaning(flow):
        flow = clock.read(oracle.screened(flow, function(time), diverted))
        if bad_value:
            flow = oracle.screened(flow, function("picky(digit)"), diverted)
        return _results(flow, key, windows_of, result, clock, flow.watermark)

    code = f".window({windows}{clock.arguments(time)}{on_error}){collect}"
    return Step(code, meaning, clock.leaves(draw.shape))


@STEPS.entry(weight=2)
def early_window(draw):
    clock = _clock(draw, draw.shape)
    windows, windows_of = _windows(draw, clock, ("tumbling", "sliding"))

    def meaning(flow):
        flow = clock.read(flow)
        return updates(flow, _results(flow, "key", windows_of, len, clock, math.inf).records)

    code = f".window({windows}{clock.arguments()}, early={draw.pick(0.1, 1)})"
    code += f".group_by(key, c.count(){collecting.keyed_strategy(draw)}{draw.name()})"
    shape = clock.leaves(draw.shape, records="tuples").but(carries=None)
    return Step(code + without_repeats(draw), meaning, shape)


@STEPS.entry(weight=0.5)
def window_by_arrival(draw):
    """One window holds the next two centuries, so only the end of input closes it."""
    if draw.shape.had_time:
        return None
    collect, key, result = _collecting(draw)
    draw.note("acts at the end")

    def one_window(items):
        return {(0, 10**10): [item.record for item in items]}

    def meaning(flow):
        watermark = math.inf if flow.ended else 0
        return _results(flow, key, one_window, result, Clock("seconds"), watermark)

    return Step(f".window(ab.tumbling(10**10)){collect}", meaning, draw.shape.results())


def _in_own_order(draw, clock, key):
    """The shape after a step that gives events in the order of their times."""
    known = "bounded" if clock.reads and draw.shape.time else None
    order = "key" if key == "key" else None
    return clock.leaves(draw.shape, order=order, records="tuples", time=known)


@STEPS.entry(weight=4)
def stateful_map_by_time(draw):
    clock, key, ttl = _clock(draw, draw.shape), draw.key(), draw.pick(None, 3, 8)
    in_order = draw.shape.has_order_for(key)
    step, on_error, diverted = draw.divert("chain" if in_order else "gap")
    if not in_order and key != "key":  # `gap` would give the key of one record of a tie
        return None
    if not in_order and not clock.reads:  # records of one time may differ in their `seconds`
        step = step.replace("gap", "tally")

    def meaning(flow):
        flow = oracle.in_time_order(clock.read(flow))
        return oracle.stateful_map(flow, function(key), function(step), diverted, ttl or math.inf)

    options = f"{clock.arguments()}{on_error}" + (f", ttl={clock.length(ttl)}" if ttl else "")
    options += collecting.keyed_strategy(draw) + draw.name()
    shape = _in_own_order(draw, clock, key)
    return Step(
        f".stateful_map({key}, {step}, initial=int{options})",
        meaning,
        shape.but(order=None) if "tally" in step else shape,
    )


@STEPS.entry(weight=3)
def distinct_by_time(draw):
    if not draw.shape.carries:
        return None
    clock, ttl = Clock(draw.shape.carries), draw.pick(1, 3, 8)
    key = "key" if draw.shape.has_order_for("key") else "show"
    draw.note("acts at the end")

    def meaning(flow):
        flow = oracle.in_time_order(flow)
        marked = oracle.stateful_map(flow, function(key), functions.first_only, None, ttl)
        return oracle.each(marked, list)

    options = f"ttl={clock.length(ttl)}{collecting.keyed_strategy(draw)}{draw.name()}"
    shape = _in_own_order(draw, clock, key).but(records=draw.shape.records)
    return Step(f".distinct({key}, {options})", meaning, shape)


@STEPS.entry(weight=12)
def process(draw):
    if draw.shape.carries != "seconds":
        return None
    on_record, on_error, diverted = draw.divert("remind")
    on_timer = "ring" if draw.shape.ends_by_chance else draw.pick("ring", "ring_again")
    draw.note("acts at the end")

    def meaning(flow):
        flow = oracle.in_time_order(flow)
        return oracle.process(
            flow, functions.key, function(on_record), function(on_timer), diverted
        )

    options = f"{on_error}{collecting.keyed_strategy(draw)}{draw.name()}"
    code = f".process(key, {on_record}, on_timer={on_timer}{options})"
    return Step(code, meaning, _in_own_order(draw, Clock("seconds"), "key"))


@STEPS.entry(weight=6)
def join_within(draw):
    if not has_room_for_other(draw):
        return None
    other = other_stream(draw, endless=may_be_endless(draw) and draw.chance(0.8))
    if not have_one_unit(draw.shape, other.shape):
        return None
    clock, key = _clock(draw, draw.shape, other.shape), draw.key()
    how, key_of = draw.pick("inner", "inner", "left", "right", "outer"), function(key)
    least, most = draw.pick((0, 0), (-2, 2), (0, 3), (1, 5), (-4, -1))
    within = clock.length(most)
    if least != -most:
        within = f"({clock.length(least)}, {within})"
    time = draw.pick(clock.time, f"({clock.time}, {clock.time})")
    # A pair's later time is never behind the watermark, so a step after it can read that anew.
    is_known = draw.shape.time and other.shape.time and clock.lateness != _NEVER_LATE
    as_events = how == "inner" and clock.reads and is_known and draw.chance(0.7)

    def matches(left, right):
        is_near = least <= right.time - left.time <= most
        return is_near and key_of(left.record) == key_of(right.record)

    def meaning(left):
        left, right = clock.read(left), clock.read(other.meaning(left.world))
        watermark = min(left.watermark, right.watermark)
        joined = oracle.join(
            left,
            right,
            how,
            matches,
            left_is_done=lambda item: item.time + most < watermark,
            right_is_done=lambda item: item.time - least < watermark,
            reach=(least, most),
        )
        joined = joined.after_timed_step(joined.items)
        return oracle.each(joined, lambda pair: [functions.latest(pair)]) if as_events else joined

    options = f"{clock.arguments(time)}{collecting.keyed_strategy(draw)}{draw.name()}"
    shape = clock.leaves(
        draw.shape,
        other.shape,
        records="tuples" if as_events else pairs_of(draw.shape, other.shape),
        endless=draw.shape.endless or other.shape.endless,
        time="bounded" if as_events else None,
    )
    code = f'.join({other.code}, {key}, {key}, "{how}", within={within}{options})'
    return Step(code + ".map(latest)" * bool(as_events), meaning, shape)

"""Windows, joins within a time bound and `ttl` give what the plain loop gives."""

from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import parts

Event = tuple[str, int]
"""(key, time)"""
Span = tuple[int, int]
"""A window's (start, end)."""

key_of, time_of = itemgetter(0), itemgetter(1)

# The times start before 1970, fall on the edges of windows, and leave some windows empty.
# Some of a key's gaps are exactly `GAP`, and some are one less or one more.
TIMES = {
    "a": [-11, -10, -1, 0, 4, 9, 10, 10, 20, 26, 61, 62, 70],
    "b": [-3, 2, 3, 15, 19, 24, 30, 58, 64, 69],
    "c": [9, 75],
}
EVENTS = sorted(((key, time) for key, times in TIMES.items() for time in times), key=time_of)
GAP = 5
LATENESS = 30


def spread(engine: Engine, events: list[Event]) -> ab.Stream[Event]:
    """Deal the events to three partitions, beside an empty one. The first partition starts out of
    order, by less than `LATENESS`, so no event is late."""
    first, second, third = events[0::3], events[1::3], events[2::3]
    first[:2] = reversed(first[:2])
    return parts(engine, first, [], second, third)


def fixed_windows(times: list[int], length: int, every: int, offset: int) -> dict[Span, list[int]]:
    windows = defaultdict(list)
    for time in times:
        for start in range(time - length + 1, time + 1):
            if (start - offset) % every == 0:
                windows[start, start + length].append(time)
    return windows


def sessions(times: list[int]) -> dict[Span, list[int]]:
    runs: list[list[int]] = []
    for time in times:
        if not runs or time - runs[-1][-1] >= GAP:
            runs.append([])
        runs[-1].append(time)
    return {(run[0], run[-1] + GAP): run for run in runs}


WINDOWS: dict[str, tuple[Any, Any]] = {
    "tumbling": (ab.tumbling(seconds=10), lambda times: fixed_windows(times, 10, 10, 0)),
    "sliding": (
        ab.sliding(seconds=10, every=4, offset=1),
        lambda times: fixed_windows(times, 10, 4, 1),
    ),
    "session": (ab.session(seconds=GAP), sessions),
}
"""Each kind of window, and the plain function that puts sorted times into such windows."""


def in_any_order(records: Iterable[Any]) -> list[str]:
    return sorted(map(repr, records))


class EventTimeTests:
    @pytest.mark.parametrize("kind", WINDOWS)
    def test_windows_by_key_equal_plain_python(self, engine: Engine, kind: str) -> None:
        windows, plain = WINDOWS[kind]
        windowed = spread(engine, EVENTS).window(windows, time=time_of, lateness=LATENESS)
        results = windowed.group_by(key_of, c.to_list(time_of)).to_list()
        found = [(key, (w.start, w.end), sorted(times)) for (w, key), times in results]
        expected = [(key, *window) for key in TIMES for window in plain(TIMES[key]).items()]
        assert sorted(found) == sorted(expected)

    @pytest.mark.parametrize("kind", WINDOWS)
    def test_windows_without_a_key_equal_plain_python(self, engine: Engine, kind: str) -> None:
        windows, plain = WINDOWS[kind]
        windowed = spread(engine, EVENTS).window(windows, time=time_of, lateness=LATENESS)
        results = windowed.collect_to_stream(c.all_of(n=c.count(), sum=c.sum(time_of))).to_list()
        found = [((w.start, w.end), result["n"], result["sum"]) for w, result in results]
        all_times = plain([time for _, time in EVENTS])
        expected = [(span, len(times), sum(times)) for span, times in all_times.items()]
        assert sorted(found) == sorted(expected)

    @pytest.mark.parametrize(
        ("how", "within", "least", "most"), [("inner", 3, -3, 3), ("outer", (1, 4), 1, 4)]
    )
    def test_a_join_within_a_time_bound_equals_a_nested_loop(
        self, engine: Engine, how: Any, within: Any, least: int, most: int
    ) -> None:
        others = [("a", -14), ("a", -7), ("b", 2), ("d", 9), ("a", 13), ("b", 19), ("b", 63)]
        pairs = [
            (left, right)
            for left in EVENTS
            for right in others
            if key_of(left) == key_of(right) and least <= time_of(right) - time_of(left) <= most
        ]
        expected: list[Any] = list(pairs)
        if how == "outer":
            expected += [(left, None) for left in EVENTS if all(left != p[0] for p in pairs)]
            expected += [(None, right) for right in others if all(right != p[1] for p in pairs)]
        joined = spread(engine, EVENTS).join(
            spread(engine, others),
            key_of,
            key_of,
            how,
            within=within,
            time=time_of,
            lateness=LATENESS,
        )
        assert in_any_order(joined.to_list()) == in_any_order(expected)

    def test_a_key_sees_its_records_in_time_order_until_its_ttl_ends(self, engine: Engine) -> None:
        def step(seen: list[int], event: Event) -> tuple[list[int], tuple[Event, list[int]]]:
            return [*seen, time_of(event)], (event, seen)

        expected = [
            ((key, time), run[:n])
            for key, times in TIMES.items()
            for run in sessions(times).values()
            for n, time in enumerate(run)
        ]
        stream = spread(engine, EVENTS).stateful_map(
            key_of, step, initial=list, time=time_of, lateness=LATENESS, ttl=GAP
        )
        assert sorted(stream.to_list()) == sorted(expected)

    def test_a_ttl_by_the_clock_keeps_a_recent_key(self, engine: Engine) -> None:
        def step(count: int, event: Event) -> tuple[int, tuple[str, int]]:
            return count + 1, (key_of(event), count)

        stream = spread(engine, EVENTS).stateful_map(key_of, step, initial=int, ttl=3600)
        expected = [(key, n) for key, times in TIMES.items() for n in range(len(times))]
        assert sorted(stream.to_list()) == expected

    def test_time_is_carried_from_step_to_step(self, engine: Engine) -> None:
        timed = spread(engine, EVENTS).with_time(time_of, lateness=LATENESS)
        tens = timed.map(key_of).window(ab.tumbling(10)).group_by(str, c.count())
        thirties = tens.window(ab.tumbling(30)).collect_to_stream(c.sum(itemgetter(1)))
        windows = fixed_windows([time for _, time in EVENTS], 30, 30, 0)
        assert dict(thirties) == {span: len(times) for span, times in windows.items()}

    def test_timers_fire_in_the_order_of_time(self, engine: Engine) -> None:
        def put_off(state: None, event: Event, ctx: ab.ProcessContext) -> None:
            ctx.at(ctx.time + GAP - 0.5)

        def report(state: None, tag: None, ctx: ab.ProcessContext) -> None:
            ctx.emit((ctx.key, ctx.time + 0.5))

        timed = spread(engine, EVENTS).with_time(time_of, lateness=LATENESS)
        ends = [(key, end) for key, times in TIMES.items() for _, end in sessions(times)]
        assert sorted(timed.process(key_of, put_off, on_timer=report)) == ends

    def test_async_results_and_running_totals(self, engine: Engine) -> None:
        async def key_later(event: Event) -> str:
            return event[0]

        totals = spread(engine, EVENTS).map_async(key_later).running(str, c.count())
        assert dict(totals) == {key: len(times) for key, times in TIMES.items()}

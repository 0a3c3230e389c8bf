"""Windows and the other steps that go by time: plain Python, batch and live give the same.

The live jobs run in the simulator, so hosts crash and messages are lost throughout.
"""

import itertools
import math
import operator
import random
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from operator import itemgetter
from zoneinfo import ZoneInfo

import pytest
from live_jobs import Feed, count, on, same, written
from seeding import scaled

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch import strategies as s
from anabranch.testing import Collected, Simulator

KEY, TIME = itemgetter(0), itemgetter(1)
BERLIN = ZoneInfo("Europe/Berlin")
pytestmark = pytest.mark.usefixtures("inline")


def events(seed, count=120):
    """(key, time, serial), up to 7 s out of order."""
    luck = random.Random(seed)
    return [(luck.choice("aaabcd"), 2 * n - luck.randrange(8), n) for n in range(count)]


def plain_grid(records, size, every):
    groups = defaultdict(list)
    for record in records:
        for start in range(-50 * every, 400, every):
            if start <= record[1] < start + size:
                groups[(start, start + size), record[0]].append(record)
    return groups


def plain_sessions(records, gap):
    groups = {}
    for key in set(map(KEY, records)):
        runs = []
        for record in sorted((r for r in records if r[0] == key), key=TIME):
            if not runs or record[1] - runs[-1][-1][1] >= gap:
                runs.append([])
            runs[-1].append(record)
        for run in runs:
            groups[(run[0][1], run[-1][1] + gap), key] = sorted(run, key=itemgetter(2))
    return groups


WINDOWS = {
    "tumbling": (ab.tumbling(seconds=10), lambda r: plain_grid(r, 10, 10)),
    "sliding": (ab.sliding(seconds=10, every=4), lambda r: plain_grid(r, 10, 4)),
    "with gaps": (ab.sliding(3, 10), lambda r: plain_grid(r, 3, 10)),
    "session": (ab.session(gap=5), lambda r: plain_sessions(r, 5)),
}


def finished(seed, build, records):
    with Simulator(seed) as sim:
        build(on(sim, ab.stream(records))).start(out := Collected()).wait()
    return out.records


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_hold_their_records_in_order(kind, seed):
    (windows, plain), records = WINDOWS[kind], events(seed)

    def build(stream):
        return stream.window(windows, time=TIME, lateness=7).group_by(KEY)

    expected = sorted(plain(records).items())
    assert (
        sorted(build(ab.stream(records).with_engine("local" if seed == 0 else "inline")))
        == expected
    )
    assert sorted(finished(seed, build, records)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [s.Keyed, s.Shuffle, s.PartialKey, s.WChoices, s.DChoices])
@pytest.mark.parametrize("kind", ["tumbling", "sliding", "session"])
@pytest.mark.parametrize("seed", range(scaled(1)))
def test_each_window_comes_once_under_any_strategy_while_input_goes_on(kind, strategy, seed):
    (windows, plain), records = WINDOWS[kind], events(seed, 90)
    both = c.all_of(c.count(), ab.Collector(set, set.add, operator.or_, sorted))
    feed, out = Feed([], [], []), Collected()
    with Simulator(seed) as sim:
        windowed = on(sim, feed).window(windows, time=TIME, lateness=7)
        job = windowed.group_by(KEY, both, strategy=strategy(3), name="w").start(out)
        for n, record in enumerate([*records, *[("end", 1000, 0)] * 3]):
            feed.lists[n % 3].append(record)
            sim.advance(0.3 * (n % 10 == 0))
        settle(sim)
        assert job.status().nodes["w"].watermark == 993
    expected = [(where, (len(own), sorted(own))) for where, own in plain(records).items()]
    assert sorted(out.records) == sorted(expected)


def settle(sim, seconds=15):
    sim.faults = False
    sim.advance(seconds)


@pytest.mark.parametrize(
    "collector", [c.to_list(), c.all_of(c.count(), c.to_list()), c.to_dict(same, same)]
)
def test_a_strategy_that_splits_keys_refuses_a_collector_that_depends_on_order(collector):
    with Simulator(1) as sim, pytest.raises(ab.UsageError, match=r"order of its records.*Keyed"):
        on(sim, ab.stream("ab")).group_by(same, collector, strategy=s.WChoices()).start()


@pytest.mark.parametrize("strategy", [s.Shuffle, s.WChoices])
def test_a_combiner_is_the_merge(strategy):
    stats = c.all_of(
        c.mean(TIME), c.top(2), c.quantile(0.5, TIME), c.fold(0, lambda n, _: n + 1, operator.add)
    )
    live = finished(1, lambda x: x.group_by(KEY, stats, strategy=strategy(3)), events(1))
    assert dict(live) == dict(ab.stream(events(1)).group_by(KEY, stats))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_late_record_opens_no_window(tmp_path, shuffled):
    def build(stream):
        if shuffled:
            stream = stream.stateful_map(bool, lambda _, t: (None, t), initial=int)
        late = sinks.jsonl(tmp_path / "late.jsonl")
        return stream.window(ab.tumbling(10), time=same, late=late).collect_to_stream(c.count())

    assert finished(1, build, [1, 100, 2]) == [((0, 10), 1), ((100, 110), 1)]
    assert written(tmp_path / "late.jsonl") == [2]
    assert dict(build(ab.stream([1, 100, 2]))) == {(0, 10): 2, (100, 110): 1}


def test_lateness_is_judged_within_a_partition_and_logged():
    with Simulator(1) as sim:
        windowed = on(sim, ab.stream([50, 45, 44, 1, 2, 3], partitions=2)).window(
            ab.tumbling(10), time=same, lateness=5
        )
        (job := windowed.collect_to_stream(c.to_list()).start(out := Collected())).wait()
        assert sum(node.late for node in job.status().nodes.values()) == 1
    assert out.records == [((0, 10), [1, 2, 3]), ((40, 50), [45]), ((50, 60), [50])]
    assert any("1 late records" in line and "such as 44" in line for line in sim.log)


@pytest.mark.slow
def test_an_idle_partition_stops_holding_windows_open(tmp_path):
    feed, held, freed = Feed([1, 25], []), Collected(), Collected()
    with Simulator(1, faults=False) as sim:
        for name, idle, out in (("held", None, held), ("freed", 5, freed)):
            late = sinks.jsonl(tmp_path / f"{name}.jsonl")
            windowed = on(sim, feed, name).window(ab.tumbling(10), time=same, idle=idle, late=late)
            job = windowed.collect_to_stream(c.count(), name="w").start(out)
            first = job if idle is None else first  # noqa: F821
        sim.advance(3)
        assert freed.records == []
        sim.advance(4)
        assert (held.records, freed.records) == ([], [((0, 10), 1)])
        assert first.status().nodes["w"].held_by == "1 of Feed"
        feed.lists[1].append(3)
        sim.advance(20)
    assert freed.records == [((0, 10), 1), ((20, 30), 1)]
    assert written(tmp_path / "freed.jsonl") == [3]


def test_a_source_that_is_down_is_not_idle():
    class Flaky(Feed):
        def poll(self, partition, position):
            if down:
                raise ab.UnavailableError("no answer")
            return super().poll(partition, position)

    feed, out, down = Flaky([1, 25], []), Collected(), []
    with Simulator(1, faults=False) as sim:
        windowed = on(sim, feed, readers=1).window(ab.tumbling(10), time=same, idle=5)
        job = windowed.collect_to_stream(c.count()).start(out)
        sim.advance(2)
        down.append(True)
        sim.advance(60)
        assert (job.status().state, job.status().error) == ("waiting", "source: no answer")
        feed.lists[1].extend([2, 26])
        down.clear()
        sim.advance(3)
        assert (job.status().state, out.records) == ("running", [((0, 10), 2)])


def test_days_follow_the_clock_change():
    hours = [datetime(2026, 10, 23, 22, tzinfo=UTC) + timedelta(hours=n) for n in range(73)]

    def build(stream):
        days = ab.tumbling(days=1, tz="Europe/Berlin")
        return stream.window(days, time=same).collect_to_stream(c.count())

    midnights = [datetime(2026, 10, day, tzinfo=BERLIN) for day in (24, 25, 26, 27)]
    expected = list(zip(itertools.pairwise(midnights), [24, 25, 24], strict=True))
    assert sorted(build(ab.stream(hours))) == finished(1, build, hours) == expected


@pytest.mark.parametrize(
    ("windows", "time", "window"),
    [
        (ab.tumbling(10), -0.5, (-10, 0)),
        (ab.tumbling(0.25), Decimal("1.25"), (1.25, 1.5)),
        (ab.tumbling(hours=1, offset=1800), 0, (-1800, 1800)),
        (
            ab.tumbling(timedelta(hours=1)),
            datetime(2026, 3, 1, 9, 59),
            (datetime(2026, 3, 1, 9), datetime(2026, 3, 1, 10)),
        ),
        (
            ab.tumbling(days=7, tz=BERLIN),
            date(2026, 10, 25),
            (datetime(2026, 10, 19), datetime(2026, 10, 26)),
        ),
        (
            ab.session(minutes=1),
            datetime(2026, 1, 1, tzinfo=BERLIN),
            tuple(datetime(2025, 12, 31, 23, m, tzinfo=UTC) for m in (0, 1)),
        ),
    ],
)
def test_a_window_has_ends_like_its_times(windows, time, window):
    def build(stream):
        return stream.window(windows, time=same).collect_to_stream(c.count())

    assert build(ab.stream([time])).to_list() == finished(1, build, [time]) == [(window, 1)]


@pytest.mark.parametrize("time", ["2026-01-01", None, math.nan, math.inf, True])
def test_what_is_no_time_is_named(time):
    def build(stream):
        return stream.window(ab.tumbling(1), time=same).collect_to_stream(c.count())

    with pytest.raises(ab.UsageError, match="A time is a finite number"):
        build(ab.stream([1, time])).count()
    with pytest.raises(ab.UsageError, match=f"(?s)A time is a finite.*record: {time!r}"):
        finished(1, build, [1, time])


@pytest.mark.parametrize(
    "make",
    [
        ab.tumbling,
        lambda: ab.tumbling(-1),
        lambda: ab.sliding(10),
        lambda: ab.sliding(10_000, 1),
        lambda: ab.tumbling(hours=1, tz="UTC"),
        lambda: ab.tumbling(days=1, tz="Mars/Olympus"),
        lambda: ab.stream([]).window(60),
        lambda: ab.stream([]).window(ab.tumbling(1), lateness=5),
        lambda: ab.stream([]).join(ab.stream([]), same, same, within=(2, 1)),
        lambda: ab.stream([]).join(ab.stream([]), same, same, time=same),
    ],
)
def test_senseless_options_are_refused(make):
    with pytest.raises(ab.UsageError):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [s.Keyed(), s.Shuffle()])
def test_a_window_by_arrival_closes_after_a_restart_and_leaves_no_state(strategy):
    feed, out = Feed(["a", "a"]), Collected()
    with Simulator(1, faults=False) as sim:
        stream = (
            on(sim, feed)
            .window(ab.tumbling(hours=1))
            .group_by(same, c.count(), strategy=strategy, name="w")
        )
        job = stream.start(out)
        sim.advance(5)
        ((window, seen),) = ab.wait(job.state("w").get("a")).items()
        job.stop()
        sim.restart()
        sim.advance(3600)
        job = stream.start(out)
        sim.advance(5)
        assert (seen, out.records) == (2, [((window, "a"), 2)])
        assert ab.wait(job.state("w").get("a")) is None


def test_open_windows_survive_a_stop_and_more_workers():
    feed, out = Feed([(key, 1) for key in "abcdef"]), Collected()
    with Simulator(2) as sim:
        for workers, more in ((2, [(key, 2) for key in "abcdef"]), (3, [("z", 10)]), (1, [])):
            windowed = on(sim, feed).window(ab.tumbling(10), time=TIME)
            job = windowed.group_by(KEY, c.count(), strategy=s.Keyed(workers), name="w").start(out)
            settle(sim)
            job.stop()
            assert bool(out.records) == (workers == 1)
            feed.lists[0].extend(more)
    assert sorted(out.records) == [(((0, 10), key), 2) for key in "abcdef"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_windows_of_windows(seed):
    def build(stream):
        counts = stream.window(ab.tumbling(10), time=TIME, lateness=7).group_by(KEY, c.count())
        longer = counts.window(ab.tumbling(50), time=lambda result: result[0][0].start)
        return longer.collect_to_stream(c.sum(TIME))

    records, out = events(seed), Collected()
    expected = sorted(build(ab.stream(records)))
    assert sorted(finished(seed, build, records)) == expected
    with Simulator(seed) as sim:
        build(on(sim, Feed([*records, ("z", 1000), ("z", 2000)]))).start(out)
        sim.advance(3)
        settle(sim)
    assert sorted(out.records) == expected


@pytest.mark.slow
@pytest.mark.parametrize("ttl", [None, 6])
@pytest.mark.parametrize("seed", range(3))
def test_a_key_sees_its_records_in_the_order_of_time(seed, ttl):
    def build(stream):
        return stream.stateful_map(KEY, count, initial=int, time=TIME, lateness=7, ttl=ttl)

    records, seen, expected = events(seed), {}, []
    for record in sorted(records, key=TIME):
        n, last = seen.get(record[0], (0, math.inf))
        n = 1 if ttl and record[1] - last >= ttl else n + 1
        seen[record[0]] = n, record[1]
        expected.append((record, n))
    assert sorted(build(ab.stream(records))) == sorted(expected)
    assert sorted(finished(seed, build, records)) == sorted(expected)


@pytest.mark.slow
@pytest.mark.parametrize("time", [None, TIME])
def test_state_is_forgotten_after_its_ttl(time):
    feed, out = Feed([("a", 0), ("a", 0)]), Collected()
    with Simulator(1, faults=False) as sim:
        job = (
            on(sim, feed)
            .stateful_map(KEY, count, initial=int, ttl=30, time=time, name="n")
            .start(out)
        )
        sim.advance(10)
        assert ab.wait(job.state("n").get("a")) == 2
        feed.lists[0].append(("b", 31))
        sim.advance(25)
        assert [ab.wait(job.state("n").get(key, "gone")) for key in "ab"] == ["gone", 1]
        feed.lists[0].append(("a", 32))
        sim.advance(2)
    assert out.records[-1] == (("a", 32), 1)


@pytest.mark.slow
@pytest.mark.parametrize("within", [3, (1, 5)])
@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_a_join_within_a_time_bound(how, within):
    left, right = events(1, 50), events(2, 60)
    least, most = within if isinstance(within, tuple) else (-within, within)
    pairs = [(x, y) for x in left for y in right if x[0] == y[0] and least <= y[1] - x[1] <= most]
    lone = [(x, None) for x in left if x not in dict(pairs)] * (how in ("left", "outer"))
    lone += [(None, y) for y in right if y not in map(TIME, pairs)] * (how in ("right", "outer"))

    def build(stream):
        return stream.join(ab.stream(right), KEY, KEY, how, within=within, time=TIME, lateness=7)

    for found in (build(ab.stream(left)), finished(len(how), build, left)):
        assert sorted(found, key=repr) == sorted(pairs + lone, key=repr)


def test_a_join_within_a_time_bound_forgets():
    left, right, out = Feed([("a", 1), ("b", 2)]), Feed([("a", 3)]), Collected()
    with Simulator(1, faults=False) as sim:
        job = (
            on(sim, left)
            .join(ab.read(right), KEY, KEY, "left", within=5, time=TIME, name="j")
            .start(out)
        )
        sim.advance(2)
        assert out.records == [(("a", 1), ("a", 3))]
        assert ab.wait(job.state("j").get("a")) == ([("a", 1)], [("a", 3)])
        for feed in (left, right):
            feed.lists[0].append(("z", 9))
        sim.advance(2)
        assert ab.wait(job.state("j").get("a")) is None
    assert out.records[1:] in itertools.chain.from_iterable(
        [list(p)] for p in itertools.permutations([(("z", 9), ("z", 9)), (("b", 2), None)])
    )


def test_the_end_of_input_closes_windows_for_good():
    out = Collected()
    with Simulator(1) as sim:
        for times in ([1, 2], [1, 2, 3, 11]):
            windowed = on(sim, ab.stream(times)).window(ab.tumbling(10), time=same)
            (job := windowed.collect_to_stream(c.count(), name="w").start(out)).wait()
        assert job.status().nodes["w"].late == 1
    assert out.records == [((0, 10), 2), ((10, 20), 1)]


def test_a_record_right_at_the_watermark_may_cause_output_that_gets_a_time():
    feed = Feed([5])
    with Simulator(0, hosts=2, faults=False) as sim:
        ordered = on(sim, feed).stateful_map(bool, lambda n, t: (n, t), initial=int, time=float)
        counts = ordered.window(ab.tumbling(10), time=float).collect_to_stream(c.count())
        counts.map(lambda result: result[1]).start(out := Collected())
        for time in (5, 30, 60):
            sim.advance(2)
            feed.lists[0].append(time)
        sim.advance(2)
        assert list(out.records) == [2, 1]

"""`with_time`: records carry their time, and the watermark follows them through every step."""

import math
from datetime import UTC, datetime, timedelta
from operator import itemgetter

import pytest
from live_jobs import Feed, on, same, written
from servers import patiently

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.base.seconds import last_instant, plus, whole_microseconds
from anabranch.testing import Collected, Simulator

first, second = itemgetter(0), itemgetter(1)


@pytest.fixture(params=["inline", "live"])
def stream(request):
    engine = engines.Live(hosts=0) if request.param == "live" else "inline"
    return lambda items: ab.stream(items, partitions=1).with_engine(engine)


@pytest.fixture
def sim():
    with Simulator(1, hosts=2, faults=False) as cluster:
        yield cluster


def times_of(stream):
    def tell(state, record, ctx):
        ctx.emit((ctx.time, record))

    return sorted(stream.process(type, tell), key=first)


def counted(stream, size=10):
    counts = stream.window(ab.tumbling(size)).collect_to_stream(c.count())
    return counts.map(lambda result: (result[0].start, result[1]))


def test_each_kind_of_output_has_its_time(stream):
    left, right = stream([1, 20]).with_time(same), ab.stream([3, 40], partitions=1).with_time(same)
    assert times_of(left.flat_map(lambda n: "ab")) == [(1, "a"), (1, "b"), (20, "a"), (20, "b")]
    assert times_of(counted(left)) == [(9.999999, (0, 1)), (29.999999, (20, 1))]
    assert times_of(left.join(right, type, type, "outer", within=(-1, 5))) == [
        (3, (1, 3)),
        (25, (20, None)),
        (41, (None, 40)),
    ]
    assert times_of(left.lookup(ab.stream([7]), type, type)) == [(1, (1, 7)), (20, (20, 7))]
    assert times_of(left.join(ab.stream([7]), type, type)) == [(1, (1, 7)), (20, (20, 7))]
    assert [time for time, _ in times_of(left.join(right, type, type))] == [3, 20, 40, 40]


def test_a_filter_that_empties_a_partition_holds_nothing(sim):
    out, healthy = Collected(), [(t, 200) for t in range(0, 50, 5)]
    hits = on(sim, Feed([(1, 500), (12, 500), (35, 200)], healthy)).with_time(first)
    counted(hits.filter(lambda hit: hit[1] == 500)).start(out)
    sim.advance(2)
    assert out.records == [(0, 1), (10, 1)]


def test_a_window_closes_though_the_one_before_it_has_nothing_to_do(sim):
    out, feed = Collected(), Feed([1, 8])
    counted(counted(on(sim, feed).with_time(same), 7), 10).start(out)
    sim.advance(2)
    feed.lists[0].append(10)
    sim.advance(2)
    assert out.records == [(0, 1)]


def test_status_names_the_partition_that_holds_the_watermark_and_since_when(sim):
    feed = Feed([1, 50], [20])
    job = counted(counted(on(sim, feed).with_time(same, lateness=2)), 100).start()
    sim.advance(30)
    feed.lists[0].append(90)
    sim.advance(2)
    for name in ("window", "window-2"):
        node = job.status().nodes[name]
        assert (node.watermark, node.held_by[:4]) == (18, "1 of")
    since = node.held_since
    assert "UTC" in str(job.status())
    feed.lists[1].append(21)
    sim.advance(2)
    assert 30 < job.status().nodes["window-2"].held_since - since < 35


def test_a_record_far_ahead_goes_to_late_and_closes_nothing(stream, tmp_path):
    far = datetime(2099, 1, 1, tzinfo=UTC).timestamp()
    timed = stream([1, far, 2]).with_time(same, max_ahead=3600, late=sinks.jsonl(tmp_path / "l"))
    assert counted(timed).to_list() == [(0, 2)]
    assert written(tmp_path / "l") == [far]


def test_without_a_sink_it_is_logged(stream, caplog):
    assert stream([1, 9e9]).with_time(same, max_ahead=0).to_list() == [1]
    assert "dropped 1 " in caplog.text


def test_milliseconds_get_one_warning(stream, caplog):
    assert stream([1_700_000_000_000] * 3000).with_time(same).count() == 3000
    assert caplog.text.count("look like milliseconds") == 1


@pytest.mark.parametrize("bad", [{}, {"t": None}, {"t": math.nan}, {"t": "9"}, {"t": True}])
def test_a_bad_time_names_its_record_or_is_diverted(stream, tmp_path, bad):
    records = stream([{"t": 1}, bad | {"id": 77}])
    with pytest.raises((ab.UsageError, KeyError)) as caught:
        records.with_time(itemgetter("t")).to_list()
    assert "'id': 77" in "".join(caught.value.__notes__)
    diverting = records.with_time(itemgetter("t"), on_error=ab.divert(sinks.jsonl(tmp_path / "b")))
    assert counted(diverting).to_list() == [(0, 1)]
    assert [entry["record"]["id"] for entry in written(tmp_path / "b")] == [77]


def test_an_error_after_with_time_shows_the_bare_record(stream):
    with pytest.raises(ZeroDivisionError) as caught:
        stream([5]).with_time(same).map(lambda n: n / 0).to_list()
    assert "record: 5\n" in caught.value.__notes__[0] + "\n"


def test_a_record_behind_the_watermark_after_a_quiet_time_goes_to_the_same_sink(sim, tmp_path):
    feed, out = Feed([1, 30], [2]), Collected()
    timed = on(sim, feed).with_time(same, idle=1, late=sinks.jsonl(tmp_path / "late"))
    counted(timed).start(out)
    sim.advance(3)
    feed.lists[1].append(3)
    sim.advance(1)
    assert (out.records, written(tmp_path / "late")) == ([(0, 2)], [3])


def test_a_step_that_needs_a_time_that_is_gone_says_so(stream):
    timed = stream([1]).with_time(same)
    for lost in (timed.group_by(same), timed.running(same, c.count()), timed.concat(ab.stream([]))):
        with pytest.raises(ab.UsageError, match="they have none after"):
            counted(lost).to_list()
    with pytest.raises(ab.UsageError, match="time on only one side"):
        timed.join(ab.stream([1]), same, same, within=1).to_list()


def test_map_batches_keeps_times_only_one_for_one(stream):
    timed = stream([1, 11, 12]).with_time(same)
    assert sorted(counted(timed.map_batches(lambda ns: map(str, ns)))) == [(0, 1), (10, 2)]
    assert timed.map_batches(lambda ns: []).to_list() == []
    with pytest.raises(ab.UsageError, match="their times are not known"):
        counted(timed.map_batches(lambda ns: [])).to_list()


def test_time_crosses_between_engines():
    def beat(state, tag, ctx):
        ctx.emit(ctx.time)
        ctx.at(ctx.time + 10)

    live = engines.Live(hosts=0)
    for before, after in (("inline", live), (live, "inline"), ("inline", "local")):
        timed = ab.stream([25, 1]).with_engine(before).with_time(same, lateness=99)
        beats = timed.with_engine(after).process(
            same, lambda state, n, ctx: ctx.at(n + 1), on_timer=beat
        )
        assert sorted(beats) == [2, 12, 22, 26, 32]


@pytest.mark.parametrize("zone", [None, UTC])
def test_calendar_days_are_the_same_as_with_time_on_the_step(stream, zone):
    hours = [datetime(2026, 10, 24, tzinfo=zone) + timedelta(hours=n) for n in range(60)]
    days = ab.tumbling(days=1, tz="Europe/Berlin")
    carried = stream(hours).with_time(same).window(days).collect_to_stream(c.count())
    assert sorted(carried) == sorted(
        stream(hours).window(days, time=same).collect_to_stream(c.count())
    )


def test_a_stored_job_may_move_its_time_to_with_time_but_not_past_state(tmp_path):
    def run(build, count):
        with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
            numbers = on(cluster, Feed(list(range(count)))).distinct()
            with build(numbers).start(out) as job:
                patiently(lambda: job.status().nodes["source"].records_out == count)

    def by_step(stream):
        return stream.window(ab.tumbling(10), time=same).collect_to_stream(c.count()).map(second)

    out = sinks.jsonl(tmp_path / "out.jsonl")
    run(by_step, 5)
    run(lambda x: counted(x.with_time(same)).map(second), 8)
    with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
        early = on(cluster, Feed([])).with_time(same).distinct()
        with pytest.raises(ab.UsageError, match="gained or lost the time"):
            counted(early).start(out)
        numbers = on(cluster, Feed(list(range(11)))).distinct().with_time(same)
        with counted(numbers).map(second).start(out):
            patiently(lambda: written(tmp_path / "out.jsonl") == [10])


@pytest.mark.parametrize("base", [0, 1_700_000_000])
def test_sums_of_seconds_are_exact(base):
    for tenths in range(-50, 50):
        time = (10 * base + tenths) / 10
        assert plus(time, 0.3) == (10 * base + tenths + 3) / 10
        assert plus(plus(time, 2), -2) == time
        near = math.nextafter(time, -math.inf)
        assert whole_microseconds(near) <= last_instant(time) < time


def test_sessions_joins_and_ttl_are_exact_at_their_edges(stream):
    timed = stream([0.1, 0.3]).with_time(same)
    assert timed.window(ab.session(0.2)).collect_to_stream(c.count()).count() == 2
    assert timed.distinct(type, ttl=0.2).to_list() == [0.1, 0.3]
    other = ab.stream([0.3]).with_time(same)
    assert timed.join(other, type, type, within=(0.2, 0.2)).to_list() == [(0.1, 0.3)]


def test_a_window_stored_with_inexact_ends_is_not_opened_twice(monkeypatch, tmp_path):
    def run(times):
        with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
            windows = on(cluster, Feed(times)).window(ab.tumbling(0.1), time=same)
            with windows.collect_to_stream(c.count()).map(second).start(out) as job:
                patiently(lambda: job.status().nodes["window"].watermark == times[-1])

    out = sinks.jsonl(tmp_path / "out.jsonl")
    with monkeypatch.context() as as_in_format_1:
        as_in_format_1.setattr("anabranch.streams.windows.microseconds", lambda seconds: None)
        run([0.21])
    run([0.21, 0.22, 0.5])
    assert written(tmp_path / "out.jsonl") == [2]


def test_two_endless_streams_share_a_watermark_after_union(sim):
    out, slow = Collected(), Feed([2])
    both = on(sim, Feed([1, 50])).with_time(same).union(ab.read(slow).with_time(same))
    counted(both).start(out)
    sim.advance(2)
    assert out.records == []
    slow.lists[0] += [3, 10]
    sim.advance(2)
    assert out.records == [(0, 3)]


def test_going_by_the_clock_after_time_was_lost_must_be_asked_for(stream):
    lost = stream([1, 1]).with_time(same).union(ab.stream([2]))
    for needs_time in (lost.distinct(ttl=10), lost.process(same, lambda state, n, ctx: state)):
        with pytest.raises(ab.UsageError, match=r"with_time\(None\)"):
            needs_time.to_list()
    assert sorted(lost.with_time(None).distinct(ttl=1000)) == [1, 2]


@pytest.mark.parametrize(("within", "pairs"), [(100, [(20, 70)]), (1, [(20, None)])])
def test_a_join_takes_another_how_and_within_for_the_records_that_it_has(tmp_path, within, pairs):
    def start(cluster, payments, how, within, endless):
        orders, payments = Feed([10, 20]), Feed(payments)
        orders.endless = payments.endless = endless
        paid = ab.read(payments).with_time(same)
        joined = (
            on(cluster, orders)
            .with_time(same)
            .join(paid, lambda n: n > 15, lambda n: n > 15, how, within=(0, within))
        )
        return joined.start(sinks.jsonl(out))

    out = tmp_path / "out.jsonl"
    with ab.Cluster(tmp_path / "s", hosts=0) as cluster, start(cluster, [11], "inner", 9, None):
        patiently(lambda: written(out))
    with ab.Cluster(tmp_path / "s", hosts=0) as cluster:
        start(cluster, [11, 70], "left", within, False).wait()
    assert list(map(tuple, written(out))) == [(10, 11), *pairs]


@pytest.mark.parametrize("collector", [c.max(second), c.top(1, second), c.quantile(0.5, second)])
def test_a_window_diverts_a_value_that_cannot_be_compared(stream, tmp_path, collector):
    timed = stream([(1, None), (2, 5), (3, 6)]).with_time(first)
    windows = timed.window(ab.tumbling(10), on_error=ab.divert(sinks.jsonl(tmp_path / "bad")))
    assert windows.collect_to_stream(c.all_of(n=c.count(), own=collector)).to_list()[0][1]["n"] == 2
    assert [entry["record"] for entry in written(tmp_path / "bad")] == [[1, None]]

"""`process` and its timers, and the steps whose results are updated."""

import random
from operator import itemgetter

import pytest
from live_jobs import Feed, on, same, written
from servers import patiently

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from anabranch.testing import Collected, Simulator

first, second = itemgetter(0), itemgetter(1)


@pytest.fixture(params=["inline", "live"])
def stream(request):
    engine = engines.Live(hosts=0) if request.param == "live" else "inline"
    return lambda items: ab.stream(items, partitions=1).with_engine(engine)


def await_payment(unpaid, event, ctx):
    if event[2] == "paid":
        ctx.cancel("due")
        return ab.DROP
    ctx.at(ctx.time + 90, "due")
    return event


def alert(unpaid, tag, ctx):
    ctx.emit(ctx.key)
    return ab.DROP


def unpaid(events, **options):
    return events.process(first, await_payment, on_timer=alert, name="unpaid", **options)


def test_records_come_before_a_timer_of_their_time(stream):
    events = [("a", 0, ""), ("b", 0, ""), ("b", 91, "paid"), ("a", 90, "paid"), ("c", 5, "")]
    assert sorted(unpaid(stream(events).with_time(second, lateness=999))) == ["b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_timer_by_the_clock_fires_once_through_restarts_and_more_workers(seed):
    out, feed = Collected(), Feed([(n, 0, "") for n in range(20)])
    with Simulator(seed, hosts=2) as sim:
        job = unpaid(on(sim, feed), strategy=s.Keyed(1)).start(out)
        sim.advance(5)
        sim.faults = False
        sim.advance(50)
        feed.lists[0] += [(n, 0, "paid") for n in range(10)] + [(19, 0, "")]
        sim.advance(5)
        sim.restart(3)
        job = unpaid(on(sim, feed), strategy=s.Keyed(3)).start(out)
        sim.advance(25)
        assert out.records == []
        sim.advance(25)
        assert sorted(out.records) == list(range(10, 19))
        assert [ab.wait(job.state("unpaid").get(n)) for n in (0, 10, 19)] == [
            None,
            None,
            (19, 0, ""),
        ]


def test_at_the_end_the_timers_that_are_left_fire_once(stream):
    def beat(state, tag, ctx):
        ctx.emit((ctx.key, ctx.time))
        ctx.at(ctx.time + 10)

    def start(state, record, ctx):
        ctx.at(ctx.time + 10)

    timed = stream([("a", 0), ("-", 25)]).with_time(second, lateness=100)
    beats = timed.filter(lambda event: event[0] == "a").process(first, start, on_timer=beat)
    assert beats.to_list() == [("a", 10), ("a", 20), ("a", 30)]
    assert stream("ab").process(same, start, on_timer=beat).map(first).sorted().to_list() == [
        "a",
        "b",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_key_with_many_timers_fires_them_in_order_under_faults(seed):
    def change(state, event, ctx):
        _, tag, due = event
        ctx.cancel(tag) if due is None else ctx.at(due, tag)

    luck, pending, out = random.Random(seed), {}, Collected()
    events = [(n, luck.randrange(150), luck.choice([None, *range(500, 520)])) for n in range(400)]
    for _, tag, due in events:
        pending.pop(tag, None)
        pending.update({} if due is None else {tag: due})
    with Simulator(seed, hosts=2) as sim:
        timed = on(sim, Feed([*events, (600, 0, None)])).with_time(first)
        timed.process(type, change, on_timer=lambda _, tag, ctx: ctx.emit(tag)).start(out)
        for _ in range(10):
            sim.advance(0.3)
            sim.crash()
        sim.faults = False
        sim.advance(60)
    assert out.records == sorted(pending, key=pending.get)


@pytest.mark.parametrize("timed", [False, True])
def test_a_call_that_fails_emits_and_sets_nothing(stream, tmp_path, timed):
    def take(state, n, ctx):
        ctx.emit(n)
        ctx.at(ctx.time + 1000, n)
        return 1 / (n - 2)

    def ring(state, n, ctx):
        ctx.emit(-n)
        return 1 / (n - 3)

    numbers = stream([1, 2, 3]).with_time(same) if timed else stream([1, 2, 3])
    with pytest.raises(ZeroDivisionError) as caught:
        numbers.process(type, take, on_timer=ring).to_list()
    assert "record: 2" in "".join(caught.value.__notes__)
    bad = ab.divert(sinks.jsonl(tmp_path / "bad"))
    assert numbers.process(bool, take, on_timer=ring, on_error=bad).to_list() == [1, 3, -1]
    record, timer = (entry["record"] for entry in written(tmp_path / "bad"))
    assert (record, timer["key"], timer["timer"]) == (2, True, 3)


def test_timers_that_could_never_fire_or_never_end_are_errors(stream):
    def set_one(state, record, ctx):
        ctx.at(ctx.time)

    def set_and_drop(state, record, ctx):
        ctx.at(ctx.time + 1)
        return ab.DROP

    timed = stream([1, 2]).with_time(same)
    for on_record, on_timer, message in (
        (set_one, None, "no on_timer="),
        (set_and_drop, alert, "forgets the key and its timers"),
        (set_one, set_one, "time cannot go on"),
        (lambda state, record, ctx: ctx.at(None), alert, "A time is a finite number"),
    ):
        with pytest.raises(ab.UsageError, match=message):
            timed.process(type, on_record, on_timer=on_timer).to_list()
    with pytest.raises(ab.UsageError, match="cannot yield"):
        timed.process(type, lambda state, record, ctx: (yield record))


def test_running_gives_the_first_at_once_and_then_one_in_every():
    out, feed = Collected(), Feed(["a"])
    with Simulator(1, hosts=2, faults=False) as sim:
        on(sim, feed).running(same, c.to_list(), every=10).start(out)
        for _ in range(5):
            sim.advance(1)
            feed.lists[0].append("a")
        assert out.records == [("a", ["a"])]
        sim.advance(60)
        assert out.records == [("a", ["a"]), ("a", ["a"] * 6)]


def test_with_every_zero_each_record_gives_a_result():
    letters = ab.stream("aab", partitions=1)
    live = letters.with_engine(engines.Live(hosts=0)).running(same, c.to_list(), every=0)
    assert live.to_list() == [("a", ["a"]), ("a", ["a", "a"]), ("b", ["b"])]
    assert sorted(letters.running(same, c.count(), every=0)) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("windows", [ab.tumbling(100), ab.session(50)], ids=str)
def test_a_window_gives_early_results_and_then_the_final_one(windows):
    out, feed = Collected(), Feed([1])
    with Simulator(1, hosts=2, faults=False) as sim:
        early = on(sim, feed).with_time(same).window(windows, early=5)
        early.collect_to_stream(c.to_list()).map(second).start(out)
        sim.advance(20)
        feed.lists[0].append(2)
        sim.advance(20)
        assert out.records == [[1], [1, 2]]
        feed.lists[0].append(500)
        sim.advance(1)
        assert out.records == [[1], [1, 2], [1, 2]]


def test_a_diverted_record_does_not_keep_a_key_alive_by_the_clock(tmp_path):
    out, feed = Collected(), Feed(["1"])
    with Simulator(1, hosts=1, faults=False) as sim:
        bad = ab.divert(sinks.jsonl(tmp_path / "bad"))
        totals = on(sim, feed).stateful_map(
            type, lambda n, x: (n + int(x),) * 2, initial=int, ttl=10, on_error=bad
        )
        totals.start(out)
        for record in ("bad", "1"):
            sim.advance(7)
            feed.lists[0].append(record)
        sim.advance(1)
    assert out.records == [1, 1]


def test_distinct_forgets_a_key_that_has_been_quiet():
    out, feed = Collected(), Feed(["a", "b"])
    with Simulator(1, hosts=1, faults=False) as sim:
        on(sim, feed).distinct(ttl=10).start(out)
        for more in (["a"], ["a", "b"]):
            sim.advance(7)
            feed.lists[0] += more
        sim.advance(1)
    assert out.records == ["a", "b", "b"]


@pytest.mark.slow
def test_postgres_takes_updates_as_upserts(postgres, tmp_path):
    totals, minutes = (postgres.table("k text PRIMARY KEY, n int") for _ in range(2))

    def upserts(table):
        return sinks.postgres(postgres.url, table, key="k", columns=["k", "n"])

    def by_minute(stream):
        counts = stream.window(ab.tumbling(60), early=0.05).collect_to_stream(c.count())
        return counts.map(lambda result: (str(result[0].start), result[1]))

    def rows(table):
        return dict(postgres.run(f"SELECT * FROM {table}"))

    (path := tmp_path / "in").touch()
    live = ab.read_jsonl(path, follow=True).with_engine(engines.Live(tmp_path / "s", hosts=2))
    events = live.with_time(second).tee(upserts(minutes), through=by_minute)
    with events.running(first, c.count(), every=0.05).start(upserts(totals)):
        for n in (1, 2, 3):
            with path.open("a") as file:
                file.write(f'["a", {n}]\n["b", {n}]\n')
            wanted = {"a": n, "b": n}, {"0": 2 * n}
            patiently(lambda: (rows(totals), rows(minutes)) == wanted)  # noqa: B023


@pytest.mark.parametrize("seed", range(3))
def test_what_its_last_timers_emit_after_a_window_is_not_late(seed):
    def wait(state, record, ctx):
        ctx.at(ctx.time + 10**6)

    def ring(state, tag, ctx):
        ctx.emit(0)

    with Simulator(seed, hosts=2) as sim:
        live = ab.engines.Live(cluster=sim)
        counts = ab.stream([50]).with_engine(live).window(ab.tumbling(10), time=float)
        rung = counts.collect_to_stream(ab.collectors.count()).process(bool, wait, on_timer=ring)
        others = ab.stream([0, 30]).with_engine(live).with_time(float)
        pairs = rung.with_time(float, lateness=250).join(others, type, type, within=1)
        assert pairs.to_list() == [(0, 0)]

"""The live engine: jobs, their state, several inputs and outputs, and bad input."""

import datetime
import itertools
import logging
import os
import threading
import time
from operator import itemgetter

import pytest
from live_jobs import Feed, count, on, same, written
from servers import eventually

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from anabranch.testing import Collected, Simulator

KEY = itemgetter(0)


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda x: x.group_by(same).start(), r"\.window\(ab\.tumbling"),
        (lambda x: x.count(), r"\.window\(ab\.tumbling"),
        (lambda x: x.sorted().start(), r"\.window\(ab\.tumbling"),
        (lambda x: x.concat(ab.stream([1])).start(), "ends first"),
        (lambda x: x.join(ab.read(Feed([])), same, same, "left").start(), "within="),
        (lambda x: x.join(ab.stream([1]), same, same, "outer").start(), "within="),
        (lambda x: x.to_list(), r"\.limit\(count\)"),
        (lambda x: x.persist(), r"\.limit\(count\)"),
        (lambda x: x.with_engine("local").map(str).first(), r"\.limit\(count\)"),
    ],
)
def test_a_step_that_cannot_end_is_refused(step, advice):
    with pytest.raises(ab.UsageError, match=rf"(?s)test_live.py:\d+ waits for the end.*{advice}"):
        step(ab.read(Feed([])).with_engine(engines.Live(hosts=0)))


def test_a_batch_engine_refuses_to_follow_or_start(tmp_path):
    with pytest.raises(ab.UsageError, match="endless.*\n.*engines.Live"):
        ab.read_text(tmp_path, follow=True).count()
    with pytest.raises(ab.UsageError, match="engines.Live"):
        ab.stream([1]).start()


def test_an_endless_stream_can_be_sampled_and_looped_over():
    endless = ab.read(Feed(list(range(100)))).map(abs).with_engine(engines.Live(hosts=0))
    assert endless.skip(1).limit(3).to_list() == [1, 2, 3]
    assert endless.distinct(lambda x: x % 5).limit(5).count() == 5
    assert list(itertools.islice(endless.map(str), 2)) == ["0", "1"]
    assert "map(abs)" in endless.explain()


def test_a_polled_source_is_bounded_on_a_batch_engine():
    assert ab.read(Feed(list(range(20)), [], [7])).with_engine("inline").to_list() == [
        *range(20),
        7,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_polled_source_gains_partitions_and_loses_nothing(seed):
    feed, out = Feed(list(range(30))), Collected()
    with Simulator(seed) as sim:
        on(sim, feed).start(out)
        sim.advance(1)
        feed.lists.append(list(range(100, 130)))
        sim.crash()
        sim.advance(2)
        sim.faults = False
        sim.advance(20)
    assert sorted(out.records, key=lambda x: x // 100) == [*range(30), *range(100, 130)]


def test_state_is_read_by_key_and_survives_a_restart(tmp_path):
    def start(letters, hosts):
        live = engines.Live(tmp_path / "state", "letters", hosts=hosts)
        counted = (
            ab.stream(letters).with_engine(live).stateful_map(same, count, initial=int, name="n")
        )
        (job := counted.start()).wait(30)
        return job

    state = start("abcdef", 2).state("n")
    assert [ab.wait(state.get(key)) for key in "az"] == [1, None]
    with start("abcdef" * 2, 3) as job:
        assert ab.wait(ab.gather(map(state.get, "abcdef"))) == [2] * 6
        with pytest.raises(ab.UnknownMethodError):
            ab.wait(state.process("in", ["a"], None))
        with pytest.raises(ab.UnroutableKeyError):
            ab.wait(state.get([]))
        with pytest.raises(ab.UsageError, match="Those that do: 'n'"):
            job.state("sink")
    assert job.status().state == "finished"
    ab.Cluster(tmp_path / "state", hosts=0).close()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_history_comes_before_its_tail(seed):
    out = Collected()
    with Simulator(seed) as sim:
        history = on(sim, ab.stream(range(200))).stateful_map(
            bool, lambda _, x: (0, x), initial=int
        )
        both = history.concat(ab.read(Feed(list(range(200, 220)))))
        both.stateful_map(bool, count, initial=int).start(out)
        sim.advance(2)
        sim.faults = False
        sim.advance(20)
    assert sorted(out.records) == [(0, 1), *((x, x) for x in range(1, 220))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_lookup_loads_the_table_first_and_the_latest_row_wins(seed):
    rows = [(n % 10, n) for n in range(100)]
    table, orders, out = Feed(rows[::2], rows[1::2]), Feed([1, 2, 77]), Collected()
    expected = [(1, (1, 91)), (2, (2, 92)), (77, None)]
    with Simulator(seed) as sim:
        on(sim, orders).lookup(ab.read(table), same, KEY).start(out)
        for feed, more in ((table, (1, "new")), (orders, 1), (orders, 5)):
            sim.advance(1)
            sim.faults = False
            sim.advance(15)
            feed.lists[0].append(more)
    assert sorted(out.records[:3]) == expected
    assert out.records[3] == (1, (1, "new"))
    batch = ab.stream([1, 2, 77]).with_engine("inline")
    assert sorted(batch.lookup(ab.stream(rows), same, KEY)) == expected
    assert sorted(batch.lookup(ab.stream(rows), same, KEY, "inner")) == expected[:2]


@pytest.mark.parametrize("strategy", [None, s.JoinBiclique(4)])
def test_endless_streams_join(strategy):
    with Simulator(1, faults=False) as sim:
        pairs = on(sim, Feed([1, 2, 2])).join(ab.read(Feed([2, 3])), same, same, strategy=strategy)
        pairs.start(out := Collected())
        sim.advance(5)
    assert out.records == [(2, 2)] * 2


@pytest.mark.parametrize("where", ["inline", "local", "query", "job"])
def test_tee_writes_to_several_sinks_in_one_job(tmp_path, where):
    def note(record):
        (tmp_path / "read" / str(record["n"])).mkdir(parents=True)

    def spoil(record):
        record["n"] = -record["n"]
        return record

    live = engines.Live(tmp_path / "state" if where == "job" else None, hosts=0)
    a, b, odd, rest = (
        sinks.jsonl(tmp_path / f"{name}.jsonl") for name in ("a", "b", "odd", "rest")
    )
    records = [{"n": n} for n in range(20)]
    stream = ab.stream(range(20)).with_engine(where if where in ("inline", "local") else live)
    stream = stream.map(lambda n: {"n": n}).peek(note).tee(a, b)
    stream = stream.tee(odd, through=lambda x: x.group_by(lambda r: r["n"] % 2, c.count()))
    stream.map(spoil).write(rest)
    assert written(tmp_path / "a.jsonl") == written(tmp_path / "b.jsonl") == records
    assert sorted(written(tmp_path / "odd.jsonl")) == [[0, 10], [1, 10]]
    assert written(tmp_path / "rest.jsonl") == [{"n": -n} for n in range(20)]


def test_a_failed_batch_job_leaves_no_tee(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ab.stream([0]).tee(sinks.jsonl(tmp_path / "a.jsonl")).map(lambda x: 1 / x).count()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_batch_stage_feeds_a_job_once_across_a_pause(tmp_path):
    def run(step):
        words = (
            ab.stream(range(30_000)).with_engine("local").map(lambda x: x * 2).sorted(reverse=True)
        )
        marked = words.peek(lambda x: x or (tmp_path / "ran").touch())
        live = engines.Live(tmp_path / "state", hosts=2)
        marked.with_engine(live).map(step).write(sinks.jsonl(tmp_path / "out.jsonl"))

    with pytest.raises(ZeroDivisionError):
        run(lambda x: x + 0 // (x - 1000))
    assert written(tmp_path / "out.jsonl")
    run(same)
    (tmp_path / "ran").unlink()
    run(same)
    assert written(tmp_path / "out.jsonl") == list(range(59_998, -1, -2))
    assert not (tmp_path / "ran").exists()


def test_an_iterator_must_repeat_what_a_job_has_taken(tmp_path):
    def start(items):
        live = engines.Live(tmp_path / "state", hosts=0)
        return ab.stream(items).with_engine(live).start(sinks.jsonl(tmp_path / "out.jsonl"))

    def slow():
        yield from (1, 2)
        resume.wait()

    resume = threading.Event()
    with start(slow()):
        eventually(lambda: written(tmp_path / "out.jsonl") == [1, 2])
    resume.set()
    with (
        start(iter([3, 4, 5])) as job,
        pytest.raises(ab.ReadError, match="does not begin with the 2"),
    ):
        job.wait()
    with start(iter([1, 2, 3])) as job:
        job.wait()
    assert written(tmp_path / "out.jsonl") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_bad_record_pauses_the_job_or_is_diverted_once(tmp_path, seed):
    def start(on_error):
        numbers = on(sim, feed).map(int, on_error=on_error)
        return numbers.stateful_map(
            bool, lambda n, x: (n, 12 // x), initial=int, on_error=on_error
        ).start(out)

    feed, out = Feed(["1", "x", "2", "0", "y", "3"]), Collected()
    with Simulator(seed) as sim:
        with pytest.raises(ValueError, match=r"(?s)map\(int\).*record: 'x'.*paused"):
            start(None).wait()
        with pytest.raises(ab.DivertLimitError):
            start(ab.divert(sinks.jsonl(tmp_path / "bad"), limit=2)).wait()
        start(ab.divert(sinks.jsonl(tmp_path / "bad"), limit=3))
        sim.advance(3)
        sim.faults = False
        sim.advance(20)
    assert out.records == [12, 6, 4]
    assert sorted(str(entry["record"]) for entry in written(tmp_path / "bad")) == ["0", "x", "y"]


@pytest.mark.slow
def test_a_record_that_kills_its_host_pauses_an_endless_job(tmp_path):
    (tmp_path / "in").write_text("1\n2\n")
    lines = ab.read_text(tmp_path / "in", follow=True).with_engine(
        engines.Live(tmp_path / "state", hosts=1)
    )
    with (
        lines.peek(lambda line: line == "2" and os._exit(1)).start() as job,
        pytest.raises(ab.PoisonError),
    ):
        job.wait(60)


def test_a_sink_that_calls_a_function_waits_for_its_service(caplog):
    def post(record):
        if down:
            raise ab.UnavailableError("503")
        seen.append(record)

    seen, down = [], [True]
    sink = sinks.function(post)
    assert "at least once" in str(sink)
    with (
        caplog.at_level(logging.WARNING),
        ab.stream("abc").with_engine(engines.Live(hosts=0)).start(sink) as job,
    ):
        eventually(lambda: job.status().error == "sink: 503")
        down.clear()
        job.wait(10)
    assert seen == ["a", "b", "c"]
    assert [r.message.partition("is ")[2] for r in caplog.records] == ["waiting: 503"]
    ab.stream("de").with_engine("inline").write(sinks.function(seen.extend, batches=True))
    assert seen[3:] == ["d", "e"]


def test_another_thread_can_stop_a_job_that_is_waited_for(tmp_path):
    job = ab.read(Feed([1])).with_engine(engines.Live(tmp_path, hosts=0)).start()
    threading.Timer(0.2, job.stop).start()
    job.wait(10)
    time.sleep(0.1)
    assert job.status().state == "stopped"


@pytest.mark.slow
def test_a_query_leaves_nothing_in_the_store(tmp_path, caplog):
    with ab.Cluster(tmp_path, hosts=2) as cluster, caplog.at_level(logging.ERROR):
        assert on(cluster, ab.stream("aba")).collect(c.frequencies()) == {"a": 2, "b": 1}
        assert on(cluster, Feed(list(range(10_000)))).distinct().first() is not None
        with pytest.raises(ValueError, match="invalid literal"):
            on(cluster, ab.stream("1a")).distinct().map(int).sorted().to_list()
        eventually(lambda: cluster.status().vats == 0)
    assert caplog.records == []


def test_a_job_that_a_limit_has_ended_ends_again(tmp_path):
    for limit in (2, 2, 3):
        endless = ab.read(feed := Feed([1, 2])).with_engine(engines.Live(tmp_path / "s", hosts=0))
        feed.lists[0] += [3] * (limit == 3)
        endless.limit(limit).write(sinks.jsonl(tmp_path / "out"))
    assert written(tmp_path / "out") == [1, 2, 3]


def windowed(windows, collector):
    return lambda x: x.window(windows, time=same).group_by(bool, collector, name="n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        [
            lambda x, t=t: x.stateful_map(bool, count, initial=int, ttl=t, name="n")
            for t in (None, 9)
        ],
        [windowed(ab.tumbling(size), c.count()) for size in (10, 60)],
        [windowed(ab.tumbling(10), c.all_of(part)) for part in (c.count(), c.sum())],
    ],
)
def test_an_edit_that_would_misread_the_state_is_refused(before, after):
    with Simulator(1) as sim:
        before(on(sim, ab.stream([1]))).start().wait()
        with pytest.raises(ab.UsageError, match=r"(?s)has the state of.*drop=\['n'\]"):
            after(on(sim, ab.stream([1]))).start()


@pytest.mark.parametrize("windows", [ab.tumbling(days=1, tz="UTC"), ab.session(5)])
@pytest.mark.parametrize("where", ["inline", "live"])
def test_a_window_diverts_what_it_cannot_take(tmp_path, where, windows):
    records = [("a", 1, 1), ("a", None, 2), ([], 1, 4), ("a", 2, None), ("a", 3, 16)]
    records += [("a", 1.7e12, 32)] * bool(windows.zone)
    stream = ab.stream(records).with_engine(engines.Live(hosts=0) if where == "live" else where)
    bad = ab.divert(sinks.jsonl(tmp_path / "bad"))
    sums = stream.window(windows, time=itemgetter(1), on_error=bad).group_by(
        KEY, c.sum(itemgetter(2))
    )
    assert [total for _, total in sums] == [17]
    assert len(written(tmp_path / "bad")) == len(records) - 2


def test_an_async_function_is_awaited():
    async def post(record):
        seen.append(record)

    seen = []
    ab.stream("ab").with_engine("inline").write(sinks.function(post))
    assert seen == ["a", "b"]


def test_a_query_whose_run_fails_raises_rather_than_ending_early(monkeypatch):
    monkeypatch.setattr("anabranch.flows.runtime.reader.ReaderVat.read", lambda self: 1 / 0)
    with engines.Live(hosts=0) as live, pytest.raises(ZeroDivisionError):
        ab.stream([1]).with_engine(live).to_list()


def test_another_inner_collector_is_refused(tmp_path):
    def start(inner):
        live = ab.stream("ab").with_engine(engines.Live(tmp_path, hosts=0))
        live.group_by(str, c.group_by(str, inner), name="counts").write(sinks.discard())

    start(c.count())
    with pytest.raises(ab.UsageError, match="has the state of"):
        start(c.to_list())


def count_to_two(n, record):
    return ab.DROP if n else 1, (record, n)


@pytest.mark.parametrize(
    "options", [{}, {"ttl": 100}, {"time": len}, {"on_error": ab.divert(sinks.discard())}]
)
def test_stateful_map_forgets_a_key_on_every_engine(options):
    def counted(stream):
        return stream.stateful_map(same, count_to_two, initial=int, name="n", **options)

    letters, out = ab.stream("aaabb", partitions=1), Collected()
    expected = [("a", 0), ("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    assert sorted(counted(letters.with_engine("inline"))) == expected
    with Simulator(1) as sim:
        job = counted(on(sim, letters)).start(out)
        job.wait()
        assert dict(job.state("n").items()) == {"a": 1}
        assert "'b'" not in str(list(ab.Operator(sim).dump("stream")))
    assert sorted(out.records) == expected


def test_a_paused_job_still_raises_after_a_deploy_was_refused():
    with Simulator(1) as sim:
        numbers = on(sim, ab.stream([0]))
        job = numbers.stateful_map(same, divmod, initial=int, name="n").start()
        with pytest.raises(ZeroDivisionError):
            job.wait(30)
        with pytest.raises(ab.UsageError):
            numbers.distinct(name="n").start()
        with pytest.raises(ZeroDivisionError):
            job.wait(30)
        job.delete()


def test_adaptive_takes_timedeltas():
    second = datetime.timedelta(seconds=1)
    with Simulator(1) as sim:
        adaptive = s.Adaptive(2, check_every=second, merge_every=second)
        counts = on(sim, ab.stream("ab" * 200)).group_by(same, c.count(), strategy=adaptive)
        assert dict(counts.to_list()) == {"a": 200, "b": 200}


def test_with_time_of_none_refuses_what_it_would_ignore():
    with pytest.raises(ab.UsageError, match="no other argument"):
        ab.stream([1]).with_time(None, max_ahead=5)

"""A live job stays within bounds of time and bytes, names what it cannot take, and rests."""

import itertools
import json
import logging
import os
import threading
import time

import psutil
import pytest
from live_jobs import Feed, count, on, same, written
from servers import patiently

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks, sources
from anabranch import operations as ops
from anabranch.testing import Collected, Crash, Simulator

MARKER = object()


def slows_down(number):
    if number >= 20_000:
        time.sleep(0.005)
    return number


def slow_count(total, number):
    return total + 1, slows_down(number)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda stream: stream.map(slows_down),
        lambda stream: stream.with_time(same).map(slows_down),
        lambda stream: stream.stateful_map(bool, slow_count, initial=int),
        lambda stream: stream.with_time(same).stateful_map(bool, slow_count, initial=int),
    ],
    ids=["map", "map with time", "stateful_map", "in the order of time"],
)
def test_a_step_that_slows_down_gets_smaller_batches(step, tmp_path):
    live = engines.Live(tmp_path / "store", hosts=1, turn_timeout=2)
    stream = ab.stream(range(1, 20_600), partitions=1).with_engine(live)
    with step(stream).start(sinks.jsonl(tmp_path / "out.jsonl")) as job:
        job.wait()
        assert job.cluster.hosts()[0].restarts == 0
    assert written(tmp_path / "out.jsonl") == list(range(1, 20_600))


@pytest.mark.slow
def test_records_that_grow_do_not_fill_a_hosts_memory(tmp_path):
    live, peak = engines.Live(tmp_path / "store", hosts=1), 0
    grown = ab.stream(range(20_500), partitions=1).with_engine(live)
    grown = grown.map(lambda n: (n, "x" * (1_000_000 if n >= 20_000 else 1)))
    sizes = grown.stateful_map(bool, lambda _, pair: (0, pair[0]), initial=int)
    with sizes.start(sinks.jsonl(tmp_path / "out.jsonl")) as job:
        host = psutil.Process(job.cluster.hosts()[0].pid)
        while job.status().state == "running":
            peak = max(peak, host.memory_info().rss)
            time.sleep(0.01)
    assert written(tmp_path / "out.jsonl") == list(range(20_500))
    assert peak < 400e6


def exits_at_13(record):
    if record == 13:
        os._exit(1)
    return record


def hangs_at_13(total, record):
    time.sleep(1000 * (record == 13))
    return total, record


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "notes"),
    [
        (lambda x: x.map(exits_at_13), r"map\(exits_at_13\)\n  record: 13\n  from: .*line 14"),
        (lambda x: x.stateful_map(bool, hangs_at_13, initial=int), r"hangs_at_13.*\n  record: 13"),
    ],
    ids=["exit", "hang"],
)
def test_a_record_that_kills_its_host_names_its_step_and_itself(step, notes, tmp_path):
    (path := tmp_path / "in.jsonl").write_text("".join(f"{n}\n" for n in range(30)))
    live = engines.Live(tmp_path / "store", hosts=1, turn_timeout=1)
    with pytest.raises(ab.PoisonError, match=notes):
        step(ab.read_jsonl(path).with_engine(live)).write(sinks.discard())


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


UNSENDABLE = {
    "deep": (lambda: nested(100_000), ab.ShippingError, "nested too deeply"),
    "lock": (threading.Lock, ab.ShippingError, "lock"),
    "large": (lambda: bytes(70_000_000), ab.MessageTooLargeError, "limit"),
}


@pytest.mark.parametrize("kind", ["deep", "lock", pytest.param("large", marks=pytest.mark.slow)])
def test_a_record_that_cannot_be_sent_names_its_step_and_itself(kind):
    make, error, why = UNSENDABLE[kind]
    records = ab.stream(range(9)).with_engine(engines.Live(hosts=0))
    records = records.map(lambda n: ("seven", make()) if n == 7 else ("other", n))
    with pytest.raises(error, match=why) as caught:
        records.stateful_map(len, count, initial=int, name="totals").count()
    assert "'totals'" in (notes := "\n".join(caught.value.__notes__))
    assert "record: ('seven'" in notes or kind == "deep"


@pytest.mark.parametrize("follow", [False, True])
def test_a_line_too_deep_to_send_is_diverted(follow, tmp_path):
    deep = "[" * 900 + "]" * 900
    (path := tmp_path / "in.jsonl").write_text(f"[1]\n{deep}\n[2]\n")
    bad, out = tmp_path / "bad.jsonl", tmp_path / "out.jsonl"
    lines = ab.read_jsonl(path, follow=follow).with_engine(
        engines.Live(tmp_path / "store", hosts=0)
    )
    to = ab.divert(sinks.jsonl(bad))
    with lines.stateful_map(len, lambda n, _: (n + 1, n), initial=int, on_error=to).start(
        sinks.jsonl(out)
    ):
        patiently(lambda: len(written(out) + written(bad)) == 3)
    assert [entry["record"] for entry in written(bad)] in ([deep], [])  # a later Python can send it


@pytest.mark.parametrize("seed", range(4))
def test_a_marker_keeps_its_identity_between_nodes_however_batches_are_cut(seed):
    flow, out = ab.Workflow("markers"), Collected()
    marked = flow.source(sources.items(range(200), partitions=1)) >> flow.node(
        ops.Map(lambda n: MARKER if n % 2 else n)
    )
    _ = marked >> flow.node(ops.Filter(lambda n: n is not MARKER)) >> flow.sink(out)
    with Simulator(seed) as sim:
        flow.deploy(sim).wait()
    assert out.records == list(range(0, 200, 2))


def test_an_error_in_a_query_is_raised_and_not_logged(caplog):
    with caplog.at_level(logging.WARNING), pytest.raises(ZeroDivisionError):
        ab.stream([1, 0]).with_engine(engines.Live(hosts=0)).map(lambda n: 1 // n).to_list()
    assert caplog.messages == []


# Rest


def commits(job):
    return sum(meters.commits for meters in job.cluster.fleet.meters())


def is_resting(job):
    before = commits(job)
    time.sleep(1)
    return commits(job) == before


def blocks_after_one(stop):
    yield {"t": time.time()}
    stop.wait()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "polled", "iterator"])
def test_an_idle_job_with_windows_and_ttl_commits_nothing(source, tmp_path):
    first, stop = {"t": time.time()}, threading.Event()
    (path := tmp_path / "in.jsonl").write_text(json.dumps(first) + "\n")
    stream = {
        "file": lambda: ab.read_jsonl(path, follow=True),
        "polled": lambda: ab.read(Feed([first])),
        "iterator": lambda: ab.stream(blocks_after_one(stop)),
    }[source]().with_engine(engines.Live(tmp_path / "store", hosts=0))
    stream = stream.stateful_map(len, lambda n, r: (n + 1, r), initial=int, ttl=3600, name="seen")
    stream = stream.tee(sinks.discard(), through=lambda s: s.window(ab.session(3600)).group_by(len))
    timed = stream.with_time(lambda r: r["t"], idle=None if source == "iterator" else 0.2)
    with timed.window(ab.session(3600)).group_by(len, c.count()).start() as job:
        patiently(lambda: ab.wait(job.state("seen").get(1)))
        patiently(lambda: is_resting(job))
        job.stop(timeout=20)
    stop.set()


@pytest.mark.slow
def test_a_resting_job_wakes_for_records_and_for_windows_that_the_clock_closes(tmp_path):
    feed, out = Feed([], []), Collected()
    timed = ab.read(feed).with_engine(engines.Live(tmp_path, hosts=0)).with_time(same, idle=0.2)
    with timed.window(ab.session(2)).collect_to_stream(c.count()).start(out) as job:
        patiently(lambda: is_resting(job))
        feed.lists[0].append(100)
        patiently(lambda: out.records)
    assert out.records == [(ab.Window(100, 102), 1)]


def test_idle_windows_by_the_clock_close_on_time_in_the_simulator():
    with Simulator(1, faults=False) as sim:
        windows = on(sim, Feed([1])).window(ab.session(20))
        windows.group_by(same, c.count()).start(out := Collected())
        sim.advance(19)
        assert out.records == []
        sim.advance(2)
        assert len(out.records) == 1


# Batches that were put off, and edits


def slow_until_it_fails(number):
    time.sleep(0.002 * (number > 2000))
    return 1 // (number != 2300) * number


def total_of(stream):
    return stream.stateful_map(bool, lambda n, r: (n + r, n + r), initial=int, name="total")


@pytest.mark.parametrize(
    "edited",
    [
        lambda x: total_of(x.stateful_map(bool, keep, initial=int, name="first")),
        lambda x: total_of(x.map(abs).stateful_map(bool, keep, initial=int, name="first").map(abs)),
    ],
    ids=["the step is removed", "another takes its node's name"],
)
def test_records_that_were_put_off_go_on_through_edited_steps(edited, tmp_path):
    numbers = ab.stream(range(1, 2600), partitions=1).with_engine(engines.Live(tmp_path, hosts=0))
    first = numbers.stateful_map(bool, keep, initial=int, name="first")
    with pytest.raises(ZeroDivisionError):
        total_of(first.map(slow_until_it_fails)).write(sinks.jsonl(out := tmp_path / "out.jsonl"))
    edited(numbers).write(sinks.jsonl(out))
    assert written(out) == list(itertools.accumulate(range(1, 2600)))


def keep(state, record):
    return state, record


crashes = []


def crashes_twice(number):
    if number == 33 and len(crashes) < 2:
        crashes.append(number)
        raise Crash
    return number


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_time", [False, True])
def test_a_batch_that_runs_record_by_record_after_crashes_keeps_its_order(seed, has_time):
    crashes.clear()
    with Simulator(seed, check_aliases=False) as sim:
        numbers = on(sim, ab.stream(range(1, 60), partitions=1))
        numbers = numbers.with_time(same) if has_time else numbers
        total_of(numbers.map(crashes_twice)).start(out := Collected()).wait()
    assert (len(crashes), out.records) == (2, list(itertools.accumulate(range(1, 60))))


class SlowToResume(ab.Source):
    def partitions(self):
        return [0]

    def read(self, partition):
        for number in range(300):
            time.sleep(0.002)
            yield number


@pytest.mark.slow
def test_a_record_that_kills_its_host_is_found_though_each_restart_must_find_its_place(tmp_path):
    numbers = ab.read(SlowToResume()).with_engine(engines.Live(tmp_path, hosts=1))
    with numbers.map(lambda n: exits_at_13(n - 250)).start() as job:
        with pytest.raises(ab.PoisonError, match="record: 263"):
            job.wait(timeout=120)
        assert job.cluster.hosts()[0].restarts < 12

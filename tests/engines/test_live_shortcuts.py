"""Combining, panes and shared reading change how fast a live job is, and nothing else."""

import json
import math
import os
import random
from collections import defaultdict
from decimal import Decimal
from operator import add, itemgetter

import pytest
from live_jobs import Feed, kill_a_host, on, written
from servers import patiently

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.flows.runtime import helping
from anabranch.testing import Collected, Simulator

KEY, TIME, VALUE = map(itemgetter, range(3))
added = []


def events(count, seed, disorder=3):
    """[key, time, value, number]. Values tie often, and a few are NaN."""
    luck = random.Random(seed)
    delays = [luck.uniform(0, disorder) * (luck.random() < 0.2) for _ in range(count)]
    values = [math.nan if luck.random() < 0.01 else luck.randrange(6) for _ in range(count)]
    return [[luck.randrange(3), round(n / 20 - delays[n], 2), values[n], n] for n in range(count)]


def by_window(records, size, every):
    groups = defaultdict(list)
    for record in records:
        last = math.floor(TIME(record) / every) * every
        for start in range(last, math.floor(TIME(record) - size), -every):
            groups[start, KEY(record)].append(record)
    return groups


def in_windows(stream, size, every, collector, **timing):
    timed = stream.with_time(TIME, **({"lateness": 3} | timing))
    results = timed.window(ab.sliding(size, every)).group_by(KEY, collector, name="windows")
    return results.map(lambda result: ((result[0][0].start, result[0][1]), result[1]))


def number_of(record):
    return record[3]


COLLECTORS = {
    "count": (c.count(), len),
    "mean": (c.mean(number_of), lambda group: sum(map(number_of, group)) / len(group)),
    "to_set": (c.to_set(number_of), lambda group: set(map(number_of, group))),
    "to_list": (c.to_list(number_of), lambda group: list(map(number_of, group))),
    "max with ties": (c.max(VALUE), lambda group: max(group, key=VALUE)),
    "min and count": (
        c.all_of(c.min(VALUE), c.count()),
        lambda group: (min(group, key=VALUE), len(group)),
    ),
    "not commutative": (
        c.fold(list, lambda numbers, record: [*numbers, record[3]], add),
        lambda group: list(map(number_of, group)),
    ),
}


@pytest.mark.parametrize("name", COLLECTORS)
@pytest.mark.parametrize(("size", "every"), [(4, 4), (6, 1), (5, 2), (1, 3)])
def test_windows_equal_the_plain_loop(name, size, every):
    collector, plain = COLLECTORS[name]
    records = events(600, seed=size)
    stream = ab.stream(records, partitions=1).with_engine(engines.Live(hosts=0))
    found = dict(in_windows(stream, size, every, collector).to_list())
    expected = {key: plain(group) for key, group in by_window(records, size, every).items()}
    assert found.keys() == expected.keys()
    assert [
        key for key in found if name != "to_set" and repr(found[key]) != repr(expected[key])
    ] == []
    assert name != "to_set" or found == expected


def note_and_count(total, record):
    added.append(record[3])
    return total + 1


def test_a_record_in_order_is_added_once_however_many_windows_hold_it():
    added.clear()
    stream = ab.stream(events(500, 1, disorder=0), partitions=1).with_engine(engines.Live(hosts=0))
    counts = in_windows(stream, 60, 1, c.fold(0, note_and_count, add)).map(itemgetter(1))
    assert counts.collect(c.sum()) == 60 * 500
    assert sorted(added) == list(range(500))


@pytest.mark.parametrize(
    "step",
    [
        lambda stream: stream.group_by(KEY, c.count(), name="windows"),
        lambda stream: stream.running(KEY, c.count(), every=60, name="windows"),
        lambda stream: in_windows(stream, 3000, 1000, c.count()),
        lambda stream: stream.window(ab.tumbling(days=9999)).group_by(
            KEY, c.count(), name="windows"
        ),
    ],
    ids=["group_by", "running", "sliding", "by arrival"],
)
def test_few_partial_states_cross_the_shuffle(step, tmp_path):
    stream = ab.stream(events(5000, 1), partitions=1).with_engine(engines.Live(tmp_path, hosts=0))
    with step(stream).start() as job:
        job.wait()
        node = job.status().nodes["windows"]
    assert node.records_in == 5000
    assert sum(worker.load for worker in node.workers) < 500


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_records_that_are_late_only_at_the_window_reach_the_late_sink_whole(seed, tmp_path):
    """A quiet partition wakes while the other moves the watermark."""
    records = [["a", n // 7, 1, n] for n in range(280)]
    feed, out, late = Feed(records[:140], []), Collected(), sinks.jsonl(tmp_path / "late")
    with Simulator(seed, faults=False, check_aliases=False) as sim:
        in_windows(on(sim, feed), 2, 2, c.sum(number_of), lateness=0, idle=1, late=late).start(out)
        sim.advance(3)
        sim.faults = True
        feed.lists[0] += records[140:]
        feed.lists[1] += [["a", n // 7, 1, 1000 + n] for n in range(280)]
        sim.advance(5)
        sim.faults = False
        sim.advance(20)
    late = written(tmp_path / "late")
    assert late
    numbers = [number_of(record) for own in feed.lists for record in own]
    assert sum(total for _, total in out.records) + sum(map(number_of, late)) == sum(numbers)


@pytest.mark.parametrize("bad", [None, "text"])
def test_an_error_in_combining_names_the_record(bad, tmp_path):
    records = [["a", 1, 1], ["a", 1, 2], ["a", 1, bad], ["a", 1, 3]] * 10
    stream = ab.stream(records, partitions=1).with_engine(engines.Live(hosts=0))
    with pytest.raises(TypeError) as caught:
        in_windows(stream, 2, 2, c.sum(VALUE)).to_list()
    assert f"record: ['a', 1, {bad!r}]" in "\n".join(caught.value.__notes__)
    diverted = tmp_path / "bad.jsonl"
    windows = stream.with_time(TIME).window(
        ab.tumbling(2), on_error=ab.divert(sinks.jsonl(diverted))
    )
    with windows.group_by(KEY, c.sum(VALUE)).start(out := Collected()) as job:
        job.wait()
    assert [total for _, total in out.records] == [60]
    assert [entry["record"] for entry in written(diverted)] == [["a", 1, bad]] * 10


def test_a_key_that_cannot_be_routed_is_refused_as_without_combining():
    for key in (object, list):
        stream = ab.stream([1] * 50, partitions=1).with_engine(engines.Live(hosts=0))
        with pytest.raises(ab.UnroutableKeyError) as caught:
            stream.group_by(lambda _, made=key(): made, c.count()).to_list()  # noqa: B008
        assert "record: 1" in "\n".join(caught.value.__notes__)


# Shared reading


def write_lines(path, records):
    with open(path, "a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def on_time(records, lateness):
    newest, kept, late = -math.inf, [], []
    for record in records:
        (late if TIME(record) < round(newest - lateness, 2) else kept).append(record)
        newest = max(newest, TIME(record))
    return kept, late


@pytest.mark.slow
@pytest.mark.parametrize("follow", [False, True])
def test_helpers_keep_the_order_and_the_late_records_under_faults(follow, tmp_path, monkeypatch):
    helped, pass_on = [], helping.pass_on
    monkeypatch.setattr(helping, "pass_on", lambda *x: (helped.append(1), pass_on(*x)))
    records = [[key, time, 0, n] for key, time, _, n in events(600, 3)]
    write_lines(path := tmp_path / "in.jsonl", [*records, [0, 1000, 0, -1]])
    kept, too_late = on_time(records, 1)
    counts = {key: len(group) for key, group in by_window(kept, 4, 4).items()}
    for seed in (1, 8, 9, 11, 12):
        out, copy, late = Collected(), tmp_path / f"copy{seed}", tmp_path / f"late{seed}"
        with Simulator(seed, check_aliases=False) as sim:
            lines = on(sim, ab.read_jsonl(path, follow=follow)).tee(sinks.jsonl(copy))
            in_windows(lines, 4, 4, c.count(), lateness=1, late=sinks.jsonl(late)).start(out)
            sim.advance(1)
            sim.faults = False
            sim.advance(5)
        assert list(map(number_of, written(copy))) == [*range(600), -1]
        assert written(late) == too_late
        assert {key: n for key, n in out.records if key[0] < 1000} == counts
    assert helped


def with_host(record):
    sum(range(500))
    return record, os.getpid()


@pytest.mark.slow
@pytest.mark.parametrize("readers", [None, 1])
def test_hosts_share_one_growing_file_in_order_across_a_kill(readers, tmp_path):
    write_lines(path := tmp_path / "in.jsonl", range(40_000))
    live = engines.Live(tmp_path / "store", hosts=2, readers=readers)
    stream = ab.read_jsonl(path, follow=True).with_engine(live).map(with_host)
    with stream.start(sinks.jsonl(out := tmp_path / "out")) as job:
        patiently(lambda: len(written(out)) == 40_000)
        assert len({host for _, host in written(out)}) == (readers or 2)
        write_lines(path, range(40_000, 80_000))
        kill_a_host(job, 0)
        kill_a_host(job, 1)
        patiently(lambda: len(written(out)) >= 80_000)
    assert [record for record, _ in written(out)] == list(range(80_000))


@pytest.mark.slow
def test_a_bad_line_in_a_shared_file_is_named_and_can_be_mended(tmp_path):
    lines = [f"{n}\n" for n in range(40_000)]
    (path := tmp_path / "in.jsonl").write_text(
        "".join([*lines[:30_000], "oops!\n", *lines[30_001:]])
    )
    live = engines.Live(tmp_path / "store", hosts=2)
    stream = ab.read_jsonl(path).with_engine(live).map(with_host).map(itemgetter(0))
    with pytest.raises(ab.ReadError, match="line 30,?001"):
        stream.write(sinks.jsonl(out := tmp_path / "out"))
    path.write_text("".join(lines))
    stream.write(sinks.jsonl(out))
    assert written(out) == list(range(40_000))


def test_a_value_that_does_not_fit_its_neighbouring_pane_is_named():
    records = [["a", 1, 1]] * 50 + [["a", 6, "n/a"]] + [["a", 7, 2]] * 50
    stream = ab.stream(records, partitions=1).with_engine(engines.Live(hosts=0))
    with pytest.raises(TypeError) as caught:
        in_windows(stream, 10, 5, c.max(VALUE)).to_list()
    assert "record: ['a', 6, 'n/a']" in "\n".join(caught.value.__notes__)


def test_panes_that_do_not_combine_at_the_close_are_diverted(tmp_path):
    records = [["a", 1, 0.5], ["a", 6, 1], ["a", 7, Decimal(1)]]
    stream = ab.stream(records, partitions=1).with_engine(engines.Live(hosts=0)).with_time(TIME)
    windows = stream.window(ab.sliding(10, 5), on_error=ab.divert(sinks.jsonl(tmp_path / "bad")))
    found = windows.group_by(KEY, c.sum(VALUE)).map(lambda r: (r[0][0].start, r[1])).to_list()
    assert found == [(-5, 0.5), (5, 2)]
    assert [entry["record"]["key"] for entry in written(tmp_path / "bad")] == ["a"]


@pytest.mark.parametrize("reader", [ab.sources.jsonl, ab.sources.text])
def test_a_subclass_of_a_reader_still_decides_its_records(reader, tmp_path):
    class Doubled(reader):
        def batches(self, partition):
            for batch in super().batches(partition):
                yield batch._replace(records=[2 * int(record) for record in batch.records])

    write_lines(path := tmp_path / "in.jsonl", range(5))
    source = Doubled(path, follow=True)
    assert ab.read(source).with_engine(engines.Live(hosts=0)).limit(5).to_list() == [0, 2, 4, 6, 8]

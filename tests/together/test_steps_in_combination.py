"""Small cases that the random pipelines and calls have found, kept so that they stay mended."""

import queue
import time

import pytest
from live_jobs import Feed, on, same

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.testing import Collected, Simulator


@pytest.fixture
def sim():
    with Simulator(1, faults=False) as simulator:
        yield simulator


@pytest.mark.parametrize("seed", range(6))
def test_a_reader_that_is_loaded_for_every_turn_reaches_its_end(seed):
    with Simulator(seed, hosts=1, faults=False) as sim:
        outs = [Collected() for _ in range(3)]
        numbers = ab.stream(range(9), partitions=3)
        jobs = [on(sim, numbers, f"job {n}").start(out) for n, out in enumerate(outs)]
        for job in jobs:
            job.wait(30)
    assert [out.records for out in outs] == [list(range(9))] * 3


def test_a_record_at_the_watermark_does_not_wait_for_another(sim):
    feed, out = Feed([5]), Collected()
    numbered = on(sim, feed).stateful_map(bool, lambda n, t: (n + 1, n + 1), initial=int, time=same)
    with numbered.start(out):
        sim.advance(3)
        feed.lists[0].append(5)
        sim.advance(3)
        assert out.records == [1, 2]


@pytest.mark.parametrize("step", ["lookup", "join"])
def test_a_branch_waits_for_its_table(sim, step, tmp_path):
    def matched(branch):
        return getattr(branch, step)(ab.stream(range(3000)), same, same, "inner")

    on(sim, ab.stream([2999])).tee(sinks.text(tmp_path / "o.txt"), through=matched).start().wait()
    assert (tmp_path / "o.txt").read_text() == "(2999, 2999)\n"


@pytest.mark.parametrize("engine", ["inline", "local"])
def test_a_branch_that_changes_its_records_leaves_the_main_stream_alone(engine, tmp_path):
    def mark(record):
        record.append("seen")
        return record

    lists = ab.stream([1]).with_engine(engine).map(lambda n: [n])
    teed = lists.tee(sinks.jsonl(tmp_path / "o.jsonl"), through=lambda branch: branch.map(mark))
    assert teed.to_list() == [[1]]


def test_concat_waits_for_a_limit_of_endless_input(sim):
    feed, out = Feed([1]), Collected()
    job = on(sim, feed).limit(2).concat(ab.stream([9])).start(out)
    sim.advance(3)
    assert out.records == [1]
    feed.lists[0] += [2, 3]
    job.wait(30)
    assert out.records == [1, 2, 9]


def test_a_window_does_not_wait_for_a_lookups_table(sim):
    rows, out = on(sim, Feed([1, 100])).lookup(ab.read(Feed([1])), same, same), Collected()
    windows = rows.window(ab.tumbling(seconds=10), time=lambda pair: pair[0])
    with windows.collect_to_stream(c.count()).start(out):
        sim.advance(5)
        assert out.records == [((0, 10), 1)]


def test_an_iterator_is_pushed_only_while_the_simulator_runs(sim):
    waiting, out = queue.SimpleQueue(), Collected()
    job = on(sim, ab.stream(iter(waiting.get, None))).start(out)
    waiting.put(1)
    time.sleep(0.3)
    assert out.records == []
    sim.advance(20)
    assert out.records == [1]
    waiting.put(2)
    waiting.put(None)
    job.wait()
    assert out.records == [1, 2]


def test_several_readers_say_why_they_cannot_follow(sim, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("1\n")

    def start(follow):
        return on(sim, ab.read_text(tmp_path / "*.txt", follow=follow), readers=2).start()

    start(False).wait()
    with pytest.raises(ab.UsageError, match="Run it again without follow=True"):
        start(True)


class Slow:
    def work(self):
        return ab.after(1, int)


@pytest.mark.parametrize("seed", [2, 3])
def test_a_replaced_host_that_meets_its_successors_once_key_just_ends(seed):
    with Simulator(seed, hosts=1) as sim:
        slow, answers = sim.spawn(Slow), []
        for key in range(40):
            answers.append(ab.once(key, slow).work())
            sim.advance(0.01)
        assert ab.wait(ab.gather(answers)) == [0] * 40


class Old:
    values = ab.partitioned(dict)

    def put(self, key):
        self.values[key] = 1


class New:
    values = ab.partitioned(dict)
    notes = ab.partitioned(lambda: {"first": 0})

    def put(self, key):
        self.notes[key] = 1

    def count(self):
        return len(self.values) + len(self.notes)

    def noted(self):
        return list(self.notes)


class Sender:
    def send(self, service):
        self.done = ab.gather(service.put(key) for key in range(5))

    def wait(self):
        return self.done


@pytest.mark.parametrize("milliseconds", range(1, 12))
def test_calls_that_waited_through_a_restart_find_an_added_field(milliseconds):
    with Simulator(1, hosts=2, faults=False) as sim:
        service, sender = ab.compile(Old).deploy(sim, "s", workers=2), sim.spawn(Sender)
        sim.drain()
        ab.wait(sender.send(service))
        sim.advance(milliseconds / 1000 - 0.001)
        sim.restart()
        service = ab.compile(New).deploy(sim, "s", workers=3)
        ab.wait(sender.wait())
        assert ab.wait(service.count()) == 6


def test_a_deployment_waits_for_the_calls_that_its_own_process_has_made():
    old, new = ab.compile(Old), ab.compile(New)
    for seed in range(12):
        with Simulator(seed, check_aliases=False) as sim:
            service = old.deploy(sim, "s", workers=3)
            answers = [service.put(key) for key in range(3)]
            service = new.deploy(sim, "s", workers=3)
            ab.wait(ab.gather(answers))
            assert ab.wait(service.noted()) == ["first"]

"""An operator skips, retries and cancels during the simulator's faults."""

import contextlib
import functools
import json
import os
import random
from collections import Counter

import pytest
from live_jobs import Feed, on, written
from pipelines.running import seeds

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.testing import Collected, Simulator

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(bad, number):
    """It fails on its bad records for ever, and on all while the file `down` exists."""
    if os.path.exists("down"):
        raise PermissionError("down")
    if number in bad:
        raise ValueError(number)
    return number


async def check_later(bad, number):
    return check(bad, number)


def check_with_state(bad, count, number):
    return count + 1, check(bad, number)


def check_in_process(bad, count, number, ctx):
    ctx.emit(check(bad, number))
    return count + 1


def key(number):
    return number % 3


def stateful(stream, bad):
    return stream.stateful_map(key, functools.partial(check_with_state, bad), initial=int)


def with_time(stream):
    """No record is late."""
    return stream.with_time(key, lateness=5)


STEPS = {
    "map": lambda x, bad: x.map(functools.partial(check, bad)),
    "flat_map": lambda x, bad: x.flat_map(lambda n: [check(bad, n)]),
    "map_async": lambda x, bad: x.map_async(functools.partial(check_later, bad), retries=0),
    "stateful_map": stateful,
    "process": lambda x, bad: x.process(key, functools.partial(check_in_process, bad), initial=int),
    "timed": lambda x, bad: stateful(with_time(x), bad).with_time(None),
    "distinct": lambda x, bad: x.distinct().map(functools.partial(check, bad)),
}


class Server(ab.Appender):
    """It refuses a batch after its commit, without saying which record is bad."""

    def __init__(self, bad):
        self.inner, self.bad = sinks.jsonl("out/").appender(), bad

    def start(self, first):
        self.inner.start(first)

    def encode(self, records, memo):
        return self.inner.encode(records, memo)

    def split(self, piece):
        return [(line, json.loads(line)) for line in piece.splitlines(keepends=True)]

    def append(self, writer, number, pieces, position):
        try:
            for line in b"".join(pieces).splitlines():
                check(self.bad, json.loads(line))
        except ValueError as error:
            raise ab.BadRecordError("refused") from error
        return self.inner.append(writer, number, pieces, position)


class ServerSink(sinks.jsonl):
    def __init__(self, bad):
        super().__init__("out/")
        self.bad = bad

    def appender(self):
        return Server(self.bad)


@pytest.mark.parametrize("seed", seeds(20, 0.1))
def test_a_job_loses_only_the_records_that_were_skipped(seed):
    luck, numbers = random.Random(seed), list(range(1, 41))
    steps = luck.choices(list(STEPS), k=luck.randint(0, 3))
    unused = luck.sample(numbers, len(numbers))
    bad = [frozenset(unused.pop() for _ in range(luck.randint(0, 2))) for _ in [*steps, "sink"]]
    is_down = luck.random() < 0.5
    if is_down:
        open("down", "x").close()
    with Simulator(seed, hosts=2, check_aliases=False) as sim:
        stream, operator = on(sim, ab.stream(numbers, partitions=2)), ab.Operator(sim)
        for name, own in zip(steps, bad, strict=False):
            stream = STEPS[name](stream, own)
        job = stream.start(ServerSink(bad[-1]))
        rescale_at = luck.sample(range(4), luck.randint(0, 2))
        for round in range(300):
            sim.faults = round < 30
            sim.advance(0.5)
            [entry] = operator.ls("stream")
            if entry.state != "finished" and round in rescale_at:
                start_a_rescale(job, luck)
            if entry.state == "finished":
                break
            if entry.state == "paused" and "PermissionError" in entry.why:
                if is_down and luck.random() < 0.5:
                    is_down = os.remove("down")
                operator.retry("stream")
            elif entry.state == "paused":
                skip_or_meet_another_error(operator)
        skipped = [entry["record"] for entry in operator.show("stream")["skipped"]]
        assert job.status().state == "finished", (steps, job.status())
    assert sorted(skipped) == sorted(frozenset().union(*bad)), steps
    assert sorted(written("out")) == sorted(unused), steps


def start_a_rescale(job, luck):
    """Records that wait for the watermark then move into their keys' states."""
    nodes = job.status().nodes.values()
    if steps := [node.name for node in nodes if node.strategy.startswith("Keyed")]:
        with contextlib.suppress(ValueError, PermissionError, ab.BadRecordError, ab.TimedOutError):
            job.rescale(luck.choice(steps), workers=luck.randint(1, 3), timeout=1)


def skip_or_meet_another_error(operator):
    try:
        operator.skip("stream")
    except ab.UsageError as error:
        assert "Nothing was skipped" in str(error)


def test_skip_leaves_the_count_of_a_window_as_without_the_record():
    with Simulator(1) as sim:
        numbers = on(sim, ab.stream([1, 2, 3, 4], partitions=1))
        windows = numbers.window(ab.tumbling(10), time=int)
        job = windows.collect_to_stream(c.sum(functools.partial(check, {3}))).start(
            sinks.text("out.txt")
        )
        while not (operator := ab.Operator(sim)).ls(state="paused"):
            sim.advance(1)
        operator.skip("stream")
        job.wait()
        assert [entry["record"] for entry in operator.show("stream")["skipped"]] == [3]
    with open("out.txt") as out:
        assert out.read().strip().endswith(", 7)")


@pytest.mark.parametrize("step", ["stateful_map", "process"])
def test_skip_takes_out_a_record_that_a_rescale_has_moved_into_its_keys_state(step):
    numbers, out = [3, 6, 9], Collected()
    with Simulator(1) as sim:
        timed, operator = on(sim, Feed(numbers)).with_time(int, lateness=50), ab.Operator(sim)
        job = STEPS[step](timed, frozenset([6])).start(out)
        sim.advance(20)
        [name] = [node.name for node in job.status().nodes.values() if node.workers]
        job.rescale(name, workers=2)
        numbers += [12, 100]
        while not operator.ls(state="paused"):
            sim.advance(1)
        operator.skip("stream")
        while len(out.records) < 3:
            sim.advance(1)
        assert [entry["record"] for entry in operator.show("stream")["skipped"]] == [6]
        job.stop()
    assert out.records == [3, 9, 12]


def test_skip_does_not_take_out_the_record_that_has_made_a_bad_timer_due():
    def set_timer(state, number, ctx):
        ctx.at(number + 1)

    with Simulator(1) as sim:
        timed = on(sim, ab.stream([3, 6, 9], partitions=1)).with_time(int)
        job = timed.process(key, set_timer, on_timer=lambda *_: 1 / 0).start(sinks.discard())
        while not (operator := ab.Operator(sim)).ls(state="paused"):
            sim.advance(1)
        with pytest.raises(ab.UsageError, match="Nothing was skipped"):
            operator.skip("stream")
        job.delete()


charged = Counter()


def charge(number):
    check((), number)
    charged[number] += 1


class Order:
    def __init__(self, number):
        self.number, self.ends = number, []

    def begin(self):
        ab.start(self._pay())

    async def _pay(self):
        try:
            await ab.effect(charge, self.number, retries=0 if self.number % 2 else 10_000)
            self.ends.append("paid")
        except ab.CancelledError:
            self.ends.append("cancelled")

    def ended(self):
        return self.ends


@pytest.mark.parametrize("seed", seeds(10, 0.1))
def test_each_order_is_paid_or_cancelled_once(seed):
    luck = random.Random(seed)
    charged.clear()
    open("down", "x").close()
    with Simulator(seed) as sim:
        operator = ab.Operator(sim)
        orders = [sim.spawn(Order, n, name=str(n)) for n in range(12)]
        ab.wait(ab.gather(order.begin() for order in orders))
        for _ in range(2):
            while len(operator.ls(failing=True)) < 12:
                sim.advance(1)
            operator.retry(failing=True, call="_pay")
        while len(operator.ls(failing=True)) < 12:
            sim.advance(1)
        assert Counter(x.state for x in operator.ls()) == {"failed": 6, "retrying": 6}
        cancelled = luck.sample(range(12), 4)
        for number in cancelled:
            operator.cancel(str(number))
        sim.faults = False
        sim.advance(5)
        os.remove("down")
        sim.faults = True
        if seed % 2:
            sim.restart()
        operator.retry(failing=True, call="_pay")
        sim.drain()
        assert {entry.state for entry in operator.ls()} == {"idle"}
        for number, order in enumerate(orders):
            ends = ["paid"] if number not in cancelled else [] if number % 2 else ["cancelled"]
            assert ab.wait(order.ended()) == ends
    assert sorted(charged) == sorted({*range(12)} - {*cancelled})

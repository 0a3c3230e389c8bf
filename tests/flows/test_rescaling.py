"""Keys move between the workers of a running job, and each keeps its state, timers and order."""

import contextlib
import operator
import random
from collections import Counter

import pytest
from live_jobs import Feed, count, on, same
from seeding import scaled

import anabranch as ab
from anabranch import collectors as c
from anabranch import operations as ops
from anabranch import strategies as s
from anabranch.flows.context import Worker
from anabranch.testing import Collected, Simulator

KEY, TIME = operator.itemgetter(0), operator.itemgetter(1)
EAGER = {"merge_every": 0.05, "check_every": 0.05, "min_records": 5}


def until(sim, condition):
    for _ in range(2000):
        if condition():
            return
        sim.advance(0.05)
    raise AssertionError("It did not happen.")


def workers_of(job, name):
    return len(job.status().nodes[name].workers)


def start_rescale(job, name, workers, seconds):
    with contextlib.suppress(ab.TimedOutError):
        job.rescale(name, workers=workers, timeout=seconds)


def check_order(last, counted):
    assert counted[1] == last + 1, f"{counted} came after {last}"
    return counted[1], counted


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(4)))
def test_each_key_keeps_its_order_in_later_steps_through_faults_and_restarts(seed):
    luck, feed, out = random.Random(seed), Feed([], []), Collected()

    def start():
        counts = on(sim, feed).stateful_map(same, count, initial=int, name="counts")
        return counts.stateful_map(KEY, check_order, initial=int, name="order").start(out)

    memory = luck.choice((None, 2000, 20_000))
    with Simulator(seed, memory=memory, check_aliases=seed == 0) as sim:
        job = start()
        for _ in range(4):
            for records in feed.lists:
                records += (luck.randrange(30) for _ in range(60))
            sim.advance(luck.random() / 10)
            name = luck.choice(("counts", "counts", "order"))
            start_rescale(job, name, luck.randint(1, 5), luck.choice((0.05, 0.2, 100)))
            if luck.random() < 0.4:
                sim.restart(hosts=luck.randint(1, 3))
                job = start()
        sim.faults, totals = False, Counter(feed.lists[0] + feed.lists[1])
        until(sim, lambda: len(out.records) >= totals.total() or job.status().error)
        assert job.status().error is None
        assert sorted(out.records) == sorted(
            (key, n + 1) for key, total in totals.items() for n in range(total)
        )
        assert sorted(job.state("counts").items()) == sorted(totals.items())
        job.stop()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(3)))
def test_no_record_becomes_late_and_no_window_closes_twice(seed):
    """The windows' times are read after the step that is rescaled."""
    luck, feed, out = random.Random(seed), Feed([]), Collected()
    events = [(luck.randrange(25), second / 4) for second in range(400)]
    with Simulator(seed, memory=luck.choice((None, 3000)), check_aliases=False) as sim:
        passed = on(sim, feed).stateful_map(KEY, lambda n, e: (n + 1, e), initial=int, name="pass")
        windows = passed.window(ab.tumbling(10), time=TIME, lateness=0)
        job = windows.group_by(KEY, c.count(), name="windows").start(out)
        for start in range(0, 400, 100):
            feed.lists[0] += events[start : start + 100]
            start_rescale(job, luck.choice(("pass", "windows")), luck.randint(1, 5), 100)
        sim.faults = False
        expected = Counter((time // 10 * 10, key) for key, time in events if time < 90)
        until(sim, lambda: len(out.records) >= len(expected))
        assert sum(node.late for node in job.status().nodes.values()) == 0
        job.stop()
    assert sorted((w.start, key, n) for (w, key), n in out.records) == sorted(
        (*pair, n) for pair, n in expected.items()
    )


class Reminder(ab.Operation):
    strategy, key = s.Keyed(2), staticmethod(same)

    def react(self, state, key, ctx):
        ctx.set_timer(100 + key)
        ctx.set_timer(100 + key, key=f"no state {key}")
        return key

    def on_timer(self, state, ctx):
        ctx.emit(ctx.key)
        return ab.DROP


@pytest.mark.parametrize("memory", [None, 2000])
def test_timers_move_with_their_keys_and_fire_once(memory):
    flow, out = ab.Workflow("reminders"), Collected()
    flow.source(Feed(list(range(20)))) >> flow.node(Reminder(), name="due") >> flow.sink(out)
    with Simulator(1, memory=memory, faults=False, check_aliases=False) as sim:
        job = flow.deploy(sim)
        until(sim, lambda: job.status().nodes["due"].records_in == 20)
        job.rescale("due", workers=5)
        job.rescale("due", workers=3)
        assert out.records == []
        sim.advance(130)
        assert Counter(out.records) == Counter([*range(20), *(f"no state {n}" for n in range(20))])
        job.stop()


@pytest.mark.parametrize("seed", range(3))
def test_the_state_can_be_read_while_it_moves(seed):
    with Simulator(seed, memory=8000, check_aliases=False) as sim:
        job = (
            on(sim, Feed(list(range(80)))).stateful_map(same, count, initial=int, name="n").start()
        )
        until(sim, lambda: job.status().nodes["n"].records_out == 80)
        state = job.state("n")
        for workers in (5, 1):
            start_rescale(job, "n", workers, 0.03)
            answers = []
            for key, _ in (items := list(state.items())):
                answers.append(state.get(key))
                sim.advance(0.002)
            assert sorted(items) == [(key, 1) for key in range(80)]
            assert ab.wait(ab.gather(answers)) == [1] * 80
            job.rescale("n", workers=workers)
        job.stop()


def test_a_rescale_lasts_until_the_code_asks_for_another_number():
    def start(workers):
        letters = on(sim, ab.stream(list("abcabca")))
        return letters.stateful_map(same, count, initial=int, name="n", strategy=s.Keyed(workers))

    with Simulator(2, faults=False) as sim:
        (job := start(2).start()).rescale("n", workers=4)
        assert "Went from 2 to 4 workers" in str(job.status())
        for asked, found in ((2, 4), (None, 4), (3, 3)):
            sim.restart()
            (job := start(asked).start()).wait()
            assert workers_of(job, "n") == found
            assert dict(job.state("n").items()) == {"a": 3, "b": 2, "c": 2}


class OwnRouting(s.Keyed):
    def deliver(self, ctx, batch):
        ctx.send(ctx.deployment[0], batch)


@pytest.mark.parametrize(
    ("strategy", "step", "workers", "message"),
    [
        (s.Keyed(2), "typo", 3, "has no step 'typo'. Those that have workers: 'n'"),
        (s.Keyed(2), "n", 0, "workers"),
        (s.Keyed(2), "n", 2000, "at most 1,024"),
        (s.Keyed(2), "source", 2, "no workers to change"),
        (OwnRouting(2), "n", 3, "cannot move while it runs. Stop the job"),
        (s.PartialKey(2, merge=False), "n", 3, "cannot move while it runs"),
    ],
)
def test_what_cannot_be_rescaled_is_refused_and_goes_on(strategy, step, workers, message):
    flow, out = ab.Workflow("refused"), Collected()
    node = flow.node(ops.KeyedReduce(same, operator.add, int), strategy=strategy, name="n")
    flow.source(ab.sources.items([1, 2]), name="source") >> node >> flow.sink(out)
    with Simulator(1, faults=False) as sim:
        job = flow.deploy(sim)
        with pytest.raises(ab.UsageError, match=message):
            job.rescale(step, workers=workers)
        job.wait()
    assert sorted(out.records) == [(1, 1), (2, 2)]


def test_a_copy_of_a_state_reference_cannot_list_the_keys():
    with Simulator(1, faults=False) as sim:
        job = on(sim, ab.stream([1])).stateful_map(same, count, initial=int, name="n").start()
        job.wait()
        with pytest.raises(ab.UsageError, match="offers only get"):
            ab.wait(job.state("n").shares(job.state("n")))


@pytest.mark.parametrize("first", [1, 3, 7])
def test_key_groups_start_where_format_1_had_its_keys_and_few_move(first):
    workers, keys = [Worker(n, "keeper") for n in range(12)], list(range(3000))
    groups = ab.KeyGroups(workers[:first])
    assert ab.scatter(keys, same, groups.moved({})) == ab.scatter(keys, same, workers[:first])
    wider = groups.spread_over(workers[: first + 1])
    owners = Counter(map(wider.owner, range(wider.groups)))
    assert max(owners.values()) - min(owners.values()) <= 1
    moved = [n for n in range(wider.groups) if wider.owner(n) != groups.owner(n)]
    assert len(moved) == owners[workers[first]]


def counting(feed, strategy, merge):
    flow = ab.Workflow("counts")
    counts = ops.KeyedReduce(same, lambda n, _: n + 1, int, merge=merge, running=False)
    flow.source(feed) >> flow.node(counts, strategy=strategy, name="n")
    return flow


def decisions(job):
    return " ".join(text for _, text in job.status().nodes["n"].decisions)


def test_adaptive_splits_a_hot_key_joins_it_again_and_says_why():
    feed = Feed(["hot" if n % 4 else n for n in range(200)])
    with Simulator(1, faults=False, check_aliases=False) as sim:
        job = counting(feed, s.Adaptive(3, **EAGER), operator.add).deploy(sim)
        until(sim, lambda: job.status().nodes["n"].records_in == 200)
        assert "Split the key 'hot', because it had 7" in decisions(job)
        assert all(w.load for w in job.status().nodes["n"].workers if w.role == "splitter")
        feed.lists[0] += range(100)
        until(sim, lambda: "Joined the key 'hot' again" in decisions(job))
        until(sim, lambda: dict(job.state("n").items()) == Counter(feed.lists[0]))
        job.stop()


def test_adaptive_moves_groups_off_a_busy_worker():
    groups = ab.KeyGroups([Worker(n, "keeper") for n in range(3)])
    crowded = [key for key in range(200) if groups.owner(groups.group_of(key)) == groups[1]][:24]
    feed = Feed([])
    with Simulator(1, faults=False, check_aliases=False) as sim:
        job = counting(feed, s.Adaptive(3, **EAGER), None).deploy(sim)

        def loads_of_next_records():
            before = [worker.load for worker in job.status().nodes["n"].workers]
            feed.lists[0] += crowded * 3
            until(sim, lambda: job.status().nodes["n"].records_in == len(feed.lists[0]))
            sim.advance(0.5)
            return [
                w.load - n for w, n in zip(job.status().nodes["n"].workers, before, strict=True)
            ]

        assert loads_of_next_records()[1] == 72
        for _ in range(8):
            loads = loads_of_next_records()
        assert "because worker 2 had 3.0 times its share" in decisions(job)
        assert max(loads) < 40
        assert dict(job.state("n").items()) == Counter(feed.lists[0])
        job.stop()


@pytest.mark.slow
def test_a_scripts_own_strategy_moves_its_keys_on_host_processes(scripts):
    """The class is sent by value, and the copy must say `moves_groups` itself too."""
    printed = scripts.run("""
        import anabranch as ab
        from anabranch import engines, strategies

        class Own(strategies.Keyed):
            moves_groups = True

            def process(self, ctx, batch, states, role):
                super().process(ctx, batch, states, role)

        keys = ab.stream(range(300)).with_engine(engines.Live("state", hosts=1))
        options = {"initial": int, "strategy": Own(2), "name": "n"}
        counts = keys.stateful_map(int, lambda n, _: (n + 1, n), **options)
        with counts.start() as job:
            job.wait()
            job.rescale("n", workers=5)
            print(ab.wait(ab.gather(map(job.state("n").get, range(300)))) == [1] * 300)
    """)
    assert printed == "True\n"


class IgnoresGroups(s.Keyed):
    moves_groups = True

    def deliver(self, ctx, batch):
        for worker, part in ab.scatter(batch, ctx.operation.key, list(ctx.deployment)):
            ctx.send(worker, part)


def test_a_strategy_that_routes_past_its_groups_pauses_the_job():
    with Simulator(1, faults=False) as sim:
        job = counting(feed := Feed([]), IgnoresGroups(2), None).deploy(sim)
        job.rescale("n", workers=5)
        feed.lists[0] += range(50)
        until(sim, lambda: job.status().state == "paused")
        assert "does not have its group" in job.status().error
        job.delete()


def test_adaptive_does_not_split_a_key_whose_result_depends_on_ties():
    events = [("hot", n / 10, n) for n in range(200)]

    def firsts(stream, **options):
        windows = stream.window(ab.sliding(4, every=2), time=TIME)
        return sorted(windows.group_by(KEY, c.min(lambda event: 0), **options))

    with Simulator(1, faults=False, check_aliases=False) as sim:
        found = firsts(on(sim, ab.stream(events)), strategy=s.Adaptive(3, **EAGER))
    assert found == firsts(ab.stream(events).with_engine("inline"))

"""`ab.policy`, the queues of effects, and stand-ins for them."""

import asyncio
import functools
import threading
import time

import pytest

import anabranch as ab
from anabranch.testing import Simulator


class Declined(Exception):
    pass


class Caller:
    def call(self, function, *args, **options):
        return ab.effect(function, *args, **options)

    def many(self, function, count):
        return ab.gather([ab.effect(function, n) for n in range(count)])


@ab.policy(retries=5, give_up_on=Declined, timeout=10)
def charge(error):
    raise NotImplementedError


@ab.policy(concurrency=3)
def narrow(n):
    raise NotImplementedError


@ab.policy(rate=0.1)
def seldom(n):
    raise NotImplementedError


def slow(n):
    raise NotImplementedError


@pytest.fixture
def calm():
    with Simulator(1, faults=False) as sim:
        yield sim


def recording(sim, function, seconds=0):
    calls = []

    def stand_in(value):
        calls.append((value, ab.now(), ab.effect_key()))
        if isinstance(value, Exception):
            raise value
        return value

    sim.stand_in(function, stand_in, seconds=seconds)
    return calls


@pytest.mark.parametrize(
    ("error", "options", "attempts"),
    [
        (OSError(), {}, 6),
        (OSError(), {"retries": 3}, 4),
        (OSError(), {"retries": 0}, 1),
        (Declined(), {}, 1),
    ],
)
def test_the_policy_retries_unless_the_call_says_otherwise(calm, error, options, attempts):
    calls = recording(calm, charge)
    with pytest.raises(type(error)):
        ab.wait(calm.spawn(Caller).call(functools.partial(charge, error), **options))
    assert len(calls) == attempts
    assert len({key for _, _, key in calls}) == 1


def test_a_slow_attempt_times_out_and_its_late_success_is_logged(calm):
    calls = recording(calm, charge, seconds=25)
    with pytest.raises(ab.TimedOutError, match="timeout=10"):
        ab.wait(calm.spawn(Caller).call(charge, 1, retries=1))
    assert [round(at - calls[0][1]) for _, at, _ in calls] == [0, 10]
    calm.advance(30)
    assert ["succeeded after it had timed out" in line for line in calm.log] == [True, True]


def test_concurrency_holds_for_the_cluster_in_order_of_arrival(calm):
    calls, callers = recording(calm, narrow, seconds=10), [calm.spawn(Caller) for _ in range(4)]
    answers = []
    for n in range(12):
        answers.append(callers[-n % 4].call(narrow, n))
        calm.advance(0.1)
    assert ab.wait(ab.gather(answers)) == [value for value, _, _ in calls] == list(range(12))
    assert [int(at - calls[0][1]) for _, at, _ in calls] == [0] * 3 + [10] * 3 + [20] * 3 + [30] * 3


@pytest.mark.parametrize("seed", range(6))
def test_a_rate_and_its_queue_hold_through_faults_restarts_and_scaling(seed):
    with Simulator(seed) as sim:
        calls, callers = recording(sim, seldom), [sim.spawn(Caller) for _ in range(2)]
        for n, caller in enumerate(callers):
            caller.many(seldom, 5 + n)
        for change in (sim.crash, sim.restart, lambda: sim.scale(2), lambda: sim.restart(4)):
            sim.advance(13)
            change()
    times = [at for _, at, _ in calls]
    assert len({key for _, _, key in calls}) == 11
    assert min(b - a for a, b in zip(times, times[1:], strict=False)) > 9.5  # noqa: RUF007


def test_a_slow_function_holds_up_no_other(calm):
    recording(calm, slow, seconds=1000)
    (caller := calm.spawn(Caller)).many(slow, 100)
    assert ab.wait(caller.call(abs, -1), timeout=5) == 1


class Parting:
    def leave(self, error):
        ab.effect(charge, error)
        ab.destroy(ab.export(self))


def test_an_effect_of_a_destroyed_vat_gets_one_attempt(calm):
    calls = recording(calm, charge)
    calm.spawn(Parting).leave(OSError())
    calm.drain()
    assert len(calls) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"retries": -1},
        {"concurrency": 0},
        {"concurrency": 10**6},
        {"rate": 0},
        {"rate": "9"},
        {"give_up_on": Declined()},
    ],
)
def test_a_bad_policy_is_refused(options):
    with pytest.raises(ab.UsageError, match=next(iter(options))):
        ab.policy(**options)


async def loop_and_key():
    async def in_a_task():
        return id(asyncio.get_running_loop()), ab.effect_key()

    return await asyncio.create_task(in_a_task())


@ab.policy(timeout=0.05, retries=1)
async def hang_in_the_loop():
    await asyncio.Event().wait()


released = threading.Event()


@ab.policy(timeout=0.05, retries=1)
def hang_in_a_thread():
    released.wait(60)


@ab.policy(concurrency=2)
def overlap(n):
    start = time.time()
    time.sleep(0.02)
    return start, time.time()


def test_async_effects_share_one_loop_and_each_has_its_key(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        caller = cluster.spawn(Caller)
        found = ab.wait(ab.gather([caller.call(loop_and_key) for _ in range(4)]))
    assert [len(set(column)) for column in zip(*found, strict=True)] == [1, 4]


@pytest.mark.parametrize("function", [hang_in_the_loop, hang_in_a_thread])
def test_a_real_attempt_times_out(tmp_path, function):
    released.clear()
    with ab.Cluster(tmp_path, hosts=0) as cluster, pytest.raises(ab.TimedOutError) as caught:
        ab.wait(cluster.spawn(Caller).call(function))
    released.set()
    assert "timeout=0.05" in str(caught.value)
    assert "at attempt 2" in caught.value.__notes__[0]


@pytest.mark.slow
def test_real_hosts_keep_to_one_limit(new_store):
    with ab.Cluster(new_store, hosts=2) as cluster:
        answers = [cluster.spawn(Caller).many(overlap, 10) for _ in range(4)]
        cluster.scale(3)
        spans = [span for part in ab.wait(ab.gather(answers)) for span in part]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) <= 2


async def call_a_vat(vat):
    await asyncio.sleep(0)
    vat.call(abs, 1)


def test_an_async_effect_cannot_call_vats(calm):
    with pytest.raises(ab.UsageError, match="An effect cannot call vats"):
        ab.wait((caller := calm.spawn(Caller)).call(call_a_vat, caller))

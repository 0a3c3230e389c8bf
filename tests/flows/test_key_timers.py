"""A worker's timers behave as a dict that is searched for its least values."""

import pickle
import random

import pytest

from anabranch.flows.runtime.timers import KeyTimers


@pytest.mark.parametrize("seed", range(20))
def test_timers_come_in_the_order_of_their_times_however_they_were_moved(seed):
    luck, timers, plain = random.Random(seed), KeyTimers(), {}
    for _ in range(500):
        key, time, action = luck.randrange(12), luck.randrange(8), luck.randrange(10)
        if action < 4:
            timers.set(key, time)
            plain[key] = time
        elif action < 6:
            timers.set_if_earlier(key, time)
            plain[key] = min(time, plain.get(key, time))
        elif action == 6:
            assert timers.due.pop(key, None) == plain.pop(key, None)
        elif action == 7:
            timers = pickle.loads(pickle.dumps(timers))
        else:
            due = sorted(own for own in plain.values() if own <= time)[:key]
            assert [plain.pop(taken) for taken in timers.take(time, key)] == due
        assert timers.due == plain
        if luck.random() < 0.3:
            assert timers.earliest() == min(plain.values(), default=None)


@pytest.mark.parametrize("seed", range(20))
def test_far_timers_come_in_the_order_of_their_times_too(seed):
    luck, timers, plain, had_far = random.Random(seed), KeyTimers(), {}, False
    for _ in range(500):
        key, time, action = luck.randrange(40), luck.randrange(30), luck.randrange(10)
        if timers.far is not None and luck.random() < 0.3:
            timers.far.expect([key, key + 1])
        if action < 4:
            timers.set(key, time)
            plain[key] = time
        elif action < 7:
            timers.set_if_earlier(key, time)
            plain[key] = min(time, plain.get(key, time))
        elif action < 9:
            timers.cancel(key)
            plain.pop(key, None)
        else:
            due, taken = sorted(own for own in plain.values() if own <= time // 2), []
            while (earliest := timers.earliest()) is not None and earliest <= time // 2:
                taken += timers.take(time // 2, 3)
                timers.limit_memory(32_000, 1)
            assert list(map(plain.pop, taken)) == due
        timers.limit_memory(32_000, 1, keep_none=luck.random() < 0.05)
        had_far |= timers.far is not None
        assert len(timers.due) <= 4
        assert dict(timers.as_mapping()) == plain
    assert had_far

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

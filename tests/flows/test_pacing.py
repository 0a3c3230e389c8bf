"""A step's slices stay small in bytes when its records grow, whatever happened to the clock."""

import pytest

from anabranch.flows.runtime.pacing import Cost, Pace
from anabranch.vats.core.records import Limits

LARGE = 1_000_000


class Step:
    """Makes tiny records, and then large ones. Those take less time once memory is reused."""

    def __init__(self):
        self.now, self.large_seconds = 0.0, 0.0004

    def run_slice(self, sizes, usual):
        pace, made = Pace(lambda: self.now, len(sizes), usual, Limits()), 0
        for size in pace.over(sizes, 1):
            self.now += self.large_seconds if size == LARGE else 1e-6
            made += size
        self.large_seconds = 0.00002
        return made, pace.cost(made)


@pytest.mark.parametrize("usual_seconds", [1e-6, 1e-4, 0.012], ids=["calm", "busy", "stalled"])
@pytest.mark.parametrize("tiny", [0, 31, 287, 991])
def test_the_slice_after_records_have_grown_fits_the_limit(usual_seconds, tiny):
    step = Step()
    _, cost = step.run_slice([1] * tiny + [LARGE] * 500, Cost(usual_seconds, 1))
    made, _ = step.run_slice([LARGE] * 500, cost)
    assert 0 < made <= Limits().step_bytes


def test_records_that_stay_the_same_have_their_own_size():
    _, cost = Step().run_slice([100] * 991, Cost(1e-6, 100))
    assert cost == pytest.approx(Cost(1e-6, 100))

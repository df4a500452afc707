"""The estimates of what each tree size costs, from made-up times."""

import math

import pytest

from mmserve.spec.step_costs import StepCosts


def ratio_after(slowdowns):
    """The second size costs 1.2 times the first, and runs in every fourth step."""
    costs = StepCosts([4, 8], first=0)
    for step, slowdown in enumerate(slowdowns):
        size = int(step % 4 == 3)
        costs.observe(size, 0.01 * (1.2 if size else 1) * slowdown)
    return math.exp(costs.relative_to(0)[0][1])


@pytest.mark.parametrize(
    "slowdowns",
    [
        [100] + [1] * 59,
        [1] * 59 + [10],
        [1] * 43 + [3] * 17,
        [3] * 43 + [1] * 17,
        [1.01**step for step in range(60)],
    ],
    ids=["slow start", "stalled probe", "slower from a probe on", "faster from one on", "drift"],
)
def test_the_machines_speed_does_not_skew_a_ratio(slowdowns):
    assert ratio_after(slowdowns) == pytest.approx(1.2, rel=0.05)


def test_a_stall_in_a_sizes_first_step_is_doubted():
    costs = StepCosts([1, 8], first=1)
    for size, seconds in [(1, 1.0), (1, 1.0), (0, 3.0), (1, 1.0)]:
        costs.observe(size, seconds)
    (log_ratio, _), (spread, _) = costs.relative_to(1)
    assert log_ratio - spread < 0

"""The order in which a budget admits jobs."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmserve.inputs.budget import Budget, SizeClass
from mmserve.inputs.context import PreprocessContext
from mmserve.request_errors import Cancelled


def running(*jobs):
    return [job.granted.done() and not job.granted.cancelled() for job in jobs]


def test_a_small_job_does_not_wait_for_large_ones():
    budget = Budget(SizeClass(10, max_jobs=1), SizeClass(math.inf, max_jobs=1))
    jobs = [budget.reserve(size) for size in (900, 800, 700, 10, 5)]
    assert running(*jobs) == [True, False, False, True, False]
    jobs[0].close(), jobs[0].close()
    assert running(*jobs[1:]) == [True, False, True, False]


def test_sizes_share_the_capacity_and_a_giant_runs_alone():
    budget = Budget(SizeClass(math.inf, capacity=100))
    first, second, giant, last = map(budget.reserve, (60, 40, 500, 1))
    assert running(first, second, giant, last) == [True, True, False, False]
    first.close()
    assert running(giant, last) == [False, False]
    second.close()
    assert running(giant, last) == [True, False]


def test_a_job_that_leaves_the_queue_lets_the_next_in():
    budget = Budget(SizeClass(math.inf, capacity=100))
    _, giant, last = map(budget.reserve, (60, 500, 1))
    giant.close()
    assert running(giant, last) == [False, True]


@pytest.mark.parametrize(("waited", "expected"), [(1, [False, True]), (11, [True, False])])
def test_a_smaller_job_overtakes_but_not_for_ever(monkeypatch, waited, expected):
    budget = Budget(SizeClass(100, max_jobs=1))
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 0)
        first, large = budget.reserve(1), budget.reserve(100)
        patch.setattr(time, "monotonic", lambda: waited)
        small = budget.reserve(1)
    first.close()
    assert running(large, small) == expected


def test_a_waiting_job_blocks_no_other_budget_and_can_be_cancelled():
    text, images = Budget(SizeClass(math.inf, max_jobs=1)), Budget(SizeClass(math.inf, max_jobs=1))
    ctx, ran = PreprocessContext(), threading.Event()
    ctx.slot, next_text, other_image = text.reserve(1), text.reserve(1), images.reserve(1)

    def decode():
        with ctx.hold_slot(images, 1):
            ran.set()

    with ThreadPoolExecutor() as pool:
        job = pool.submit(decode)
        next_text.granted.result(60)
        ctx.cancel()
        assert isinstance(job.exception(60), Cancelled)
    other_image.close()
    assert not ran.is_set() and running(images.reserve(1)) == [True]

"""Jobs on the server's threads, held still by events."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from mmserve.api.lanes import Lanes
from mmserve.inputs.work import Work
from mmserve.request import Cancelled

GIANT = 2**27


async def request(lanes, job, size, work=None):
    with lanes.prepare(work or Work()) as preparation:
        await preparation.hold(lanes.bodies, size)
        return await preparation.run(job, lanes.text, size)


def test_giants_run_one_at_a_time_and_a_hang_up_ends_them():
    started, may_stop, ran, work = threading.Event(), threading.Event(), [], Work()

    def giant():
        started.set()
        work.cancelled.wait(60)
        may_stop.wait(60)
        ran.append("first")
        work.check()

    async def scenario():
        lanes = Lanes(16)
        first = asyncio.create_task(request(lanes, giant, GIANT, work))
        second, third = (
            asyncio.create_task(request(lanes, lambda name=name: ran.append(name), GIANT))
            for name in ("second", "third")
        )
        await asyncio.to_thread(started.wait, 60)
        second.cancel(), first.cancel()
        for size in (100, 100_000, 1_000_000):
            await request(lanes, lambda: ran.append("small"), size)
        assert work.cancelled.is_set()
        may_stop.set()
        await third

    asyncio.run(scenario())
    assert ran == ["small"] * 3 + ["first", "third"]


def test_requests_that_wait_long_leave_their_lane_while_there_is_parking():
    async def scenario():
        lanes, size = Lanes(16), 60 * 2**20
        works = [Work(parking=lanes.parking) for _ in range(3)]
        with ExitStack() as stack:
            for work in works:  # the lane takes one at a time, and the parking two
                await stack.enter_context(lanes.prepare(work)).hold(lanes.bodies, size)
                work.park()
            assert not (fourth := lanes.bodies.reserve(size)).granted.done()
        assert fourth.granted.done() and lanes.parking.reserve(GIANT).granted.done()

    asyncio.run(scenario())


def test_shutdown_cancels_open_work_and_new_work():
    work = Work()

    async def scenario():
        lanes = Lanes(16)
        running = request(lanes, lambda: (work.cancelled.wait(60), work.check()), 1, work)
        asyncio.get_running_loop().call_soon(lanes.close)
        for job in (running, request(lanes, list, 1)):
            with pytest.raises(Cancelled):
                await job

    asyncio.run(scenario())

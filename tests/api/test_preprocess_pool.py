"""Jobs on the server's threads, held still by events."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from mmserve.api.preprocess_pool import PreprocessPool
from mmserve.inputs.context import PreprocessContext
from mmserve.request_errors import Cancelled

GIANT = 2**27


async def request(pool, job, size, ctx=None):
    with pool.prepare(ctx or PreprocessContext()) as jobs:
        await jobs.hold(pool.bodies, size)
        return await jobs.run(job, pool.text, size)


def test_giants_run_one_at_a_time_and_a_disconnect_ends_them():
    started, may_stop, ran, ctx = threading.Event(), threading.Event(), [], PreprocessContext()

    def giant():
        started.set()
        ctx.cancelled.wait(60)
        may_stop.wait(60)
        ran.append("first")
        ctx.check_cancelled()

    async def scenario():
        pool = PreprocessPool(16)
        first = asyncio.create_task(request(pool, giant, GIANT, ctx))
        second, third = (
            asyncio.create_task(request(pool, lambda name=name: ran.append(name), GIANT))
            for name in ("second", "third")
        )
        await asyncio.to_thread(started.wait, 60)
        second.cancel(), first.cancel()
        for size in (100, 100_000, 1_000_000):
            await request(pool, lambda: ran.append("small"), size)
        assert ctx.cancelled.is_set()
        may_stop.set()
        await third

    asyncio.run(scenario())
    assert ran == ["small"] * 3 + ["first", "third"]


def test_requests_that_wait_long_move_to_the_waiting_budget_until_it_is_full():
    async def scenario():
        pool, size = PreprocessPool(16), 60 * 2**20
        contexts = [PreprocessContext(waiting_budget=pool.waiting) for _ in range(3)]
        with ExitStack() as stack:
            for ctx in contexts:  # `bodies` takes one at a time, and `waiting` takes two.
                await stack.enter_context(pool.prepare(ctx)).hold(pool.bodies, size)
                ctx.move_to_waiting_budget()
            assert not (fourth := pool.bodies.reserve(size)).granted.done()
        assert fourth.granted.done() and pool.waiting.reserve(GIANT).granted.done()

    asyncio.run(scenario())


def test_shutdown_cancels_open_work_and_new_work():
    ctx = PreprocessContext()

    async def scenario():
        pool = PreprocessPool(16)
        running = request(pool, lambda: (ctx.cancelled.wait(60), ctx.check_cancelled()), 1, ctx)
        asyncio.get_running_loop().call_soon(pool.close)
        for job in (running, request(pool, list, 1)):
            with pytest.raises(Cancelled):
                await job

    asyncio.run(scenario())

"""Runs the blocking preprocessing of requests on threads, within budgets that they all share."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TypeVar

from mmserve.config import MIB
from mmserve.cores import usable_cores
from mmserve.engine.heap import trim_heap
from mmserve.inputs.budget import Budget, Reservation, SizeClass
from mmserve.inputs.context import PreprocessContext

from .errors import drop_frames

Result = TypeVar("Result")

KIB = 2**10
_TRIM_AFTER_CPU_SECONDS = 0.5  # After a shorter job, trimming the heap is not worth its cost.


class PreprocessPool:
    def __init__(self, max_open_requests: int) -> None:
        # Jobs that parse or tokenise. Their size, and that of grammar jobs, is in bytes of text.
        self.text = Budget(
            SizeClass(16 * KIB, max_jobs=2),
            SizeClass(256 * KIB, max_jobs=2),
            SizeClass(4 * MIB, max_jobs=1),
            SizeClass(math.inf, max_jobs=1),
        )
        # Many may run at once, because they mostly wait in the grammar compiler's own queue.
        self.grammars = Budget(SizeClass(16 * KIB, max_jobs=32), SizeClass(math.inf, max_jobs=8))
        # Bytes of memory. A request holds its body's while it waits for memory for its downloads,
        # so one budget for both could deadlock.
        self.bodies, self.fetched = _memory_budget(), _memory_budget()
        # A request's reservations in `bodies` and `fetched` move here while it waits for a
        # download, a grammar or the engine.
        self.waiting = Budget(SizeClass(256 * KIB), SizeClass(math.inf, capacity=128 * MIB))
        # Resized images, from before they are decoded until their prefill is done.
        capacity = 16 * MIB * usable_cores()
        sizes = 4 * MIB, 16 * MIB, math.inf
        self.pixels = Budget(
            SizeClass(MIB), *(SizeClass(size, capacity=capacity) for size in sizes)
        )
        # The budgets limit concurrency. A job that is queued to decode keeps its thread, so every
        # open request may need one.
        self._threads = ThreadPoolExecutor(max_open_requests, "prepare")
        self._open: set[PreprocessContext] = set()
        self._closed = False

    @contextmanager
    def prepare(self, ctx: PreprocessContext) -> Iterator["JobRunner"]:
        self._open.add(ctx)
        if self._closed:
            ctx.cancel()
        try:
            yield JobRunner(ctx, self._threads)
        finally:
            for reservation in ctx.memory:
                reservation.close()
            self._open.remove(ctx)

    def close(self) -> None:
        self._closed = True
        for ctx in self._open:
            ctx.cancel()


def _memory_budget() -> Budget:
    return Budget(
        SizeClass(256 * KIB),
        SizeClass(2 * MIB, capacity=32 * MIB),
        SizeClass(16 * MIB, capacity=64 * MIB),
        SizeClass(math.inf, capacity=96 * MIB),
    )


class JobRunner:
    """Runs one request's jobs. Cancelling the task that awaits a job also cancels the job."""

    def __init__(self, ctx: PreprocessContext, threads: ThreadPoolExecutor) -> None:
        self._ctx, self._threads = ctx, threads

    async def hold(self, budget: Budget, size: int) -> None:
        """Waits for `size` bytes of a memory budget, and holds them until preprocessing ends."""
        self._ctx.memory.append(reservation := budget.reserve(size))
        await _granted(reservation)

    async def run(self, job: Callable[[], Result], budget: Budget, size: int) -> Result:
        def run_job() -> Result:
            start = time.thread_time()
            try:
                self._ctx.check_cancelled()
                return job()
            finally:
                if time.thread_time() - start > _TRIM_AFTER_CPU_SECONDS:
                    trim_heap()

        with closing(budget.reserve(size)) as slot:
            await _granted(slot)
            self._ctx.slot = slot
            result = asyncio.get_running_loop().run_in_executor(self._threads, run_job)
            try:
                await asyncio.wait([result])
            except asyncio.CancelledError:
                self._ctx.cancel()
                # The thread uses its memory until it stops, so keep the reservations until then.
                await asyncio.wait([result])
                if error := result.exception():
                    drop_frames(error)
                raise
            return result.result()


async def _granted(reservation: Reservation) -> None:
    if not reservation.granted.done():
        await asyncio.wrap_future(reservation.granted)

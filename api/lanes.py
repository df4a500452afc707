"""Runs the blocking work that prepares requests, off the event loop and within budgets."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TypeVar

from mmserve.config import MIB
from mmserve.engine.heap import trim_heap
from mmserve.inputs.budget import Budget, Lane, Reservation
from mmserve.inputs.work import Work

from .errors import drop_frames

Result = TypeVar("Result")

KIB = 2**10
_TRIM_AFTER_CPU_SECONDS = 0.5  # after a shorter job, trimming would cost more than it frees


class Lanes:
    def __init__(self, max_open_requests: int) -> None:
        # By bytes of text: jobs that parse or tokenise, and jobs that compile a grammar.
        self.text = Budget(
            Lane(16 * KIB, max_jobs=2),
            Lane(256 * KIB, max_jobs=2),
            Lane(4 * MIB, max_jobs=1),
            Lane(math.inf, max_jobs=1),
        )
        # Most of a small one's time is a wait for the compiler, which has an order of its own.
        self.grammars = Budget(Lane(16 * KIB, max_jobs=32), Lane(math.inf, max_jobs=8))
        # By bytes of memory. A request holds one of each, so one budget for both could deadlock.
        self.bodies, self.fetched = _memory_budget(), _memory_budget()
        # What they hold moves here while a request waits for a host, a grammar or the engine.
        self.parking = Budget(Lane(256 * KIB), Lane(math.inf, capacity=128 * MIB))
        # Resized images, from before they are decoded until the engine has read them.
        room = 16 * MIB * (os.cpu_count() or 1)
        sizes = 4 * MIB, 16 * MIB, math.inf
        self.pixels = Budget(Lane(MIB), *(Lane(size, capacity=room) for size in sizes))
        # The budgets bound the jobs that run. A job also keeps its thread while it waits to decode.
        self._threads = ThreadPoolExecutor(max_open_requests, "prepare")
        self._open: set[Work] = set()
        self._closed = False

    @contextmanager
    def prepare(self, work: Work) -> Iterator["Preparation"]:
        self._open.add(work)
        if self._closed:
            work.cancel()
        try:
            yield Preparation(work, self._threads)
        finally:
            for room in work.rooms:
                room.close()
            self._open.remove(work)

    def close(self) -> None:
        self._closed = True
        for work in self._open:
            work.cancel()


def _memory_budget() -> Budget:
    return Budget(
        Lane(256 * KIB),
        Lane(2 * MIB, capacity=32 * MIB),
        Lane(16 * MIB, capacity=64 * MIB),
        Lane(math.inf, capacity=96 * MIB),
    )


class Preparation:
    """One request's way through the lanes. Cancelling the task that awaits it cancels the work."""

    def __init__(self, work: Work, threads: ThreadPoolExecutor) -> None:
        self._work, self._threads = work, threads

    async def hold(self, budget: Budget, size: int) -> None:
        """Waits for room, and keeps it until the preparation ends."""
        self._work.rooms.append(room := budget.reserve(size))
        await _granted(room)

    async def run(self, job: Callable[[], Result], budget: Budget, size: int) -> Result:
        def run_job() -> Result:
            start = time.thread_time()
            try:
                self._work.check()
                return job()
            finally:
                if time.thread_time() - start > _TRIM_AFTER_CPU_SECONDS:
                    trim_heap()

        with closing(budget.reserve(size)) as turn:
            await _granted(turn)
            self._work.turn = turn
            result = asyncio.get_running_loop().run_in_executor(self._threads, run_job)
            try:
                await asyncio.wait([result])
            except asyncio.CancelledError:
                self._work.cancel()
                # The thread has its memory until it stops, so the room is kept for that long.
                await asyncio.wait([result])
                if error := result.exception():
                    drop_frames(error)
                raise
            return result.result()


async def _granted(reservation: Reservation) -> None:
    if not reservation.granted.done():
        await asyncio.wrap_future(reservation.granted)

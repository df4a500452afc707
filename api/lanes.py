"""Runs the blocking work that prepares requests, off the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

Result = TypeVar("Result")

# Each kind of blocking work has its own threads, so that a quick job never waits for a slow kind.
Lane = Literal["text", "upload", "image", "grammar"]

# An image thread holds a whole decoded image and takes a core from the engine.
_HALF_THE_CORES = min(8, max(1, (os.cpu_count() or 1) // 2))
_THREADS: dict[Lane, int] = {"text": 2, "upload": 1, "image": _HALF_THE_CORES, "grammar": 8}


class Lanes:
    def __init__(self, check_open: Callable[[], None]) -> None:
        self._check_open = check_open
        self._pools = {lane: ThreadPoolExecutor(count, lane) for lane, count in _THREADS.items()}

    async def prepare(self, job: Callable[[], Result], lane: Lane) -> Result:
        """Runs a blocking job off the event loop. Cancelling drops a job that has not begun."""

        def run() -> Result:
            self._check_open()
            return job()

        return await asyncio.get_running_loop().run_in_executor(self._pools[lane], run)

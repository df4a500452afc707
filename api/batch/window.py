"""Bounds the rows in flight, so that memory does not grow with the batch."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from mmserve.config import MIB

# Rows beyond the running ones, ready to take each place in the step that frees it. They hold
# their pixels in both processes, and more of them would not start any sooner.
MAX_BACKLOG = 64
# A request's downloads have a deadline, so many rows must not share the bandwidth.
MAX_PREPARING_ROWS = 32
MAX_PREPARING_BYTES = 64 * MIB
_POLL_SECONDS = 0.01  # Nothing tells us when a row starts to run.


class Window:
    """A row's bytes count only until it is prepared, so that large rows still fill the batch."""

    def __init__(self, num_running: Callable[[], int]) -> None:
        self._num_running = num_running
        self._num_rows = self._num_preparing = self._preparing_bytes = 0
        self._changed = asyncio.Event()

    async def admit(self, size: int) -> None:
        """Only one task may wait here."""
        while not self._fits(size):
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait()
        self._num_rows += 1
        self._num_preparing += 1
        self._preparing_bytes += size

    def prepared(self, size: int) -> None:
        self._num_preparing -= 1
        self._preparing_bytes -= size
        self._changed.set()

    def finished(self) -> None:
        self._num_rows -= 1
        self._changed.set()

    def _fits(self, size: int) -> bool:
        """A row that is larger than the limit is prepared alone."""
        has_bytes = self._preparing_bytes + size <= MAX_PREPARING_BYTES or not self._num_preparing
        has_place = self._num_rows < self._num_running() + MAX_BACKLOG
        return has_bytes and has_place and self._num_preparing < MAX_PREPARING_ROWS

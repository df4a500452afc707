"""Bounds the rows in flight, so that memory does not grow with the batch."""

import asyncio

from mmserve.config import MIB

# A request's downloads have a deadline, so hundreds of rows must not share the bandwidth.
MAX_PREPARING_ROWS = 32
MAX_PREPARING_BYTES = 64 * MIB


class Window:
    """A row's bytes count only until it is prepared, so that large rows still fill the batch."""

    def __init__(self, max_num_seqs: int) -> None:
        # Half a batch waits in the engine, to take each place in the step that frees it.
        self._max_rows = max_num_seqs * 3 // 2 + MAX_PREPARING_ROWS
        self._num_rows = self._num_preparing = self._preparing_bytes = 0
        self._changed = asyncio.Event()

    async def admit(self, size: int) -> None:
        """Only one task may wait here."""
        while not self._fits(size):
            self._changed.clear()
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
        has_place = self._num_rows < self._max_rows and self._num_preparing < MAX_PREPARING_ROWS
        return has_bytes and has_place

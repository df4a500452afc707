"""The state of one request while it is preprocessed: its cancellation flag and its reservations."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress

from mmserve.inputs.budget import Budget, Reservation
from mmserve.request_errors import Cancelled


class PreprocessContext:
    """Shared by the event loop, which cancels it, and the thread that runs the request's job."""

    def __init__(
        self,
        needs_pixels: bool = True,
        pixel_budget: Budget | None = None,
        waiting_budget: Budget | None = None,
    ) -> None:
        self.needs_pixels = needs_pixels  # False if the prompt's tokens are only counted.
        self.cancelled = threading.Event()
        self.slot: Reservation | None = None  # What the current job holds or is queued for.
        self.memory: list[Reservation] = []  # For the request's body and its fetched images.
        self._pixel_budget, self._waiting_budget = pixel_budget, waiting_budget
        self._pixels: Reservation | None = None

    def check_cancelled(self) -> None:
        """Raises Cancelled after a disconnect or shutdown. Long jobs call it regularly."""
        if self.cancelled.is_set():
            raise Cancelled

    def cancel(self) -> None:
        self.cancelled.set()
        if slot := self.slot:
            # This only wakes a queued job. A running one keeps its slot until it has stopped.
            slot.granted.cancel()

    @contextmanager
    def hold_slot(self, budget: Budget, size: int) -> Iterator[None]:
        """Releases the current slot first, so that queueing in one budget blocks no other."""
        if self.slot:
            self.slot.close()
        self.slot = budget.reserve(size)
        with closing(self.slot):
            self._wait_for(self.slot)
            yield

    def move_to_waiting_budget(self) -> None:
        """Before a long wait, frees the memory budgets that new requests need.

        A reservation stays where it is if the waiting budget is full.
        """
        if self._waiting_budget is None:
            return
        for index, held in enumerate(self.memory):
            moved = self._waiting_budget.reserve(held.size)
            if moved.granted.done():
                self.memory[index] = moved
                held.close()
            else:
                moved.close()

    def reserve_pixels(self, num_bytes: int, other_budget: Budget | None = None) -> None:
        """Waits for memory for the resized images, and holds it until `release_pixels`."""
        if self._pixel_budget is None:
            return
        pixels = self._pixels = (other_budget or self._pixel_budget).reserve(num_bytes)
        try:
            if not pixels.granted.done():
                # The wait may be long, since only other requests' prefills free this budget.
                self.move_to_waiting_budget()
                if self.slot:
                    self.slot.close()
                self.slot = pixels
            self._wait_for(pixels)
        except Cancelled:
            pixels.close()
            raise
        if self.slot is pixels:
            self.slot = None

    def release_pixels(self) -> None:
        if pixels := self._pixels:
            self._pixels = None
            pixels.close()

    def _wait_for(self, reservation: Reservation) -> None:
        self.check_cancelled()
        with suppress(CancelledError):
            reservation.granted.result()
        self.check_cancelled()

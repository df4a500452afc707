"""The handle on one request's preparation, which its client can end by hanging up."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress

from mmserve.inputs.budget import Budget, Reservation
from mmserve.request import Cancelled


class Work:
    def __init__(
        self,
        needs_pixels: bool = True,
        pixel_budget: Budget | None = None,
        parking: Budget | None = None,
    ) -> None:
        self.needs_pixels = needs_pixels  # false where the prompt's tokens are only counted
        self.cancelled = threading.Event()
        self.turn: Reservation | None = None  # what the job holds, or waits for
        self.rooms: list[Reservation] = []  # for its body and its fetched images
        self._pixel_budget, self._parking = pixel_budget, parking
        self._pixel_room: Reservation | None = None

    def check(self) -> None:
        """Called between the pieces of a long job."""
        if self.cancelled.is_set():
            raise Cancelled

    def cancel(self) -> None:
        self.cancelled.set()
        if turn := self.turn:
            turn.granted.cancel()  # a granted turn lasts until the job has really stopped

    @contextmanager
    def take_turn(self, budget: Budget, size: int) -> Iterator[None]:
        """Gives up the turn that the job has, so that waiting in one budget blocks no other."""
        if self.turn:
            self.turn.close()
        self.turn = budget.reserve(size)
        with closing(self.turn):
            self._wait_for(self.turn)
            yield

    def park(self) -> None:
        """Before a long wait, move out of the lanes that new requests need, if there is room."""
        if self._parking is None:
            return
        for place, room in enumerate(self.rooms):
            parked = self._parking.reserve(room.size)
            if parked.granted.done():
                self.rooms[place] = parked
                room.close()
            else:
                parked.close()

    def hold_pixels(self, num_bytes: int) -> None:
        """Waits for room for the request's resized images, and keeps it until `release_pixels`."""
        if self._pixel_budget is None:
            return
        room = self._pixel_room = self._pixel_budget.reserve(num_bytes)
        try:
            if not room.granted.done():
                self.park()  # this wait is for the engine
                if self.turn:
                    self.turn.close()
                self.turn = room
            self._wait_for(room)
        except Cancelled:
            room.close()
            raise
        if self.turn is room:
            self.turn = None

    def release_pixels(self) -> None:
        if room := self._pixel_room:
            self._pixel_room = None
            room.close()

    def _wait_for(self, reservation: Reservation) -> None:
        self.check()
        with suppress(CancelledError):
            reservation.granted.result()
        self.check()

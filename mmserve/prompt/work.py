"""The handle on one request's preparation, which its client can end by hanging up."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress

from mmserve.prompt.budget import Budget, Reservation
from mmserve.request import Cancelled


class Work:
    def __init__(self, needs_pixels: bool = True) -> None:
        self.needs_pixels = needs_pixels  # false where the prompt's tokens are only counted
        self.cancelled = threading.Event()
        self.turn: Reservation | None = None  # what the job holds, or waits for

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
            self.check()
            with suppress(CancelledError):
                self.turn.granted.result()
            self.check()
            yield

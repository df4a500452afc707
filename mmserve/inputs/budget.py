"""Limits on concurrent preprocessing jobs, shared by all requests.

Each size class has its own queue and limits, so a small job never waits for a large one.
"""

import heapq
import itertools
import math
import threading
import time
from concurrent.futures import Future

# Within a size class smaller jobs go first, but none overtakes a job that has waited this long.
_OVERTAKING_SECONDS = 10


class SizeClass:
    """Runs up to `max_jobs` jobs of at most `max_size`, whose sizes sum to at most `capacity`.

    A job that is larger than the capacity runs alone.
    """

    def __init__(
        self, max_size: float, max_jobs: float = math.inf, capacity: float = math.inf
    ) -> None:
        self.max_size = max_size
        self._max_jobs, self._capacity = max_jobs, capacity
        self._running: set[Reservation] = set()
        self._used = 0
        self._waiting: list[tuple[float, int, Reservation]] = []
        self._arrivals = itertools.count()
        self._lock = threading.Lock()

    def add(self, job: "Reservation") -> None:
        due = time.monotonic() + _OVERTAKING_SECONDS * job.size / self.max_size
        with self._lock:
            heapq.heappush(self._waiting, (due, next(self._arrivals), job))
            self._grant()

    def remove(self, job: "Reservation") -> None:
        with self._lock:
            job.granted.cancel()
            if job in self._running:
                self._running.remove(job)
                self._used -= job.size
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            job = self._waiting[0][2]
            fits = self._used + job.size <= self._capacity or not self._running
            if not (job.granted.cancelled() or (fits and len(self._running) < self._max_jobs)):
                return
            heapq.heappop(self._waiting)
            if job.granted.set_running_or_notify_cancel():
                self._running.add(job)
                self._used += job.size
                job.granted.set_result(None)


class Reservation:
    """A queued or running job. A thread or a coroutine waits for `granted` before it starts."""

    def __init__(self, size_class: SizeClass, size: int) -> None:
        self.size = size
        self.granted = Future[None]()
        self._size_class = size_class
        size_class.add(self)

    def close(self) -> None:
        """Leaves the queue, or releases the granted capacity. It is idempotent."""
        self._size_class.remove(self)


class Budget:
    def __init__(self, *size_classes: SizeClass) -> None:
        """The classes must be in order of size, and the last must take any size."""
        self._size_classes = size_classes

    def reserve(self, size: int) -> Reservation:
        return Reservation(next(c for c in self._size_classes if size <= c.max_size), size)

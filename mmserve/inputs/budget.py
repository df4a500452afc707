"""Bounds the work in flight over all requests, so that a small job never waits for a large one."""

import heapq
import itertools
import math
import threading
import time
from concurrent.futures import Future

# Within a lane smaller jobs go first, but none overtakes a job that has waited this long.
_OVERTAKING_SECONDS = 10


class Lane:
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
            has_room = self._used + job.size <= self._capacity or not self._running
            if not (job.granted.cancelled() or (has_room and len(self._running) < self._max_jobs)):
                return
            heapq.heappop(self._waiting)
            if job.granted.set_running_or_notify_cancel():
                self._running.add(job)
                self._used += job.size
                job.granted.set_result(None)


class Reservation:
    """A job's place in a lane. A thread or a coroutine waits for `granted`."""

    def __init__(self, lane: Lane, size: int) -> None:
        self.size = size
        self.granted = Future[None]()
        self._lane = lane
        lane.add(self)

    def close(self) -> None:
        """Leaves the queue, or gives the room back. It may be called twice."""
        self._lane.remove(self)


class Budget:
    def __init__(self, *lanes: Lane) -> None:
        """The lanes are in order of size, and the last takes any size."""
        self._lanes = lanes

    def reserve(self, size: int) -> Reservation:
        return Reservation(next(lane for lane in self._lanes if size <= lane.max_size), size)

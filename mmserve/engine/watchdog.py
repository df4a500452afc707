"""The engine's heartbeat. It has a thread of its own, so a slow step is not taken for a freeze."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

BEAT_SECONDS = 0.5
STEP_TIMEOUT = timedelta(minutes=15)


class Watchdog:
    def __init__(self, send_heartbeat: Callable[[], None]) -> None:
        self._send_heartbeat = send_heartbeat
        self._deadline = math.inf

    def start(self) -> None:
        """Start beating, on a single rank. With several ranks, the WorkerGroup calls `beat`."""
        threading.Thread(target=self._keep_beating, daemon=True).start()

    @contextmanager
    def step(self) -> Iterator[None]:
        """The heartbeat goes on while a GPU is stuck, so a step also has a deadline."""
        self._deadline = time.monotonic() + STEP_TIMEOUT.total_seconds()
        yield
        self._deadline = math.inf

    def beat(self) -> None:
        if time.monotonic() > self._deadline:
            exit_with_error(f"a step has not ended after {STEP_TIMEOUT}")
        self._send_heartbeat()

    def _keep_beating(self) -> None:
        with suppress(OSError):  # The front end is gone, and the process is about to exit.
            while True:
                self.beat()
                time.sleep(BEAT_SECONDS)


def exit_with_error(reason: str) -> NoReturn:
    """Exit at once: the main thread may be stuck in a kernel or a collective."""
    log_line(reason)
    os._exit(1)


def log_line(message: str) -> None:
    os.write(2, f"mmserve: {message}\n".encode())  # One write, since the ranks share stderr.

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
        """For a single rank. Several ranks call `beat` whenever they have heard from each other."""
        threading.Thread(target=self._keep_beating, daemon=True).start()

    @contextmanager
    def step(self) -> Iterator[None]:
        """The heart beats on while a GPU is stuck, so a step has a deadline too."""
        self._deadline = time.monotonic() + STEP_TIMEOUT.total_seconds()
        yield
        self._deadline = math.inf

    def beat(self) -> None:
        if time.monotonic() > self._deadline:
            give_up(f"a step has not ended after {STEP_TIMEOUT}")
        self._send_heartbeat()

    def _keep_beating(self) -> None:
        with suppress(OSError):  # the front end is gone, and the process is about to exit
            while True:
                self.beat()
                time.sleep(BEAT_SECONDS)


def give_up(reason: str) -> NoReturn:
    """Exit at once: the main thread may be stuck in a kernel or a collective."""
    say(reason)
    os._exit(1)


def say(message: str) -> None:
    os.write(2, f"mmserve: {message}\n".encode())  # in one piece, as the ranks share the stream

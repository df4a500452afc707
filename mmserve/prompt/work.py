"""The handle on one request's preparation, which its client can end by hanging up."""

import threading

from mmserve.request import Cancelled


class Work:
    def __init__(self) -> None:
        self.cancelled = threading.Event()

    def check(self) -> None:
        """Called between the pieces of a long job."""
        if self.cancelled.is_set():
            raise Cancelled

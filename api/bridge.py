"""Joins the engine's blocking, threaded front end to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mmserve.engine.frontend import Frontend
from mmserve.request import Delta, EngineError, Event, Failure, Request

from .errors import ApiError, as_api_error, shutting_down
from .metrics import ChoiceTimer, Metrics


class Generation:
    """The answer to one HTTP request, as it arrives: `n` choices for each prompt."""

    def __init__(
        self,
        requests: Sequence[Request],
        metrics: Metrics,
        arrival: float,
        max_unread: int,
        abort: Callable[[str], None],
    ) -> None:
        self._abort = abort
        self._max_unread = max_unread
        self._reader_is_waiting = True
        n = requests[0].params.n
        self._first_choice = {request.id: i * n for i, request in enumerate(requests)}
        self._timers = [
            ChoiceTimer(metrics, arrival, len(request.prompt.token_ids))
            for request in requests
            for _ in range(n)
        ]
        self.num_open_choices = len(self._timers)
        self._unread: list[tuple[int, Delta]] = []
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    async def read(self) -> list[tuple[int, Delta]]:
        """The deltas since the last call, each with its choice's index. Empty at the end."""
        while not self._unread and self.num_open_choices:
            if self._error:
                raise self._error
            self._has_news.clear()
            self._reader_is_waiting = True
            await self._has_news.wait()
        self._reader_is_waiting = False
        unread, self._unread = self._unread, []
        return unread

    def add(self, event: Event, now: float) -> None:
        if isinstance(event, Failure):
            self.fail(as_api_error(EngineError(event.message)))
            return
        choice = self._first_choice[event.request_id] + event.index
        self._timers[choice].observe(event, now)
        # An aborted choice is no answer: its client has left, or is about to read an error.
        if event.finish_reason == "abort":
            self.fail(as_api_error(event.error))
            return
        if self._error:
            return
        # A reader that is not waiting is stuck in a send. Any other is only behind a busy loop.
        if len(self._unread) >= self._max_unread and not self._reader_is_waiting:
            message = f"the client fell {self._max_unread} chunks behind (--max-unread-chunks)"
            self.fail(ApiError(408, message))
            self.abort()
            return
        self.num_open_choices -= event.finish_reason is not None
        self._unread.append((choice, event))
        self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._has_news.set()

    def abort(self) -> None:
        if self.num_open_choices:
            for request_id in self._first_choice:
                self._abort(request_id)


class Bridge:
    def __init__(self, frontend: Frontend, metrics: Metrics, max_unread: int) -> None:
        self._frontend = frontend
        self._metrics = metrics
        self._max_unread = max_unread
        self._generations: set[Generation] = set()
        self._inbox: deque[tuple[Generation, Event]] = deque()
        self._delivery_is_due = False
        self._closed = False

    @contextmanager
    def generate(self, requests: Sequence[Request], arrival: float) -> Iterator[Generation]:
        """Submits the requests, and aborts what is left of them however the block ends."""
        self.check_open()
        generation = Generation(
            requests, self._metrics, arrival, self._max_unread, self._frontend.abort
        )
        on_event = partial(self._post, asyncio.get_running_loop(), generation)
        self._generations.add(generation)
        try:
            for request in requests:
                self._frontend.submit(request, on_event)
            yield generation
        finally:
            self._generations.remove(generation)
            generation.abort()

    def close(self) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self._deliver()
        self._closed = True
        for generation in self._generations:
            generation.fail(shutting_down())

    def check_open(self) -> None:
        if self._closed:
            raise shutting_down()

    def _post(self, loop: asyncio.AbstractEventLoop, generation: Generation, event: Event) -> None:
        """Runs on the reader thread. A step's events come in a burst and share one wake-up."""
        if self._closed:
            return
        self._inbox.append((generation, event))
        if not self._delivery_is_due:
            self._delivery_is_due = True
            loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        # Cleared first: an event posted from here on is drained below or asks for a new wake-up.
        self._delivery_is_due = False
        now = time.monotonic()
        while self._inbox:
            generation, event = self._inbox.popleft()
            generation.add(event, now)

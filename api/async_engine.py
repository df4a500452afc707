"""An asyncio interface to the engine client, whose events arrive on another thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mmserve.engine.client import EngineClient
from mmserve.request import Delta, Event, Failure, Request
from mmserve.request_errors import EngineError

from .errors import ApiError, as_api_error, shutting_down
from .metrics import Metrics, PromptTimer
from .request_record import GenerationRecord, RequestRecord

_DELTAS_PER_READ = 256  # A backlog is read in batches, so that other clients run in between.


class Generation:
    """The answer to one HTTP request, as it arrives: `n` choices for each prompt."""

    def __init__(
        self,
        requests: Sequence[Request],
        metrics: Metrics,
        arrival: float,
        max_unread: int,
        abort: Callable[[str], None],
        release_pixels: Callable[[], None] = lambda: None,
    ) -> None:
        self._abort, self._release_pixels = abort, release_pixels
        self._max_unread = max_unread
        self._metrics, self.record = metrics, GenerationRecord(requests)
        n = requests[0].params.n
        self._prompts = {
            request.id: (i * n, PromptTimer(metrics, arrival, request))
            for i, request in enumerate(requests)
        }
        self.num_open_choices = len(requests) * n
        self._unread: deque[tuple[int, Delta]] = deque()
        # A consumer outside `read` is blocked on a send, and only then do deltas count towards
        # `max_unread`. Otherwise a busy event loop would make a fast client look slow.
        self._is_reading = True
        self._num_while_blocked = 0
        self._error: ApiError | None = None
        self._wakeup = asyncio.Event()

    async def read(self) -> list[tuple[int, Delta]]:
        """Returns the next deltas with their choices' indices, or an empty list at the end."""
        self._is_reading = True
        if self._unread:
            await asyncio.sleep(0)
        while not self._unread and self.num_open_choices:
            if self._error:
                self.record.error_status = self._error.status
                raise self._error
            self._wakeup.clear()
            await self._wakeup.wait()
        self._is_reading = False
        deltas = [self._unread.popleft() for _ in range(min(len(self._unread), _DELTAS_PER_READ))]
        self._num_while_blocked = min(self._num_while_blocked, len(self._unread))
        return deltas

    async def let_others_run(self) -> None:
        """For between the pieces of a large chunk. That wait is not the client's fault."""
        self._is_reading = True
        await asyncio.sleep(0)
        self._is_reading = False

    def add(self, event: Event, now: float) -> None:
        if isinstance(event, Failure):
            self.fail(as_api_error(EngineError(event.message)))
            return
        # An aborted choice is never sent: its client has disconnected, or gets an error.
        if event.finish_reason == "abort":
            self._metrics.finished["abort"].inc(event.num_choices)
            self.fail(as_api_error(event.error))
            return
        first_choice, timer = self._prompts[event.request_id]
        if not timer.has_started(event.index):
            self._release_pixels()
        timer.observe(event, now)
        self.record.add(event, now)
        if self._error:
            return
        self._num_while_blocked += not self._is_reading
        if self._num_while_blocked > self._max_unread:
            message = f"the client fell {self._max_unread} chunks behind (--max-unread-chunks)"
            self.fail(ApiError(408, message))
            self.abort()
            return
        self.num_open_choices -= event.num_finished
        self._unread.append((first_choice + event.index, event))
        self._wakeup.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._wakeup.set()

    def abort(self) -> None:
        if self.num_open_choices:
            for request_id in self._prompts:
                self._abort(request_id)


class AsyncEngine:
    def __init__(self, engine: EngineClient, metrics: Metrics, max_unread: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._max_unread = max_unread
        self._generations: set[Generation] = set()
        self._inbox: deque[tuple[Generation, Event]] = deque()
        self._delivery_is_due = False
        self._closed = False

    @contextmanager
    def generate(
        self, requests: Sequence[Request], record: RequestRecord, release_pixels: Callable[[], None]
    ) -> Iterator[Generation]:
        """Submits the requests, and aborts any that are unfinished when the block exits.

        `release_pixels` is called at each choice's first token, and at the end.
        """
        self.check_open()
        generation = Generation(
            requests,
            self._metrics,
            record.arrival,
            self._max_unread,
            self._engine.abort,
            release_pixels,
        )
        record.generation = generation.record
        on_event = partial(self._post, asyncio.get_running_loop(), generation)
        self._generations.add(generation)
        try:
            self._engine.submit(requests, on_event)
            yield generation
        finally:
            self._generations.remove(generation)
            generation.abort()
            release_pixels()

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
        # Clear this first, so that a later event is either drained below or schedules a new call.
        self._delivery_is_due = False
        now = time.monotonic()
        while self._inbox:
            generation, event = self._inbox.popleft()
            generation.add(event, now)

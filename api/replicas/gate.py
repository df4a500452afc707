"""Runs the requests that go to replicas, and holds them during a pause.

The replicas are not paused for this, so that an answer that loses its replica during a pause can
still finish on another.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mmserve.request import PAUSED, Event, Request

from .resume import ResumableRequest, Run


@dataclass
class _Answer:
    """The prompts of one HTTP request. They may go to several replicas, but start together."""

    on_event: Callable[[Event], None]
    has_started: bool = False

    def forward(self, event: Event) -> None:
        self.has_started = True
        self.on_event(event)


@dataclass
class _OpenRequest:
    answer: _Answer
    resumable: ResumableRequest
    run: Run
    task: asyncio.Task[None] | None = None  # None while it is held


class RequestGate:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self._requests: dict[str, _OpenRequest] = {}
        self._is_paused = False

    @property
    def num_held_choices(self) -> int:
        return sum(each.resumable.num_open for each in self._requests.values() if not each.task)

    def submit(
        self, requests: Sequence[Request], on_event: Callable[[Event], None], run: Run
    ) -> None:
        answer = _Answer(on_event)
        for request in requests:
            resumable = ResumableRequest(request, answer.forward)
            self._requests[request.id] = _OpenRequest(answer, resumable, run)
            if not self._is_paused:
                self._start(request.id)

    def abort(self, request_id: str, problem: str = "") -> None:
        if request := self._requests.pop(request_id, None):
            _stop(request)
            request.resumable.abort(problem)

    async def pause(self, abort: bool) -> None:
        """Takes back the requests whose clients have nothing yet, and waits for the others."""
        self._is_paused = True
        for request_id, request in list(self._requests.items()):
            if not request.answer.has_started:
                _stop(request)
            elif abort:
                self.abort(request_id, PAUSED)
        if tasks := [request.task for request in self._requests.values() if request.task]:
            await asyncio.wait(tasks)

    def resume(self) -> None:
        self._is_paused = False
        for request_id, request in self._requests.items():
            if not request.task:
                self._start(request_id)

    def _start(self, request_id: str) -> None:
        request = self._requests[request_id]
        request.task = asyncio.create_task(request.resumable.answer(request.run))
        request.task.add_done_callback(partial(self._end, request_id))

    def _end(self, request_id: str, task: asyncio.Task[None]) -> None:
        if (request := self._requests.get(request_id)) and request.task is task:
            self.abort(request_id)  # Its choices have ended, unless Ray cancelled the task.


def _stop(request: _OpenRequest) -> None:
    if request.task:
        request.task.cancel()
        request.task = None

"""Sends an answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
from collections.abc import Coroutine
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .bridge import Generation
from .errors import ApiError
from .formats import AnswerFormat, Json
from .schemas import GenerationBody

Result = TypeVar("Result")

# ASCII only, because some clients split lines at U+2028, U+2029 and U+0085.
_to_json = json.JSONEncoder(ensure_ascii=True, separators=(",", ":"), check_circular=False).encode

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _to_json(content).encode()


def error_response(error: ApiError) -> Response:
    return JsonResponse(error.to_json(), error.status, _ERROR_HEADERS.get(error.status))


class AnswerResponse(Response):
    """Starts the generation when it is sent, so that no path can leave one running unread."""

    def __init__(
        self,
        generate: AbstractContextManager[Generation],
        answer: AnswerFormat,
        body: GenerationBody,
    ) -> None:
        super().__init__()
        self._generate = generate
        self._answer = answer
        self._stream = body.stream
        self._options = body.stream_options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect), self._generate as generation:
            if self._stream:
                await unless_hung_up(receive, self._send_stream(generation, send))
            else:
                whole = await unless_hung_up(receive, self._collect(generation))
                await JsonResponse(whole)(scope, receive, send)

    async def _collect(self, generation: Generation) -> Json:
        deltas = []
        while unread := await generation.read():
            deltas += unread
        return self._answer.whole(deltas)

    async def _send_stream(self, generation: Generation, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with_tokens = bool(self._options.include_tokens)
        try:
            while unread := await generation.read():
                chunks = (
                    self._with_usage(self._answer.chunk(*item, with_tokens)) for item in unread
                )
                events = b"".join(map(_event, chunks))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            last = _event(self._answer.usage_chunk()) if self._options.include_usage else b""
        except ApiError as error:
            last = _event(error.to_json())
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _with_usage(self, chunk: Json) -> Json:
        if self._options.continuous_usage_stats:
            # The cached count is known only once a choice ends.
            chunk["usage"] = self._answer.usage(with_details=False)
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk


def _event(payload: Json) -> bytes:
    return f"data: {_to_json(payload)}\n\n".encode()


async def unless_hung_up(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Awaits the work, or cancels it and raises ClientDisconnect. Read the body first."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(_wait_for_hang_up(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""Sends an answer, whole or as server-sent events, and stops if the client disconnects."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import chain, starmap
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .async_engine import Generation
from .errors import ApiError
from .json_text import json_fragments, to_json
from .protocols import anthropic_answer
from .protocols.answer import Answer

Result = TypeVar("Result")

_PIECE_BYTES = 2**17  # A large answer is written in pieces, so that other clients run in between.
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx buffers the chunks.
]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_response(
    error: ApiError, path: str, headers: Mapping[str, str] | None = None
) -> Response:
    """The error has the shape of the protocol that `path` belongs to."""
    is_anthropic = path.startswith(anthropic_answer.PATH)
    body = anthropic_answer.error_json(error) if is_anthropic else error.to_json()
    return JsonResponse(body, error.status, headers or _ERROR_HEADERS.get(error.status))


class AnswerResponse(Response):
    """Submits the request only once the response is sent, so an error cannot orphan it."""

    def __init__(self, generate: AbstractContextManager[Generation], answer: Answer) -> None:
        super().__init__()
        self._generate = generate
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect), self._generate as generation:
            respond = self._send_stream if self._answer.is_stream else self._send_whole
            await until_disconnect(receive, respond(generation, send))

    async def _send_whole(self, generation: Generation, send: Send) -> None:
        while unread := await generation.read():
            for index, delta in unread:
                self._answer.collect(index, delta)
        fragments = json_fragments(self._answer.whole())
        piece, has_more = _take_piece(fragments)
        length = [] if has_more else [(b"content-length", b"%d" % len(piece))]
        await send(
            {"type": "http.response.start", "status": 200, "headers": length + _JSON_HEADERS}
        )
        await send({"type": "http.response.body", "body": piece, "more_body": has_more})
        if has_more:
            await asyncio.sleep(0)
            await _write(fragments, generation, send, is_last=True)

    async def _send_stream(self, generation: Generation, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while unread := await generation.read():
                events = chain.from_iterable(starmap(self._answer.stream, unread))
                await _write(events, generation, send)
            last = self._answer.end_stream()
        except ApiError as error:
            last = self._answer.fail_stream(error)
        await _write(last, generation, send, is_last=True)


async def _write(
    text: Iterable[str], generation: Generation, send: Send, is_last: bool = False
) -> None:
    fragments = iter(text)
    while True:
        piece, has_more = _take_piece(fragments)
        await send(
            {"type": "http.response.body", "body": piece, "more_body": has_more or not is_last}
        )
        if not has_more:
            return
        await generation.let_others_run()


def _take_piece(fragments: Iterator[str]) -> tuple[bytes, bool]:
    """Returns the next piece, and whether more may follow."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= _PIECE_BYTES:
            return bytes(piece), True
    return bytes(piece), False


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Awaits `work`, or cancels it and raises ClientDisconnect. The body must be read already."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(_wait_for_disconnect(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""Sends an answer, whole or as server-sent events, and stops if the client disconnects."""

import asyncio
import json
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, suppress
from types import GeneratorType
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .async_engine import Generation
from .errors import ApiError
from .formats import AnswerFormat, Json
from .schemas import GenerationBody

Result = TypeVar("Result")

# ASCII only, because some clients split lines at U+2028, U+2029 and U+0085.
_to_json = json.JSONEncoder(
    ensure_ascii=True, separators=(",", ":"), check_circular=False, default=list
).encode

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
        return _to_json(content).encode()


def error_response(error: ApiError) -> Response:
    return JsonResponse(error.to_json(), error.status, _ERROR_HEADERS.get(error.status))


class AnswerResponse(Response):
    """Submits the request only once the response is sent, so an error cannot orphan it."""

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
            respond = self._send_stream if self._stream else self._send_whole
            await until_disconnect(receive, respond(generation, send))

    async def _send_whole(self, generation: Generation, send: Send) -> None:
        while unread := await generation.read():
            for index, delta in unread:
                self._answer.collect(index, delta)
        fragments = _json_fragments(self._answer.whole())
        piece, has_more = _take_piece(fragments)
        length = [] if has_more else [(b"content-length", b"%d" % len(piece))]
        await send(
            {"type": "http.response.start", "status": 200, "headers": length + _JSON_HEADERS}
        )
        while has_more:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
            piece, has_more = _take_piece(fragments)
        await send({"type": "http.response.body", "body": piece})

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


def _json_fragments(value: Any) -> Iterator[str]:
    """Serialises lazily, so that a generator's items are made only as they are written."""
    if isinstance(value, GeneratorType):
        yield "["
        for count, item in enumerate(value):
            yield "," if count else ""
            yield from _json_fragments(item)
        yield "]"
    elif isinstance(value, dict) and not {dict, GeneratorType}.isdisjoint(
        map(type, value.values())
    ):
        for count, (key, item) in enumerate(value.items()):
            yield f"{',' if count else '{'}{_to_json(key)}:"
            yield from _json_fragments(item)
        yield "}"
    else:
        yield _to_json(value)


def _take_piece(fragments: Iterator[str]) -> tuple[bytes, bool]:
    """Returns the next piece, and whether more may follow."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= _PIECE_BYTES:
            return bytes(piece), True
    return bytes(piece), False


def _event(payload: Json) -> bytes:
    return f"data: {_to_json(payload)}\n\n".encode()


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

"""The outermost middleware: gives each request an id, and notes how it ended."""

import re
import time
import uuid
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import CLIENT_CLOSED
from .protocols import anthropic_answer
from .request_record import RequestRecord

ID_HEADER, ANTHROPIC_ID_HEADER = "x-request-id", "request-id"

_VALID_ID = re.compile("[ -~]{1,200}")
_MAX_PATH_LENGTH = 128
_POLLED_PATHS = ("/health", "/metrics")


class RecordingMiddleware:
    def __init__(self, app: ASGIApp, report: Callable[[RequestRecord, Headers], None]) -> None:
        """`report` gets every request as it ends, except a health check or scrape that passed."""
        self._app, self._report = app, report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, headers = RequestRecord.of(scope), Headers(scope=scope)
        record.method, record.path = scope["method"], scope["path"][:_MAX_PATH_LENGTH]
        given = headers.get(ID_HEADER, "").strip(" ")
        record.id = given if _VALID_ID.fullmatch(given) else uuid.uuid4().hex
        record.id_was_replaced = given not in ("", record.id)
        id_headers = [(ID_HEADER.encode(), record.id.encode())]
        if record.path.startswith(anthropic_answer.PATH):
            id_headers.append((ANTHROPIC_ID_HEADER.encode(), record.id.encode()))
        is_complete = has_disconnected = False

        # It runs for every chunk, so it is no coroutine of its own.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal is_complete
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *id_headers]}
            elif not message.get("more_body"):
                is_complete = True
            return send(message)

        async def receive_watching() -> Message:
            nonlocal has_disconnected
            message = await receive()
            # uvicorn also sends this message once the response is complete.
            has_disconnected |= message["type"] == "http.disconnect" and not is_complete
            return message

        try:
            await self._app(scope, receive_watching, send_with_id)
        finally:
            record.seconds = time.monotonic() - record.arrival
            record.status = record.status or (CLIENT_CLOSED if has_disconnected else 500)
            failure = record.generation.error_status if record.generation else None
            if has_disconnected:
                record.error = "disconnect"
            elif record.status == 200 and (failure or not is_complete):
                record.error = str(failure or 500)
            if record.path not in _POLLED_PATHS or record.status != 200:
                self._report(record, headers)

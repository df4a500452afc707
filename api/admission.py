"""HTTP admission: checks the API key, the number of open requests and the size of the body."""

import asyncio
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError, shutting_down
from .options import ServerOptions
from .parsing import ValueCounter
from .spool import Spool
from .transport import error_response


class AdmissionMiddleware:
    """Plain ASGI that does not wrap `receive` or `send`, so it adds no cost to each token."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, admin_paths: Collection[str] = ()
    ) -> None:
        """Requests to `admin_paths` are not counted: held ones must not keep a resume out."""
        self._admin_paths = admin_paths
        self._app = app
        self._options = options
        self.num_open_requests = 0
        self.is_draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only POSTs count, so that health checks and scrapes get through when the server is full.
        is_counted = scope["method"] == "POST" and scope["path"] not in self._admin_paths
        if refusal := self._refusal(scope, is_counted):
            await error_response(refusal, scope["path"])(scope, receive, send)
            return
        self.num_open_requests += is_counted
        try:
            await self._app(scope, receive, send)
        finally:
            self.num_open_requests -= is_counted

    def _refusal(self, scope: Scope, is_counted: bool) -> ApiError | None:
        path, limit = scope["path"], self._options.max_open_requests
        is_public = path in ("/health", "/") or path.startswith("/playground/")
        if not (is_public or self._has_key(scope)):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
            return ApiError(401, message, code="invalid_api_key")
        if self.is_draining and (is_counted or path == "/health"):
            return shutting_down()
        if is_counted and self.num_open_requests >= limit:
            message = f"the server is busy with {limit} requests (--max-open-requests); try again"
            return ApiError(429, message, code="rate_limit_exceeded")
        return None

    def _has_key(self, scope: Scope) -> bool:
        if self._options.api_key is None:
            return True
        headers, expected = Headers(scope=scope), self._options.api_key.encode()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's SDK sends x-api-key.
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.strip().encode(), expected) for key in keys)


async def read_body(
    http: Request, body: Spool, options: ServerOptions, limit_name: str = "--max-body-bytes"
) -> int:
    """Spools the body, and returns its number of JSON values. Content-Length is not trusted."""
    max_bytes, max_values = options.max_body_bytes, options.max_body_values
    too_long = f"the request body has over {max_bytes:,} bytes ({limit_name})"
    too_many = f"the request body has over {max_values:,} values (--max-body-values)"
    if int(http.headers.get("content-length", 0)) > max_bytes:
        raise ApiError(413, too_long)
    values, clock = ValueCounter(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(options.client_timeout) as stall:
            async for piece in http.stream():
                if body.size + len(piece) > max_bytes:
                    raise ApiError(413, too_long)
                # Values are limited too, since tiny ones take 25 times their size once parsed.
                values.feed(piece)
                if values.count > max_values:
                    raise ApiError(413, too_many)
                body.write(piece)
                stall.reschedule(clock() + options.client_timeout)
    except TimeoutError:
        message = f"the request body stalled for {options.client_timeout:g} s (--client-timeout)"
        raise ApiError(408, message) from None
    return values.count

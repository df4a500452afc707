"""Calls the server's routes without a socket, so that a row gets what a client would."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend

from ..async_engine import AsyncEngine
from ..metrics import Metrics
from ..options import ServerOptions
from ..routes import Routes
from .rows import CHAT_URL, COMPLETIONS_URL

_SCOPE: Scope = {"type": "http", "method": "POST", "headers": []}


class LocalClient:
    """Both steps raise what the server would turn into an error response."""

    def __init__(
        self, frontend: Frontend, engine_options: EngineOptions, options: ServerOptions
    ) -> None:
        metrics = Metrics(frontend)
        self._engine = AsyncEngine(frontend.engine, metrics, options.max_unread_chunks)
        self._routes = Routes(frontend, self._engine, metrics, engine_options, options)
        self._handlers = {CHAT_URL: self._routes.chat, COMPLETIONS_URL: self._routes.completions}

    async def prepare(self, url: str, body: bytes) -> Response:
        """Parses the body, fetches and decodes its media, and builds the prompt."""
        unread = [body]

        async def receive() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await _never()

        return await self._handlers[url](Request(dict(_SCOPE), receive))

    async def generate(self, response: Response) -> bytes:
        """Submits a prepared request, and returns the body of its answer."""
        pieces: list[bytes] = []

        async def send(message: Message) -> None:
            pieces.append(message.get("body", b""))

        await response(_SCOPE, _never, send)
        return b"".join(pieces)

    def close(self) -> None:
        self._engine.close()
        self._routes.close()


async def _never() -> Message:
    """The routes wait on this for a disconnect."""
    return await asyncio.Future[Message]()

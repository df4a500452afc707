"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend, PendingRequest
from mmserve.request_errors import Cancelled, EngineError, RequestError

from .admin_routes import AdminRoutes
from .async_engine import AsyncEngine
from .errors import CLIENT_CLOSED, ApiError, as_api_error, drop_frames, under_own_names
from .metrics import Metrics
from .model_list import ModelList
from .openapi import add_openapi_route
from .options import ServerOptions
from .preparation import Preparation, Services, prepare
from .preprocess_pool import PreprocessPool
from .protocols.anthropic import MessagesBody
from .protocols.anthropic_answer import MessageAnswer
from .protocols.chat import ChatAnswer, ChatBody
from .protocols.completions import CompletionAnswer, CompletionBody
from .protocols.response_store import ResponseStore, Turn, response_id
from .protocols.responses import ResponsesBody
from .protocols.responses_answer import ResponseAnswer
from .schemas import DetokenizeBody, TokenizeBody
from .static import playground_file
from .transport import JsonResponse, error_response

_EXPECTED_ERRORS = (ApiError, RequestError, EngineError, Cancelled, HTTPException, ClientDisconnect)

_Steps = Callable[["Routes", Preparation], Awaitable[Response]]
_Handler = Callable[["Routes", HttpRequest], Awaitable[Response]]


def create_app(routes: "Routes", admin_routes: AdminRoutes | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/v1/responses", routes.responses, ["POST"])
    app.add_route("/v1/responses/input_tokens", routes.count_response_tokens, ["POST"])
    app.add_route("/v1/responses/{id}", routes.stored_response, ["GET", "DELETE"])
    app.add_route("/v1/messages", routes.messages, ["POST"])
    app.add_route("/v1/messages/count_tokens", routes.count_message_tokens, ["POST"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/version", routes.version, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    app.add_route("/flush_cache", routes.flush_cache, ["GET", "POST"])
    app.add_route("/", playground_file, ["GET"])
    app.add_route("/playground/{name}", playground_file, ["GET"])
    if admin_routes:
        admin_routes.add_to(app)
    add_openapi_route(app, admin_routes.bodies if admin_routes else {})
    # Starlette logs a traceback only for what reaches the handler of Exception itself.
    for kind in (*_EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _prepared(needs_pixels: bool) -> Callable[[_Steps], _Handler]:
    """Makes a handler of a method that takes a Preparation. Counting tokens needs no pixels."""

    def decorate(steps: _Steps) -> _Handler:
        async def handle(self: "Routes", http: HttpRequest) -> Response:
            return await prepare(http, self._services, partial(steps, self), needs_pixels)

        return handle

    return decorate


class Routes:
    def __init__(
        self,
        frontend: Frontend,
        async_engine: AsyncEngine,
        metrics: Metrics,
        engine_options: EngineOptions,
        options: ServerOptions,
    ) -> None:
        pool, models = PreprocessPool(options.max_open_requests), ModelList(frontend)
        self._services = Services(frontend, async_engine, pool, models, engine_options, options)
        self._frontend, self._models, self._metrics = frontend, models, metrics
        self._store = ResponseStore(options.max_stored_bytes)

    def close(self) -> None:
        """Cancels the requests that are still being preprocessed."""
        self._services.pool.close()

    @_prepared(needs_pixels=True)
    async def chat(self, steps: Preparation) -> Response:
        body = await steps.parse(ChatBody)
        request = await steps.chat_request(body)
        return steps.respond([request], ChatAnswer(request, self._frontend, body))

    @_prepared(needs_pixels=True)
    async def completions(self, steps: Preparation) -> Response:
        body = await steps.parse(CompletionBody)
        if len(body.prompt) > (most := self._services.options.max_prompts):
            raise RequestError(f"prompt takes at most {most} prompts (--max-prompts)", "prompt")
        if (body.logprobs or 0) > (most := self._services.engine_options.max_top_logprobs):
            message = f"logprobs takes at most {most} (--max-top-logprobs)"
            raise RequestError(message, "logprobs")

        def build() -> list[PendingRequest]:
            return self._frontend.build_texts(
                body.prompt,
                body.sampling_params(),
                add_special_tokens=body.add_special_tokens,
                cache_salt=body.cache_salt,
                ctx=steps.ctx,
            )

        with under_own_names(body.own_names):
            requests = await steps.requests(build)
        make_answer = partial(CompletionAnswer, requests, self._frontend, body)
        answer = await steps.build(make_answer) if body.echo else make_answer()
        return steps.respond(requests, answer)

    @_prepared(needs_pixels=True)
    async def responses(self, steps: Preparation) -> Response:
        body = await steps.parse(ResponsesBody)
        chat, turn = await self._response_as_chat(body, steps)
        request = await steps.chat_request(chat)
        is_stored = body.store and self._store.put_input(response_id(request.id), turn)
        store = self._store if is_stored else None
        answer = ResponseAnswer(request, self._frontend, body, store)
        return steps.respond([request], answer)

    @_prepared(needs_pixels=False)
    async def count_response_tokens(self, steps: Preparation) -> Response:
        chat, _ = await self._response_as_chat(await steps.parse(ResponsesBody), steps)
        count = await _count_tokens(chat, steps)
        return JsonResponse({"object": "response.input_tokens", "input_tokens": count})

    async def _response_as_chat(
        self, body: ResponsesBody, steps: Preparation
    ) -> tuple[ChatBody, Turn]:
        """Also returns the input, in the form in which it is stored."""
        history = self._store.history(body.previous_response_id)
        items, referenced = await steps.read(partial(self._store.resolve, body.items, steps.ctx))
        steps.add_stored(referenced + sum(turn.size for turn in history))
        earlier = (item for turn in history for item in turn.items)
        chat = await steps.read(lambda: body.to_chat(list(earlier), items, steps.ctx))
        return chat, Turn(items, body.previous_response_id, steps.body_memory + referenced)

    async def stored_response(self, http: HttpRequest) -> Response:
        name = http.path_params["id"]
        if http.method == "DELETE":
            self._store.delete(name)
            return JsonResponse({"id": name, "object": "response", "deleted": True})
        if http.query_params.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed", "stream")
        return JsonResponse(self._store.get(name))

    @_prepared(needs_pixels=True)
    async def messages(self, steps: Preparation) -> Response:
        body = await steps.parse(MessagesBody)
        request = await steps.chat_request(await steps.read(partial(body.to_chat, steps.ctx)))
        return steps.respond([request], MessageAnswer(request, self._frontend, body.stream))

    @_prepared(needs_pixels=False)
    async def count_message_tokens(self, steps: Preparation) -> Response:
        body = await steps.parse(MessagesBody)
        chat = await steps.read(partial(body.to_chat, steps.ctx))
        return JsonResponse({"input_tokens": await _count_tokens(chat, steps)})

    @_prepared(needs_pixels=False)
    async def tokenize(self, steps: Preparation) -> Response:
        body = await steps.parse(TokenizeBody)
        if body.messages and body.prompt is None:
            tokens = await steps.chat_tokens(body.messages, body)
        elif body.prompt is not None and not body.messages:
            job = partial(self._frontend.tokenize, body.prompt, body.add_special_tokens, steps.ctx)
            tokens = await steps.build(job)
        else:
            raise RequestError("send either prompt or messages", "prompt")
        context = self._frontend.info.max_model_len
        answer = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
        return await steps.build(partial(JsonResponse, answer))

    @_prepared(needs_pixels=False)
    async def detokenize(self, steps: Preparation) -> Response:
        tokens = (await steps.parse(DetokenizeBody)).tokens
        return await steps.build(
            lambda: JsonResponse({"prompt": self._frontend.detokenize(tokens)})
        )

    async def models(self, http: HttpRequest) -> Response:
        return JsonResponse({"object": "list", "data": self._models.cards()})

    async def model(self, http: HttpRequest) -> Response:
        return JsonResponse(self._models.card(http.path_params["name"]))

    async def health(self, http: HttpRequest) -> Response:
        if not self._frontend.engine.alive:
            raise ApiError(503, "the engine is not running")
        return JsonResponse({"status": "ok"})

    async def version(self, http: HttpRequest) -> Response:
        fingerprint = self._frontend.admin.fingerprint()
        return JsonResponse({"version": version("mmserve"), "system_fingerprint": fingerprint})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(self._metrics.render(), media_type=Metrics.content_type)

    async def flush_cache(self, http: HttpRequest) -> Response:
        await asyncio.wrap_future(self._frontend.flush_cache())
        return JsonResponse({"status": "ok"})


async def _count_tokens(chat: ChatBody, steps: Preparation) -> int:
    with under_own_names(chat.own_names):
        return len(await steps.chat_tokens(chat.messages, chat))


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, _EXPECTED_ERRORS):
        # The traceback holds the body, in a cycle that only a full garbage collection would free.
        drop_frames(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_CLOSED)  # Nobody will read it.
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        problem = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return error_response(problem, path, error.headers)
    return error_response(as_api_error(error), path)

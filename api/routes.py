"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend, PendingRequest
from mmserve.request import EngineError, Request, RequestError

from .bridge import Bridge
from .errors import ApiError, as_api_error
from .formats import AnswerFormat, ChatFormat, CompletionFormat, Json
from .gate import read_body
from .lanes import Lanes, Result
from .media.fetch import fetch_images
from .metrics import Metrics
from .options import ServerOptions
from .parsing import AnyBody, parse_body
from .responses import AnswerResponse, JsonResponse, error_response, unless_hung_up
from .schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    Messages,
    TokenizeBody,
    has_media,
)
from .static import playground_file

LARGE_BODY_BYTES = 2**20


def create_app(routes: "Routes") -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    app.add_route("/flush_cache", routes.flush_cache, ["GET", "POST"])
    app.add_route("/", playground_file, ["GET"])
    app.add_route("/playground/{name}", playground_file, ["GET"])
    # Starlette logs a traceback only for what reaches the handler of Exception itself.
    for kind in (ApiError, RequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class Routes:
    def __init__(
        self,
        frontend: Frontend,
        bridge: Bridge,
        metrics: Metrics,
        engine_options: EngineOptions,
        options: ServerOptions,
    ) -> None:
        self._engine_options = engine_options
        self._options = options
        self._frontend = frontend
        self._bridge = bridge
        self._lanes = Lanes(bridge.check_open)
        self._metrics = metrics
        self._model_card: Json = {
            "id": frontend.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mmserve",
            "root": engine_options.model,
            "max_model_len": frontend.info.max_model_len,
        }

    async def chat(self, http: HttpRequest) -> Response:
        arrival = time.monotonic()
        body = await self._read_body(http, ChatBody)
        job = partial(
            self._frontend.build_chat,
            body.messages,
            body.sampling_params(),
            cache_salt=body.cache_salt,
            **body.prompt_options(),
        )
        pending = await self._prepare(http, job, body.messages)
        return self._answer(await self._constrain(http, [pending]), ChatFormat, body, arrival)

    async def completions(self, http: HttpRequest) -> Response:
        arrival = time.monotonic()
        body = await self._read_body(http, CompletionBody)
        if len(body.prompt) > (most := self._options.max_prompts):
            raise RequestError(f"prompt takes at most {most} prompts (--max-prompts)", "prompt")
        if (body.logprobs or 0) > (most := self._engine_options.max_top_logprobs):
            raise RequestError(f"logprobs takes at most {most} (--max-top-logprobs)", "logprobs")
        job = partial(
            self._frontend.build_texts,
            body.prompt,
            body.sampling_params(),
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
        )
        pending = await self._prepare(http, job, [])
        return self._answer(await self._constrain(http, pending), CompletionFormat, body, arrival)

    async def tokenize(self, http: HttpRequest) -> Response:
        body = await self._read_body(http, TokenizeBody)
        if body.messages and body.prompt is None:
            job = partial(self._frontend.tokenize_chat, body.messages, **body.prompt_options())
        elif body.prompt is not None and not body.messages:
            job = partial(self._frontend.tokenize, body.prompt, body.add_special_tokens)
        else:
            raise RequestError("send either prompt or messages", "prompt")
        tokens = await self._prepare(http, job, body.messages or [])
        context = self._frontend.info.max_model_len
        return JsonResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def detokenize(self, http: HttpRequest) -> Response:
        body = await self._read_body(http, DetokenizeBody)
        text = await self._prepare(http, partial(self._frontend.detokenize, body.tokens), [])
        return JsonResponse({"prompt": text})

    async def models(self, http: HttpRequest) -> Response:
        return JsonResponse({"object": "list", "data": [self._model_card]})

    async def model(self, http: HttpRequest) -> Response:
        self._check_model(http.path_params["name"])
        return JsonResponse(self._model_card)

    async def health(self, http: HttpRequest) -> Response:
        if not self._frontend.alive:
            raise ApiError(503, "the engine is not running")
        return JsonResponse({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(self._metrics.render(), media_type=Metrics.content_type)

    async def flush_cache(self, http: HttpRequest) -> Response:
        await asyncio.to_thread(self._frontend.flush_cache)
        return JsonResponse({"status": "ok"})

    async def _read_body(self, http: HttpRequest, schema: type[AnyBody]) -> AnyBody:
        raw = await read_body(http, self._options)
        job = partial(parse_body, raw, schema, self._options.max_body_values)
        body = await self._lanes.prepare(job, "upload" if len(raw) > LARGE_BODY_BYTES else "text")
        self._check_model(body.model)
        return body

    async def _prepare(
        self, http: HttpRequest, job: Callable[[], Result], messages: Messages
    ) -> Result:
        """Fetches the messages' images and then runs the job, for as long as the client stays."""

        async def fetch_and_run() -> Result:
            await fetch_images(messages, self._options, self._engine_options.max_images)
            return await self._lanes.prepare(job, "image" if has_media(messages) else "text")

        return await unless_hung_up(http.receive, fetch_and_run())

    async def _constrain(self, http: HttpRequest, pending: list[PendingRequest]) -> list[Request]:
        job = partial(self._frontend.constrain_all, pending)
        if not pending[0].needs_grammar:
            return job()
        return await unless_hung_up(http.receive, self._lanes.prepare(job, "grammar"))

    def _check_model(self, name: str | None) -> None:
        served = self._frontend.model_name
        if name is not None and name.rstrip("/") != served.rstrip("/"):
            message = f"The model `{name}` does not exist. This server has `{served}`."
            raise ApiError(404, message, "model", "model_not_found")

    def _answer(
        self,
        requests: Sequence[Request],
        answer_format: type[AnswerFormat],
        body: GenerationBody,
        arrival: float,
    ) -> Response:
        answer = answer_format(requests, self._frontend)
        return AnswerResponse(self._bridge.generate(requests, arrival), answer, body)


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # nobody is left to read it
    if isinstance(error, HTTPException):
        problem = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return JsonResponse(problem.to_json(), problem.status, error.headers)
    return error_response(as_api_error(error))

"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend, PendingRequest
from mmserve.inputs.work import Work
from mmserve.request import Cancelled, EngineError, RequestError

from .admission import read_body
from .async_engine import AsyncEngine
from .errors import ApiError, as_api_error, drop_frames
from .formats import AnswerFormat, ChatFormat, CompletionFormat, Json
from .lanes import Lanes, Preparation, Result
from .media.fetch import fetch_images, survey_images
from .metrics import Metrics
from .options import ServerOptions
from .parsing import AnyBody, parse_body
from .responses import AnswerResponse, JsonResponse, error_response, unless_hung_up
from .schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
    messages_of,
)
from .spool import Spool
from .static import playground_file

AnyGenerationBody = TypeVar("AnyGenerationBody", bound=GenerationBody)

# For the budgets. A parsed body takes about this much memory:
_MEMORY_PER_BYTE, _MEMORY_PER_VALUE = 2, 128
# Parsing or hashing this many bytes is about as much work as tokenising one.
_CHEAP_BYTES = 16
_TINY_JOB = 256  # parsing such a body costs the event loop less than handing it to a thread
_MAX_NAME_SHOWN = 128

_EXPECTED_ERRORS = (ApiError, RequestError, EngineError, Cancelled, HTTPException, ClientDisconnect)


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
    for kind in (*_EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class Routes:
    def __init__(
        self,
        frontend: Frontend,
        bridge: AsyncEngine,
        metrics: Metrics,
        engine_options: EngineOptions,
        options: ServerOptions,
    ) -> None:
        self._engine_options = engine_options
        self._options = options
        self._frontend = frontend
        self._bridge = bridge
        self._lanes = Lanes(options.max_open_requests)
        self._metrics = metrics
        self._model_card: Json = {
            "id": frontend.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mmserve",
            "root": engine_options.model,
            "max_model_len": frontend.info.max_model_len,
        }

    def close(self) -> None:
        """Ends the requests that are still being prepared."""
        self._lanes.close()

    async def chat(self, http: HttpRequest) -> Response:
        def build(body: ChatBody, work: Work) -> list[PendingRequest]:
            params, options = body.sampling_params(), body.prompt_options()
            return [
                self._frontend.build_chat(
                    body.messages, params, cache_salt=body.cache_salt, work=work, **options
                )
            ]

        return await self._generate(http, ChatBody, build, ChatFormat)

    async def completions(self, http: HttpRequest) -> Response:
        def build(body: CompletionBody, work: Work) -> list[PendingRequest]:
            if len(body.prompt) > (most := self._options.max_prompts):
                raise RequestError(f"prompt takes at most {most} prompts (--max-prompts)", "prompt")
            if (body.logprobs or 0) > (most := self._engine_options.max_top_logprobs):
                message = f"logprobs takes at most {most} (--max-top-logprobs)"
                raise RequestError(message, "logprobs")
            return self._frontend.build_texts(
                body.prompt,
                body.sampling_params(),
                add_special_tokens=body.add_special_tokens,
                cache_salt=body.cache_salt,
                work=work,
            )

        return await self._generate(http, CompletionBody, build, CompletionFormat)

    async def tokenize(self, http: HttpRequest) -> Response:
        def respond(body: TokenizeBody, work: Work) -> Response:
            if body.messages and body.prompt is None:
                options = body.prompt_options()
                tokens = self._frontend.tokenize_chat(body.messages, work=work, **options)
            elif body.prompt is not None and not body.messages:
                tokens = self._frontend.tokenize(body.prompt, body.add_special_tokens, work=work)
            else:
                raise RequestError("send either prompt or messages", "prompt")
            context = self._frontend.info.max_model_len
            return JsonResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

        return await self._compute(http, TokenizeBody, respond)

    async def detokenize(self, http: HttpRequest) -> Response:
        def respond(body: DetokenizeBody, work: Work) -> Response:
            return JsonResponse({"prompt": self._frontend.detokenize(body.tokens)})

        return await self._compute(http, DetokenizeBody, respond)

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

    async def _generate(
        self,
        http: HttpRequest,
        schema: type[AnyGenerationBody],
        build: Callable[[AnyGenerationBody, Work], list[PendingRequest]],
        answer_format: type[AnswerFormat],
    ) -> Response:
        arrival = time.monotonic()
        work = Work(pixel_budget=self._lanes.pixels, parking=self._lanes.parking)

        async def finish(body: AnyGenerationBody, size: int, preparation: Preparation) -> Response:
            pending = await preparation.run(partial(build, body, work), self._lanes.text, size)
            job = partial(self._frontend.constrain_all, pending, work=work)
            if pending[0].needs_grammar:
                work.park()
                requests = await preparation.run(job, self._lanes.grammars, size)
            else:
                requests = job()
            generate = self._bridge.generate(requests, arrival, work.release_pixels)
            return AnswerResponse(generate, answer_format(requests, self._frontend), body)

        try:
            return await self._prepare(http, schema, work, finish)
        except BaseException:
            work.cancel()
            work.release_pixels()
            raise

    async def _compute(
        self, http: HttpRequest, schema: type[AnyBody], respond: Callable[[AnyBody, Work], Response]
    ) -> Response:
        """For a route that does not need the engine."""
        work = Work(needs_pixels=False, parking=self._lanes.parking)

        async def finish(body: AnyBody, size: int, preparation: Preparation) -> Response:
            return await preparation.run(partial(respond, body, work), self._lanes.text, size)

        return await self._prepare(http, schema, work, finish)

    async def _prepare(
        self,
        http: HttpRequest,
        schema: type[AnyBody],
        work: Work,
        finish: Callable[[AnyBody, int, Preparation], Awaitable[Result]],
    ) -> Result:
        """Reads the body, fetches its images and calls `finish`, for as long as the client stays.

        `finish` gets the size of its job, in bytes of text.
        """
        lanes, max_images = self._lanes, self._engine_options.max_images

        def parse() -> tuple[AnyBody, int, bool]:
            body = parse_body(raw.take, schema, work)
            self._check_model(body.model)
            return body, *survey_images(messages_of(body))

        async def prepare() -> Result:
            with lanes.prepare(work) as preparation:
                memory = raw.size * _MEMORY_PER_BYTE + num_values * _MEMORY_PER_VALUE
                await preparation.hold(lanes.bodies, memory)
                size = raw.size // _CHEAP_BYTES + num_values
                body, image_bytes, has_urls = (
                    parse() if size <= _TINY_JOB else await preparation.run(parse, lanes.text, size)
                )
                text_bytes = raw.size - image_bytes
                if has_urls:
                    work.park()
                    messages, hold = messages_of(body), partial(preparation.hold, lanes.fetched)
                    image_bytes += await fetch_images(messages, self._options, max_images, hold)
                return await finish(body, text_bytes + image_bytes // _CHEAP_BYTES, preparation)

        with closing(Spool()) as raw:
            num_values = await read_body(http, raw, self._options)
            return await unless_hung_up(http.receive, prepare())

    def _check_model(self, name: str | None) -> None:
        served = self._frontend.model_name
        if name is not None and name.rstrip("/") != served.rstrip("/"):
            shown = name[:_MAX_NAME_SHOWN] + "..." * (len(name) > _MAX_NAME_SHOWN)
            message = f"The model `{shown}` does not exist. This server has `{served}`."
            raise ApiError(404, message, "model", "model_not_found")


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, _EXPECTED_ERRORS):
        # Its frames hold the body, in a cycle that only a full collection would free.
        drop_frames(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # nobody is left to read it
    if isinstance(error, HTTPException):
        problem = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return JsonResponse(problem.to_json(), problem.status, error.headers)
    return error_response(as_api_error(error))

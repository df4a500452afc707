"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend, PendingRequest
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation
from mmserve.inputs.length import SAMPLE_CHARACTERS
from mmserve.request import Cancelled, EngineError, RequestError

from .admin_routes import AdminRoutes
from .admission import read_body
from .async_engine import AsyncEngine
from .errors import ApiError, as_api_error, drop_frames
from .formats import AnswerFormat, ChatFormat, CompletionFormat
from .media.fetch import MediaSurvey, fetch_media, survey_media
from .metrics import Metrics
from .model_list import ModelList
from .options import ServerOptions
from .parsing import parse_body
from .preprocess_pool import JobRunner, PreprocessPool, Result
from .request_record import RequestRecord
from .responses import AnswerResponse, JsonResponse, error_response, until_disconnect
from .schemas import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from .spool import Spool
from .static import playground_file

AnyBody = TypeVar("AnyBody", bound=Body)
AnyGenerationBody = TypeVar("AnyGenerationBody", bound=GenerationBody)

# An estimate of a parsed body's memory, in bytes.
_MEMORY_PER_BYTE, _MEMORY_PER_VALUE = 2, 128
# Parsing or hashing this many bytes is about as much work as tokenising one.
_CHEAP_BYTES = 16
_TINY_JOB = 256  # Parsing such a body costs the event loop less than handing it to a thread.

_EXPECTED_ERRORS = (ApiError, RequestError, EngineError, Cancelled, HTTPException, ClientDisconnect)


@dataclass(frozen=True)
class _Input(Generic[AnyBody]):
    """A request whose body is parsed and whose URLs are fetched."""

    body: AnyBody
    adapter: str  # The one that the body's `model` names. It is empty for the base model.
    conversation: Conversation  # The body's messages. It is empty for a plain prompt.
    job_size: int  # The cost of building its prompt, in bytes of text.


def create_app(routes: "Routes", admin_routes: AdminRoutes | None = None) -> FastAPI:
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
    if admin_routes:
        admin_routes.add_to(app)
    # Starlette logs a traceback only for what reaches the handler of Exception itself.
    for kind in (*_EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class Routes:
    def __init__(
        self,
        frontend: Frontend,
        async_engine: AsyncEngine,
        metrics: Metrics,
        engine_options: EngineOptions,
        options: ServerOptions,
    ) -> None:
        self._engine_options = engine_options
        self._options = options
        self._frontend = frontend
        self._async_engine = async_engine
        self._pool = PreprocessPool(options.max_open_requests)
        self._metrics = metrics
        self._models = ModelList(frontend)

    def close(self) -> None:
        """Cancels the requests that are still being preprocessed."""
        self._pool.close()

    async def chat(self, http: HttpRequest) -> Response:
        return await self._generate(http, ChatBody, self._build_chat, ChatFormat)

    def _build_chat(self, parsed: _Input[ChatBody], ctx: PreprocessContext) -> list[PendingRequest]:
        body = parsed.body
        params, options = body.sampling_params(), body.prompt_options()
        return [
            self._frontend.build_chat(
                parsed.conversation, params, cache_salt=body.cache_salt, ctx=ctx, **options
            )
        ]

    async def completions(self, http: HttpRequest) -> Response:
        return await self._generate(http, CompletionBody, self._build_completions, CompletionFormat)

    def _build_completions(
        self, parsed: _Input[CompletionBody], ctx: PreprocessContext
    ) -> list[PendingRequest]:
        body = parsed.body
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
            ctx=ctx,
        )

    async def tokenize(self, http: HttpRequest) -> Response:
        def respond(parsed: _Input[TokenizeBody], ctx: PreprocessContext) -> Response:
            body = parsed.body
            if body.messages and body.prompt is None:
                options = body.prompt_options()
                tokens = self._frontend.tokenize_chat(parsed.conversation, ctx=ctx, **options)
            elif body.prompt is not None and not body.messages:
                tokens = self._frontend.tokenize(body.prompt, body.add_special_tokens, ctx=ctx)
            else:
                raise RequestError("send either prompt or messages", "prompt")
            context = self._frontend.info.max_model_len
            return JsonResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

        return await self._compute(http, TokenizeBody, respond)

    async def detokenize(self, http: HttpRequest) -> Response:
        def respond(parsed: _Input[DetokenizeBody], ctx: PreprocessContext) -> Response:
            return JsonResponse({"prompt": self._frontend.detokenize(parsed.body.tokens)})

        return await self._compute(http, DetokenizeBody, respond)

    async def models(self, http: HttpRequest) -> Response:
        return JsonResponse({"object": "list", "data": self._models.cards()})

    async def model(self, http: HttpRequest) -> Response:
        return JsonResponse(self._models.card(http.path_params["name"]))

    async def health(self, http: HttpRequest) -> Response:
        if not self._frontend.engine.alive:
            raise ApiError(503, "the engine is not running")
        return JsonResponse({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(self._metrics.render(), media_type=Metrics.content_type)

    async def flush_cache(self, http: HttpRequest) -> Response:
        await asyncio.wrap_future(self._frontend.flush_cache())
        return JsonResponse({"status": "ok"})

    async def _generate(
        self,
        http: HttpRequest,
        schema: type[AnyGenerationBody],
        build: Callable[[_Input[AnyGenerationBody], PreprocessContext], list[PendingRequest]],
        answer_format: type[AnswerFormat],
    ) -> Response:
        """Runs `_read_input`, `build` and any grammar's compilation, and returns the response."""
        record = RequestRecord.of(http.scope)
        ctx = PreprocessContext(pixel_budget=self._pool.pixels, waiting_budget=self._pool.waiting)

        async def build_response(parsed: _Input[AnyGenerationBody], jobs: JobRunner) -> Response:
            size = parsed.job_size
            pending = await jobs.run(partial(build, parsed, ctx), self._pool.text, size)
            job = partial(self._frontend.constrain_all, pending, ctx=ctx)
            if pending[0].needs_grammar:
                ctx.move_to_waiting_budget()
                requests = await jobs.run(job, self._pool.grammars, size)
            else:
                requests = job()
            if parsed.adapter:
                requests = [replace(request, adapter=parsed.adapter) for request in requests]
            # Nothing is submitted yet: AnswerResponse enters this context once it is being sent.
            generate = self._async_engine.generate(requests, record, ctx.release_pixels)
            return AnswerResponse(generate, answer_format(requests, self._frontend), parsed.body)

        try:
            return await self._prepare(http, schema, ctx, build_response)
        except BaseException:
            ctx.cancel()
            ctx.release_pixels()
            raise

    async def _compute(
        self,
        http: HttpRequest,
        schema: type[AnyBody],
        respond: Callable[[_Input[AnyBody], PreprocessContext], Response],
    ) -> Response:
        """Serves a route that does not need the engine."""
        ctx = PreprocessContext(needs_pixels=False, waiting_budget=self._pool.waiting)

        async def build_response(parsed: _Input[AnyBody], jobs: JobRunner) -> Response:
            return await jobs.run(partial(respond, parsed, ctx), self._pool.text, parsed.job_size)

        return await self._prepare(http, schema, ctx, build_response)

    async def _prepare(
        self,
        http: HttpRequest,
        schema: type[AnyBody],
        ctx: PreprocessContext,
        build_response: Callable[[_Input[AnyBody], JobRunner], Awaitable[Result]],
    ) -> Result:
        """Reads the input, then builds the response. A disconnect cancels whichever is running."""
        with closing(Spool()) as raw:
            num_values = await read_body(http, raw, self._options)

            async def run() -> Result:
                with self._pool.prepare(ctx) as jobs:
                    parsed = await self._read_input(raw, num_values, schema, ctx, jobs)
                    return await build_response(parsed, jobs)

            return await until_disconnect(http.receive, run())

    async def _read_input(
        self,
        raw: Spool,
        num_values: int,
        schema: type[AnyBody],
        ctx: PreprocessContext,
        jobs: JobRunner,
    ) -> _Input[AnyBody]:
        """Parses the body, which has `num_values` JSON values, and fetches its URLs."""
        pool, max_images = self._pool, self._engine_options.max_images
        await jobs.hold(pool.bodies, raw.size * _MEMORY_PER_BYTE + num_values * _MEMORY_PER_VALUE)
        parse = partial(self._parse, raw, schema, ctx)
        size = raw.size // _CHEAP_BYTES + num_values
        if size <= _TINY_JOB:
            body, adapter, conversation, media = parse()
        else:
            # Parsing messages also tokenises the start of each text, to refuse early.
            size = min(raw.size, size + SAMPLE_CHARACTERS * num_values)
            body, adapter, conversation, media = await jobs.run(parse, pool.text, size)
        fetched_bytes = 0
        if media.links:
            ctx.move_to_waiting_budget()
            reserve_memory = partial(jobs.hold, pool.fetched)
            conversation, fetched_bytes = await fetch_media(
                conversation, media, self._options, max_images, reserve_memory
            )
        text_bytes = raw.size - media.num_characters
        job_size = text_bytes + (media.num_characters + fetched_bytes) // _CHEAP_BYTES
        return _Input(body, adapter, conversation, job_size)

    def _parse(
        self, raw: Spool, schema: type[AnyBody], ctx: PreprocessContext
    ) -> tuple[AnyBody, str, Conversation, MediaSurvey]:
        body = parse_body(raw.take, schema, ctx)
        adapter = self._models.adapter_for(body.model)
        conversation = Conversation(())
        if isinstance(body, ChatBody):
            conversation = self._frontend.parse_chat(body.messages, ctx=ctx)
        elif isinstance(body, TokenizeBody) and body.messages and body.prompt is None:
            conversation = self._frontend.parse_chat_to_tokenize(body.messages, ctx)
        return body, adapter, conversation, survey_media(conversation)


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, _EXPECTED_ERRORS):
        # The traceback holds the body, in a cycle that only a full garbage collection would free.
        drop_frames(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # nginx's code. Nobody will read it.
    if isinstance(error, HTTPException):
        problem = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return JsonResponse(problem.to_json(), problem.status, error.headers)
    return error_response(as_api_error(error))

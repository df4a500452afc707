"""Takes one HTTP request from its body to the engine's requests, within the shared budgets."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend, PendingRequest
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation
from mmserve.inputs.length import SAMPLE_CHARACTERS
from mmserve.request import Request

from .admission import read_body
from .async_engine import AsyncEngine
from .errors import under_own_names
from .media.fetch import MediaSurvey, fetch_media, survey_media
from .model_list import ModelList
from .options import ServerOptions
from .parsing import parse_body, parsed_size
from .preprocess_pool import JobRunner, PreprocessPool, Result
from .protocols.answer import Answer
from .protocols.chat import ChatBody
from .request_record import RequestRecord
from .schemas import Body, PromptFields
from .spool import Spool
from .transport import AnswerResponse, until_disconnect

AnyBody = TypeVar("AnyBody", bound=Body)

# Parsing or hashing this many bytes is about as much work as tokenising one.
_CHEAP_BYTES = 16
_TINY_JOB = 256  # Such a job costs the event loop less than handing it to a thread.


@dataclass(frozen=True)
class Services:
    """What all requests share."""

    frontend: Frontend
    engine: AsyncEngine
    pool: PreprocessPool
    models: ModelList
    engine_options: EngineOptions
    options: ServerOptions


async def prepare(
    http: HttpRequest,
    services: Services,
    respond: Callable[["Preparation"], Awaitable[Response]],
    needs_pixels: bool,
) -> Response:
    """Reads the body, and then runs `respond`. A disconnect cancels whichever is running."""
    pool, record = services.pool, RequestRecord.of(http.scope)
    ctx = PreprocessContext(needs_pixels, pool.pixels if needs_pixels else None, pool.waiting)
    try:
        with closing(Spool()) as raw:
            num_values = await read_body(http, raw, services.options)

            async def run() -> Response:
                with pool.prepare(ctx) as jobs:
                    return await respond(Preparation(services, ctx, jobs, record, raw, num_values))

            return await until_disconnect(http.receive, run())
    except BaseException:
        ctx.cancel()
        ctx.release_pixels()
        raise


class Preparation:
    """The steps that a route takes. Slow ones run on threads, and queue by the request's size."""

    def __init__(
        self,
        services: Services,
        ctx: PreprocessContext,
        jobs: JobRunner,
        record: RequestRecord,
        raw: Spool,
        num_values: int,
    ) -> None:
        self.ctx = ctx
        self.body_memory = parsed_size(raw.size, num_values)
        self._services, self._jobs, self._record, self._raw = services, jobs, record, raw
        self._frontend, self._pool = services.frontend, services.pool
        self._adapter = ""
        # The costs of reading the request and of building its prompt, in bytes of text.
        self._read_size = raw.size // _CHEAP_BYTES + num_values
        if self._read_size > _TINY_JOB:
            # Parsing messages also tokenises the start of each text, to refuse early.
            self._read_size = min(raw.size, self._read_size + SAMPLE_CHARACTERS * num_values)
        self._build_size = raw.size

    async def parse(self, schema: type[AnyBody]) -> AnyBody:
        await self._jobs.hold(self._pool.bodies, self.body_memory)
        body = await self.read(partial(parse_body, self._raw.take, schema, self.ctx))
        self._adapter = self._services.models.adapter_for(body.model)
        return body

    def add_stored(self, memory: int) -> None:
        """Counts the stored messages that the request continues toward the cost of its jobs."""
        self._read_size += memory // _CHEAP_BYTES
        self._build_size += memory // 2

    async def read(self, job: Callable[[], Result]) -> Result:
        """Runs a job that walks through the request's values."""
        if self._read_size <= _TINY_JOB:
            return job()
        return await self._jobs.run(job, self._pool.text, self._read_size)

    async def build(self, job: Callable[[], Result]) -> Result:
        """Runs a job that tokenises the request's text."""
        return await self._jobs.run(job, self._pool.text, self._build_size)

    async def chat_request(self, body: ChatBody) -> Request:
        with under_own_names(body.own_names):
            parse = partial(self._frontend.parse_chat, body.messages, ctx=self.ctx)
            conversation = await self._load(parse)

            def build() -> list[PendingRequest]:
                options = body.prompt_options()
                options.update(cache_salt=body.cache_salt, ctx=self.ctx)
                return [self._frontend.build_chat(conversation, body.sampling_params(), **options)]

            (request,) = await self.requests(build)
            return request

    async def chat_tokens(self, messages: object, fields: PromptFields) -> list[int]:
        frontend, ctx = self._frontend, self.ctx
        conversation = await self._load(partial(frontend.parse_chat_to_tokenize, messages, ctx))
        options = fields.prompt_options()
        return await self.build(partial(frontend.tokenize_chat, conversation, ctx=ctx, **options))

    async def requests(self, build: Callable[[], list[PendingRequest]]) -> list[Request]:
        """Builds the prompts, and then has any grammar compiled."""
        pending = await self.build(build)
        constrain = partial(self._frontend.constrain_all, pending, ctx=self.ctx)
        if pending[0].needs_grammar:
            self.ctx.move_to_waiting_budget()
            requests = await self._jobs.run(constrain, self._pool.grammars, self._build_size)
        else:
            requests = constrain()
        if self._adapter:
            requests = [replace(request, adapter=self._adapter) for request in requests]
        return requests

    def respond(self, requests: Sequence[Request], answer: Answer) -> Response:
        # Nothing is submitted yet: AnswerResponse enters this context once it is being sent.
        generate = self._services.engine.generate(requests, self._record, self.ctx.release_pixels)
        return AnswerResponse(generate, answer)

    async def _load(self, parse: Callable[[], Conversation]) -> Conversation:
        """Parses the messages, and fetches their URLs."""

        def parse_and_survey() -> tuple[Conversation, MediaSurvey]:
            return (parsed := parse()), survey_media(parsed)

        conversation, media = await self.read(parse_and_survey)
        fetched_bytes = 0
        if media.links:
            self.ctx.move_to_waiting_budget()
            conversation, fetched_bytes = await fetch_media(
                conversation,
                media,
                self._services.options,
                self._services.engine_options.max_images,
                partial(self._jobs.hold, self._pool.fetched),
                self._services.engine_options.max_videos,
            )
        text_bytes = max(self._build_size - media.num_characters, 0)
        self._build_size = text_bytes + (media.num_characters + fetched_bytes) // _CHEAP_BYTES
        return conversation

"""Turns chats and prompts into validated requests, for both the HTTP server and `LLM`."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.admin import Admin
from mmserve.engine.client import EngineClient
from mmserve.engine.commands import FlushCache
from mmserve.engine.validation import check_limits, check_token_ids, make_request, make_requests
from mmserve.grammar.compiler import GrammarCompiler, grammar_vocabulary
from mmserve.grammar.constraint import constrain, needs_grammar
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation
from mmserve.inputs.media_parts import Dialect
from mmserve.reply_format import Thinking, Tools
from mmserve.request import Prompt, Request
from mmserve.request_errors import ContextExceeded, RequestError, context_exceeded
from mmserve.sampling_params import SamplingParams

# /tokenize takes this many times the context, so that clients can measure a prompt to trim it.
_TOKENIZE_CONTEXTS = 4


@dataclass(frozen=True)
class PendingRequest:
    """A request whose prompt is built, but whose grammar is not yet compiled."""

    request: Request
    original_params: SamplingParams  # Validation strips the output format from `request.params`.
    tools: Tools | None = None
    thinking: Thinking = "never"

    @property
    def needs_grammar(self) -> bool:
        return needs_grammar(self.original_params, self.tools)

    def constrain(
        self, compiler: GrammarCompiler, options: EngineOptions, cancelled: Event | None = None
    ) -> Request:
        """Checks and compiles the grammar. It returns at once unless `needs_grammar`."""
        constraint = constrain(self.original_params, self.tools, options, cancelled)
        source = constraint.source(self.thinking)
        grammar = compiler.compile(source, constraint.param, cancelled) if source else None
        reply_format = constraint.reply_format(self.thinking)
        return replace(self.request, grammar=grammar, reply_format=reply_format)


class Frontend:
    """Prepares requests, which the caller then submits to `engine`.

    The methods that make requests or tokens block, are thread-safe, and raise RequestError.
    `prepare_*` is `build_*` followed by `constrain`; the server runs those as separate jobs.
    """

    def __init__(self, options: EngineOptions, engine: EngineClient) -> None:
        """Takes ownership of `engine`, sends it the model, and waits until it is ready."""
        self.engine = engine
        try:
            # These imports take seconds. Done here, they overlap with the engine process's own.
            from mmserve.models.model_config import model_config_for

            self._model = model_config_for(options)
            self.admin = Admin(options, self._model, engine)
            engine.send((options, self._model))
            from mmserve.inputs import PromptBuilder

            self._prompts = PromptBuilder.from_options(self._model, options)
            self._check_template_defaults(options.default_chat_template_kwargs)
            self._token_bytes = self._prompts.token_bytes()
            engine.send((self._token_bytes, self._prompts.special_token_bytes()))
            self.info = engine.wait_until_ready()
            self.admin.start()
        except BaseException:
            engine.close()
            raise
        self.model_name, *self.model_aliases = options.model_names
        self._options = options
        self._grammars = GrammarCompiler(
            grammar_vocabulary(self._token_bytes, self._model.eos_token_ids),
            options.grammar_timeout,
        )
        self._max_tokenize_tokens = _TOKENIZE_CONTEXTS * self._model.decoder.max_positions

    def parse_chat(
        self, messages: object, dialect: Dialect = "openai", ctx: PreprocessContext | None = None
    ) -> Conversation:
        """The first step of a chat request. The caller then loads the media that it names."""
        return self._prompts.parse(messages, dialect, self.info.capacity, ctx)

    def parse_chat_to_tokenize(self, messages: object, ctx: PreprocessContext) -> Conversation:
        """Like `parse_chat`, but with the higher length limit of `tokenize_chat`."""
        with self._tokenize_limit() as limit:
            return self._prompts.parse(messages, max_prompt_tokens=limit, ctx=ctx)

    def prepare_chat(
        self, conversation: Conversation, params: SamplingParams, **options: Any
    ) -> Request:
        return self.constrain(self.build_chat(conversation, params, **options))

    def prepare_text(
        self, prompt: str | list[int], params: SamplingParams, **options: Any
    ) -> Request:
        (pending,) = self.build_texts([prompt], params, **options)
        return self.constrain(pending)

    def build_chat(
        self,
        conversation: Conversation,
        params: SamplingParams,
        *,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        cache_salt: str = "",
        **prompt_options: Any,
    ) -> PendingRequest:
        """`prompt_options` are the keywords of `PromptBuilder.chat`."""
        check_limits(params, self._options)
        functions, callable_tools = self._prompts.read_tools(
            tools, tool_choice, parallel_tool_calls, self.info.capacity, prompt_options.get("ctx")
        )
        prompt = self._prompts.chat(
            conversation,
            functions=functions,
            max_prompt_tokens=self.info.capacity,
            cache_salt=cache_salt,
            **self._with_template_defaults(prompt_options),
        )
        try:
            request = make_request(prompt, params, self._model, self.info, cache_salt)
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        return PendingRequest(request, params, callable_tools, self._prompts.thinking(prompt))

    def build_texts(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        cache_salt: str = "",
        ctx: PreprocessContext | None = None,
    ) -> list[PendingRequest]:
        check_limits(params, self._options)
        tokenized = (
            self._prompts.text(prompt, add_special_tokens, self.info.capacity, ctx)
            if isinstance(prompt, str)
            else Prompt(list(prompt))
            for prompt in prompts
        )
        requests = make_requests(tokenized, params, self._model, self.info, cache_salt)
        return [PendingRequest(request, params) for request in requests]

    def constrain(self, pending: PendingRequest, ctx: PreprocessContext | None = None) -> Request:
        return pending.constrain(self._grammars, self._options, ctx.cancelled if ctx else None)

    def constrain_all(
        self, pending: list[PendingRequest], ctx: PreprocessContext | None = None
    ) -> list[Request]:
        """Compiles one grammar for all the prompts of an HTTP request."""
        first = self.constrain(pending[0], ctx)
        return [
            replace(one.request, grammar=first.grammar, reply_format=first.reply_format)
            for one in pending
        ]

    def tokenize(
        self, prompt: str, add_special_tokens: bool = True, ctx: PreprocessContext | None = None
    ) -> list[int]:
        with self._tokenize_limit() as limit:
            return list(self._prompts.text(prompt, add_special_tokens, limit, ctx).token_ids)

    def tokenize_chat(
        self,
        conversation: Conversation,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        **prompt_options: Any,
    ) -> list[int]:
        """Takes the options of `build_chat`, including those that do not change a prompt."""
        with self._tokenize_limit() as limit:
            ctx = prompt_options.get("ctx")
            functions, _ = self._prompts.read_tools(tools, max_prompt_tokens=limit, ctx=ctx)
            prompt_options = self._with_template_defaults(prompt_options)
            prompt = self._prompts.chat(
                conversation, functions=functions, max_prompt_tokens=limit, **prompt_options
            )
        return list(prompt.token_ids)

    def _check_template_defaults(self, defaults: dict[str, Any] | None) -> None:
        """A default that the template refuses would otherwise fail every request."""
        if defaults:
            try:
                messages = [{"role": "user", "content": "?"}]
                self._prompts.chat(messages, chat_template_kwargs=defaults)
            except RequestError as error:
                raise ConfigError(f"default_chat_template_kwargs: {error}") from None

    def _with_template_defaults(self, prompt_options: dict[str, Any]) -> dict[str, Any]:
        """A request's own variables win, and so do the two that its reasoning_effort sets."""
        defaults = dict(self._options.default_chat_template_kwargs or {})
        variables = prompt_options.get("chat_template_kwargs")
        if not (defaults and isinstance(variables, Mapping | None)):
            return prompt_options
        if prompt_options.get("reasoning_effort") is not None:
            defaults.pop("enable_thinking", None)
            defaults.pop("reasoning_effort", None)
        return prompt_options | {"chat_template_kwargs": defaults | dict(variables or {})}

    @contextmanager
    def _tokenize_limit(self) -> Iterator[int]:
        """Rewords length errors, which would otherwise report this limit as the context length."""
        try:
            yield self._max_tokenize_tokens
        except ContextExceeded as error:
            problem = f"{error.problem}; at most {self._max_tokenize_tokens} tokens can be counted"
            raise context_exceeded(self.info.max_model_len, problem, error.param or "") from None

    def detokenize(self, token_ids: list[int]) -> str:
        """Special tokens are shown by name."""
        if len(token_ids) > self._max_tokenize_tokens:
            raise RequestError(f"tokens takes at most {self._max_tokenize_tokens} ids", "tokens")
        check_token_ids("tokens", token_ids, len(self._token_bytes))
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, or a special token's name."""
        return self._token_bytes[token_id] or self._prompts.token_name(token_id).encode()

    def flush_cache(self) -> Future[None]:
        self._prompts.clear_caches()
        return self.engine.call(FlushCache())

    def close(self) -> None:
        self.engine.close()
        self._grammars.close()
        self._prompts.close()

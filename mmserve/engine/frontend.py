"""The engine as the HTTP server and `LLM` see it: prepare a request, then submit it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event
from typing import TYPE_CHECKING, Any

from mmserve.config import EngineOptions
from mmserve.engine.admission import admit, admit_all, check_limits, check_token_ids
from mmserve.engine.client import EngineClient
from mmserve.grammar.compiler import GrammarCompiler, grammar_vocabulary
from mmserve.grammar.constraint import constrain, needs_grammar
from mmserve.request import (
    ContextExceeded,
    Prompt,
    Request,
    RequestError,
    SamplingParams,
    Thinking,
    Tools,
    context_exceeded,
)

if TYPE_CHECKING:
    from mmserve.inputs.work import Work

_TOKENIZE_CONTEXTS = 4  # a client that is trimming a prompt needs to count one that is too long


@dataclass(frozen=True)
class PendingRequest:
    """A request with its prompt built, which `constrain` makes ready to submit."""

    request: Request
    asked: SamplingParams  # with the format, which admission takes out of the request's own
    tools: Tools | None = None
    thinking: Thinking = "never"

    @property
    def needs_grammar(self) -> bool:
        return needs_grammar(self.asked, self.tools)

    def constrain(
        self, compiler: GrammarCompiler, options: EngineOptions, cancelled: Event | None = None
    ) -> Request:
        """Checks and compiles the grammar. It takes no time unless `needs_grammar`."""
        constraint = constrain(self.asked, self.tools, options, cancelled)
        source = constraint.source(self.thinking)
        grammar = compiler.compile(source, constraint.param, cancelled) if source else None
        reply_format = constraint.reply_format(self.thinking)
        return replace(self.request, grammar=grammar, reply_format=reply_format)


class Frontend(EngineClient):
    """The methods that make requests or tokens block, are thread-safe, and raise RequestError.

    `prepare_*` is `build_*` and then `constrain`. A server runs the two on different threads.
    """

    def __init__(self, options: EngineOptions) -> None:
        super().__init__()
        try:
            # Imported only now, so that both processes spend their seconds of imports together.
            from mmserve.models.model_config import load_model_config

            with_weights = options.load_format != "dummy"
            self._model = load_model_config(options.model, with_weights=with_weights)
            self.send((options, self._model))
            from mmserve.inputs import PromptBuilder

            self._prompts = PromptBuilder.from_options(self._model, options)
            self._token_bytes = self._prompts.token_bytes()
            self.send((self._token_bytes, self._prompts.special_token_bytes()))
            self.info = self.wait_until_ready()
        except BaseException:
            super().close()
            raise
        self.model_name = options.served_model_name or options.model
        self._options = options
        self._grammars = GrammarCompiler(
            grammar_vocabulary(self._token_bytes, self._model.eos_token_ids),
            options.grammar_timeout,
        )
        self._most_to_tokenize = _TOKENIZE_CONTEXTS * self._model.decoder.max_positions

    def prepare_chat(
        self, messages: list[dict[str, Any]], params: SamplingParams, **options: Any
    ) -> Request:
        return self.constrain(self.build_chat(messages, params, **options))

    def prepare_text(
        self, prompt: str | list[int], params: SamplingParams, **options: Any
    ) -> Request:
        (pending,) = self.build_texts([prompt], params, **options)
        return self.constrain(pending)

    def build_chat(
        self,
        messages: list[dict[str, Any]],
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
            tools, tool_choice, parallel_tool_calls, self.info.capacity, prompt_options.get("work")
        )
        prompt = self._prompts.chat(
            messages,
            functions=functions,
            max_tokens=self.info.capacity,
            cache_salt=cache_salt,
            **prompt_options,
        )
        try:
            request = admit(prompt, params, self._model, self.info, cache_salt)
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
        work: "Work | None" = None,
    ) -> list[PendingRequest]:
        check_limits(params, self._options)
        tokenized = (
            self._prompts.text(prompt, add_special_tokens, self.info.capacity, work)
            if isinstance(prompt, str)
            else Prompt(list(prompt))
            for prompt in prompts
        )
        requests = admit_all(tokenized, params, self._model, self.info, cache_salt)
        return [PendingRequest(request, params) for request in requests]

    def constrain(self, pending: PendingRequest, work: "Work | None" = None) -> Request:
        return pending.constrain(self._grammars, self._options, work.cancelled if work else None)

    def constrain_all(
        self, pending: list[PendingRequest], work: "Work | None" = None
    ) -> list[Request]:
        """For the prompts of one request, which share its grammar."""
        first = self.constrain(pending[0], work)
        return [
            replace(one.request, grammar=first.grammar, reply_format=first.reply_format)
            for one in pending
        ]

    def tokenize(
        self, prompt: str, add_special_tokens: bool = True, work: "Work | None" = None
    ) -> list[int]:
        with self._tokenize_limit() as most:
            return list(self._prompts.text(prompt, add_special_tokens, most, work).token_ids)

    def tokenize_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        **prompt_options: Any,
    ) -> list[int]:
        """Takes the options of `build_chat`, including those that do not change a prompt."""
        with self._tokenize_limit() as most:
            work = prompt_options.get("work")
            functions, _ = self._prompts.read_tools(tools, max_tokens=most, work=work)
            prompt = self._prompts.chat(
                messages, functions=functions, max_tokens=most, **prompt_options
            )
        return list(prompt.token_ids)

    @contextmanager
    def _tokenize_limit(self) -> Iterator[int]:
        """The prompt builder would call this limit the model's context."""
        try:
            yield self._most_to_tokenize
        except ContextExceeded as error:
            problem = f"{error.problem}; at most {self._most_to_tokenize} tokens can be counted"
            raise context_exceeded(self.info.max_model_len, problem, error.param or "") from None

    def detokenize(self, token_ids: list[int]) -> str:
        """Special tokens are shown by name."""
        if len(token_ids) > self._most_to_tokenize:
            raise RequestError(f"tokens takes at most {self._most_to_tokenize} ids", "tokens")
        check_token_ids("tokens", token_ids, len(self._token_bytes))
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, or a special token's name."""
        return self._token_bytes[token_id] or self._prompts.token_name(token_id).encode()

    def flush_cache(self) -> None:
        self._prompts.image_cache.clear()
        super().flush_cache()

    def close(self) -> None:
        super().close()
        self._grammars.close()

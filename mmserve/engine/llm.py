"""The offline Python API: the same engine as the server's, without HTTP."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, Self

from mmserve.config import EngineOptions
from mmserve.engine.client import ProcessClient
from mmserve.engine.frontend import Frontend
from mmserve.inputs.local_media import load_media, name_files_in_errors
from mmserve.outputs.reply import ReplyParser
from mmserve.request import (
    Delta,
    Event,
    Failure,
    PromptLogprobs,
    ReplyFinishReason,
    ReplyPiece,
    Request,
    Token,
    Usage,
)
from mmserve.request_errors import EngineError, RequestError, excerpt
from mmserve.sampling_params import SamplingParams

Messages = list[dict[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None  # A list has a name, or None, for each prompt.


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON text


@dataclass
class Completion:
    index: int
    text: str = ""  # For a chat, this excludes the reasoning and the tool calls.
    tokens: list[Token] = field(default_factory=list)
    finish_reason: ReplyFinishReason | None = None
    usage: Usage | None = None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the request's stop string or token id that ended it

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[Completion]  # one for each of the n choices
    # As in vLLM: None for the first token, and then each token and its alternatives, by id.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


class LLM:
    """Starts the engine in a process of its own. The options are the server's flags.

    Any number of threads may call it at once; their requests are batched together.
    """

    def __init__(self, model: str, **options: Any) -> None:
        if "tp" in options:
            options["tensor_parallel_size"] = options.pop("tp")
        engine_options = EngineOptions(str(model), **options)
        self._frontend = Frontend(engine_options, ProcessClient())
        self._close = weakref.finalize(self, self._frontend.close)

    def chat(
        self,
        messages: Messages | list[Messages],
        sampling_params: Params = None,
        *,
        adapter: Adapters = None,
        **prompt_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them, in OpenAI's or Qwen's format.

        `prompt_options` are tools, tool_choice, parallel_tool_calls, mm_processor_kwargs,
        media_io_kwargs, video_config, chat_template_kwargs, add_generation_prompt,
        continue_final_message, continue_token_ids, reasoning_effort and cache_salt. If one
        conversation is invalid, the error names it and none is run.
        """
        is_batch = _is_list(messages) and messages and _is_list(messages[0])
        prepare = partial(self._prepare_chat, **prompt_options)
        batch = list(messages) if is_batch else [messages]
        names = self._adapter_names(adapter, len(batch))
        return self._collect(_prepare_all(prepare, "conversation", batch, sampling_params, names))

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        **prompt_options: Any,
    ) -> Iterator[Delta]:
        """Yield one conversation's raw text as it comes. Closing the iterator ends the request."""
        params = sampling_params or SamplingParams()
        (name,) = self._adapter_names(adapter, 1)
        request = self._prepare_chat(messages, params, **prompt_options)
        return self._stream([replace(request, adapter=name)])

    def generate(
        self,
        prompts: str | list[int] | list[str] | list[list[int]],
        sampling_params: Params = None,
        *,
        adapter: Adapters = None,
        **prompt_options: Any,
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them, each text or token ids, with no chat template.

        `prompt_options` are add_special_tokens and cache_salt.
        """
        is_batch = _is_list(prompts) and not (prompts and isinstance(prompts[0], int))
        prepare = partial(self._prepare_text, **prompt_options)
        batch = list(prompts) if is_batch else [prompts]
        names = self._adapter_names(adapter, len(batch))
        return self._collect(_prepare_all(prepare, "prompt", batch, sampling_params, names))

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Load a PEFT adapter from a folder or the hub. `load_inplace` lets it replace another."""
        self._frontend.admin.load_adapter(name, os.fspath(path), load_inplace)

    def unload_adapter(self, name: str) -> None:
        self._frontend.admin.unload_adapter(name)

    def pause(self, mode: str = "wait") -> None:
        """Wait for the answers that have started, or "abort" them. Others wait for `resume`."""
        self._frontend.admin.pause(mode)

    def reload_weights(self, path: str | os.PathLike[str]) -> int:
        """Serve another checkpoint of the same model, and return the number of reloads so far.

        Answers that have started finish first. After a ConfigError, the old weights still serve.
        """
        return self._frontend.admin.reload_weights(os.fspath(path))

    def resume(self) -> None:
        self._frontend.admin.resume()

    def flush_cache(self) -> None:
        self._frontend.flush_cache().result()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _adapter_names(self, adapter: Any, count: int) -> list[str]:
        """One for each prompt, which is empty for the base model."""
        names = list(adapter) if _is_list(adapter) else [adapter] * count
        if len(names) != count:
            raise RequestError(f"{len(names)} adapters were given for {count} prompts", "adapter")
        loaded = self._frontend.admin.adapters
        for name in names:
            if name is not None and not (isinstance(name, str) and name in loaded):
                raise RequestError(f"no adapter named {excerpt(name)} is loaded", "adapter")
        return [name or "" for name in names]

    def _prepare_chat(self, messages: Messages, params: SamplingParams, **options: Any) -> Request:
        conversation = self._frontend.parse_chat(messages, "qwen")
        with name_files_in_errors(conversation):
            return self._frontend.prepare_chat(load_media(conversation), params, **options)

    def _prepare_text(self, prompt: Any, params: SamplingParams, **options: Any) -> Request:
        if not (isinstance(prompt, str) or _is_list(prompt)):
            raise RequestError(
                f"a prompt must be a string or a list of token ids, not {excerpt(prompt)}", "prompt"
            )
        return self._frontend.prepare_text(prompt, params, **options)

    def _collect(self, requests: list[Request]) -> list[RequestOutput]:
        results = {
            r.id: RequestOutput([*r.prompt.token_ids], [Completion(i) for i in range(r.params.n)])
            for r in requests
        }
        parsers = {(r.id, i): ReplyParser(r) for r in requests for i in range(r.params.n)}
        decode = cache(lambda token_id: self._frontend.detokenize([token_id]))
        for delta in self._stream(requests):
            result = results[delta.request_id]
            if scores := delta.prompt_logprobs:
                result.prompt_logprobs = [None, *_entries(result.prompt_token_ids, scores, decode)]
            completion = result.outputs[delta.index]
            _extend(completion, parsers[delta.request_id, delta.index].feed(delta))
            completion.tokens += delta.tokens
            completion.usage, completion.stop_reason = delta.usage, delta.stop_reason
        return list(results.values())

    def _stream(self, requests: list[Request]) -> Iterator[Delta]:
        events: SimpleQueue[Event] = SimpleQueue()
        open_choices = sum(request.params.n for request in requests)
        try:
            # A call's prompts start in order, and a batch has room for only a few adapters.
            for request in sorted(requests, key=attrgetter("adapter")):
                self._frontend.engine.submit(
                    [replace(request, client_id=requests[0].id)], events.put
                )
            while open_choices:
                event = events.get()
                if isinstance(event, Failure):
                    raise EngineError(event.message)
                if event.finish_reason == "abort":
                    raise event.error
                open_choices -= event.finish_reason is not None
                yield event
        finally:
            for request in requests:
                self._frontend.engine.abort(request.id)


def _extend(completion: Completion, piece: ReplyPiece) -> None:
    completion.text += piece.content
    completion.reasoning_content += piece.reasoning_content
    completion.finish_reason = piece.finish_reason
    for call in piece.tool_calls:
        if call.id and call.name:
            completion.tool_calls.append(ToolCall(call.id, call.name))
        completion.tool_calls[call.index].arguments += call.arguments


def _entries(
    token_ids: list[int], scores: PromptLogprobs, decode: Callable[[int], str]
) -> Iterator[dict[int, Logprob]]:
    for entry in scores.ranked(token_ids):
        yield {i: Logprob(logprob, rank, decode(i)) for i, (logprob, rank) in entry.items()}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _prepare_all(
    prepare: Callable[[Any, SamplingParams], Request],
    noun: str,
    prompts: list[Any],
    params: Params,
    adapters: list[str],
) -> list[Request]:
    """One request for each prompt. In a batch, an error says which prompt it is about."""
    if not isinstance(params, Sequence):
        params = [params or SamplingParams()] * len(prompts)
    if len(params) != len(prompts):
        raise RequestError(
            f"{len(params)} sampling params were given for {len(prompts)} prompts",
            "sampling_params",
        )
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        try:
            if not isinstance(own, SamplingParams):
                problem = f"sampling_params must be SamplingParams, not {excerpt(own)}"
                raise RequestError(problem, "sampling_params")
            requests.append(replace(prepare(prompt, own), adapter=adapters[index]))
        except RequestError as error:
            if len(prompts) == 1:
                raise
            place = f"{noun} {index + 1} of {len(prompts)} (index {index})"
            raise RequestError(f"{place}: {error}", error.param, error.code) from error
    return requests

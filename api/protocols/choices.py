"""What chat and text completions share: choices, chunks, usage and the scores of a prompt."""

import codecs
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from pydantic import BaseModel, ConfigDict

from mmserve.engine.frontend import Frontend
from mmserve.request import Delta, PromptLogprobs, Request, Token

from ..errors import ApiError
from ..json_text import Json, json_fragments, to_json
from ..schemas import GenerationBody, Integer
from .answer import Answer
from .collected import CollectedChoice

_DONE = "data: [DONE]\n\n"


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_tokens: bool | None = None


class ChoicesBody(GenerationBody):
    n: Integer | None = None
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Integer | None = None
    return_token_ids: bool = False


class ChoicesAnswer(Answer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, requests: Sequence[Request], frontend: Frontend, body: ChoicesBody) -> None:
        """It keeps only the body's small fields, since the rest may hold images."""
        super().__init__(requests, frontend, body.stream)
        self._id = self.id_prefix + requests[0].id
        self._options, self._returns_ids = body.stream_options, body.return_token_ids
        self._num_prompt_alternatives = body.prompt_logprobs
        self._token_bytes = frontend.token_bytes
        self._wants_logprobs, self._n = requests[0].params.wants_logprobs, requests[0].params.n
        self._prompt_ids = [request.prompt.token_ids for request in requests]
        self._prompt_logprobs: dict[int, PromptLogprobs] = {}  # By the prompt's number.
        self._begun: set[int] = set()
        self._collected: dict[int, CollectedChoice] = defaultdict(CollectedChoice)
        self._text_decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(utf8_decoder)

    @cached_property
    def _head(self) -> Json:
        return {
            "id": self._id,
            "object": self.chunk_object if self.is_stream else self.whole_object,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._fingerprint(),
        }

    def collect(self, index: int, delta: Delta) -> None:
        self._note(index, delta)
        self._collected[index].add(delta, self._wants_logprobs or self._returns_ids)

    def whole(self) -> Json:
        choices = (self._whole_choice(index) for index in sorted(self._collected))
        return {**self._head, "choices": choices, "usage": self.usage(), **self._top_fields()}

    def _whole_choice(self, index: int) -> Json:
        collected = self._collected.pop(index)
        assert collected.last
        return self._choice(index, replace(collected.last, text=collected.text), collected, True)

    def stream(self, index: int, delta: Delta) -> Iterable[str]:
        chunk = self.chunk(index, delta)
        if isinstance(chunk["choices"], list):
            return (_event(chunk),)
        return chain(("data: ",), json_fragments(chunk), ("\n\n",))

    def chunk(self, index: int, delta: Delta) -> Json:
        self._note(index, delta)
        is_first = index not in self._begun
        choice = self._choice(index, delta, delta.tokens, is_first)
        if self._options.include_tokens:
            choice["tokens"] = self._token_texts(index, delta)
        chunk = {**self._head, "choices": [choice]}
        if is_first:
            chunk |= {} if self._begun else self._top_fields()
            self._begun.add(index)
            if self._prompt_logprobs:  # They make the chunk large, so it is written in pieces.
                chunk["choices"] = (one for one in [choice])
        if self._options.continuous_usage_stats:
            # The cached count is known only once a choice ends.
            chunk["usage"] = self.usage(with_details=False)
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def end_stream(self) -> Iterator[str]:
        if self._options.include_usage:
            yield _event({**self._head, "choices": [], "usage": self.usage()})
        yield _DONE

    def fail_stream(self, error: ApiError) -> Iterable[str]:
        return _event(error.to_json()), _DONE

    def usage(self, *, with_details: bool = True) -> Json:
        counts = self._counts
        usage: Json = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
        }
        if with_details:
            usage["prompt_tokens_details"] = {"cached_tokens": counts.cached}
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": counts.accepted_drafts,
                "rejected_prediction_tokens": counts.rejected_drafts,
            }
            # SGLang's name. Scripts divide completion_tokens by it to get tokens per step.
            usage["completion_tokens_wo_jump_forward"] = counts.steps
        return usage

    def _note(self, index: int, delta: Delta) -> None:
        self._counts.add(delta)
        if delta.prompt_logprobs:
            self._prompt_logprobs[index // self._n] = delta.prompt_logprobs
        self._fingerprint()

    def _choice(self, index: int, delta: Delta, tokens: Iterable[Token], is_first: bool) -> Json:
        logprobs = self._logprobs(index, tokens, is_first) if self._wants_logprobs else None
        choice = {"index": index, **self._content(index, delta, is_first), "logprobs": logprobs}
        if self._returns_ids:
            choice["token_ids"] = (token.id for token in tokens)
        return choice

    def _token_texts(self, index: int, delta: Delta) -> list[Json]:
        """A character that is split across tokens goes to the last of them."""
        decode = self._text_decoders[index].decode
        last = len(delta.tokens) if delta.finish_reason else 0
        return [
            {"text": decode(token.data, final=count == last), "drafted": token.drafted}
            for count, token in enumerate(delta.tokens, 1)
        ]

    def _prompt_fields(self, prompt: int) -> Json:
        """What `return_token_ids` and `prompt_logprobs` ask for, in vLLM's shapes."""
        fields: Json = {}
        if self._returns_ids:
            fields["prompt_token_ids"] = self._prompt_ids[prompt]
        if self._num_prompt_alternatives is not None:
            fields["prompt_logprobs"] = self._ranked(prompt, self._num_prompt_alternatives)
        return fields

    def _ranked(self, prompt: int, num_alternatives: int) -> Iterator[Json | None]:
        scores, prompt_ids = self._prompt_logprobs[prompt], self._prompt_ids[prompt]
        yield None
        for entry in scores.ranked(prompt_ids, num_alternatives):
            yield {
                str(i): {"logprob": logprob, "rank": rank, "decoded_token": self._spell(i)}
                for i, (logprob, rank) in entry.items()
            }

    def _spell(self, token_id: int) -> str:
        return token_text(self._token_bytes(token_id))

    def _top_fields(self) -> Json:
        """Further fields of the whole answer, or of its first chunk."""
        return {}

    @abstractmethod
    def _content(self, index: int, delta: Delta, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Iterable[Token], is_first: bool) -> Json: ...


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


def token_text(data: bytes) -> str:
    """Part of a character shows as `\\xe2`, as at OpenAI, and not as U+FFFD."""
    return data.decode(errors="backslashreplace")


def _event(payload: Json) -> str:
    return f"data: {to_json(payload)}\n\n"

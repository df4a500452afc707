"""OpenAI's text completions."""

import codecs
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from mmserve.engine.frontend import Frontend
from mmserve.request import Delta, Request, Token
from mmserve.sampling_params import SamplingParams

from ..json_text import Json
from .choices import ChoicesAnswer, ChoicesBody, token_text, utf8_decoder

DEFAULT_MAX_TOKENS = 16  # OpenAI's

_Prompt = str | Annotated[list[int], Field(min_length=1)]


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token_id) is int for token_id in value)
    return isinstance(value, str)


def _to_prompt_list(value: Any) -> list[str | list[int]]:
    prompts = [value] if _is_prompt(value) else value
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[_Prompt], PlainValidator(_to_prompt_list, _Prompt | list[_Prompt])]
    logprobs: Annotated[int, Field(ge=0)] | None = None
    add_special_tokens: bool = True
    echo: bool = False

    def sampling_params(self) -> SamplingParams:
        limits = self.max_tokens, self.max_new_tokens, self.max_completion_tokens
        prompt_logprobs = self.prompt_logprobs
        # The engine takes a request for no tokens only to score it.
        if self.echo and (self.logprobs is not None or 0 in limits):
            prompt_logprobs = prompt_logprobs or 0
            if prompt_logprobs >= 0:
                prompt_logprobs = max(prompt_logprobs, self.logprobs or 0)
        return self._sampling_params(
            n=self.n,
            max_tokens=None if set(limits) != {None} else DEFAULT_MAX_TOKENS,
            logprobs=self.logprobs is not None,
            top_logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )


class CompletionAnswer(ChoicesAnswer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, requests: Sequence[Request], frontend: Frontend, body: CompletionBody
    ) -> None:
        """With `echo` it decodes the prompts, which is too slow for the event loop."""
        super().__init__(requests, frontend, body)
        self._num_alternatives = body.logprobs or 0
        self._echoes = [
            prompt if isinstance(prompt, str) else frontend.detokenize(prompt)
            for prompt in (body.prompt if body.echo else ())
        ]
        self._num_characters: Counter[int] = Counter()
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(utf8_decoder)

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        content: Json = {"text": delta.text, "finish_reason": delta.finish_reason}
        if is_first:
            content |= self._prompt_fields(index // self._n)
            if self._echoes:
                content["text"] = self._echoes[index // self._n] + delta.text
        return content

    def _logprobs(self, index: int, tokens: Iterable[Token], is_first: bool) -> Json:
        echoed = index // self._n if is_first and self._echoes else None

        def shown() -> Iterator[Token]:
            if echoed is not None:
                ids = self._prompt_ids[echoed]
                scored = self._prompt_logprobs[echoed].tokens(ids, self._num_alternatives)
                for token in chain([Token(ids[0])], scored):
                    yield token.with_data(self._token_bytes(token.id))
            yield from tokens

        return {
            "tokens": (token_text(token.data) for token in shown()),
            "token_logprobs": (token.logprob for token in shown()),
            "top_logprobs": (self._top_logprobs(token) for token in shown()),
            "text_offset": self._offsets(index, echoed, tokens),
        }

    def _top_logprobs(self, token: Token) -> Json | None:
        """The token itself is always included, as in OpenAI's API."""
        if token.logprob is None:
            return None
        top: Json = {}
        for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            top.setdefault(self._spell(token_id), logprob)
        return top

    def _offsets(self, index: int, echoed: int | None, tokens: Iterable[Token]) -> Iterator[int]:
        """The offset of the character that each token starts in."""
        if echoed is not None:
            text, decode, offset = self._echoes[echoed], utf8_decoder().decode, 0
            for token_id in self._prompt_ids[echoed]:
                yield min(offset, len(text))
                piece = decode(self._token_bytes(token_id))
                # A BOS that the tokenizer added is not in the text.
                offset += len(piece) if offset or text.startswith(piece) else 0
            self._num_characters[index] = len(text)
        for token in tokens:
            yield self._num_characters[index]
            self._num_characters[index] += len(self._decoders[index].decode(token.data))

"""Turns the engine's deltas into OpenAI's response objects.

They are plain dicts and not pydantic models, because this runs for each token. A list that can be
long is a generator, so that it can be serialised in pieces.
"""

import codecs
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mmserve.engine.frontend import Frontend
from mmserve.outputs.reply import ReplyParser
from mmserve.request import Delta, ReplyPiece, Request, Token, ToolCallPiece

from .collected import CollectedChoice

Json = dict[str, Any]

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class AnswerFormat(ABC):
    """Writes one answer, chunk by chunk or whole, and counts its usage along the way."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, requests: Sequence[Request], frontend: Frontend) -> None:
        self._head = {
            "id": self.id_prefix + requests[0].id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": requests[0].adapter or frontend.model_name,
        }
        self._token_bytes = frontend.token_bytes
        self._wants_logprobs = requests[0].params.wants_logprobs
        self._prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._steps = self._accepted_drafts = self._rejected_drafts = 0
        self._collected: dict[int, CollectedChoice] = defaultdict(CollectedChoice)
        self._text_decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: _Utf8Decoder("replace")
        )

    def chunk(self, index: int, delta: Delta, with_tokens: bool) -> Json:
        self._count(delta)
        choice = self._choice(index, delta.tokens, self._chunk_content(index, delta))
        if with_tokens:
            choice["tokens"] = self._token_texts(index, delta)
        return {**self._head, "choices": [choice]}

    def _token_texts(self, index: int, delta: Delta) -> list[Json]:
        """A character that is split across tokens goes to the last of them."""
        decode = self._text_decoders[index].decode
        last = len(delta.tokens) if delta.finish_reason else 0
        return [
            {"text": decode(token.data, final=count == last), "drafted": token.drafted}
            for count, token in enumerate(delta.tokens, 1)
        ]

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self.usage()}

    def collect(self, index: int, delta: Delta) -> None:
        self._count(delta)
        self._collected[index].add(delta, self._wants_logprobs)

    def whole(self) -> Json:
        """Returns the non-streaming response for the deltas given to `collect`."""
        choices = (self._whole_choice(index) for index in sorted(self._collected))
        head = self._head | {"object": self.whole_object}
        return {**head, "choices": choices, "usage": self.usage()}

    def _whole_choice(self, index: int) -> Json:
        collected = self._collected.pop(index)
        assert collected.last
        joined = replace(collected.last, text=collected.text)
        return self._choice(index, collected, self._whole_content(index, joined))

    def usage(self, *, with_details: bool = True) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if with_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": self._accepted_drafts,
                "rejected_prediction_tokens": self._rejected_drafts,
            }
            # SGLang's name. Scripts divide completion_tokens by it to get tokens per step.
            usage["completion_tokens_wo_jump_forward"] = self._steps
        return usage

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        if delta.usage:
            self._steps += delta.usage.steps
            self._accepted_drafts += delta.usage.accepted_draft_tokens
            self._rejected_drafts += delta.usage.rejected_draft_tokens
            if delta.index == 0:  # A prompt counts once, however many choices share it.
                self._cached_tokens += delta.usage.cached_tokens

    def _choice(self, index: int, tokens: Iterable[Token], content: Json) -> Json:
        logprobs = self._logprobs(index, tokens) if self._wants_logprobs else None
        return {"index": index, **content, "logprobs": logprobs}

    @abstractmethod
    def _chunk_content(self, index: int, delta: Delta) -> Json: ...

    @abstractmethod
    def _whole_content(self, index: int, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Iterable[Token]) -> Json: ...


class ChatFormat(AnswerFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, requests: Sequence[Request], frontend: Frontend) -> None:
        super().__init__(requests, frontend)
        self._begun_choices: set[int] = set()
        (request,) = requests
        self._parsers = [ReplyParser(request) for _ in range(request.params.n)]

    def _chunk_content(self, index: int, delta: Delta) -> Json:
        piece = self._parsers[index].feed(delta)
        message = _message(piece)
        if piece.tool_calls:
            message["tool_calls"] = [{"index": c.index, **_call(c)} for c in piece.tool_calls]
        # The role comes with the first token: benchmarks time the first chunk, whatever it holds.
        if index not in self._begun_choices:
            self._begun_choices.add(index)
            message = {"role": "assistant", **message}
        return {"delta": message, "finish_reason": piece.finish_reason}

    def _whole_content(self, index: int, delta: Delta) -> Json:
        piece = self._parsers[index].feed(delta)
        message = {"role": "assistant", **_message(piece)}
        if piece.tool_calls:
            message["content"] = piece.content or None
            message["tool_calls"] = [_call(call) for call in piece.tool_calls]
        return {"message": message, "finish_reason": piece.finish_reason}

    def _logprobs(self, index: int, tokens: Iterable[Token]) -> Json:
        return {"content": (self._token_logprobs(token) for token in tokens)}

    def _token_logprobs(self, token: Token) -> Json:
        top = [_entry(self._token_bytes(i), logprob) for i, logprob in token.top_logprobs]
        return _entry(token.data, token.logprob) | {"top_logprobs": top}


class CompletionFormat(AnswerFormat):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, requests: Sequence[Request], frontend: Frontend) -> None:
        super().__init__(requests, frontend)
        self._num_characters: Counter[int] = Counter()
        self._decoders: defaultdict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: _Utf8Decoder("replace")
        )

    def _chunk_content(self, index: int, delta: Delta) -> Json:
        return {"text": delta.text, "finish_reason": delta.finish_reason}

    _whole_content = _chunk_content

    def _logprobs(self, index: int, tokens: Iterable[Token]) -> Json:
        return {
            "tokens": (_decode_token(token.data) for token in tokens),
            "token_logprobs": (token.logprob for token in tokens),
            "top_logprobs": (self._top_logprobs(token) for token in tokens),
            "text_offset": (self._advance_offset(index, token.data) for token in tokens),
        }

    def _top_logprobs(self, token: Token) -> Json:
        """The sampled token is always included, as in OpenAI's API."""
        top: Json = {}
        for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            top.setdefault(_decode_token(self._token_bytes(token_id)), logprob)
        return top

    def _advance_offset(self, index: int, data: bytes) -> int:
        """Moves past a token, and returns the offset of the character that it starts in."""
        offset = self._num_characters[index]
        self._num_characters[index] += len(self._decoders[index].decode(data))
        return offset


def _message(piece: ReplyPiece) -> Json:
    if piece.reasoning_content:
        return {"content": piece.content, "reasoning_content": piece.reasoning_content}
    return {"content": piece.content}


def _call(piece: ToolCallPiece) -> Json:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}


def _entry(data: bytes, logprob: float | None) -> Json:
    return {"token": _decode_token(data), "logprob": logprob, "bytes": list(data)}


def _decode_token(data: bytes) -> str:
    """Part of a character shows as `\\xe2`, as at OpenAI, and not as U+FFFD."""
    return data.decode(errors="backslashreplace")

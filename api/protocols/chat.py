"""OpenAI's chat completions."""

from collections.abc import Iterable

from mmserve.engine.frontend import Frontend
from mmserve.outputs.reply import ReplyParser
from mmserve.request import Delta, Request, Token, ToolCallPiece
from mmserve.sampling_params import SamplingParams

from ..json_text import Json
from ..schemas import Integer, Messages, PromptFields
from .choices import ChoicesAnswer, ChoicesBody, token_text


class ChatBody(ChoicesBody, PromptFields):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Integer = 0

    def sampling_params(self) -> SamplingParams:
        return self._sampling_params(
            n=self.n,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Request, frontend: Frontend, body: ChoicesBody) -> None:
        super().__init__([request], frontend, body)
        self._parsers = [ReplyParser(request) for _ in range(request.params.n)]

    def _top_fields(self) -> Json:
        return self._prompt_fields(0)

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        piece = self._parsers[index].feed(delta)
        # The role comes with the first token: benchmarks time the first chunk, whatever it holds.
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = piece.content
        if piece.reasoning_content:
            message["reasoning_content"] = piece.reasoning_content
        if piece.tool_calls and self.is_stream:
            message["tool_calls"] = [{"index": c.index, **_call(c)} for c in piece.tool_calls]
        elif piece.tool_calls:
            message["content"] = piece.content or None
            message["tool_calls"] = [_call(call) for call in piece.tool_calls]
        key = "delta" if self.is_stream else "message"
        return {key: message, "finish_reason": piece.finish_reason}

    def _logprobs(self, index: int, tokens: Iterable[Token], is_first: bool) -> Json:
        return {"content": (self._token_logprobs(token) for token in tokens)}

    def _token_logprobs(self, token: Token) -> Json:
        top = [_entry(self._token_bytes(i), logprob) for i, logprob in token.top_logprobs]
        return _entry(token.data, token.logprob) | {"top_logprobs": top}


def _call(piece: ToolCallPiece) -> Json:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}


def _entry(data: bytes, logprob: float | None) -> Json:
    return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

"""The answers and errors of Anthropic's messages."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from ..errors import ApiError
from ..json_text import Json
from .blocks import Block, BlockAnswer

PATH = "/v1/messages"

_SIGNATURE = "unsigned"  # Some clients leave a block with an empty one out of the next turn.
# Claude Code reads this wording, and then asks for fewer tokens.
_NO_ROOM = "input length and `max_tokens` exceed context limit: {1} + {2} > {0}"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessageAnswer(BlockAnswer):
    def whole(self) -> Json:
        content = (_content_block(block) for block in self._blocks)
        return self._message() | {"content": content, **self._stop()}

    def end_stream(self) -> Iterator[str]:
        yield self._event({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        yield self._event({"type": "message_stop"})

    def fail_stream(self, error: ApiError) -> Iterator[str]:
        yield self._event(error_json(error))

    def _started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _block_started(self, block: Block) -> Iterator[Json]:
        empty = _content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _block_grew(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        delta = {"type": kind, name: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _block_ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "system_fingerprint": self._fingerprint(),
        }

    def _stop(self) -> Json:
        if self._finish_reason == "stop" and isinstance(self._stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_reason}
        return {"stop_reason": _STOP_REASONS[str(self._finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        """Unlike OpenAI's, its input tokens leave out the cached ones."""
        counts = self._counts
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _content_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> object:
    """A call that was cut short keeps its whole values, as in the SDK's reading of a stream."""
    with suppress(ValueError, RecursionError):
        return json.loads(call.text, parse_float=_finite)
    with suppress(ValueError):
        return from_json(call.text, allow_partial=True)
    return {}


def _finite(digits: str) -> float:
    """1e999 would be written back as Infinity, which is not JSON."""
    return max(-sys.float_info.max, min(float(digits), sys.float_info.max))


def error_json(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded" and error.param == "max_tokens":
        message = _NO_ROOM.format(*re.findall(r"\d+", message))
    elif error.code == "context_length_exceeded":  # Agents match these words to trim their history.
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}

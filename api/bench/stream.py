"""Reads a chat completion's event stream, once it has ended, into text, counts and times."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_TEXT_FIELDS = ("reasoning", "reasoning_content", "content")


@dataclass
class Answer:
    """Times are readings of `time.perf_counter`."""

    sent: float
    ended: float
    error: str | None = None
    text: str = ""
    token_times: list[float] = field(default_factory=list)  # of each chunk that held tokens
    # These are None where the server does not say.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    steps: int | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.token_times) if self.completion_tokens is None else self.completion_tokens


def read_stream(sent: float, pieces: list[tuple[float, bytes]]) -> Answer:
    """`pieces` are the bytes as they arrived, each with its time."""
    answer, finished = Answer(sent, ended=sent), False
    try:
        for now, chunk in _events(pieces):
            answer.ended = now
            if chunk.get("error"):
                answer.error = error_message(json.dumps(chunk))
                return answer
            for choice in chunk.get("choices") or ():
                _read_choice(answer, choice, now)
                finished |= bool(choice.get("finish_reason"))
            if usage := chunk.get("usage"):
                _read_usage(answer, usage)
    except (AttributeError, TypeError, ValueError) as error:
        answer.error = f"not a stream of chat chunks: {error}"
    else:
        answer.error = None if finished else "the stream ended with no finish_reason"
    return answer


def error_message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (LookupError, TypeError, ValueError):
        return body


def _events(pieces: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    rest = b""
    for now, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data" and value.strip() not in (b"", b"[DONE]"):
                yield now, json.loads(value)


def _read_choice(answer: Answer, choice: dict[str, Any], now: float) -> None:
    delta = choice.get("delta") or {}
    text = "".join(delta.get(name) or "" for name in _TEXT_FIELDS)
    for call in delta.get("tool_calls") or ():
        text += "".join(call.get("function", {}).get(key) or "" for key in ("name", "arguments"))
    answer.text += text
    # An empty chunk counts, since a token can have no text. The exceptions are the role, which some
    # servers send before they start work, and a finish reason in a chunk of its own.
    is_extra = answer.token_times if choice.get("finish_reason") else delta.get("role")
    if text or not is_extra:
        answer.token_times.append(now)


def _read_usage(answer: Answer, usage: dict[str, Any]) -> None:
    def count(fields: dict[str, Any], name: str) -> int | None:
        return None if fields.get(name) is None else int(fields[name])

    answer.prompt_tokens = count(usage, "prompt_tokens")
    answer.completion_tokens = count(usage, "completion_tokens")
    answer.cached_tokens = count(usage.get("prompt_tokens_details") or {}, "cached_tokens")
    answer.steps = count(usage, "completion_tokens_wo_jump_forward")

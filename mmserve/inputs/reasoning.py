"""Handles the <think> block of the message that the model is about to write or continue."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmserve.inputs.conversation import Message, media_in, texts_in
from mmserve.inputs.tokenizer import MARK
from mmserve.reply_format import Thinking
from mmserve.request_errors import RequestError, excerpt

OPENING, CLOSING = "<think>", "</think>"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_EMPTY_THOUGHT = re.compile(rf"{MARK}?{OPENING}\s*({MARK}?{CLOSING}\s*)?\Z")
_TAIL = 64  # More characters than any template writes around a <think> block.


def with_effort(
    variables: Mapping[str, Any], effort: str | None, accepted: Mapping[bool, Sequence[str]]
) -> Mapping[str, Any]:
    """Adds the template variables for `effort`. The request's own variables take precedence.

    `accepted` has the levels that the template takes, with thinking on and off.
    """
    if effort is None:
        return variables
    if effort not in EFFORTS:
        problem = f"must be one of {', '.join(EFFORTS)}, not {excerpt(effort)}"
        raise RequestError(f"reasoning_effort {problem}", "reasoning_effort")
    thinks = variables.get("enable_thinking", effort != "none")
    level = _nearest(effort, accepted[bool(thinks)])
    return {"reasoning_effort": level, "enable_thinking": thinks, **variables}


def _nearest(effort: str, levels: Sequence[str]) -> str:
    """A tie goes to the higher level. A request to think is never turned into "none"."""
    candidates = [level for level in reversed(levels) if level != "none" or effort == "none"]
    rank = EFFORTS.index(effort)
    return min(candidates, key=lambda level: abs(EFFORTS.index(level) - rank), default=effort)


def thinking_after(ending: str) -> Thinking:
    """Reads the end of a prompt, where the template may have opened or closed the block."""
    if ending.rstrip().endswith(CLOSING):
        return "never"
    return "open" if ending.rstrip().endswith(OPENING) else "optional"


def empty_thought(prompt: str) -> str:
    """Returns the text that turns thinking off, for a template without `enable_thinking`."""
    closing = f"\n{CLOSING}\n\n"
    endings = {"never": "", "open": closing, "optional": f"{OPENING}\n{closing}"}
    return endings[thinking_after(prompt[-_TAIL:])]


def thinking_within(message: Message) -> Thinking | None:
    """The state at the end of a continued message. If that is empty, the prompt's end decides."""
    turn = _as_written(message).lstrip()
    if message.role == "assistant" and turn.startswith(OPENING) and CLOSING not in turn:
        return "open"
    return "never" if turn else None


def thinking_continued(before: Thinking, text: str) -> Thinking:
    """The state once the model's answer has begun with `text`."""
    if before == "never" or CLOSING in text:
        return "never"
    if before == "open" or text.lstrip().startswith(OPENING):
        return "open"
    return "never" if text.strip() else "optional"


def render_continued(
    messages: list[Message], render: Callable[[list[Message]], str], mark: Callable[[str], str]
) -> str:
    """Renders so as to keep the final message's reasoning, which templates close or drop."""
    prompt, final = render(messages), messages[-1]
    if final.role != "assistant" or media_in(final.content):
        return prompt
    turn = _as_written(final)
    if thinking_within(final) != "open":
        thought, closing, _ = turn.partition(CLOSING)
        if not closing or thought.replace(OPENING, "").strip() in prompt[-len(turn) - _TAIL :]:
            return prompt
    header = render([*messages[:-1], Message("assistant")])
    header = header[:-_TAIL] + _EMPTY_THOUGHT.sub("", header[-_TAIL:])
    turn = turn if OPENING in turn else f"{OPENING}\n{turn}"
    return header + turn.replace(OPENING, mark(OPENING)).replace(CLOSING, mark(CLOSING))


def _as_written(message: Message) -> str:
    text = "".join(texts_in(message.content))
    reasoning = message.reasoning
    return f"{OPENING}\n{reasoning}\n{CLOSING}\n\n{text}" if reasoning else text

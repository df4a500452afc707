"""The <think> part of the turn that the model is about to write or to continue."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mmserve.inputs.messages import Message, count_images, texts
from mmserve.inputs.tokenizer import MARK
from mmserve.request import RequestError, Thinking, excerpt

OPENING, CLOSING = "<think>", "</think>"

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EMPTY_THOUGHT = re.compile(rf"{MARK}?{OPENING}\s*({MARK}?{CLOSING}\s*)?\Z")
_TAIL = 64  # characters: more than a template writes around a thought


def with_effort(variables: Mapping[str, Any], effort: str | None) -> Mapping[str, Any]:
    """The template's variables. Those that the request sets itself win."""
    if effort is None:
        return variables
    if effort not in _EFFORTS:
        problem = f"must be one of {', '.join(_EFFORTS)}, not {excerpt(effort)}"
        raise RequestError(f"reasoning_effort {problem}", "reasoning_effort")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}


def thinking_after(ending: str) -> Thinking:
    """A reasoning model's template may open the <think> part itself, or close it at once."""
    if ending.rstrip().endswith(CLOSING):
        return "never"
    return "open" if ending.rstrip().endswith(OPENING) else "optional"


def empty_thought(prompt: str) -> str:
    """What to append to turn thinking off, where the template has no switch for that."""
    closing = f"\n{CLOSING}\n\n"
    endings = {"never": "", "open": closing, "optional": f"{OPENING}\n{closing}"}
    return endings[thinking_after(prompt[-_TAIL:])]


def thinking_within(message: Message) -> Thinking | None:
    """For a message that is continued. None if it is empty, and the template's ending decides."""
    turn = _as_written(message).lstrip()
    if message["role"] == "assistant" and turn.startswith(OPENING) and CLOSING not in turn:
        return "open"
    return "never" if turn else None


def render_continued(
    messages: list[Message], render: Callable[[list[Message]], str], mark: Callable[[str], str]
) -> str:
    """Keeps the final message's thought, which templates close, or drop as they do earlier ones."""
    prompt, final = render(messages), messages[-1]
    if final["role"] != "assistant" or count_images(final["content"]):
        return prompt
    turn = _as_written(final)
    if thinking_within(final) != "open":
        thought, closing, _ = turn.partition(CLOSING)
        if not closing or thought.replace(OPENING, "").strip() in prompt[-len(turn) - _TAIL :]:
            return prompt
    header = render([*messages[:-1], {"role": "assistant", "content": ""}])
    header = header[:-_TAIL] + _EMPTY_THOUGHT.sub("", header[-_TAIL:])
    turn = turn if OPENING in turn else f"{OPENING}\n{turn}"
    return header + turn.replace(OPENING, mark(OPENING)).replace(CLOSING, mark(CLOSING))


def _as_written(message: Message) -> str:
    text = "".join(texts(message["content"]))
    reasoning = message.get("reasoning_content")
    return f"{OPENING}\n{reasoning}\n{CLOSING}\n\n{text}" if reasoning else text

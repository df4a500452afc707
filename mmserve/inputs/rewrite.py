"""Other ways to say a conversation, for templates that drop or refuse some kinds of message."""

from collections.abc import Callable, Iterable
from itertools import groupby

from mmserve.inputs.messages import (
    RESULT_ROLES,
    Content,
    Message,
    concatenate,
    count_images,
    text_part,
    texts,
)

Rewrite = Callable[[list[Message]], list[Message]]


def merge_leading_system(messages: list[Message]) -> list[Message]:
    count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else messages


def later_system_as_user(messages: list[Message]) -> list[Message]:
    """Each stays in its place, so that the turns before it are still a cached prefix."""
    first_is_system = messages[0]["role"] == "system"
    return messages[:first_is_system] + system_as_user(messages[first_is_system:])


def system_as_user(messages: list[Message]) -> list[Message]:
    """It joins the user's turns beside it, as some templates insist that roles alternate."""
    turns: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        has_system = any(message["role"] == "system" for message in run)
        turns += [_merged(run) | {"role": "user"}] if has_system else run
    return turns


def results_as_tool(messages: list[Message]) -> list[Message]:
    return [m | {"role": "tool"} if m["role"] in RESULT_ROLES else m for m in messages]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Llama's templates show nothing but the call of a message that has one."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def join_text_parts(messages: list[Message]) -> list[Message]:
    def join(content: Content) -> Content:
        return content if isinstance(content, str) else _joined(([p] for p in content), "\n")

    return [message | {"content": join(message["content"])} for message in messages]


def strings_as_parts(messages: list[Message]) -> list[Message]:
    return [
        m | {"content": [text_part(m["content"])]} if isinstance(m["content"], str) else m
        for m in messages
    ]


def _merged(messages: list[Message]) -> Message:
    contents = (message["content"] for message in messages if message["content"])
    merged = messages[0] | {"content": _joined(contents, "\n\n")}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _joined(contents: Iterable[Content], separator: str) -> Content:
    """A string, unless there are images."""
    parts = concatenate(*[item for content in contents for item in (separator, content)][1:])
    return parts if count_images(parts) else "".join(texts(parts))

"""Rewrites of a conversation, for chat templates that drop or refuse some kinds of message."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby

from mmserve.inputs.conversation import (
    TOOL_RESULT_ROLES,
    Content,
    Message,
    as_parts,
    concatenate,
    media_in,
    texts_in,
)

Rewrite = Callable[[list[Message]], list[Message]]


def merge_leading_system(messages: list[Message]) -> list[Message]:
    count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else messages


def later_system_as_user(messages: list[Message]) -> list[Message]:
    """They are not moved to the front, so that earlier messages still hit the prefix cache."""
    first_is_system = messages[0].role == "system"
    return messages[:first_is_system] + system_as_user(messages[first_is_system:])


def system_as_user(messages: list[Message]) -> list[Message]:
    """Each merges with the adjacent user messages, as some templates require alternating roles."""
    result: list[Message] = []
    for _, group in groupby(messages, lambda message: message.role in ("system", "user")):
        run = list(group)
        has_system = any(message.role == "system" for message in run)
        result += [replace(_merged(run), role="user")] if has_system else run
    return result


def results_as_tool(messages: list[Message]) -> list[Message]:
    return [replace(m, role="tool") if m.role in TOOL_RESULT_ROLES else m for m in messages]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Splits a message that has both, because Llama's templates would render only its call."""
    result: list[Message] = []
    for message in messages:
        if message.tool_calls and message.content:
            result += [replace(message, tool_calls=()), message.with_content("")]
        else:
            result.append(message)
    return result


def join_text_parts(messages: list[Message]) -> list[Message]:
    def join(content: Content) -> Content:
        return content if isinstance(content, str) else _joined(((p,) for p in content), "\n")

    return [message.with_content(join(message.content)) for message in messages]


def strings_as_parts(messages: list[Message]) -> list[Message]:
    return [message.with_content(as_parts(message.content)) for message in messages]


def _merged(messages: list[Message]) -> Message:
    content = _joined((message.content for message in messages if message.content), "\n\n")
    calls = tuple(call for message in messages for call in message.tool_calls)
    return replace(messages[0], content=content, tool_calls=calls)


def _joined(contents: Iterable[Content], separator: str) -> Content:
    """The result is a string unless it has media."""
    parts = concatenate(*[item for content in contents for item in (separator, content)][1:])
    return parts if media_in(parts) else "".join(texts_in(parts))

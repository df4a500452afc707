"""Converts between OpenAI-style messages and a Conversation.

Only this and media_parts.py read content parts. They must import no torch or transformers,
because `mmserve bench` uses them.
"""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mmserve.inputs.conversation import (
    TOOL_RESULT_ROLES,
    Content,
    Conversation,
    MediaPart,
    Message,
    OpaquePart,
    Part,
    TextPart,
    ToolCall,
    append_text,
    texts_in,
)
from mmserve.inputs.media_parts import (
    Dialect,
    invalid,
    is_stored_file,
    parse_media,
    part_type,
    to_openai_part,
)
from mmserve.inputs.surrogates import replace_surrogates
from mmserve.request_errors import excerpt

# These are kept even if the chat template's source does not mention them.
STANDARD_MESSAGE_FIELDS = frozenset({"name", "tool_call_id", "reasoning", "thinking"})
STANDARD_CALL_FIELDS = frozenset({"id", "type", "index"})

_ROLES = ("system", "developer", "user", "assistant", *TOOL_RESULT_ROLES)
_KNOWN_FIELDS = STANDARD_MESSAGE_FIELDS.union(
    ("role", "content", "refusal", "tool_calls", "function_call", "reasoning_content")
)
_TEXT_TYPES = ("text", "refusal", "thinking")


class ParseLimits:
    """Hooks that stop a parse early by raising. These never do; LengthCheck overrides them."""

    def check_cancelled(self) -> None:
        """Called between small units of work."""

    def check_num_messages(self, count: int) -> None:
        """Called before any message is read."""

    def check_json_text(self, text: str) -> None:
        """Called before a tool call's arguments are parsed."""

    def add_text(self, text: str) -> None:
        """Called with each text that will reach the prompt."""

    def add_json(self, value: object) -> None:
        """Called with each other value that may reach the prompt."""


@dataclass(frozen=True)
class MessageParser:
    dialect: Dialect = "openai"
    # The non-standard fields to keep on messages and tool calls. None keeps them all.
    extra_fields: Container[str] | None = None
    limits: ParseLimits = field(default_factory=ParseLimits)
    keeps_opaque_parts: bool = False  # Otherwise a part of an unknown type is refused.

    def parse(self, messages: object) -> Conversation:
        if not isinstance(messages, list | tuple) or not messages:
            raise invalid("messages", "must be a list of at least one message")
        self.limits.check_num_messages(len(messages))
        return Conversation(
            tuple(self.parse_message(one, f"messages[{i}]") for i, one in enumerate(messages))
        )

    def parse_message(self, message: object, param: str) -> Message:
        if not isinstance(message, Mapping):
            raise invalid(param, "must be an object")
        try:
            return self._message(message, param)
        except RecursionError:
            raise invalid(param, "is nested too deep") from None

    def _message(self, message: Mapping[str, Any], param: str) -> Message:
        # Null fields are dropped, because templates test whether a field is defined.
        fields = {
            key: value
            for key, value in message.items()
            if value is not None and (key in _KNOWN_FIELDS or self._keeps(key))
        }
        if (role := fields.pop("role", None)) not in _ROLES:
            problem = f"must be one of {', '.join(_ROLES)}, not {excerpt(role)}"
            raise invalid(f"{param}.role", problem)
        for key in ("reasoning_content", "refusal"):
            if not isinstance(fields.get(key, ""), str):
                raise invalid(f"{param}.{key}", "must be a string")
        if "function_call" in fields:
            raise invalid(f"{param}.function_call", "is not supported: send it in tool_calls")
        reasoning = fields.pop("reasoning_content", None)
        if reasoning is None and isinstance(fields.get("reasoning"), str):  # vLLM's newer name
            reasoning = fields["reasoning"]

        content, thoughts = self._content(fields.pop("content", ""), role, f"{param}.content")
        if thoughts:
            if reasoning and reasoning not in thoughts:
                thoughts.insert(0, reasoning)
            reasoning = "\n".join(thoughts)
        if (refusal := fields.pop("refusal", "")) and refusal not in texts_in(content):
            content = append_text(content, ("\n" if content else "") + self._text(refusal, role))
        calls = self._tool_calls(fields.pop("tool_calls", []), f"{param}.tool_calls")
        self._count_non_strings(fields)
        role = "system" if role == "developer" else role
        return Message(role, content, self._repaired(reasoning), calls, self._repaired(fields))

    def _content(self, content: object, role: str, param: str) -> tuple[Content, list[str]]:
        """Returns the content, and the texts of an assistant's thinking parts."""
        if isinstance(content, str):
            return self._text(content, role), []
        if not isinstance(content, list | tuple):
            raise invalid(param, "must be a string, a list of parts or null")
        parts: list[Part] = []
        thoughts: list[str] = []
        for index, part in enumerate(content):
            self.limits.check_cancelled()
            part_param = f"{param}[{index}]"
            if not isinstance(part, Mapping):
                raise invalid(part_param, "must be an object with a type")
            kind = part_type(part, self.dialect)
            if self.keeps_opaque_parts and is_stored_file(part):
                parts.append(OpaquePart(part))
            elif media := parse_media(part, kind, part_param, self.dialect):
                parts.append(media)
            elif kind not in _TEXT_TYPES and self.keeps_opaque_parts:
                parts.append(OpaquePart(part))
            elif kind not in _TEXT_TYPES:
                supported = "only text, image_url, video_url and file are supported"
                raise invalid(part_param, f"has the type {excerpt(kind)}; {supported}")
            elif not isinstance(text := part.get(kind), str):
                raise invalid(part_param, f"needs a string in {kind}")
            elif kind == "thinking" and role == "assistant":
                thoughts.append(text)
            else:
                parts.append(TextPart(self._text(text, role)))
        return tuple(parts) or "", thoughts

    def _text(self, text: str, role: str) -> str:
        # A template may trim the text and drop the reasoning in it, so neither is counted.
        counted = text.rpartition("</think>")[2] if role == "assistant" else text
        self.limits.add_text(counted.strip())
        return str(self._repaired(text))

    def _tool_calls(self, calls: object, param: str) -> tuple[ToolCall, ...]:
        """Templates expect each call's arguments as an object, whereas OpenAI sends JSON text."""
        if not isinstance(calls, list | tuple):
            raise invalid(param, "must be a list")
        parsed = []
        for index, call in enumerate(calls):
            function = call.get("function") if isinstance(call, Mapping) else None
            if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
                raise invalid(f"{param}[{index}]", "needs a function with a name")
            name, arguments = function["name"], function.get("arguments") or {}
            if isinstance(arguments, str):
                self.limits.check_json_text(arguments)
                with suppress(ValueError, RecursionError):  # A truncated call stays text.
                    arguments = json.loads(arguments)
            extra = {
                key: value
                for key, value in call.items()
                if key != "function" and (key in STANDARD_CALL_FIELDS or self._keeps(key))
            }
            self._count_non_strings(extra)
            self.limits.add_json({"name": name, "arguments": arguments})
            # This must follow json.loads, since a JSON escape can spell a surrogate.
            parsed.append(ToolCall(*self._repaired((name, arguments, extra))))
        return tuple(parsed)

    def _keeps(self, key: str) -> bool:
        return self.extra_fields is None or key in self.extra_fields

    def _count_non_strings(self, fields: Mapping[str, Any]) -> None:
        """A string is cheap to render, and may be reasoning that the template drops."""
        for value in fields.values():
            if not isinstance(value, str):
                self.limits.add_json(value)

    def _repaired(self, value: Any) -> Any:
        return replace_surrogates(value, self.limits.check_cancelled)


def to_openai(
    conversation: Conversation, urls_of: Callable[[MediaPart], Iterable[object]]
) -> list[dict[str, Any]]:
    """Returns the `messages` of a request body. A media part is repeated for each of its URLs."""

    def parts(part: Part) -> list[dict[str, Any]]:
        if isinstance(part, TextPart):
            return [{"type": "text", "text": part.text}]
        if isinstance(part, OpaquePart):
            return [dict(part.fields)]
        return [to_openai_part(part, url) for url in urls_of(part)]

    def call(call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call.extra, "function": {"name": call.name, "arguments": arguments}}

    def fields(message: Message) -> dict[str, Any]:
        content: Any = message.content
        if not isinstance(content, str):
            content = [one for part in content for one in parts(part)]
        result = {"role": message.role, "content": content, **message.extra}
        if message.reasoning is not None:
            result["reasoning_content"] = message.reasoning
        if message.tool_calls:
            result |= {"content": content or None, "tool_calls": [*map(call, message.tool_calls)]}
        return result

    return [fields(message) for message in conversation.messages]

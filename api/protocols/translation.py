"""Rewrites another protocol's request as a chat, so that all protocols build the same prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.media_parts import invalid
from mmserve.request_errors import excerpt

from ..json_text import Json
from ..schemas import GenerationBody, PromptFields
from .chat import ChatBody

Value = TypeVar("Value")
Part = tuple[Json, str]  # A chat's content part, and the `param` that it came from.

# Fields that the other protocols have no place to answer, each with its no-op values.
CHAT_ONLY: dict[str, tuple[Any, ...]] = {"n": (1,), "logprobs": (False,), "top_logprobs": (0,)}

_NOUNS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class Node:
    """A JSON object in a request. It knows its `param`, so that its errors can name it."""

    def __init__(self, value: object, param: str) -> None:
        if not isinstance(value, dict):
            raise invalid(param, "must be an object")
        self.fields: Json = value
        self.param = param

    def get(self, name: str, kind: type[Value]) -> Value | None:
        return None if self.fields.get(name) is None else self.require(name, kind)

    def require(self, name: str, kind: type[Value]) -> Value:
        if not isinstance(value := self.fields.get(name), kind):
            raise invalid(f"{self.param}.{name}", f"must be {_NOUNS[kind]}")
        return value

    def child(self, name: str) -> "Node":
        return Node(self.fields.get(name), f"{self.param}.{name}")

    def type_among(self, *types: str, default: str | None = None) -> str:
        if (kind := self.fields.get("type") or default) not in types:
            problem = f"has the type {excerpt(kind)}; only {', '.join(types)} can be used here"
            raise invalid(self.param, problem)
        return str(kind)


@dataclass
class _AssistantTurn:
    param: str
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def to_message(self) -> Json:
        return {
            "role": "assistant",
            "content": "".join(self.texts),  # A chat client has them as one string too.
            "reasoning_content": "\n".join(self.thoughts) or None,
            "tool_calls": self.calls or None,
        }


class Translation:
    """Gathers a chat's messages, and the request's own name for each, which errors then use."""

    def __init__(self, ctx: PreprocessContext, own_names: dict[str, str]) -> None:
        """`own_names` maps the chat's fields to those that the protocol has in their place."""
        self._ctx, self._own_names = ctx, dict(own_names)
        self._messages: list[Json] = []
        self.assistant: _AssistantTurn | None = None  # The one that is still being gathered.

    def nodes(self, values: object, param: str) -> Iterator[Node]:
        if not isinstance(values, list):
            raise invalid(param, "must be a string or a list")
        for index, value in enumerate(values):
            self._ctx.check_cancelled()
            yield Node(value, f"{param}[{index}]")

    def add(self, role: str, content: str | Iterable[Part], param: str, **fields: Any) -> None:
        self.end_assistant()
        name = f"messages[{len(self._messages)}]"
        self._own_names[name] = param
        parts: list[Json] = []
        for part, part_param in () if isinstance(content, str) else content:
            if part["type"] != "text":  # No later stage finds fault with a text.
                self._own_names[f"{name}.content[{len(parts)}]"] = part_param
            parts.append(part)
        shown = content if isinstance(content, str) else parts
        self._messages.append({"role": role, "content": shown, **fields})

    def assistant_turn(self, param: str) -> _AssistantTurn:
        """An answer's reasoning, texts and calls come one by one, and a chat has them together."""
        self.assistant = self.assistant or _AssistantTurn(param)
        return self.assistant

    def add_call(self, call_id: str, name: str, arguments: object, param: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self.assistant_turn(param).calls.append(call)

    def end_assistant(self) -> None:
        if self.assistant:
            self._own_names[f"messages[{len(self._messages)}]"] = self.assistant.param
            self._messages.append(self.assistant.to_message())
            self.assistant = None

    def chat(self, body: GenerationBody, **translated: Any) -> ChatBody:
        """`body` may have a chat's fields too. Those in `translated` replace them, unless None."""
        self.end_assistant()
        shared = GenerationBody.model_fields.keys() | PromptFields.model_fields.keys()
        fields = {name: getattr(body, name) for name in shared}
        fields |= {name: value for name, value in translated.items() if value is not None}
        chat = ChatBody.model_construct(**fields, messages=self._messages)
        chat.own_names.update(self._own_names)
        return chat


def text_part(text: str, param: str) -> Part:
    return {"type": "text", "text": text}, param

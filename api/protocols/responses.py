"""The requests of OpenAI's responses."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.media_parts import invalid

from ..json_text import Json
from ..schemas import (
    FAIL_FAST,
    UNSUPPORTED,
    GenerationBody,
    Integer,
    JsonObject,
    PromptFields,
    TextOrObjects,
)
from .chat import ChatBody
from .translation import CHAT_ONLY, Node, Part, Translation, text_part

_OWN_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_LOGPROBS = "message.output_text.logprobs"

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class ResponsesBody(GenerationBody, PromptFields):
    unsupported: ClassVar = (
        UNSUPPORTED
        | CHAT_ONLY
        | {
            "background": (False,),
            "context_management": ([],),
            "conversation": (),
            "moderation": (),
            "prompt": (),
            "truncation": ("disabled", "auto"),  # Either way, an input that is too long is refused.
        }
    )

    input: TextOrObjects = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = None
    text: JsonObject = {}
    reasoning: JsonObject = {}
    include: Annotated[list[str], FAIL_FAST] = []
    metadata: Annotated[_Metadata, FAIL_FAST, Field(max_length=16)] = {}

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    def to_chat(self, earlier: list[Json], items: list[Json], ctx: PreprocessContext) -> ChatBody:
        """`earlier` has the previous responses' items, and `items` the resolved input."""
        if _LOGPROBS in self.include:
            raise invalid("include", f"has {_LOGPROBS}: only chat completions give logprobs")
        if not (earlier or items):
            raise invalid("input", "must have a text or at least one item")
        chat = Translation(ctx, _OWN_NAMES)
        if self.instructions:
            chat.add("system", self.instructions, "instructions")
        for values, param in (earlier, "previous_response_id"), (items, "input"):
            for item in chat.nodes(values, param):
                _add_item(chat, item)
        return chat.chat(
            self,
            max_completion_tokens=self.max_output_tokens,
            tools=[{"type": "function", "function": f} for f, _ in self._functions()],
            tool_choice=self._tool_choice(),
            response_format=_response_format(self._format()),
            reasoning_effort=self._effort(),
        )

    def settings(self) -> Json:
        """What a response repeats of a request that has passed `to_chat`."""
        choice = self._tool_choice()
        if isinstance(choice, dict):
            choice = {"type": "function", "name": choice["function"]["name"]}
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "tools": [{"type": "function", **function} for function, _ in self._functions()],
            "tool_choice": choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self._format()},
            "reasoning": {"effort": self._effort(), "summary": None},
            "metadata": self.metadata,
            "truncation": "disabled",
            "background": False,
        }

    def call_names(self) -> dict[str, Json]:
        """For each function's name in the prompt, the fields that name it in a call."""
        return {function["name"]: names for function, names in self._functions()}

    def _functions(self) -> Iterator[tuple[Json, Json]]:
        for index, fields in enumerate(self.tools or ()):
            tool = Node(fields, f"tools[{index}]")
            if tool.type_among("function", "namespace") == "function":
                yield _function(tool), {"name": tool.require("name", str)}
                continue
            namespace, about = tool.require("name", str), tool.get("description", str)
            for number, member_fields in enumerate(tool.require("tools", list)):
                member = Node(member_fields, f"{tool.param}.tools[{number}]")
                member.type_among("function")
                function = _function(member) | {"name": _full_name(member, namespace)}
                if about and not number:  # A prompt has no place for a group's description.
                    function["description"] = f"{about}\n{member.get('description', str) or ''}"
                yield function, {"name": member.fields["name"], "namespace": namespace}

    def _tool_choice(self) -> str | Json | None:
        if isinstance(self.tool_choice, str | None):
            return self.tool_choice
        choice = Node(self.tool_choice, "tool_choice")
        kind = choice.type_among("function")
        return {"type": kind, "function": {"name": _full_name(choice)}}

    def _format(self) -> Json:
        if self.text.get("format") is None:
            return {"type": "text"}
        spec = Node(self.text, "text").child("format")
        if (kind := spec.type_among("text", "json_object", "json_schema")) != "json_schema":
            return {"type": kind}
        name, schema = spec.get("name", str), spec.require("schema", dict)
        return {"type": kind, "name": name, "schema": schema, "strict": True}

    def _effort(self) -> str | None:
        return Node(self.reasoning, "reasoning").get("effort", str)


def _function(tool: Node) -> Json:
    return {key: value for key, value in tool.fields.items() if key in _FUNCTION_KEYS}


def _full_name(node: Node, namespace: str | None = None) -> str:
    name, namespace = node.require("name", str), namespace or node.get("namespace", str)
    return f"{namespace}.{name}" if namespace else name


def _response_format(spec: Json) -> Json | None:
    if spec["type"] == "text":
        return None
    return {"type": spec["type"], "json_schema": spec}


def _add_item(chat: Translation, item: Node) -> None:
    kind, turn = item.type_among(*_ITEM_TYPES, default="message"), chat.assistant
    if kind == "function_call":
        call_id, name = item.require("call_id", str), _full_name(item)
        chat.add_call(call_id, name, item.require("arguments", str), item.param)
    elif kind == "function_call_output":
        call_id = item.require("call_id", str)
        chat.add("tool", _content(chat, item, "output"), item.param, tool_call_id=call_id)
    elif kind == "reasoning":
        if turn and (turn.texts or turn.calls):  # Reasoning starts an answer.
            chat.end_assistant()
        name = "content" if item.fields.get("content") else "summary"
        parts = chat.nodes(item.get(name, list) or [], f"{item.param}.{name}")
        if thoughts := [part.require("text", str) for part in parts]:
            chat.assistant_turn(item.param).thoughts.extend(thoughts)
    elif (role := item.fields.get("role")) == "assistant":
        if turn and turn.texts and not turn.calls:  # Only a call parts the texts of one answer.
            chat.end_assistant()
        chat.assistant_turn(item.param).texts.extend(_texts(chat, item))
    elif role in ("user", "system", "developer"):
        chat.add(role, _content(chat, item, "content"), item.param)
    else:
        raise invalid(f"{item.param}.role", "must be user, assistant, system or developer")


def _texts(chat: Translation, message: Node) -> list[str]:
    if isinstance(content := message.fields.get("content"), str):
        return [content]
    parts = chat.nodes(content, f"{message.param}.content")
    return [_text(part, part.type_among(*_TEXT_TYPES)) for part in parts]


def _text(part: Node, kind: str) -> str:
    return part.require("refusal" if kind == "refusal" else "text", str)


def _content(chat: Translation, item: Node, name: str) -> str | Iterable[Part]:
    if isinstance(content := item.fields.get(name), str):
        return content
    return map(_part, chat.nodes(content, f"{item.param}.{name}"))


def _part(part: Node) -> Part:
    kind = part.type_among(*_TEXT_TYPES, "input_image", "input_file", "input_video")
    if kind in _TEXT_TYPES:
        return text_part(_text(part, kind), part.param)
    if part.get("file_id", str):
        raise invalid(part.param, "has a file_id, but no files are stored here: send its data")
    # The part's other keys are a chat's options, such as detail, max_pixels, fps and pages.
    if kind == "input_file":
        source = part.get("file_url", str) or part.require("file_data", str)
        return part.fields | {"type": "file", "file": {"file_data": source}}, part.param
    key = "image_url" if kind == "input_image" else "video_url"
    return part.fields | {"type": key, key: part.require(key, str)}, part.param

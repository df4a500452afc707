"""The requests of Anthropic's messages."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.media_parts import invalid

from ..json_text import Json
from ..schemas import (
    FAIL_FAST,
    UNSUPPORTED,
    GenerationBody,
    JsonObject,
    Messages,
    PromptFields,
    TextOrObjects,
)
from .chat import ChatBody
from .translation import CHAT_ONLY, Node, Part, Translation, text_part

_OWN_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code's first system block. It changes with each request, so no prefix would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
# A tool's other keys describe it to the model.
_TOOL_SETTINGS = frozenset(
    {"type", "cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"}
)


class MessagesBody(GenerationBody, PromptFields):
    unsupported: ClassVar = UNSUPPORTED | CHAT_ONLY | {"container": (), "mcp_servers": ([],)}

    messages: Messages
    system: TextOrObjects = ""
    stop_sequences: Annotated[list[str], FAIL_FAST] | None = None
    thinking: JsonObject | None = None
    output_config: JsonObject = {}
    output_format: JsonObject | None = None  # The older place of output_config.format.

    def to_chat(self, ctx: PreprocessContext) -> ChatBody:
        chat = Translation(ctx, _OWN_NAMES)
        if system := _system(chat, self.system):
            chat.add("system", system, "system")
        for message in chat.nodes(self.messages, "messages"):
            _add_message(chat, message)
        # A last message of the assistant's is the start of the answer.
        is_prefilled = bool(chat.assistant and not chat.assistant.calls)
        output = Node(self.output_config, "output_config")
        return chat.chat(
            self,
            stop=self.stop_sequences,
            tools=[_tool(tool) for tool in chat.nodes(self.tools or [], "tools")],
            response_format=_format(output.get("format", dict) or self.output_format),
            continue_final_message=is_prefilled or None,
            **self._tool_choice(),
            **self._thinking(output.get("effort", str)),
        )

    def _tool_choice(self) -> Json:
        if self.tool_choice is None:
            return {}
        choice = Node(self.tool_choice, "tool_choice")
        kind = choice.type_among(*_TOOL_CHOICES, "tool")
        return {
            "tool_choice": _TOOL_CHOICES.get(kind)
            or {"type": "function", "function": {"name": choice.require("name", str)}},
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
        }

    def _thinking(self, effort: str | None) -> Json:
        if self.thinking is None:
            return {"reasoning_effort": effort}
        kind = Node(self.thinking, "thinking").type_among("enabled", "adaptive", "disabled")
        if kind == "disabled":
            return {"reasoning_effort": "none"}
        variables = {"enable_thinking": True} | (self.chat_template_kwargs or {})
        return {"reasoning_effort": effort, "chat_template_kwargs": variables}


def _system(chat: Translation, system: str | list[Json]) -> str:
    if isinstance(system, str):
        return system
    blocks = chat.nodes(system, "system")
    texts = (block.require(block.type_among("text"), str) for block in blocks)
    return "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))


def _add_message(chat: Translation, message: Node) -> None:
    role, content = message.fields.get("role"), message.fields.get("content")
    if role not in ("user", "assistant", "system"):
        raise invalid(f"{message.param}.role", "must be user, assistant or system")
    blocks = chat.nodes(content, f"{message.param}.content")
    if role == "assistant":  # Consecutive ones make one turn, as at Anthropic.
        turn = chat.assistant_turn(message.param)
        if isinstance(content, str):
            turn.texts.append(content)
            return
        for block in blocks:
            kind = block.type_among("text", "thinking", "tool_use")
            if kind == "tool_use":
                call_id, name = block.require("id", str), block.require("name", str)
                chat.add_call(call_id, name, block.require("input", dict), message.param)
            else:
                (turn.texts if kind == "text" else turn.thoughts).append(block.require(kind, str))
    elif isinstance(content, str) or not content:
        chat.add(role, _content(chat, content, f"{message.param}.content"), message.param)
    else:
        _add_blocks(chat, role, blocks, message.param)


def _add_blocks(chat: Translation, role: str, blocks: Iterator[Node], param: str) -> None:
    """In a chat each tool result is a message of its own."""
    parts: list[Part] = []
    for block in blocks:
        if block.type_among("text", "image", "document", "tool_result") != "tool_result":
            parts += _parts(chat, block)
            continue
        if parts:
            chat.add(role, parts, param)
            parts = []
        result = _content(chat, block.fields.get("content") or "", f"{block.param}.content")
        if block.get("is_error", bool):  # No template has a place for this flag.
            label = text_part("Error: ", block.param)
            result = f"Error: {result}" if isinstance(result, str) else [label, *result]
        chat.add("tool", result, block.param, tool_call_id=block.require("tool_use_id", str))
    if parts:
        chat.add(role, parts, param)


def _content(chat: Translation, content: object, param: str) -> str | list[Part]:
    if isinstance(content, str):
        return content
    return [part for block in chat.nodes(content, param) for part in _parts(chat, block)]


def _parts(chat: Translation, block: Node) -> Iterator[Part]:
    kind = block.type_among("text", "image", "document", "tool_reference")
    if kind == "text":
        yield text_part(block.require("text", str), block.param)
    elif kind == "tool_reference":  # Every tool is in the prompt already, so its name is enough.
        yield text_part(f"{block.require('tool_name', str)}\n", block.param)
    elif kind == "image":
        yield {"type": "image_url", "image_url": _url(block.child("source"))}, block.param
    else:
        yield from _document(chat, block)


def _document(chat: Translation, block: Node) -> Iterator[Part]:
    if (block.get("citations", dict) or {}).get("enabled"):
        raise invalid(f"{block.param}.citations", "is not supported")
    for name in "title", "context":
        if text := block.get(name, str):
            yield text_part(f"{text}\n", block.param)
    source = block.child("source")
    kind = source.type_among("base64", "url", "text", "content")
    if kind == "text":
        yield text_part(f"{source.require('data', str)}\n", block.param)
    elif kind == "content":
        content = _content(chat, source.fields.get("content"), f"{source.param}.content")
        yield from [text_part(content, block.param)] if isinstance(content, str) else content
        yield text_part("\n", block.param)
    else:
        yield {"type": "file", "file": {"file_data": _url(source)}}, block.param


def _url(source: Node) -> str:
    if source.type_among("base64", "url") == "url":
        return source.require("url", str)
    return f"data:;base64,{source.require('data', str)}"  # Files are told by their content.


def _tool(tool: Node) -> Json:
    tool.type_among("custom", default="custom")
    tool.require("input_schema", dict)
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.fields.items()
        if key not in _TOOL_SETTINGS
    }
    return {"type": "function", "function": function}


def _format(value: dict[str, Any] | None) -> Json | None:
    if value is None:
        return None
    spec = Node(value, "output_config.format")
    kind = spec.type_among("json_schema")
    return {"type": kind, "json_schema": {"schema": spec.require("schema", dict)}}
